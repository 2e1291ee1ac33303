package stats

import (
	"context"
	"os"
	"time"

	"github.com/prometheus/procfs"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"cleat/internal/host/cgroup"
)

// summarizer builds one answer to /stats/summary.
type summarizer struct {
	*reporter
	brief  bool // only CPU and memory
	cpu    map[string]cpuReading
	guests guestUse
	// guestCPU is by container ID.
	guestCPU map[string]cpuReading
}

func unsigned(n int64) *uint64 { return new(uint64(max(0, n))) }

func (r *reporter) summary(ctx context.Context, brief bool) *statsapi.Summary {
	measuredPods, system := r.measuredPods(), r.systemGroups()
	groups := []cgroup.Group{r.cgroups.Group("/")}
	for _, daemon := range system {
		groups = append(groups, daemon.group)
	}
	for _, s := range measuredPods {
		if s.group != nil {
			groups = append(groups, *s.group)
		}
		for _, c := range s.containers {
			groups = append(groups, c.group)
		}
	}
	z := summarizer{reporter: r, brief: brief}
	z.cpu = r.rates.measure(ctx, shortestWindow, func() map[string]cpuReading { return readCPU(groups) })
	// The runtime's own rate is from its own sampling, which may have been slowed to minutes.
	z.guestCPU = r.guestRates.measure(ctx, r.guests.lifetime, func() map[string]cpuReading {
		z.guests = r.measureGuests(ctx, measuredPods)
		return z.guests.cpu()
	})
	summary := &statsapi.Summary{Node: z.node(system), Pods: make([]statsapi.PodStats, len(measuredPods))}
	for i, s := range measuredPods {
		summary.Pods[i] = z.pod(s)
	}
	if !brief {
		r.addDisks(ctx, summary, measuredPods)
	}
	return summary
}

type systemGroup struct {
	name    string
	group   cgroup.Group
	started time.Time
}

func (r *reporter) systemGroups() (system []systemGroup) {
	if g, err := r.cgroups.OfProcess(os.Getpid()); err == nil && g.Path() != "/" {
		system = append(system, systemGroup{statsapi.SystemContainerKubelet, g, startedAt})
	}
	if name := r.options.RuntimeCgroups; name != "" {
		system = append(system, systemGroup{statsapi.SystemContainerRuntime, r.cgroups.Group(name), r.machine.BootTime})
	}
	if name := r.options.SystemCgroups; name != "" {
		system = append(system, systemGroup{statsapi.SystemContainerMisc, r.cgroups.Group(name), r.machine.BootTime})
	}
	if g, ok := r.cgroups.AllPods(); ok {
		system = append(system, systemGroup{statsapi.SystemContainerPods, g, r.machine.BootTime})
	}
	return system
}

func (z summarizer) node(system []systemGroup) statsapi.NodeStats {
	root := z.usage(z.cgroups.Group("/"))
	node := statsapi.NodeStats{
		NodeName: z.options.NodeName, StartTime: metav1.NewTime(z.machine.BootTime),
		CPU: root.CPU, Memory: root.Memory, IO: root.IO,
	}
	if memory := node.Memory; memory != nil {
		memory.AvailableBytes = unsigned(z.nodeMemory(cgroup.Memory{WorkingSet: int64(*memory.WorkingSetBytes)}).Available)
	}
	if used, free, err := nodeSwap(); err == nil {
		node.Swap = &statsapi.SwapStats{Time: metav1.Now(), SwapUsageBytes: unsigned(used), SwapAvailableBytes: unsigned(free)}
	}
	for _, daemon := range system {
		stats := z.usage(daemon.group)
		stats.Name, stats.StartTime = daemon.name, metav1.NewTime(daemon.started)
		node.SystemContainers = append(node.SystemContainers, stats)
	}
	if z.brief {
		return node
	}
	node.Network = network(nodeInterfaces())
	if tasks, err := z.tasks(); err == nil {
		node.Rlimit = &statsapi.RlimitStats{Time: metav1.Now(), MaxPID: new(z.machine.MaxPIDs), NumOfRunningProcesses: &tasks}
	}
	return node
}

func (z summarizer) pod(s measuredPod) statsapi.PodStats {
	pod := s.pod
	stats := statsapi.PodStats{
		PodRef:    statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
		StartTime: metav1.NewTime(s.view.Runtime.Sandboxes[0].CreatedAt), Containers: []statsapi.ContainerStats{},
	}
	for _, c := range s.containers {
		own := z.usage(c.group)
		own.Name, own.StartTime = c.Name, metav1.NewTime(c.StartedAt)
		stats.Containers = append(stats.Containers, own)
	}
	for _, c := range s.guests {
		if use := z.guests[c.ID]; use != nil {
			own := guestUsage(use, z.guestCPU[c.ID].nanoCores)
			own.Name, own.StartTime = c.Name, metav1.NewTime(c.StartedAt)
			stats.Containers = append(stats.Containers, own)
		}
	}
	if !z.brief {
		stats.Network = network(s.interfaces())
	}
	if s.group != nil {
		whole := z.usage(*s.group)
		stats.CPU, stats.Memory, stats.IO, stats.Swap = whole.CPU, whole.Memory, whole.IO, whole.Swap
		if tasks, err := s.group.Tasks(); err == nil && !z.brief {
			stats.ProcessStats = &statsapi.ProcessStats{ProcessCount: unsigned(tasks)}
		}
	}
	return stats
}

// usage reads a cgroup. A part that cannot be read, as when a container has just ended, is left out.
func (z summarizer) usage(g cgroup.Group) (stats statsapi.ContainerStats) {
	g, done := g.Glance()
	defer done()
	if cpu, ok := z.cpu[g.Path()]; ok {
		stats.CPU = &statsapi.CPUStats{
			Time: metav1.NewTime(cpu.at), UsageCoreNanoSeconds: unsigned(cpu.used.Nanoseconds()), UsageNanoCores: cpu.nanoCores,
			PSI: z.stalls(g, "cpu"),
		}
	}
	now := metav1.Now()
	if memory, err := g.Memory(); err == nil {
		stats.Memory = &statsapi.MemoryStats{
			Time: now, UsageBytes: unsigned(memory.Usage), WorkingSetBytes: unsigned(memory.WorkingSet), RSSBytes: unsigned(memory.RSS),
			PageFaults: unsigned(memory.PageFaults), MajorPageFaults: unsigned(memory.MajorFaults), PSI: z.stalls(g, "memory"),
		}
		if limit := g.MemoryLimit(); limit > 0 {
			stats.Memory.AvailableBytes = unsigned(limit - memory.WorkingSet)
		}
	}
	if used, err := g.Swap(); err == nil {
		stats.Swap = &statsapi.SwapStats{Time: now, SwapUsageBytes: unsigned(used)}
		if limit, ok := g.SwapLimit(); ok {
			stats.Swap.SwapAvailableBytes = unsigned(limit - used)
		}
	}
	if !z.brief && !z.options.NoPSI && stats.Memory != nil {
		stats.IO = &statsapi.IOStats{Time: now, PSI: z.stalls(g, "io")}
	}
	return stats
}

// stalls are zero where the kernel does not measure them, as on cgroup v1: clients expect the fields all the same.
func (z summarizer) stalls(g cgroup.Group, resource string) *statsapi.PSIStats {
	if z.options.NoPSI {
		return nil
	}
	some, full, _ := g.Pressure(resource)
	data := func(s cgroup.Stall) statsapi.PSIData {
		return statsapi.PSIData{Total: s.Microseconds, Avg10: s.Avg10, Avg60: s.Avg60, Avg300: s.Avg300}
	}
	return &statsapi.PSIStats{Some: data(some), Full: data(full)}
}

func network(lines []procfs.NetDevLine) *statsapi.NetworkStats {
	if len(lines) == 0 {
		return nil
	}
	stats := &statsapi.NetworkStats{Time: metav1.Now()}
	for _, line := range lines {
		one := statsapi.InterfaceStats{Name: line.Name, RxBytes: &line.RxBytes, RxErrors: &line.RxErrors, TxBytes: &line.TxBytes, TxErrors: &line.TxErrors}
		if stats.Interfaces = append(stats.Interfaces, one); line.Name == "eth0" {
			stats.InterfaceStats = one
		}
	}
	return stats
}
