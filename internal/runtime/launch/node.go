package launch

import (
	"io/fs"
	"os"

	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"

	"cleat/internal/runtime/crispec"
)

// describeNode gathers what does not change while the agent runs. sys is where sysfs is mounted.
func describeNode(options Options, sys string) crispec.NodeSettings {
	find := func(patterns ...string) (paths []string) {
		for _, pattern := range patterns {
			matches, _ := fs.Glob(os.DirFS(sys), pattern) // fails only on a malformed pattern
			for _, match := range matches {
				paths = append(paths, "/sys/"+match)
			}
		}
		return paths
	}
	cfg := options.Config
	node := crispec.NodeSettings{
		Layout:         cfg.Layout,
		ClusterDNS:     cfg.ClusterDNS,
		ClusterDomain:  cfg.ClusterDomain,
		SeccompDefault: ptr.Deref(cfg.SeccompDefault, false),
		// Thermal interrupt counters are a side channel between containers.
		MaskedPaths: find("devices/system/cpu/cpu[0-9]*/thermal_throttle"),
		Capacity:    options.Capacity,
		CgroupV2:    find("fs/cgroup/cgroup.controllers") != nil,
		// The true root of a v2 hierarchy has no limits, but a namespace's root does.
		SwapAccounting: find("fs/cgroup/memory/memory.memsw.limit_in_bytes",
			"fs/cgroup/memory.swap.max", "fs/cgroup/*/memory.swap.max") != nil,
		SingleProcessOOMKill: ptr.Deref(cfg.SingleProcessOOMKill, false),
	}
	if ptr.Deref(cfg.CPUCFSQuota, true) {
		node.CPUPeriod = crispec.DefaultCPUPeriod
		if period := cfg.CPUCFSQuotaPeriod; period != nil && period.Duration > 0 {
			node.CPUPeriod = period.Microseconds()
		}
	}
	if cfg.MemorySwap.SwapBehavior == "LimitedSwap" {
		node.PodSwap = options.SwapBytes
	}
	if cfg.Gate("MemoryQoS") {
		node.ReserveMemory = cfg.MemoryReservationPolicy == v1beta1.TieredReservationMemoryReservationPolicy
		node.MemoryThrottling = ptr.Deref(cfg.MemoryThrottlingFactor, 0)
	}
	return node
}
