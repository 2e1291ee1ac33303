package loop

import (
	"context"
	"slices"
)

// awaiting is a task that waits for a channel.
type awaiting struct {
	task *task
	done <-chan struct{}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Await implements sched.Scheduler. The channel is looked at after each step of a machine, so only a machine may
// close it. A task that outlasts its process ends with the run.
func (p *Process) Await(ctx context.Context, done <-chan struct{}) error {
	switch {
	case p.loop.closed:
		return ErrClosed
	case p.Dead():
		return p.Context.Err()
	case isClosed(done) || ctx.Err() != nil:
		return ctx.Err()
	}
	self := p.loop.running
	self.asleep, p.awaiting = ctx, append(p.awaiting, awaiting{self, done})
	if !self.yield(struct{}{}) {
		return ErrClosed
	}
	if p.awaiting = slices.DeleteFunc(p.awaiting, func(a awaiting) bool { return a.task == self }); p.Dead() {
		return p.Context.Err()
	}
	return ctx.Err()
}

func (p *Process) wakeAnswered() {
	p.awaiting = slices.DeleteFunc(p.awaiting, func(a awaiting) bool {
		answered := isClosed(a.done)
		if answered {
			p.loop.wake(a.task, p.lag())
		}
		return answered
	})
}
