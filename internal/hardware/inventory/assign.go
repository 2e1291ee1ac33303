package inventory

import (
	"errors"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

// The stages that give a pod its devices, CPUs and memory. Each kind of thing is held whole or not at all.

// adopt takes a pod that is in use as it is. Only CPUs can be added to one, as when the static policy has been
// turned on. If there are none to be had, it stays on the shared ones.
func (inv *Inventory) adopt(r *request) (Call, error) {
	h := inv.holders[r.uid]
	if h.allocated {
		return nil, nil
	}
	var cpus []placement.Demand
	for _, demand := range lacking(r.demands, h.containers) {
		h.untraced = slices.Concat(h.untraced, slices.Sorted(maps.Keys(demand.Devices)))
		if demand.CPUs > 0 {
			cpus = append(cpus, placement.Demand{Container: demand.Container, Role: demand.Role, CPUs: demand.CPUs})
		}
	}
	h.allocated = true
	inv.holders[r.uid] = h
	if len(cpus) == 0 {
		return nil, nil
	}
	grants, _, err := inv.machine.Place(placement.Request{Demands: cpus, Free: inv.stock(nil, everyone)})
	if err != nil {
		inv.news.Unpinned = append(inv.news.Unpinned, Unpinned{podspec.FullName(r.Pod), err})
	} else {
		inv.setContainers(r.uid, h.containers.with(grants))
	}
	return nil, nil
}

// review is for a pod of which nothing runs. It keeps what still suits it. Unless its plugins have answered in this
// run they are asked again, since a reboot undoes what they set up.
func (inv *Inventory) review(r *request) (Call, error) {
	h := inv.holders[r.uid]
	for _, demand := range r.demands {
		maps.DeleteFunc(demand.Devices, func(name v1.ResourceName, _ int) bool {
			return !h.containers.has(name) && !inv.isDevice(name, r.Node.Allocatable)
		})
	}
	kept, lost := h.containers.suiting(r.demands)
	if h.allocated && !lost && len(lacking(r.demands, kept)) == 0 {
		r.demands = nil
	} else {
		h.allocated = false
	}
	for _, name := range resourcesOf(r.demands) {
		if o := inv.offers[name]; o.connected() && kept.hasUnhealthy(name, o) {
			kept, lost = kept.without(name), true
		}
	}
	freed := lost || len(h.untraced) > 0
	h.untraced, h.reviewed = nil, true
	if inv.holders[r.uid] = h; freed {
		inv.setContainers(r.uid, kept)
		inv.callQueue()
	}
	return nil, nil
}

// place picks what the pod lacks, in one step with the plugins' last answer, so that nothing can come between.
func (inv *Inventory) place(r *request) (Call, error) {
	for _, name := range resourcesOf(r.demands) {
		if !inv.offers[name].connected() {
			return nil, awaitPlugin(name)
		}
	}
	held := inv.holders[r.uid].containers
	wanted := placement.Request{Demands: lacking(r.demands, held), Installed: inv.Installed(), Preferences: r.preferences}
	if len(wanted.Demands) == 0 {
		return nil, nil
	}
	for _, name := range resourcesOf(wanted.Demands) {
		if err := inv.checkTraced(r, name); err != nil {
			return nil, err
		}
		if inv.offers[name].plugin().Prefers {
			wanted.Prefers = append(wanted.Prefers, name)
		}
	}
	wanted.Free = inv.stock(wanted.Installed, everyone)
	switch grants, question, err := inv.machine.Place(wanted); {
	case err != nil:
		return nil, inv.refuse(r, wanted, err)
	case question == nil:
		inv.setContainers(r.uid, held.with(grants))
		return nil, nil
	case !inv.IsOver(Wait{resource: question.Resource}):
		return Wait{resource: question.Resource}, nil // asked together, a plugin would name the same devices to both
	default:
		return Prefer{inv.offers[question.Resource].plugin().Plugin, *question}, nil
	}
}

// refuse is final only if the pod would not fit even after those that may be leaving have left.
func (inv *Inventory) refuse(r *request, wanted placement.Request, err error) error {
	wanted.Free, wanted.Prefers = inv.stock(wanted.Installed, func(h holder) bool { return !h.ending && !h.inherited }), nil
	if _, _, still := inv.machine.Place(wanted); still == nil {
		return podspec.Awaiting(inv.queue(r.uid), podspec.HardwareHeld, "pods that are stopping, or are not yet accounted for, still hold what it needs: %v", err)
	}
	problem := podspec.ProblemOf(err, "")
	problem.Awaits, problem.Final = inv.queue(r.uid), true // a pod that cannot be rejected does wait
	return problem
}

// checkTraced gives out no device of a resource while any of them could be in use unrecorded.
func (inv *Inventory) checkTraced(r *request, name v1.ResourceName) error {
	for _, uid := range slices.Sorted(maps.Keys(inv.holders)) {
		if slices.Contains(inv.holders[uid].untraced, name) {
			return podspec.Awaiting(inv.queue(r.uid), podspec.DeviceRecordLost,
				"no record says which %s the pod with UID %s has, so none is given out until that pod is deleted", name, uid)
		}
	}
	return nil
}

func (r *request) preferred(call Prefer, answer Answer) error {
	r.preferences = appended(r.preferences, placement.Preference{Question: call.Question, IDs: answer.Preferred})
	return pluginProblem(call.Resource, answer)
}

// allocate asks the plugins about one container at a time, and enters their answers together.
func (inv *Inventory) allocate(r *request) (Call, error) {
	h := inv.holders[r.uid]
	for _, demand := range r.demands {
		for _, name := range slices.Sorted(maps.Keys(demand.Devices)) {
			if _, answered := r.allocations[demand.Container].Answers[string(name)]; answered {
				continue
			}
			if !inv.offers[name].connected() {
				return nil, awaitPlugin(name)
			}
			return Allocate{inv.offers[name].plugin().Plugin, name, demand.Container, placement.IDs(h.containers[demand.Container].Devices[name])}, nil
		}
	}
	h.allocated = true
	if inv.holders[r.uid] = h; len(r.allocations) > 0 {
		containers := maps.Clone(h.containers)
		for name, answered := range r.allocations {
			containers[name] = Container{containers[name].Grant, answered.Answers}
		}
		inv.setContainers(r.uid, containers)
	}
	return nil, nil
}

func (r *request) allocated(call Allocate, answer Answer) error {
	answers := with(r.allocations[call.Container].Answers, string(call.Resource), answer.Allocation)
	r.allocations = with(r.allocations, call.Container, Container{Answers: answers})
	return pluginProblem(call.Resource, answer)
}

// pluginProblem tells a plugin's refusal, which rejects a new pod, from its absence.
func pluginProblem(name v1.ResourceName, answer Answer) error {
	if answer.Err == nil {
		return nil
	}
	problem := PluginFailure(name, answer.Err)
	if problem.Cause == podspec.DevicePluginRefused {
		problem.Reason, problem.Final = placement.ReasonShort, true
	}
	return problem
}

// PluginFailure describes a call to a device plugin that has failed.
func PluginFailure(name v1.ResourceName, err error) *podspec.Problem {
	cause := podspec.DevicePluginSilent
	if _, refused := errors.AsType[RefusedError](err); refused {
		cause = podspec.DevicePluginRefused
	}
	return podspec.Awaiting(onPlugin(name), cause, "%v", err)
}

func resourcesOf(demands []placement.Demand) (names []v1.ResourceName) {
	for _, demand := range demands {
		names = slices.AppendSeq(names, maps.Keys(demand.Devices))
	}
	slices.Sort(names)
	return slices.Compact(names)
}
