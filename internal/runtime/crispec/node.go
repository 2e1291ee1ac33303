package crispec

import (
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
	"cleat/internal/pod/podspec"
)

// The reasons of this package's problems.
const (
	ReasonSandbox   = "FailedCreatePodSandBox"
	ReasonContainer = "CreateContainerConfigError"
	// ReasonUnsupported is final: the runtime would silently drop a field that the pod relies on.
	ReasonUnsupported = "PodFeatureUnsupported"
)

// NodeSettings is what requests depend on besides the pod: the agent's settings and the machine's nature.
type NodeSettings struct {
	Layout paths.Layout

	IPs           []string
	ClusterDNS    []string
	ClusterDomain string

	SeccompDefault bool
	Sysctls        map[string]string // for each pod that does not set its own
	MaskedPaths    []string          // hidden from containers besides the usual ones

	Capacity    v1.ResourceList
	Allocatable v1.ResourceList
	CgroupV2    bool
	CPUPeriod   int64 // microseconds; 0 if CPU limits are not enforced

	SingleProcessOOMKill bool
	SwapAccounting       bool    // cgroups can limit swap
	PodSwap              int64   // bytes of swap that pods share; 0 unless swapBehavior is LimitedSwap
	ReserveMemory        bool    // protect memory requests from reclaim
	MemoryThrottling     float64 // where between request and limit throttling starts; 0 for nowhere

	// Runtime says what the runtime supports. It is nil until the runtime has answered.
	Runtime *runtimeapi.StatusResponse
}

// handlerFeatures is nil, which supports nothing, for a handler that the runtime does not list.
func (n *NodeSettings) handlerFeatures(name string) *runtimeapi.RuntimeHandlerFeatures {
	for _, handler := range n.Runtime.GetRuntimeHandlers() {
		if handler.GetName() == name {
			return handler.GetFeatures()
		}
	}
	return nil
}

// unsupported refuses a field, but not for good while the runtime has yet to say what it supports.
func (n *NodeSettings) unsupported(reason, field string) *podspec.Problem {
	if n.Runtime == nil {
		return podspec.Problemf(reason, "the container runtime has not yet said whether it supports %s", field)
	}
	return &podspec.Problem{Reason: reason, Message: "the container runtime does not support " + field, Final: true}
}

func misconfigured(format string, args ...any) *podspec.Problem {
	return podspec.Problemf(ReasonContainer, format, args...)
}
