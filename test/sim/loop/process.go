package loop

import (
	"context"
	"slices"
	"time"

	"cleat/internal/base/sched"
)

// longestSleep is the real scheduler's.
const longestSleep = 5 * time.Minute

// Process is one run of the agent, from its start to its crash. It implements sched.Scheduler.
type Process struct {
	Context context.Context
	// Machines and Tasks count those that have not ended. Steps counts every step of every machine.
	Machines, Tasks, Steps int
	// Spent is the real time that the steps took. It leaves out the models, which only tasks call.
	Spent time.Duration

	loop     *Loop
	kill     context.CancelFunc
	stepping *machine
	awaiting []awaiting
}

type machine struct {
	step         sched.Step
	woken, ended bool
	alarm        time.Duration // when its timer fires; 0 for never
	tasks        []*task       // only its own steps can cancel these
}

// NewProcess starts a process with nothing in it.
func (l *Loop) NewProcess() *Process {
	ctx, kill := context.WithCancel(context.Background())
	return &Process{Context: ctx, loop: l, kill: kill}
}

// Kill stops the machines for good. Tasks go on, so whatever they call must ask Dead.
func (p *Process) Kill() {
	p.kill()
	p.loop.interrupt(p.loop.tasks)
}

// Dead reports whether the process was killed.
func (p *Process) Dead() bool { return p.Context.Err() != nil }

// Now implements sched.Scheduler.
func (p *Process) Now() time.Time { return p.loop.Now() }

// Random implements sched.Scheduler.
func (p *Process) Random() float64 { return p.loop.Rand.Float64() }

// lag is how long a goroutine waits for its turn: not long, unless the machine is starved.
func (p *Process) lag() time.Duration {
	if p.loop.Chance(0.01) {
		return p.loop.Between(0, 300*time.Millisecond)
	}
	return p.loop.Between(time.Microsecond, time.Millisecond)
}

// Go implements sched.Scheduler.
func (p *Process) Go(work func()) {
	owner := p.stepping
	p.Tasks++
	p.loop.After(p.lag(), func() {
		if p.Dead() {
			return
		}
		p.loop.start(func() {
			if self := p.loop.running; owner != nil {
				owner.tasks = append(owner.tasks, self)
				defer func() { owner.tasks = slices.DeleteFunc(owner.tasks, func(t *task) bool { return t == self }) }()
			}
			work()
			p.Tasks--
		})
	})
}

// Drive implements sched.Scheduler.
func (p *Process) Drive(step sched.Step) func() {
	m := &machine{step: step}
	p.Machines++
	return func() { p.wake(m) }
}

func (p *Process) wake(m *machine) {
	if !m.woken {
		m.woken = true
		p.loop.After(p.lag(), func() { p.advance(m) })
	}
}

func (p *Process) advance(m *machine) {
	if m.ended || p.Dead() {
		return
	}
	m.woken, p.stepping = false, m
	began := time.Now()
	wakeAt, done := m.step()
	p.Spent += time.Since(began)
	p.stepping = nil
	p.Steps++
	p.loop.interrupt(m.tasks)
	p.wakeAnswered()
	switch delay := min(max(wakeAt.Sub(p.Now()), 0), longestSleep); {
	case done:
		m.ended = true
		p.Machines--
	case wakeAt.IsZero():
		m.alarm = 0
	case m.alarm != p.loop.elapsed+delay:
		m.alarm = p.loop.elapsed + delay
		p.loop.After(delay, func() {
			if m.alarm == p.loop.elapsed {
				p.wake(m)
			}
		})
	}
}
