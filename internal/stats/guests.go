package stats

import (
	"cmp"
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"cleat/internal/host/cgroup"
)

// A guest is a container inside a virtual machine or a kernel of its own, as under Kata and gVisor. Only its runtime
// knows what it uses.

// hasRunIn is false for the empty group that gVisor makes so that cAdvisor lists the container.
func hasRunIn(g cgroup.Group) bool {
	used, _ := g.CPU() // a group that has just gone counts as empty
	return used > 0
}

// guestUse is by container ID.
type guestUse map[string]*runtimeapi.ContainerStats

// measureGuests asks about each pod by itself, so that a guest that hangs hides no other.
func (r *reporter) measureGuests(ctx context.Context, pods []measuredPod) guestUse {
	var answers []*measurement[[]*runtimeapi.ContainerStats]
	for _, s := range pods {
		if len(s.guests) == 0 {
			continue
		}
		filter := &runtimeapi.ContainerStatsFilter{PodSandboxId: s.view.Runtime.Sandboxes[0].ID}
		answers = append(answers, r.guests.start(filter.PodSandboxId, func(ctx context.Context) ([]*runtimeapi.ContainerStats, error) {
			reply, err := r.runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{Filter: filter})
			return reply.GetStats(), err
		}))
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	use := guestUse{}
	for _, answer := range answers {
		list, _ := answer.await(ctx)
		for _, stats := range list {
			if stats.GetCpu().GetUsageCoreNanoSeconds() != nil && stats.GetMemory().GetWorkingSetBytes() != nil {
				use[stats.GetAttributes().GetId()] = stats
			}
		}
	}
	return use
}

// addGuest gives the samples the runtime's time, from which metrics-server works out the rate.
func addGuest(to row, stats *runtimeapi.ContainerStats) {
	to.at = new(time.Unix(0, stats.Cpu.Timestamp).UnixMilli())
	to.add(containerScope.cpu, time.Duration(stats.Cpu.UsageCoreNanoSeconds.Value).Seconds())
	to.add(containerScope.memory, float64(stats.Memory.WorkingSetBytes.Value))
}

func (u guestUse) cpu() map[string]cpuReading {
	readings := map[string]cpuReading{}
	for id, stats := range u {
		readings[id] = cpuReading{at: time.Unix(0, stats.Cpu.Timestamp), used: time.Duration(stats.Cpu.UsageCoreNanoSeconds.Value)}
	}
	return readings
}

func guestUsage(stats *runtimeapi.ContainerStats, nanoCores *uint64) statsapi.ContainerStats {
	number := func(v *runtimeapi.UInt64Value) *uint64 {
		if v == nil {
			return nil
		}
		return &v.Value
	}
	cpu, memory := stats.Cpu, stats.Memory
	return statsapi.ContainerStats{
		CPU: &statsapi.CPUStats{
			Time:                 metav1.NewTime(time.Unix(0, cpu.Timestamp)),
			UsageCoreNanoSeconds: number(cpu.UsageCoreNanoSeconds), UsageNanoCores: cmp.Or(nanoCores, number(cpu.UsageNanoCores)),
		},
		Memory: &statsapi.MemoryStats{
			Time: metav1.NewTime(time.Unix(0, memory.Timestamp)), WorkingSetBytes: number(memory.WorkingSetBytes),
			UsageBytes: number(memory.UsageBytes), AvailableBytes: number(memory.AvailableBytes), RSSBytes: number(memory.RssBytes),
			PageFaults: number(memory.PageFaults), MajorPageFaults: number(memory.MajorPageFaults),
		},
	}
}
