// Package sched is the seam between the agent's state machines and time. In production each machine has a
// goroutine; a simulator runs them all on one thread, from a seed.
package sched

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// Step advances a state machine without blocking. It returns when to call it again if nothing wakes it
// before (zero for never), or that the machine has ended.
type Step func() (wakeAt time.Time, done bool)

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
}

// Real is the Scheduler of a running agent. Its machines stop when the context ends.
type Real struct {
	ctx   context.Context
	tasks sync.WaitGroup
}

// NewReal returns a scheduler on the real clock.
func NewReal(ctx context.Context) *Real { return &Real{ctx: ctx} }

// Now implements Scheduler.
func (*Real) Now() time.Time { return time.Now() }

// Random implements Scheduler.
func (*Real) Random() float64 { return rand.Float64() }

// Go implements Scheduler.
func (r *Real) Go(task func()) { r.tasks.Go(task) }

// longestSleep bounds how late a step comes when the wall clock jumps ahead, which timers do not notice.
const longestSleep = 5 * time.Minute

// Drive implements Scheduler.
func (r *Real) Drive(step Step) func() {
	woken := make(chan struct{}, 1)
	r.tasks.Go(func() {
		timer := time.NewTimer(longestSleep)
		timer.Stop()
		for {
			select {
			case <-r.ctx.Done():
				return
			case <-woken:
			case <-timer.C:
			}
			wakeAt, done := step()
			switch {
			case done:
				return
			case wakeAt.IsZero():
				timer.Stop()
			default:
				timer.Reset(min(time.Until(wakeAt), longestSleep))
			}
		}
	})
	return func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	}
}

// Wait returns when every machine and task has ended.
func (r *Real) Wait() { r.tasks.Wait() }
