package plan

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/podspec"
)

// Allocation is what the node has promised a pod. It is never changed: a resize makes a new one.
type Allocation struct {
	Generation int64                              `json:"generation,omitempty"` // of the spec that asked for it
	Containers map[string]v1.ResourceRequirements `json:"containers,omitempty"`
	Pod        *v1.ResourceRequirements           `json:"pod,omitempty"`
	Claim      admit.Claim                        `json:"claim"`
	UserIDs    *podspec.IDRange                   `json:"userIDs,omitempty"`
}

// Allocate describes what the pod's spec asks for.
func Allocate(pod *v1.Pod, userIDs *podspec.IDRange) *Allocation {
	a := &Allocation{Generation: pod.Generation, Pod: pod.Spec.Resources, Claim: admit.ClaimOf(pod), UserIDs: userIDs}
	for c := range podspec.Containers(pod) {
		if len(c.Resources.Requests)+len(c.Resources.Limits) > 0 {
			if a.Containers == nil {
				a.Containers = map[string]v1.ResourceRequirements{}
			}
			a.Containers[c.Name] = v1.ResourceRequirements{Requests: c.Resources.Requests, Limits: c.Resources.Limits}
		}
	}
	return a
}

// Matches reports whether the spec asks for exactly this allocation.
func (a *Allocation) Matches(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if !sameResources(a.Containers[c.Name], c.Resources) {
			return false
		}
	}
	if a.Pod == nil || pod.Spec.Resources == nil {
		return a.Pod == pod.Spec.Resources
	}
	return sameResources(*a.Pod, *pod.Spec.Resources)
}

// Apply returns the pod with the allocated resources. A nil allocation changes nothing.
func (a *Allocation) Apply(pod *v1.Pod) *v1.Pod {
	if a == nil || a.Matches(pod) {
		return pod
	}
	allocated := *pod
	allocated.Spec.Resources = a.Pod
	allocated.Spec.InitContainers = slices.Clone(pod.Spec.InitContainers)
	allocated.Spec.Containers = slices.Clone(pod.Spec.Containers)
	for c, role := range podspec.Containers(&allocated) {
		if role != podspec.Ephemeral {
			c.Resources.Requests, c.Resources.Limits = a.Containers[c.Name].Requests, a.Containers[c.Name].Limits
		}
	}
	return &allocated
}

func sameResources(a, b v1.ResourceRequirements) bool {
	return maps.EqualFunc(a.Requests, b.Requests, resource.Quantity.Equal) &&
		maps.EqualFunc(a.Limits, b.Limits, resource.Quantity.Equal)
}

// AsReported returns the pod with the resources that its status shows to be in force, if a resize may be unfinished.
func AsReported(pod *v1.Pod) *v1.Pod {
	if !AwaitsResize(pod) && !podspec.HasCondition(pod, v1.PodResizeInProgress) {
		return pod
	}
	pod = pod.DeepCopy()
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if c, _ := podspec.Container(pod, status.Name); c != nil && status.Resources != nil {
			c.Resources.Requests, c.Resources.Limits = status.Resources.Requests, status.Resources.Limits
		}
	}
	if own, shown := pod.Spec.Resources, pod.Status.Resources; own != nil && shown != nil {
		takeAmounts(own.Requests, shown.Requests)
		takeAmounts(own.Limits, shown.Limits)
	}
	return pod
}

// AwaitsResize reports whether, by its status, the pod's spec may ask for something that no agent has granted.
func AwaitsResize(pod *v1.Pod) bool {
	return podspec.HasCondition(pod, v1.PodResizePending) || pod.Status.ObservedGeneration != pod.Generation
}

// takeAmounts adds no resource: a pod's status also shows those that it only sums up from its containers.
func takeAmounts(own, shown v1.ResourceList) {
	for name, amount := range shown {
		if _, set := own[name]; set {
			own[name] = amount
		}
	}
}
