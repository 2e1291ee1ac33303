package hardware

import (
	"errors"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/pod/podspec"
)

// Rejected notes that admission has turned a pod away for lack of a resource. If the pod would have had that pinned,
// it counts as a request that failed, though the inventory was never asked.
func (m *Manager) Rejected(pod *v1.Pod, short v1.ResourceName) {
	cpus, memory := m.pinnedContainers(pod)
	switch {
	case short == v1.ResourceCPU:
		metrics.CPUPinning.Count(cpus, true)
	case short == v1.ResourceMemory, strings.HasPrefix(string(short), v1.ResourceHugePagesPrefix):
		metrics.MemoryPinning.Count(memory, true)
	}
}

// countPinning counts an assignment once it has come to an end, and not while it waits.
func (m *Manager) countPinning(pod *v1.Pod, err error) {
	if problem, known := errors.AsType[*podspec.Problem](err); err == nil || known && problem.Final {
		cpus, memory := m.pinnedContainers(pod)
		metrics.CPUPinning.Count(cpus, err != nil)
		metrics.MemoryPinning.Count(memory, err != nil)
	}
}

func (m *Manager) pinnedContainers(pod *v1.Pod) (cpus, memory int) {
	for _, demand := range m.options.Machine.Demands(pod) {
		if demand.CPUs > 0 {
			cpus++
		}
		if len(demand.Memory) > 0 {
			memory++
		}
	}
	return cpus, memory
}
