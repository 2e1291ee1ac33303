package hardware

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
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

// count counts an assignment once it has come to an end, and not while it waits.
func (m *Manager) count(pod *v1.Pod, began time.Time, err error) {
	problem, known := errors.AsType[*podspec.Problem](err)
	if waits := err != nil && (!known || !problem.Final); waits {
		return
	}
	cpus, memory := m.pinnedContainers(pod)
	metrics.CPUPinning.Count(cpus, err != nil)
	metrics.MemoryPinning.Count(memory, err != nil)
	metrics.Placements.Inc()
	metrics.PlacementDuration.Observe(m.now().Sub(began).Seconds() * 1000)
	machine := m.options.Machine
	if err == nil {
		m.countAligned(pod)
		return
	}
	metrics.PlacementErrors.Inc()
	if machine.WholeCores && cpus > 0 {
		metrics.WholeCores.Failed.Inc()
	}
	if machine.OnOneNode() && problem.Reason == placement.ReasonTopology {
		oneNode(machine.Policy).Failed.Inc()
	}
}

func (m *Manager) countAligned(pod *v1.Pod) {
	machine := m.options.Machine
	for _, held := range m.Inventory().Held(pod.UID) {
		if machine.WholeCores && !held.CPUs.IsEmpty() {
			metrics.WholeCores.Met.Inc()
		}
		if machine.InOneCache(held.CPUs) {
			metrics.OneCache.Met.Inc()
		}
	}
	if machine.OnOneNode() {
		aligned := len(pod.Spec.InitContainers) + len(pod.Spec.Containers)
		if machine.PodScope {
			aligned = 1
		}
		oneNode(machine.Policy).Met.Add(float64(aligned))
	}
}

func oneNode(policy placement.Policy) metrics.Alignment {
	if policy.PodScope {
		return metrics.PodOnOneNode
	}
	return metrics.ContainerOnOneNode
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

func (m *Manager) timed(operation string, do errand) errand {
	return func(ctx context.Context) inventory.Answer {
		began := m.now()
		answer := do(ctx)
		metrics.ClaimOperations.WithLabelValues(operation, strconv.FormatBool(answer.Err != nil)).Observe(m.now().Sub(began).Seconds())
		return answer
	}
}
