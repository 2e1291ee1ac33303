package plan

import (
	"time"
)

// pause is the least time between two like steps when the first seemed to work and changed nothing.
const pause = time.Second

// want asks for a step, unless it has to wait for a retry. It reports whether the step is going well:
// under way or about to be, with no failure behind it.
func (p *planner) want(step Step) bool {
	progress := p.progress(step.Key)
	failed := progress.Failed
	if failed != nil && outdates(step, failed.Step) {
		failed = nil
	}
	if failed != nil {
		retryAt := p.retryAt(failed)
		p.wait(Wait{
			Cause: WaitRetry, Step: step.Kind, Container: step.Container,
			Reason: failed.Reason, Why: failed.Message, Since: failed.First, Until: retryAt,
		})
		if progress.Running == nil && p.now.Before(retryAt) {
			return false
		}
	}
	switch running, done := progress.Running, progress.Done; {
	case running != nil:
		if !outdates(step, running.Step) {
			step = running.Step
		}
	case p.seen.RuntimeError != "" && step.Kind != Store && step.Kind != MountVolumes && !step.Kind.IsProbe():
		return false // decide nothing on an old picture
	case done != nil && done.Same(step) && p.within(done.At, pause):
		p.wakeAt(done.At.Add(pause))
		return true
	}
	p.Steps = append(p.Steps, step)
	return failed == nil
}

// outdates reports whether a step makes an earlier one with the same key pointless.
func outdates(step, earlier Step) bool {
	switch step.Kind {
	case StopContainer:
		return step.At.Before(earlier.At) || step.Kill && !earlier.Kill
	case PullImage, CreateContainer:
		return step.Image != earlier.Image
	case ProbeReadiness:
		return step.Passing != earlier.Passing
	case SetCgroup:
		return step.Envelope != earlier.Envelope
	case Store:
		return step.Revision != earlier.Revision
	default:
		return false
	}
}

// within reports whether less than d has passed since then. A time in the future means that the clock was set
// back, and counts as long ago so that nothing waits for the clock to catch up.
func (p *planner) within(then time.Time, d time.Duration) bool {
	return !then.After(p.now) && p.now.Sub(then) < d
}

func (p *planner) retryAt(failed *Failure) time.Time {
	first, most := 250*time.Millisecond, 10*time.Second
	switch failed.Kind {
	case PullImage:
		first, most = firstBackOff, 5*time.Minute
	case RunSandbox, CreateContainer, ResizeContainer:
		first, most = time.Second, 15*time.Second
	case AssignHardware, AcquireVolumes, MountVolumes, UnmountVolumes, ReleaseHardware:
		first, most = 500*time.Millisecond, 30*time.Second
	default:
	}
	delay := doubling(first, most, failed.Count)
	delay += time.Duration(float64(delay) * failed.Spread / 10)
	if failed.ObjectChanges != p.seen.ObjectChanges || failed.At.After(p.now) {
		return p.now
	}
	return failed.At.Add(delay)
}

// doubling is the nth delay, counted from 1.
func doubling(first, most time.Duration, n int) time.Duration {
	return min(first<<min(n-1, 16), most)
}
