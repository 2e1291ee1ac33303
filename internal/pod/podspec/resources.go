package podspec

import (
	"maps"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
)

var computeResources = [...]v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory}

// Requests is what the pod needs of the node at its peak, overhead included.
func Requests(pod *v1.Pod) v1.ResourceList {
	return resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
}

// Limits is what bounds the pod as a whole, overhead included.
// CPU or memory is left out if any container may use it without bound.
func Limits(pod *v1.Pod) v1.ResourceList {
	limits := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	for c, role := range Containers(pod) {
		for _, name := range computeResources {
			if role != Ephemeral && !has(Resources(pod, c).Limits, name) {
				delete(limits, name)
			}
		}
	}
	return limits
}

// Resources is what the runtime enforces on a container: its own, with the pod's limits where it has none.
// The result may share maps with the pod.
func Resources(pod *v1.Pod, c *v1.Container) v1.ResourceRequirements {
	resources := v1.ResourceRequirements{Requests: c.Resources.Requests, Limits: c.Resources.Limits}
	if pod.Spec.Resources == nil {
		return resources
	}
	for _, name := range computeResources {
		if !has(resources.Limits, name) && has(pod.Spec.Resources.Limits, name) {
			limits := v1.ResourceList{}
			maps.Copy(limits, resources.Limits)
			limits[name] = pod.Spec.Resources.Limits[name]
			resources.Limits = limits
		}
	}
	return resources
}

// QOS is the pod's class: the server's, which never changes, or else the one that its resources imply.
func QOS(pod *v1.Pod) v1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	asks, guaranteed := false, true
	judge := func(r *v1.ResourceRequirements) {
		for _, name := range computeResources {
			asks = asks || has(r.Requests, name) || has(r.Limits, name)
			guaranteed = guaranteed && has(r.Limits, name) && r.Limits[name].Equal(r.Requests[name])
		}
	}
	if resourcehelper.IsPodLevelResourcesSet(pod) {
		judge(pod.Spec.Resources)
	} else {
		for c, role := range Containers(pod) {
			if role != Ephemeral {
				judge(&c.Resources)
			}
		}
	}
	switch {
	case !asks:
		return v1.PodQOSBestEffort
	case guaranteed:
		return v1.PodQOSGuaranteed
	}
	return v1.PodQOSBurstable
}

func has(list v1.ResourceList, name v1.ResourceName) bool {
	quantity := list[name]
	return quantity.Sign() > 0
}

// Envelope is what a pod's own cgroup is set to. A zero limit means none.
type Envelope struct {
	CPURequest    int64 // millicores
	CPULimit      int64 // millicores
	MemoryRequest int64
	MemoryLimit   int64
}

// EnvelopeOf sums the pod's containers, or takes its pod-level resources.
func EnvelopeOf(pod *v1.Pod) Envelope { return EnvelopeFor(Totals(pod)) }

// Totals has the pod's Requests and Limits.
func Totals(pod *v1.Pod) *v1.ResourceRequirements {
	return &v1.ResourceRequirements{Requests: Requests(pod), Limits: Limits(pod)}
}

// EnvelopeFor takes a pod's Totals.
func EnvelopeFor(totals *v1.ResourceRequirements) Envelope {
	cpuRequest, cpuLimit := totals.Requests[v1.ResourceCPU], totals.Limits[v1.ResourceCPU]
	memoryRequest, memoryLimit := totals.Requests[v1.ResourceMemory], totals.Limits[v1.ResourceMemory]
	return Envelope{
		CPURequest: cpuRequest.MilliValue(), CPULimit: cpuLimit.MilliValue(),
		MemoryRequest: memoryRequest.Value(), MemoryLimit: memoryLimit.Value(),
	}
}

// Around is the smallest envelope that holds both.
func (e Envelope) Around(other Envelope) Envelope {
	looser := func(a, b int64) int64 {
		if a == 0 || b == 0 {
			return 0
		}
		return max(a, b)
	}
	return Envelope{
		CPURequest: max(e.CPURequest, other.CPURequest), CPULimit: looser(e.CPULimit, other.CPULimit),
		MemoryRequest: max(e.MemoryRequest, other.MemoryRequest), MemoryLimit: looser(e.MemoryLimit, other.MemoryLimit),
	}
}
