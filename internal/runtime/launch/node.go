package launch

import (
	"io/fs"
	"os"
	"time"

	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/paths"
	"cleat/internal/runtime/crispec"
)

// Settings are what the configuration says about every pod's requests to the runtime.
type Settings struct {
	Layout         paths.Layout
	ClusterDNS     []string
	ClusterDomain  string
	ResolverConfig string // empty for none
	SeccompDefault bool
	Sysctls        map[string]string

	CPUCFSQuota          bool
	CPUCFSQuotaPeriod    time.Duration
	LimitedSwap          bool
	SingleProcessOOMKill bool

	MemoryQoS               bool
	MemoryReservationPolicy v1beta1.MemoryReservationPolicy
	MemoryThrottlingFactor  float64 // 0 for no throttling
}

// describeNode gathers what does not change while the agent runs. sys is where sysfs is mounted.
func describeNode(options Options, sys string) crispec.NodeSettings {
	find := func(patterns ...string) (found []string) {
		for _, pattern := range patterns {
			matches, _ := fs.Glob(os.DirFS(sys), pattern) // fails only on a malformed pattern
			for _, match := range matches {
				found = append(found, "/sys/"+match)
			}
		}
		return found
	}
	settings := options.Settings
	node := crispec.NodeSettings{
		Layout:         settings.Layout,
		ClusterDNS:     settings.ClusterDNS,
		ClusterDomain:  settings.ClusterDomain,
		SeccompDefault: settings.SeccompDefault,
		Sysctls:        settings.Sysctls,
		// Thermal interrupt counters are a side channel between containers.
		MaskedPaths: find("devices/system/cpu/cpu[0-9]*/thermal_throttle"),
		Capacity:    options.Capacity,
		CgroupV2:    find("fs/cgroup/cgroup.controllers") != nil,
		// The true root of a v2 hierarchy has no limits, but a namespace's root does.
		SwapAccounting: find("fs/cgroup/memory/memory.memsw.limit_in_bytes",
			"fs/cgroup/memory.swap.max", "fs/cgroup/*/memory.swap.max") != nil,
		SingleProcessOOMKill: settings.SingleProcessOOMKill,
	}
	if settings.CPUCFSQuota {
		node.CPUPeriod = settings.CPUCFSQuotaPeriod.Microseconds()
	}
	if settings.LimitedSwap {
		node.PodSwap = options.SwapBytes
	}
	if settings.MemoryQoS {
		node.ReserveMemory = settings.MemoryReservationPolicy == v1beta1.TieredReservationMemoryReservationPolicy
		node.MemoryThrottling = settings.MemoryThrottlingFactor
	}
	return node
}
