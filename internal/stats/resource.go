package stats

import (
	"context"

	"golang.org/x/sys/unix"

	"cleat/internal/host/cgroup"
)

// scope is the three series that /metrics/resource has for a node, a pod or a container.
type scope struct{ cpu, memory, swap series }

func scopeOf(name string) scope {
	return scope{
		counter(name+"_cpu_usage_seconds_total", "CPU time used by the "+name+", in core-seconds."),
		gauge(name+"_memory_working_set_bytes", "Memory that the "+name+" uses, without the file pages that the kernel would drop first."),
		gauge(name+"_swap_usage_bytes", "Memory of the "+name+" that is swapped out."),
	}
}

var (
	nodeScope, podScope, containerScope = scopeOf("node"), scopeOf("pod"), scopeOf("container")

	containerStart = gauge("container_start_time_seconds", "When the container started, in seconds since the Unix epoch.")
)

// add reports whether CPU and memory could be read. They go together: metrics-server drops a pod that has one alone.
func (s scope) add(to row, g cgroup.Group) bool {
	g, done := g.Glance()
	defer done()
	cpu, cpuErr := g.CPU()
	to = to.now()
	memory, err := g.Memory()
	if err != nil || cpuErr != nil {
		return false
	}
	to.add(s.cpu, cpu.Seconds())
	to.count(s.memory, memory.WorkingSet)
	if swap, err := g.Swap(); err == nil && s != nodeScope {
		to.count(s.swap, swap)
	}
	return true
}

// resourceMetrics is /metrics/resource, which metrics-server reads for kubectl top and for autoscalers.
func (r *reporter) resourceMetrics(ctx context.Context, page *samples) {
	failed := oneIf(!nodeScope.add(page.row(), r.cgroups.Group("/")))
	page.row().count(gauge("resource_scrape_error", "1 if the node's use could not be read, and else 0."), failed)
	if used, _, err := nodeSwap(); err == nil {
		page.row().now().count(nodeScope.swap, used)
	}
	pods := r.measuredPods()
	guests := r.measureGuests(ctx, pods)
	for _, s := range pods {
		pod := page.row("namespace", s.pod.Namespace, "pod", s.pod.Name)
		if s.group != nil {
			podScope.add(pod, *s.group)
		}
		for _, c := range s.guests {
			if own := pod.with("container", c.Name); guests[c.ID] != nil {
				addGuest(own, guests[c.ID])
				own.add(containerStart, unixSeconds(c.StartedAt))
			}
		}
		for _, c := range s.containers {
			if own := pod.with("container", c.Name); containerScope.add(own, c.group) {
				own.add(containerStart, unixSeconds(c.StartedAt))
				limit, _ := c.group.SwapLimit()
				own.now().count(gauge("container_swap_limit_bytes", "Memory that the container may have swapped out, or 0 if there is no limit."), limit)
			}
		}
	}
}

func nodeSwap() (used, free int64, err error) {
	var info unix.Sysinfo_t
	err = unix.Sysinfo(&info)
	return int64(info.Totalswap-info.Freeswap) * int64(info.Unit), int64(info.Freeswap) * int64(info.Unit), err
}
