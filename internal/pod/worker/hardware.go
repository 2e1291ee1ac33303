package worker

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
)

// Hardware hands out particular devices, CPUs and memory nodes, and prepares resource claims. It tries nothing twice:
// what a pod has to wait for is a problem that says what it awaits. The methods without a context do no I/O.
type Hardware interface {
	// Needed reports whether the pod has anything to assign.
	Needed(pod *v1.Pod) bool
	// HasOwnCPUs reports whether any of its containers is due CPUs of its own.
	HasOwnCPUs(pod *v1.Pod) bool
	Observe(uid types.UID) plan.Hardware
	// Assign keeps what the pod already has. While the pod is in use it adds nothing but CPUs and claims.
	Assign(ctx context.Context, pod *v1.Pod, inUse bool) error
	// BeforeStart must succeed before each instance of a container is made.
	BeforeStart(ctx context.Context, uid types.UID, c *v1.Container) error
	// End says that the pod is being stopped, so that others wait for its hardware instead of being rejected.
	End(uid types.UID)
	Release(ctx context.Context, uid types.UID) error
}

func (j *job) assignHardware(ctx context.Context, args plan.HardwareArgs) error {
	return j.Hardware.Assign(ctx, j.pod.Pod, args.InUse)
}

// setCPUs relies on the runtime to leave alone the resources that a request does not set.
func (j *job) setCPUs(ctx context.Context, args plan.CPUArgs) error {
	_, err := j.Runtime.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: j.ID, Linux: &runtimeapi.LinuxContainerResources{CpusetCpus: args.CPUs},
	})
	return err
}

func (j *job) releaseHardware(ctx context.Context) error { return j.Hardware.Release(ctx, j.pod.UID) }
