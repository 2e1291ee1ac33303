package plan

import (
	"cmp"
	"slices"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

// ReasonFailedMount is the reason of a volume that cannot be set up.
const ReasonFailedMount = "FailedMount"

// VolumePhase says whether a volume can be used.
type VolumePhase uint8

// The phases.
const (
	VolumeReady   VolumePhase = iota
	VolumeWaiting             // nothing is wrong so far
	VolumeFailed              // it is tried again, unless the Problem is final
)

// VolumeState is how far a volume is.
type VolumeState struct {
	Phase VolumePhase
	// Problem is what it waits for, or why it failed.
	Problem        podspec.Problem
	Since, RetryAt time.Time
}

// volume is a volume of the spec that some container uses. Each has its own steps, so none waits for another.
type volume struct {
	podspec.UsedVolume
	VolumeState
	// ofPod means that the pod needs it to start. One that only an ephemeral container uses holds back no other.
	ofPod    bool
	acquired bool
	mount    Progress
	// missed is a start that found the volume no longer whole, if it has not been set up since.
	missed *Failure
}

func (v *volume) key(kind Kind) Key { return Key{Kind: kind, Volume: v.Name} }

func (p *planner) deriveVolumes() {
	for used := range podspec.UsedVolumes(p.Pod) {
		v := volume{UsedVolume: used, ofPod: !used.OnlyEphemeral}
		acquire := p.progress(v.key(AcquireVolumes))
		v.acquired = acquire.Done != nil || !v.Class.HasSource()
		v.mount, v.missed = p.progress(v.key(MountVolumes)), p.missedBy(v.Name)
		wasSetUp := v.mount.Done != nil || acquire.Done.Yes()
		switch staging := p.seen.Staging[v.Name]; {
		case wasSetUp && v.missed == nil:
		case !v.acquired:
			v.VolumeState = stateAfter(acquire.Failed)
		case staging.Phase != VolumeReady:
			v.VolumeState = staging
			v.Problem.Reason = cmp.Or(v.Problem.Reason, ReasonFailedMount)
		default:
			v.VolumeState = stateAfter(v.mount.Failed)
		}
		p.volumes = append(p.volumes, v)
	}
}

func stateAfter(failed *Failure) VolumeState {
	if failed == nil {
		return VolumeState{Phase: VolumeWaiting}
	}
	return VolumeState{Phase: VolumeFailed, Problem: failed.Problem, Since: failed.First}
}

// missedBy returns the most repeated failure that awaits the volume, or nil.
func (p *planner) missedBy(volume string) (missed *Failure) {
	awaited := podspec.Dependency{Kind: podspec.OnVolume, Name: volume}
	for _, progress := range p.seen.Steps {
		failed := progress.Failed
		if failed == nil || failed.Awaits != awaited || p.seen.Changes.since(&failed.Attempt, awaited) {
			continue
		}
		if missed == nil || failed.Count > missed.Count {
			missed = failed
		}
	}
	return missed
}

// setUpVolumes takes each volume that is not ready one step on.
func (p *planner) setUpVolumes() {
	for i := range p.volumes {
		switch v := &p.volumes[i]; {
		case v.Phase == VolumeReady:
		case !v.acquired:
			p.want(Step{Key: v.key(AcquireVolumes), Why: because(NeedsVolumeSource)})
		case p.awaitsStaging(v):
		case v.missed != nil:
			p.mountAgain(v)
		default:
			p.want(Step{Key: v.key(MountVolumes), Why: because(NeedsVolume)})
		}
	}
}

// stagingPatience is how long a volume may take to be attached and staged before that is worth a warning.
const stagingPatience = 20 * time.Second

func (p *planner) awaitsStaging(v *volume) bool {
	staging := p.seen.Staging[v.Name]
	if staging.Phase == VolumeReady {
		return false
	}
	wait := Wait{Cause: WaitVolume, Volume: v.Name, Problem: staging.Problem, Since: staging.Since, Until: staging.RetryAt}
	if staging.Phase == VolumeWaiting && p.within(staging.Since, stagingPatience) {
		wait.Problem.Reason = ""
		p.wakeAt(staging.Since.Add(stagingPatience))
	} else {
		wait.Problem.Reason = cmp.Or(wait.Problem.Reason, ReasonFailedMount)
	}
	p.wait(wait)
	return true
}

// mountAgain backs off from a volume that keeps vanishing.
func (p *planner) mountAgain(v *volume) {
	delay := retry.Delay(v.missed.Count, pause, 30*time.Second)
	if done := v.mount.Done; done != nil && p.within(done.At, delay) {
		p.wakeAt(done.At.Add(delay))
		return
	}
	p.want(Step{Key: v.key(MountVolumes), Why: because(VolumeVanished)})
}

// volumesAllowSandbox lets files be written while the sandbox is made, once their API objects are in hand.
func (p *planner) volumesAllowSandbox() bool {
	return !slices.ContainsFunc(p.volumes, func(v volume) bool {
		enough := v.Phase == VolumeReady || v.acquired && v.Class.IsOwn()
		return v.ofPod && !enough
	})
}

// needs reports whether the container's start depends on the volume. The first start in a sandbox depends on all.
func (p *planner) needs(c *container, v *volume) bool {
	return podspec.Uses(c.Container, v.Name) || v.ofPod && !p.anyContainer((*container).isCurrent)
}

func (p *planner) volumesAllowStart(c *container) bool {
	for i := range p.volumes {
		v := &p.volumes[i]
		if v.Phase != VolumeReady && p.needs(c, v) {
			return false
		}
		neverRefreshed := v.mount.Done == nil && v.mount.Failed == nil
		if refreshing := v.mount.Running != nil || neverRefreshed; refreshing && v.refreshCouldBreak(c) {
			return false
		}
	}
	return true
}

func (p *planner) volumesAreWell(c *container) bool {
	return !slices.ContainsFunc(p.volumes, func(v volume) bool { return v.Phase == VolumeFailed && p.needs(c, &v) })
}

// refreshCouldBreak reports whether the container mounts a part of the volume that a refresh replaces. The runtime cannot
// mount a file that has been deleted, so such a start and a refresh exclude each other, and the start goes first.
func (v *volume) refreshCouldBreak(c *container) bool {
	return v.Class == podspec.ProjectedVolume && podspec.UsesSubPath(c.Container, v.Name)
}

// refreshVolumes brings up to date the volumes that are ready. Call it once the starts are planned.
func (p *planner) refreshVolumes() {
	for i := range p.volumes {
		v := &p.volumes[i]
		if v.Phase != VolumeReady || p.startIsUsing(v) || p.awaitsStaging(v) {
			continue
		}
		step := Step{Key: v.key(MountVolumes), Why: because(VolumeSourceChanged)}
		switch refreshAt := resultOf[Mounted](v.mount.Done).RefreshAt; {
		case v.mount.Done == nil:
			step.Why = because(NeedsVolume)
			p.want(step)
		case v.mount.Running != nil, v.mount.Failed != nil:
			if !p.backsOff(step) { // it has news, so it need not pause
				p.add(step)
			}
		case p.sourceChanged(v):
			p.followSource(step, v.mount.Done)
		case refreshAt.IsZero() || p.now.Before(refreshAt):
			p.wakeAt(refreshAt)
		default:
			step.Why = because(VolumeRenewalDue)
			p.want(step)
		}
	}
}

// RefreshArgs is for a MountVolumes that follows a change to the volume's source.
type RefreshArgs struct{ Streak int } // of such refreshes in quick succession, with this one

func (RefreshArgs) sameAs(Args) bool { return true }

// longestMerge is how far a volume lags behind a source that keeps changing.
const longestMerge = 3 * time.Second

// followSource writes a first change at once, and merges those that follow it closely.
func (p *planner) followSource(step Step, last *Success) {
	var gap time.Duration
	streak := argsOf[RefreshArgs](last.Step).Streak
	if streak > 0 {
		gap = retry.Delay(streak, pause, longestMerge)
	}
	if p.within(last.At, gap) {
		p.wakeAt(last.At.Add(gap))
		return
	}
	if !p.within(last.At, gap+pause) {
		streak = 0
	}
	step.Args = RefreshArgs{streak + 1}
	p.add(step)
}

func (p *planner) startIsUsing(v *volume) bool {
	uses := func(key Key) bool {
		if key.Kind != CreateContainer && key.Kind != StartContainer {
			return false
		}
		c := p.container(key.Container)
		return c != nil && v.refreshCouldBreak(c)
	}
	for key, progress := range p.seen.Steps {
		if progress.Running != nil && uses(key) {
			return true
		}
	}
	return slices.ContainsFunc(p.Steps, func(step Step) bool { return uses(step.Key) })
}

func (p *planner) sourceChanged(v *volume) bool {
	for dependency := range v.Dependencies() {
		if p.seen.Changes.since(&v.mount.Done.Attempt, dependency) {
			return true
		}
	}
	return false
}
