package hardware

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
)

const (
	cpuSetPause = 100 * time.Millisecond // gathers a burst of changes into one pass
	cpuSetRetry = 5 * time.Second
)

// keepCPUSets moves running containers off the CPUs that others get to themselves, and back. It also follows pods,
// because the pool can change between a container's making and its start. Only the static policy runs it.
func (m *Manager) keepCPUSets(ctx context.Context) {
	var applied map[string]string // by instance
	for {
		podsChanged := m.Pods.Changed()
		var failed bool
		var retry <-chan time.Time
		if applied, failed = m.applyCPUSets(ctx, applied); failed {
			retry = time.After(sched.Jitter(cpuSetRetry))
		}
		if !sched.Sleep(ctx, cpuSetPause) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-podsChanged:
		case <-m.poolChanged:
		case <-retry:
		}
	}
}

func (m *Manager) applyCPUSets(ctx context.Context, before map[string]string) (applied map[string]string, failed bool) {
	applied = map[string]string{}
	for _, pod := range m.Pods.All() {
		for _, instance := range pod.Runtime.Instances {
			if instance.State != plan.Running {
				continue
			}
			m.mu.Lock()
			h, shared := m.holdings[pod.Pod.UID], m.sharedCPUs
			m.mu.Unlock()
			wanted := cmp.Or(h.Pod[instance.Name].CPUs.String(), shared)
			if before[instance.ID] != wanted {
				// The runtime leaves alone the resources that a request does not set.
				_, err := m.Runtime.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{
					ContainerId: instance.ID, Linux: &runtimeapi.LinuxContainerResources{CpusetCpus: wanted},
				})
				if err != nil {
					slog.Info("Cannot set a container's CPUs", "id", instance.ID, "cpus", wanted, "err", err) // often it has just exited
					failed = true
					continue
				}
			}
			applied[instance.ID] = wanted
		}
	}
	return applied, failed
}
