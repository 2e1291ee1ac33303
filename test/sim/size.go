package sim

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/podspec"
)

// The model does its own sums, so that a mistake in the agent's does not cancel out.

const gibibyte = 1 << 30

// size is an amount of each thing that admission counts.
type size map[v1.ResourceName]int64 // CPU in millicores

var counted = []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory, v1.ResourcePods, gpu}

func (s size) String() string {
	return fmt.Sprintf("%dm/%dGi/%d/%dgpu", s[v1.ResourceCPU], s[v1.ResourceMemory]/gibibyte, s[v1.ResourcePods], s[gpu])
}

func (s size) add(other size) {
	for name, amount := range other {
		s[name] += amount
	}
}

func (s size) raiseTo(other size) {
	for name, amount := range other {
		s[name] = max(s[name], amount)
	}
}

func (s size) list() v1.ResourceList {
	list := v1.ResourceList{}
	for name, amount := range s {
		if name == v1.ResourceCPU {
			list[name] = *resource.NewMilliQuantity(amount, resource.DecimalSI)
		} else {
			list[name] = *resource.NewQuantity(amount, resource.BinarySI)
		}
	}
	return list
}

func amountOf(list v1.ResourceList, name v1.ResourceName) int64 {
	quantity := list[name]
	if name == v1.ResourceCPU {
		return quantity.MilliValue()
	}
	return quantity.Value()
}

// peak is the most that the pod's containers take at once: an init container runs beside the sidecars before it.
func peak(pod *v1.Pod, of func(*v1.Container) int64) int64 {
	var lasting, most int64
	for c, role := range podspec.Containers(pod) {
		if role == podspec.Init {
			most = max(most, lasting+of(c))
		} else {
			lasting += of(c)
		}
	}
	return max(most, lasting)
}

func requestOf(pod *v1.Pod, name v1.ResourceName) int64 {
	return peak(pod, func(c *v1.Container) int64 { return amountOf(c.Resources.Requests, name) })
}

func sizeOf(pod *v1.Pod) size {
	return size{v1.ResourceCPU: requestOf(pod, v1.ResourceCPU), v1.ResourceMemory: requestOf(pod, v1.ResourceMemory), v1.ResourcePods: 1, gpu: requestOf(pod, gpu)}
}

// envelopeOf is what the pod's cgroup should be set to.
func envelopeOf(pod *v1.Pod) podspec.Envelope {
	envelope := podspec.Envelope{
		CPURequest: requestOf(pod, v1.ResourceCPU), MemoryRequest: requestOf(pod, v1.ResourceMemory),
		MemoryLimit: peak(pod, func(c *v1.Container) int64 { return c.Resources.Limits.Memory().Value() }),
	}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral && c.Resources.Limits.Memory().IsZero() {
			envelope.MemoryLimit = 0
		}
	}
	return envelope
}
