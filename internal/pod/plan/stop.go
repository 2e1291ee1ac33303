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
func (p *planner) end(why string) {
	p.Stage, p.Memory.EndWhy = Ending, why
	if grace := p.endGrace(); p.Memory.EndBy.IsZero() || grace < p.Memory.EndGrace {
		p.Memory.EndGrace = grace
		if by := p.now.Add(grace); p.Memory.EndBy.IsZero() || by.Before(p.Memory.EndBy) {
			p.Memory.EndBy = by
		}
	}
	all := func(string) bool { return true }
	if !p.stopInstances(all, why) {
		p.keepServing()
		return
	}
	if p.underWay(RunSandbox) || !p.stopSandboxes(all, why) {
		return
	}
	undo := func(kind Kind, after ...Kind) bool {
		if !p.done(kind) && !p.underWay(after...) {
			p.want(Step{Key: Key{Kind: kind}, Why: why})
		}
		return p.done(kind)
	}
	released := undo(ReleaseHardware, AssignHardware)
	unmounted := undo(UnmountVolumes, AcquireVolumes, MountVolumes)
	removed := undo(RemoveCgroup, SetCgroup)
	if released {
		p.Stage = Released
	}
	if !released || !unmounted || !removed {
		return
	}
	p.Stage = Cleared
	switch runtime := p.seen.Runtime; {
	case !p.seen.Withdrawn:
		if p.Pod.DeletionTimestamp != nil && len(p.Pod.Finalizers) > 0 {
			p.wait(Wait{
				Cause: WaitFinalizer, Since: p.Memory.EndBy.Add(-p.Memory.EndGrace),
				Why: fmt.Sprintf("the pod has left the node, but finalizers %v keep it in the API", p.Pod.Finalizers),
			})
		}
	case len(runtime.Sandboxes)+len(runtime.Instances) == 0 && undo(RemoveFiles, Store, PullImage):
		p.Stage = Gone
	}
}

// keepServing keeps readiness and volumes true during the grace period, which can be long.
func (p *planner) keepServing() {
	for i := range p.containers {
		p.watchReadiness(&p.containers[i])
	}
	// A call that was given up on can add an instance even after the volumes have gone. They must stay gone.
	if p.done(MountVolumes) && !p.seen.Withdrawn && p.progress(Key{Kind: UnmountVolumes}) == (Progress{}) {
		p.mountVolumes()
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
	return grace
}

// stopBy returns when the instance is killed, counting its grace period from the first call.
func (p *planner) stopBy(instance *Instance, grace time.Duration) time.Time {
	by, stopping := p.Memory.StopBy[instance.ID]
	if end := p.Memory.EndBy; !end.IsZero() && (!stopping || end.Before(by)) {
		return end
	}
	if !stopping {
		by = p.now.Add(grace)
		deadlines := map[string]time.Time{instance.ID: by}
		maps.Copy(deadlines, p.Memory.StopBy)
		maps.DeleteFunc(deadlines, func(id string, _ time.Time) bool { return p.seen.Runtime.Instance(id) == nil })
		p.Memory.StopBy = deadlines
	}
	return by
}

// stopInstances stops all instances in the chosen sandboxes, and reports whether that is done.
// Sidecars go last, in reverse order, unless the grace period runs out first.
func (p *planner) stopInstances(chosen func(sandboxID string) bool, why string) bool {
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
		pending = pending || key.Kind == CreateContainer && progress.Running != nil && chosen(progress.Running.SandboxID)
	}
	for _, instance := range live {
		needed := slices.ContainsFunc(live, func(other *Instance) bool { return p.stopOrder(other) < p.stopOrder(instance) })
		p.stop(instance, fmt.Sprintf("Stopping container %s: %s", instance.Name, why), p.stopBy(instance, p.podGrace()), !needed)
	}
	return len(live) == 0 && !pending
}

func (p *planner) stopOrder(instance *Instance) int {
	i := slices.IndexFunc(p.containers, func(c container) bool { return c.Name == instance.Name })
	if i < 0 || p.containers[i].role != podspec.Sidecar {
		return 0
	}
	return len(p.containers) - i
}

// stop runs the preStop hook and then, in its turn, signals the instance. Both spend the same grace period.
func (p *planner) stop(instance *Instance, why string, by time.Time, itsTurn bool) {
	key := Key{Kind: PreStop, Container: instance.Name, ID: instance.ID}
	hook := p.progress(key)
	key.Kind = StopContainer
	if p.now.Before(by) && p.progress(key) == (Progress{}) {
		c, _ := podspec.Container(p.Pod, instance.Name)
		if c != nil && c.Lifecycle != nil && c.Lifecycle.PreStop != nil && instance.State == Running &&
			hook.Done == nil && hook.Failed == nil {
			p.want(Step{Key: Key{Kind: PreStop, Container: instance.Name, ID: instance.ID}, Why: why})
			p.wakeAt(by)
			return
		}
		if !itsTurn {
			p.wait(Wait{
				Cause: WaitStopOrder, Container: instance.Name, Until: by,
				Why: fmt.Sprintf("sidecar %s stops after the containers that started later", instance.Name),
			})
			return
		}
	}
	// A node that is out of a resource cannot spare even the least grace.
	urgent := slices.ContainsFunc(p.verdicts(), func(verdict *podspec.Verdict) bool {
		return verdict != nil && verdict.Reason == podspec.ReasonEvicted && verdict.Grace != nil && *verdict.Grace == 0
	})
	p.want(Step{Key: key, At: by, Kill: urgent, Why: why})
}
