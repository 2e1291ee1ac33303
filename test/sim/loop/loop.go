// Package loop runs timers, state machines and blocking tasks on one thread and a fake clock, in an order that
// depends on nothing but a seed.
package loop

import (
	"container/heap"
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"time"
)

var epoch = time.Unix(1_800_000_000, 0)

// ErrClosed ends every sleep once the run is over.
var ErrClosed = errors.New("the simulation is over")

// Loop is not safe for concurrent use, and never needs to be: one task runs at a time.
type Loop struct {
	Rand *rand.Rand
	// Turns counts what has run. It is the measure of a run's length.
	Turns int

	elapsed, skew time.Duration
	agenda        agenda
	scheduled     int
	running       *task
	tasks, idle   []*task
	closed        bool
}

// New returns a loop that must be closed.
func New(seed uint64) *Loop { return &Loop{Rand: rand.New(rand.NewPCG(seed, 0))} }

// Elapsed is the monotonic clock.
func (l *Loop) Elapsed() time.Duration { return l.elapsed }

// Now is the wall clock. Unlike the real one it carries no monotonic reading, so a step upsets every comparison.
func (l *Loop) Now() time.Time { return epoch.Add(l.elapsed + l.skew) }

// StepClock moves the wall clock. Timers do not notice.
func (l *Loop) StepClock(by time.Duration) { l.skew += by }

// Chance is true with that probability.
func (l *Loop) Chance(p float64) bool { return p > 0 && l.Rand.Float64() < p }

// Between picks a duration.
func (l *Loop) Between(least, most time.Duration) time.Duration {
	return least + time.Duration(l.Rand.Int64N(int64(most-least)+1))
}

// After calls a function that must not sleep.
func (l *Loop) After(d time.Duration, call func()) {
	l.scheduled++
	heap.Push(&l.agenda, &entry{l.elapsed + max(d, 0), l.scheduled, call})
}

// Run goes on for that long, or until stop says so.
func (l *Loop) Run(d time.Duration, stop func() bool) {
	end := l.elapsed + d
	for len(l.agenda) > 0 && l.agenda[0].at <= end {
		if stop() {
			return
		}
		next := l.agenda[0]
		heap.Pop(&l.agenda)
		l.elapsed = next.at
		l.Turns++
		next.call()
	}
	l.elapsed = end
}

// task is a coroutine. It is used again for other work, because growing a new stack costs more than most work does.
type task struct {
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool
	work   func()
	asleep context.Context // nil unless it sleeps
	sleeps int             // tells a wake-up from one that an interruption has made void
}

// Go runs work that may sleep.
func (l *Loop) Go(work func()) { l.After(0, func() { l.start(work) }) }

func (l *Loop) start(work func()) {
	if len(l.idle) == 0 {
		t := &task{}
		t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) {
			for t.yield = yield; ; {
				t.work()
				if t.work, l.idle = nil, append(l.idle, t); l.closed || !yield(struct{}{}) {
					return
				}
			}
		})
		l.tasks, l.idle = append(l.tasks, t), append(l.idle, t)
	}
	t := l.idle[len(l.idle)-1]
	l.idle, t.work = l.idle[:len(l.idle)-1], work
	l.enter(t)
}

func (l *Loop) enter(t *task) {
	l.running, t.asleep = t, nil
	t.resume()
	l.running = nil
}

// Sleep suspends the calling task. It ends early with the context's error, but only a Process makes it look.
func (l *Loop) Sleep(ctx context.Context, d time.Duration) error {
	if l.closed {
		return ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	t := l.running
	t.asleep = ctx
	l.wake(t, d)
	if !t.yield(struct{}{}) {
		return ErrClosed
	}
	return ctx.Err()
}

func (l *Loop) wake(t *task, after time.Duration) {
	t.sleeps++
	sleep := t.sleeps
	l.After(after, func() {
		if t.sleeps == sleep {
			l.enter(t)
		}
	})
}

func (l *Loop) interrupt(tasks []*task) {
	for _, t := range tasks {
		if t.asleep != nil && t.asleep.Err() != nil {
			l.wake(t, 0)
		}
	}
}

// Close lets every task run to its end.
func (l *Loop) Close() {
	l.closed = true
	for _, t := range l.tasks {
		t.stop()
	}
	l.tasks, l.idle, l.agenda = nil, nil, nil
}

type entry struct {
	at    time.Duration
	order int
	call  func()
}

type agenda []*entry

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].order < a[j].order
}
func (a *agenda) Push(e any) { *a = append(*a, e.(*entry)) } //nolint:forcetypeassert // only After pushes
func (a *agenda) Pop() any {
	last := len(*a) - 1
	(*a)[last], *a = nil, (*a)[:last]
	return nil
}
