package machine

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"cleat/internal/base/amount"
	"cleat/internal/evict/pressure"
)

func (i *Info) reserve(options Options, online cpuset.CPUSet) (err error) {
	if i.SystemReserved, err = reservation("systemReserved", options.SystemReserved); err != nil {
		return err
	}
	if i.KubeReserved, err = reservation("kubeReserved", options.KubeReserved); err != nil {
		return err
	}
	if options.ReservedSystemCPUs == "" {
		return nil
	}
	cpus, err := cpuset.Parse(options.ReservedSystemCPUs)
	if err != nil {
		return fmt.Errorf("reservedSystemCPUs: %w", err)
	}
	if !cpus.IsSubsetOf(online) {
		return fmt.Errorf("reservedSystemCPUs: %s is not among this machine's CPUs, %s", cpus, online)
	}
	// The list replaces both reservations of CPU.
	delete(i.KubeReserved, v1.ResourceCPU)
	i.SystemReserved[v1.ResourceCPU] = *resource.NewQuantity(int64(cpus.Size()), resource.DecimalSI)
	return nil
}

func reservation(field string, given map[string]string) (v1.ResourceList, error) {
	list := v1.ResourceList{}
	for key, text := range given {
		name := v1.ResourceName(key)
		if name != v1.ResourceCPU && name != v1.ResourceMemory && name != v1.ResourceEphemeralStorage && name != PIDs {
			return nil, fmt.Errorf("%s: %q cannot be reserved; cpu, memory, ephemeral-storage and pid can", field, key)
		}
		quantity, err := amount.Parse(text)
		if err != nil || quantity.Sign() < 0 {
			return nil, fmt.Errorf("%s: %s: %q is not a quantity of zero or more", field, key, text)
		}
		list[name] = quantity
	}
	return list, nil
}

// allocate takes reservations, hard eviction thresholds and huge pages from the capacity.
func (i *Info) allocate(withMargins bool) error {
	i.ForPods = i.Capacity.DeepCopy()
	i.ForPods[PIDs] = *resource.NewQuantity(i.MaxPIDs, resource.DecimalSI)
	for _, reserved := range []v1.ResourceList{i.SystemReserved, i.KubeReserved} {
		for name, quantity := range reserved {
			subtract(i.ForPods, name, quantity)
		}
	}
	i.Allocatable = i.ForPods.DeepCopy()
	margins := map[pressure.Signal]v1.ResourceName{pressure.MemoryAvailable: v1.ResourceMemory, pressure.NodeFSAvailable: v1.ResourceEphemeralStorage}
	for _, threshold := range i.Thresholds {
		if name, ok := margins[threshold.Signal]; ok && threshold.Hard && withMargins {
			capacity := i.Capacity[name]
			subtract(i.Allocatable, name, *resource.NewQuantity(threshold.Below.Of(capacity.Value()), resource.BinarySI))
		}
	}
	for name, left := range i.Allocatable {
		if left.Sign() < 0 {
			left.Neg()
			return fmt.Errorf("systemReserved, kubeReserved and evictionHard hold back %s more %s than the machine has", &left, name)
		}
	}
	delete(i.Allocatable, PIDs)
	memory := max(0, i.Allocatable.Memory().Value()-i.HugePageBytes())
	i.Allocatable[v1.ResourceMemory] = *resource.NewQuantity(memory, resource.BinarySI)
	return nil
}

func subtract(list v1.ResourceList, name v1.ResourceName, amount resource.Quantity) {
	if left, ok := list[name]; ok {
		left.Sub(amount)
		list[name] = left
	}
}
