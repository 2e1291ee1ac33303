package inventory

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/hardware/placement"
)

// These return a new Pod, and change nothing that the old one has.

func (p Pod) some(test func(Container) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(p)), test)
}

func (p Pod) has(name v1.ResourceName) bool {
	return p.some(func(c Container) bool { return len(c.Devices[name]) > 0 })
}

func (p Pod) hasUnhealthy(name v1.ResourceName, o offer) bool {
	unhealthy := func(d placement.Device) bool { return o.health(d.ID) != v1.ResourceHealthStatusHealthy }
	return p.some(func(c Container) bool { return slices.ContainsFunc(c.Devices[name], unhealthy) })
}

func (p Pod) with(grants map[string]placement.Grant) Pod {
	pod := Pod{}
	maps.Copy(pod, p)
	for name, grant := range grants {
		c := pod[name]
		c.CPUs, c.Memory = c.CPUs.Union(grant.CPUs), slices.Concat(c.Memory, grant.Memory)
		for resource, devices := range grant.Devices {
			c.Devices = with(c.Devices, resource, devices)
		}
		pod[name] = c
	}
	return pod
}

func (p Pod) edited(edit func(*Container)) Pod {
	pod := Pod{}
	for name, c := range p {
		if edit(&c); c.CPUs.Size()+len(c.Memory)+len(c.Devices) > 0 {
			pod[name] = c
		}
	}
	return pod
}

func (p Pod) without(name v1.ResourceName) Pod {
	return p.edited(func(c *Container) { c.Devices, c.Answers = without(c.Devices, name), without(c.Answers, string(name)) })
}

// suiting drops each kind of thing of which some container has more or less than it needs. That happens when a
// manifest which pins its UID has been edited.
func (p Pod) suiting(demands []placement.Demand) (kept Pod, lost bool) {
	needs := map[string]placement.Demand{}
	for name := range p {
		needs[name] = placement.Demand{}
	}
	for _, demand := range demands {
		needs[demand.Container] = demand
	}
	kept = p
	for name, need := range needs {
		held := p[name]
		if held.CPUs.Size() != need.CPUs && kept.some(hasCPUs) {
			kept, lost = kept.edited(func(c *Container) { c.CPUs = cpuset.New() }), true
		}
		if hasMemory(held) != (len(need.Memory) > 0) && kept.some(hasMemory) {
			kept, lost = kept.edited(func(c *Container) { c.Memory = nil }), true
		}
		for _, resource := range slices.AppendSeq(slices.Collect(maps.Keys(held.Devices)), maps.Keys(need.Devices)) {
			if len(held.Devices[resource]) != need.Devices[resource] && kept.has(resource) {
				kept, lost = kept.without(resource), true
			}
		}
	}
	return kept, lost
}

func hasCPUs(c Container) bool   { return !c.CPUs.IsEmpty() }
func hasMemory(c Container) bool { return len(c.Memory) > 0 }

// lacking leaves out of the demands each kind of thing that the pod has.
func lacking(demands []placement.Demand, pod Pod) (rest []placement.Demand) {
	for _, demand := range demands {
		if pod.some(hasCPUs) {
			demand.CPUs = 0
		}
		if pod.some(hasMemory) {
			demand.Memory = nil
		}
		demand.Devices = maps.Clone(demand.Devices)
		maps.DeleteFunc(demand.Devices, func(name v1.ResourceName, _ int) bool { return pod.has(name) })
		if !demand.IsEmpty() {
			rest = append(rest, demand)
		}
	}
	return rest
}
