// Package sched is the seam between the agent's state machines and time. In production machines run side by
// side; a simulator runs them all on one thread, from a seed.
package sched

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Step advances a state machine without blocking. It returns when to call it again if nothing wakes it
// before (zero for never), or that the machine has ended.
type Step func() (wakeAt time.Time, done bool)

// Earliest is for a Step that waits for several things. Zero times do not count.
func Earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

// Scheduler runs state machines, and the slow work beside them.
type Scheduler interface {
	Now() time.Time
	// Random returns a number from 0 up to 1.
	Random() float64
	// Go runs a task that may block.
	Go(task func())
	// Drive calls step, never concurrently, after each call of wake and at the time that it asked for.
	// Wake-ups coalesce, and wake never blocks.
	Drive(step Step) (wake func())
	// Await blocks a task until a machine closes the channel. It fails if the context ends or the machines stop.
	Await(ctx context.Context, done <-chan struct{}) error
}

// Real is the Scheduler of a running agent. Its machines stop when the context ends.
type Real struct {
	ctx      context.Context
	tasks    sync.WaitGroup
	stopping sync.RWMutex

	mu       sync.Mutex
	stepping map[*machine]time.Time // when each step that is under way began
}

// NewReal returns a scheduler on the real clock.
func NewReal(ctx context.Context) *Real { return &Real{ctx: ctx, stepping: map[*machine]time.Time{}} }

// Now implements Scheduler.
func (*Real) Now() time.Time { return time.Now() }

// Random implements Scheduler.
func (*Real) Random() float64 { return rand.Float64() }

// Go implements Scheduler.
func (r *Real) Go(task func()) {
	r.tasks.Go(func() {
		reserveStack(false)
		task()
	})
}

// Await implements Scheduler.
func (r *Real) Await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-r.ctx.Done():
		return r.ctx.Err()
	}
}

// reserveStack grows a new goroutine's stack once, while there is nothing on it to copy. Left alone it would
// double three times on the way down into gRPC, which took a twentieth of the CPU that starting a pod needs.
//
//go:noinline
func reserveStack(never bool) (b byte) {
	if never {
		var frame [10 << 10]byte
		b = frame[rand.N(len(frame))]
	}
	return b
}

// Wait returns when every step and task has ended. Call it once the context has.
func (r *Real) Wait() {
	r.stopping.Lock() // a machine that saw the context alive has been counted by now
	defer r.stopping.Unlock()
	r.tasks.Wait()
}

// Stuck names a step that has been under way for longer than the limit, if any. Steps never block, so that is a
// deadlock or an endless loop. A machine with nothing to do is not stuck, and is not woken to prove it.
func (r *Real) Stuck(limit time.Duration) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for m, began := range r.stepping {
		if took := time.Since(began); took > limit {
			name := runtime.FuncForPC(reflect.ValueOf(m.step).Pointer()).Name()
			return fmt.Errorf("%s has not returned for %s", strings.TrimSuffix(path.Base(name), "-fm"), took.Round(time.Second))
		}
	}
	return nil
}

// longestSleep bounds how late a step comes when the wall clock jumps ahead, which timers do not notice.
const longestSleep = 5 * time.Minute

// machine has a goroutine only while it has something to do, so an idle pod holds no stack.
type machine struct {
	*Real
	step  Step
	timer *time.Timer // only its goroutine touches it
	// wakes counts the wake-ups that no step has followed yet. It stays above zero once the machine has ended.
	wakes atomic.Int64
}

// Drive implements Scheduler.
func (r *Real) Drive(step Step) func() { return (&machine{Real: r, step: step}).wake }

func (m *machine) wake() {
	if m.wakes.Add(1) == 1 && m.stopping.TryRLock() {
		defer m.stopping.RUnlock()
		if m.ctx.Err() == nil {
			m.Go(m.run)
		}
	}
}

func (m *machine) timedStep() (wakeAt time.Time, done bool) {
	m.mu.Lock()
	m.stepping[m] = time.Now()
	m.mu.Unlock()
	wakeAt, done = m.step()
	m.mu.Lock()
	delete(m.stepping, m)
	m.mu.Unlock()
	return wakeAt, done
}

func (m *machine) run() {
	for wakes := m.wakes.Load(); wakes > 0 && m.ctx.Err() == nil; wakes = m.wakes.Add(-wakes) {
		if m.timer != nil {
			m.timer.Stop()
		}
		wakeAt, done := m.timedStep()
		if done {
			return
		}
		if !wakeAt.IsZero() {
			m.timer = time.AfterFunc(min(time.Until(wakeAt), longestSleep), m.wake)
		}
	}
}
