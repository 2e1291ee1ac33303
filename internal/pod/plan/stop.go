package plan

import (
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// end takes the pod through its stages off the node.
func (p *planner) end(why Why) {
	p.Stage, p.Memory.EndWhy = Ending, why
	p.setEndBy()
	p.prepareComeback()
	all := func(string) bool { return true }
	if !p.stopInstances(all, why) {
		p.keepServing()
		return
	}
	if p.underWay(RunSandbox) || !p.stopSandboxes(all, why) {
		return
	}

	released := p.releaseHardware(why)
	p.Unmounted = p.unmountVolumes(why)
	removed := p.undo(RemoveCgroup, why, SetCgroup)
	if released {
		p.Stage = Released
	}
	if !released || !p.Unmounted || !removed {
		return
	}

	p.Stage = Cleared
	switch runtime := p.seen.Runtime; {
	case !p.seen.Withdrawn:
		if p.Pod.DeletionTimestamp != nil && len(p.Pod.Finalizers) > 0 {
			p.wait(Wait{Cause: WaitFinalizer, Since: p.Memory.EndBy.Add(-p.Memory.EndGrace), Problem: podspec.Problem{
				Message: fmt.Sprintf("the pod has left the node, but finalizers %v keep it in the API", p.Pod.Finalizers),
			}})
		}
	case len(runtime.Sandboxes)+len(runtime.Instances) == 0 && p.undo(RemoveFiles, why, Store, PullImage, PullAhead, FindImage, ReuseImage):
		p.Stage = Gone
	}
}

// setEndBy begins the grace period, or shortens it.
func (p *planner) setEndBy() {
	memory, grace := &p.Memory, p.endGrace()
	if begun := !memory.EndBy.IsZero(); begun && grace >= memory.EndGrace {
		return
	}
	memory.EndGrace = grace
	if by := p.now.Add(grace); memory.EndBy.IsZero() || by.Before(memory.EndBy) {
		memory.EndBy = by
	}
}

// undo asks for a step once those that it would race have ended, and reports whether it is done.
func (p *planner) undo(kind Kind, why Why, after ...Kind) bool {
	if !p.done(kind) && !p.underWay(after...) {
		p.want(Step{Key: Key{Kind: kind}, Why: why})
	}
	return p.done(kind)
}

// keepServing keeps readiness and volumes true during the grace period, which can be long.
func (p *planner) keepServing() {
	for c := range p.each() {
		p.watchReadiness(c)
	}
	// A call that was given up on can add an instance even after the volumes have gone. They must stay gone.
	if !p.seen.Withdrawn && !p.begun(Key{Kind: ListVolumes}) {
		p.refreshVolumes()
	}
}

func (p *planner) podGrace() time.Duration {
	if grace := p.Pod.Spec.TerminationGracePeriodSeconds; grace != nil {
		return seconds(*grace)
	}
	return seconds(int32(v1.DefaultTerminationGracePeriodSeconds))
}

// verdicts are the one that gives the reason, and the latest, which may be in more of a hurry. Either may be nil.
func (p *planner) verdicts() []*podspec.Verdict {
	return []*podspec.Verdict{p.Memory.Record.Verdict, p.seen.Grant.Verdict}
}

// leastNotice is what even a forced deletion, or a node that is out of a resource, spares for a preStop hook.
// The signal follows, as always.
const leastNotice = time.Second

func (p *planner) endGrace() time.Duration {
	grace := p.podGrace()
	if deletion := p.Pod.DeletionGracePeriodSeconds; deletion != nil {
		grace = seconds(*deletion)
	}
	for _, verdict := range p.verdicts() {
		if verdict != nil && verdict.Grace != nil {
			grace = min(grace, seconds(*verdict.Grace))
		}
	}
	if p.wasToldToGo() {
		return max(grace, leastNotice)
	}
	return grace
}

// wasToldToGo is false for a pod that ends by its own spec: it has finished, or met its deadline.
func (p *planner) wasToldToGo() bool {
	return p.Pod.DeletionTimestamp != nil || p.seen.Withdrawn || p.seen.Grant.Verdict != nil
}

// stopBy returns when the instance is killed, counting its grace period from the first call.
func (p *planner) stopBy(instance *Instance, grace time.Duration) time.Time {
	by, stopping := p.Memory.StopBy[instance.ID]
	if end := p.Memory.EndBy; !end.IsZero() && (!stopping || end.Before(by)) {
		return end
	}
	if !stopping {
		by = p.now.Add(grace)
		p.Memory.StopBy = p.withDeadline(p.Memory.StopBy, instance, by)
	}
	return by
}

// withDeadline copies the deadlines of the instances that still exist, and sets one.
func (p *planner) withDeadline(old map[string]time.Time, instance *Instance, by time.Time) map[string]time.Time {
	deadlines := map[string]time.Time{}
	maps.Copy(deadlines, old)
	maps.DeleteFunc(deadlines, func(id string, _ time.Time) bool { return p.seen.Runtime.Instance(id) == nil })
	deadlines[instance.ID] = by
	return deadlines
}

// stopInstances stops all instances in the chosen sandboxes, and reports whether that is done.
// Sidecars go after the main containers, in reverse order, unless the grace period runs out first.
func (p *planner) stopInstances(chosen func(sandboxID string) bool, why Why) bool {
	var live []*Instance
	pending := false
	for i := range p.seen.Runtime.Instances {
		switch instance := &p.seen.Runtime.Instances[i]; {
		case !chosen(instance.SandboxID):
		case instance.Live():
			live = append(live, instance)
		case instance.State == Created:
			pending = true // it may be starting: see removeSpent
		}
	}
	for key, progress := range p.seen.Steps {
		if creating := progress.Running; key.Kind == CreateContainer && creating != nil {
			pending = pending || chosen(argsOf[CreateArgs](creating.Step).SandboxID)
		}
	}
	for _, instance := range live {
		needed := slices.ContainsFunc(live, func(other *Instance) bool { return p.serves(instance.Name, other.Name) })
		p.stop(instance, why, p.stopBy(instance, p.podGrace()), !needed)
	}
	return len(live) == 0 && !pending
}

// serves reports whether the first container is a sidecar that should outlast the second. It does not wait for an
// init or a debug container, which would use up its grace period by ignoring the signal.
func (p *planner) serves(sidecar, other string) bool {
	i := slices.IndexFunc(p.containers, func(c container) bool { return c.Name == sidecar && c.role == podspec.Sidecar })
	return i >= 0 && slices.ContainsFunc(p.containers[i+1:], func(c container) bool { return c.Name == other && c.isLongRunning() })
}

// stop runs the preStop hook and then, in its turn, signals the instance. Both spend the same grace period.
func (p *planner) stop(instance *Instance, why Why, by time.Time, itsTurn bool) {
	why.Stops = instance.Name
	hook := Key{Kind: PreStop, Container: instance.Name, ID: instance.ID}
	signal := Key{Kind: StopContainer, Container: instance.Name, ID: instance.ID}
	if p.seen.RuntimeError != "" && !p.begun(signal) && p.owesPreStop(instance, hook) {
		p.Memory.PutOff = p.withDeadline(p.Memory.PutOff, instance, p.now.Add(p.wholeGrace()))
	}
	if later := p.Memory.PutOff[instance.ID]; later.After(by) {
		by = later
	}
	switch mayDelay := p.now.Before(by) && !p.begun(signal); {
	case mayDelay && p.owesPreStop(instance, hook):
		p.want(Step{Key: hook, Why: why})
		p.wakeAt(by)
	case mayDelay && !itsTurn:
		p.wait(Wait{Cause: WaitStopOrder, Container: instance.Name, Until: by})
	default:
		if p.progress(hook).Running != nil { // a hook that overruns has until the kill, like its container
			p.want(Step{Key: hook, Why: why})
		}
		p.want(Step{Key: signal, Args: StopArgs{KillAt: by, Afresh: p.graceAfresh(signal)}, Why: why})
	}
}

// graceAfresh is a whole grace period for an instance whose signal has had to wait for the runtime, and else zero.
func (p *planner) graceAfresh(signal Key) time.Duration {
	failed := p.progress(signal).Failed
	missed := failed != nil && failed.Cause == podspec.RuntimeUnavailable || p.seen.RuntimeError != "" && !p.begun(signal)
	if !slices.Contains(p.Memory.Unsignalled, signal.ID) {
		if !missed {
			return 0
		}
		gone := func(id string) bool { return p.seen.Runtime.Instance(id) == nil }
		p.Memory.Unsignalled = append(slices.DeleteFunc(slices.Clone(p.Memory.Unsignalled), gone), signal.ID)
	}
	return p.wholeGrace()
}

func (p *planner) wholeGrace() time.Duration {
	if p.Stage != Alive {
		return p.Memory.EndGrace
	}
	return p.podGrace()
}

// ReasonFailedPreStop is that of a hook which fails, or outlasts the grace period.
const ReasonFailedPreStop = "FailedPreStopHook"

// tellOfCutHooks warns of each preStop hook that was still at work when its container was signalled, and that this plan
// gives up on. One that ends first has its own outcome, and a sleep has no work to lose.
func (p *planner) tellOfCutHooks() {
	p.Memory.Overrunning = nil
	for _, step := range p.Steps {
		signal := Key{Kind: StopContainer, Container: step.Container, ID: step.ID}
		if step.Kind == PreStop && p.wants(signal) && p.container(step.Container).Lifecycle.PreStop.Sleep == nil {
			p.Memory.Overrunning = append(p.Memory.Overrunning, step.Key)
		}
	}
	for _, hook := range p.seen.Memory.Overrunning {
		if p.progress(hook).Running != nil && !p.wants(hook) {
			p.Events = append(p.Events, Event{
				Container: hook.Container, Type: v1.EventTypeWarning, Reason: ReasonFailedPreStop,
				Message: "PreStopHook did not finish within the grace period",
			})
		}
	}
}

func (p *planner) wants(key Key) bool {
	return slices.ContainsFunc(p.Steps, func(step Step) bool { return step.Key == key })
}

func (p *planner) owesPreStop(instance *Instance, key Key) bool {
	c, hook := p.container(instance.Name), p.progress(key)
	if c == nil || c.Lifecycle == nil || c.Lifecycle.PreStop == nil {
		return false
	}
	hasOutcome := hook.Done != nil || hook.Failed != nil && hook.Failed.Cause != podspec.RuntimeUnavailable
	return instance.State == Running && !hasOutcome
}
