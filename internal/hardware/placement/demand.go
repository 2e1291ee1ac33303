package placement

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"cleat/internal/pod/podspec"
)

// Demand is what one container needs for itself.
type Demand struct {
	Container string
	Role      podspec.Role
	CPUs      int
	Memory    Memory
	Devices   map[v1.ResourceName]int // every extended resource that no claim supplies
}

// IsEmpty reports whether there is nothing to place.
func (d Demand) IsEmpty() bool { return d.CPUs == 0 && len(d.Memory) == 0 && len(d.Devices) == 0 }

// Demands lists, in the order in which they start, the containers that need anything.
func (p Policy) Demands(pod *v1.Pod) (demands []Demand) {
	pinned := (p.StaticCPU || p.StaticMemory) && podspec.QOS(pod) == v1.PodQOSGuaranteed && !resourcehelper.IsPodLevelResourcesSet(pod)
	for c, role := range podspec.Containers(pod) {
		demand := Demand{Container: c.Name, Role: role}
		for name, amount := range c.Resources.Limits {
			switch {
			case amount.Sign() <= 0:
			case podspec.IsExtended(name) && !suppliedByClaim(pod, c.Name, name):
				put(&demand.Devices, name, int(amount.Value()))
			case !pinned:
			case p.StaticCPU && name == v1.ResourceCPU && amount.MilliValue()%1000 == 0:
				demand.CPUs = int(amount.Value())
			case p.StaticMemory && (name == v1.ResourceMemory || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)):
				put(&demand.Memory, name, amount.Value())
			}
		}
		if !demand.IsEmpty() {
			demands = append(demands, demand)
		}
	}
	return demands
}

func suppliedByClaim(pod *v1.Pod, container string, name v1.ResourceName) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	return status != nil && slices.ContainsFunc(status.RequestMappings, func(mapping v1.ContainerExtendedResourceRequest) bool {
		return mapping.ContainerName == container && mapping.ResourceName == string(name)
	})
}

func put[M ~map[K]V, K comparable, V any](m *M, key K, value V) {
	if *m == nil {
		*m = M{}
	}
	(*m)[key] = value
}

// peak is the most that the containers need at any one time.
func peak(demands []Demand) (most Demand) {
	var lasting Demand
	for _, demand := range demands {
		now := combine(lasting, demand, func(a, b int64) int64 { return a + b })
		if most = combine(most, now, func(a, b int64) int64 { return max(a, b) }); demand.Role != podspec.Init {
			lasting = now
		}
	}
	return most
}

func combine(a, b Demand, by func(int64, int64) int64) Demand {
	sum := Demand{CPUs: int(by(int64(a.CPUs), int64(b.CPUs))), Memory: maps.Clone(a.Memory), Devices: maps.Clone(a.Devices)}
	for name, bytes := range b.Memory {
		put(&sum.Memory, name, by(a.Memory[name], bytes))
	}
	for name, count := range b.Devices {
		put(&sum.Devices, name, int(by(int64(a.Devices[name]), int64(count))))
	}
	return sum
}
