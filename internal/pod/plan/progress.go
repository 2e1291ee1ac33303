package plan

import (
	"slices"
	"time"

	"cleat/internal/pod/podspec"
)

// Progress is what became of the steps with one key.
type Progress struct {
	Running *Attempt
	Done    *Success // the latest success
	Failed  *Failure // the latest failure, if no success followed
}

// Attempt is a step that was begun.
type Attempt struct {
	Step
	Began time.Time
	Tick  int // of Changes, when it began
}

// Success is a step that did its work.
type Success struct {
	Attempt
	At     time.Time
	Result Result // nil for a kind that has nothing to tell
}

// Result is what one kind of step finds out.
type Result interface{ isResult() }

// Answer is a probe's verdict, whether FindImage found the image, or whether AcquireVolumes found the volume usable
// as an earlier agent left it.
type Answer bool

// Mounted is the result of MountVolumes.
type Mounted struct {
	RefreshAt time.Time // when to repeat it; zero for never
}

// Pulled is the result of PullImage and ReuseImage: the runtime's IDs, by the names that the spec has for the container's
// image and for those of its volumes. It is empty if there was nothing to reuse.
type Pulled map[string]string

// DiskVolumes is the result of ListVolumes.
type DiskVolumes []DiskVolume

func (Answer) isResult()      {}
func (Pulled) isResult()      {}
func (Mounted) isResult()     {}
func (DiskVolumes) isResult() {}

// resultOf is zero for a step that has not succeeded.
func resultOf[R Result](done *Success) (result R) {
	if done != nil {
		result, _ = done.Result.(R)
	}
	return result
}

// Yes reports whether the step succeeded with a positive Answer. It takes nil.
func (s *Success) Yes() bool { return bool(resultOf[Answer](s)) }

// Failure is a step that did not do its work.
type Failure struct {
	Attempt
	podspec.Problem
	Count     int // in a row, for the same cause
	First, At time.Time
	// Spread, from 0 up to 1, sets the retry apart from those of other pods.
	Spread float64
}

// Changes is a logical clock for the things that a pod depends on. Unlike the time, it cannot be set back.
type Changes struct {
	Tick   int
	Latest map[podspec.Dependency]int
}

// Add notes a change.
func (c *Changes) Add(dependency podspec.Dependency) {
	if c.Latest == nil {
		c.Latest = map[podspec.Dependency]int{}
	}
	c.Tick++
	c.Latest[dependency] = c.Tick
}

// since reports whether the thing has changed in a way that the attempt may not have seen.
func (c *Changes) since(attempt *Attempt, dependency podspec.Dependency) bool {
	return c.Latest[dependency] > attempt.Tick
}

// Begin notes that a step is under way.
func (o *Observed) Begin(step Step, now time.Time) *Attempt {
	if o.Steps[step.Key] == nil {
		o.Steps[step.Key] = &Progress{}
	}
	attempt := &Attempt{Step: step, Began: now, Tick: o.Changes.Tick}
	o.Steps[step.Key].Running = attempt
	return attempt
}

// Succeed ends the step under way.
func (o *Observed) Succeed(key Key, result Result, now time.Time) {
	progress := o.Steps[key]
	*progress = Progress{Done: &Success{Attempt: *progress.Running, At: now, Result: result}}
	switch key.Kind {
	case MountVolumes:
		o.Changes.Add(podspec.Dependency{Kind: podspec.OnVolume, Name: key.Volume})
	case StartContainer:
		o.Changes.Add(podspec.Dependency{Kind: podspec.OnContainer, Name: key.Container})
	default:
	}
}

// Interrupt ends the step under way, which was cancelled, without an outcome.
func (o *Observed) Interrupt(key Key) { o.Steps[key].Running = nil }

// Fail ends the step under way. Its back-off goes on from the previous failure's, unless that had another cause
// which has since been mended.
func (o *Observed) Fail(key Key, problem podspec.Problem, now time.Time, spread float64) *Failure {
	progress := o.Steps[key]
	failure := &Failure{Attempt: *progress.Running, Problem: problem, Count: 1, First: now, At: now, Spread: spread}
	if earlier := progress.Failed; earlier != nil && earlier.Same(failure.Step) {
		mended := earlier.Awaits != problem.Awaits && o.Changes.since(&earlier.Attempt, earlier.Awaits)
		if !mended {
			failure.Count, failure.First = earlier.Count+1, earlier.First
		}
	}
	progress.Running, progress.Failed = nil, failure
	return failure
}

func (p *planner) progress(key Key) Progress {
	if progress := p.seen.Steps[key]; progress != nil {
		return *progress
	}
	return Progress{}
}

func (p *planner) done(kind Kind) bool { return p.progress(Key{Kind: kind}).Done != nil }

// begun reports whether a step with that key is under way, or has had an outcome.
func (p *planner) begun(key Key) bool { return p.progress(key) != Progress{} }

// success and failure return the latest outcome, if that was of an attempt at the same thing.
func (p *planner) success(step Step) *Success {
	if done := p.progress(step.Key).Done; done != nil && done.Same(step) {
		return done
	}
	return nil
}

func (p *planner) failure(step Step) *Failure {
	if failed := p.progress(step.Key).Failed; failed != nil && failed.Same(step) {
		return failed
	}
	return nil
}

// underWay reports whether any step of these kinds is running.
func (p *planner) underWay(kinds ...Kind) bool {
	for key, progress := range p.seen.Steps {
		if progress.Running != nil && slices.Contains(kinds, key.Kind) {
			return true
		}
	}
	return false
}
