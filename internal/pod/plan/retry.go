package plan

import (
	"time"

	"cleat/internal/base/retry"
)

// pause is the least time between two like steps when the first seemed to work and changed nothing.
const pause = time.Second

// want asks for a step, unless it has to wait. It reports whether the step is going well: under way or about to be,
// with no failure behind it.
func (p *planner) want(step Step) bool {
	due := p.isDue(step)
	if due {
		p.add(step)
	}
	return p.failure(step) == nil && (due || !p.blindTo(step))
}

// isDue reports whether the step may begin, or go on.
func (p *planner) isDue(step Step) bool {
	switch done := p.success(step); {
	case p.backsOff(step):
		return false
	case p.progress(step.Key).Running != nil:
		return true
	case p.blindTo(step):
		return false
	case done != nil && p.within(done.At, pause):
		p.wakeAt(done.At.Add(pause))
		return false
	}
	return true
}

// add keeps the arguments and the reason of the same step under way.
func (p *planner) add(step Step) {
	if running := p.progress(step.Key).Running; running != nil && running.Same(step) {
		step = running.Step
	}
	p.Steps = append(p.Steps, step)
}

// blindTo reports whether the step would act on an old picture of the runtime.
func (p *planner) blindTo(step Step) bool {
	switch step.Kind {
	case Store, AcquireVolumes, MountVolumes:
		return false
	default:
		return p.seen.RuntimeError != "" && !step.Kind.IsProbe()
	}
}

// backsOff reports whether the step has failed, and may not yet be tried again. The failure is a wait until a success.
func (p *planner) backsOff(step Step) bool {
	failed := p.failure(step)
	if failed == nil {
		return false
	}
	retryAt := p.retryAt(failed)
	p.wait(Wait{
		Cause: WaitRetry, Step: step.Kind, Container: step.Container, Volume: step.Volume,
		Problem: failed.Problem, Since: failed.First, Until: retryAt,
	})
	return p.progress(step.Key).Running == nil && p.now.Before(retryAt)
}

// within reports whether less than d has passed since then. A time in the future means that the clock was set
// back, and counts as long ago so that nothing waits for the clock to catch up.
func (p *planner) within(then time.Time, d time.Duration) bool {
	return !then.After(p.now) && p.now.Sub(then) < d
}

// retryAt is the end of a failure's back-off. Only a change to its cause brings that forward, and never to nothing:
// a cause that keeps changing must not keep the node busy.
func (p *planner) retryAt(failed *Failure) time.Time {
	switch {
	case failed.At.After(p.now):
		return p.now
	case p.causeChanged(failed):
		return failed.At.Add(retry.Delay(failed.Count, 100*time.Millisecond, time.Second))
	}
	first, most := retryBounds(failed)
	delay := retry.Delay(failed.Count, first, most)
	return failed.At.Add(delay + time.Duration(float64(delay)*failed.Spread/10))
}

func retryBounds(failed *Failure) (first, most time.Duration) {
	switch failed.Kind {
	case PullImage:
		return firstBackOff, 5 * time.Minute
	case RunSandbox, CreateContainer, ResizeContainer:
		return time.Second, 15 * time.Second
	case AssignHardware, AcquireVolumes, MountVolumes, UnmountVolumes, ReleaseHardware:
		return 500 * time.Millisecond, 30 * time.Second
	default:
		return 250 * time.Millisecond, 10 * time.Second
	}
}

func (p *planner) causeChanged(failed *Failure) bool {
	if failed.Kind == PullImage && p.pullCauseChanged(failed) {
		return true
	}
	return p.seen.Changes.since(&failed.Attempt, failed.Awaits)
}
