package worker

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Hardware hands out particular devices, CPUs and memory nodes, and prepares resource claims.
type Hardware interface {
	// Needed reports, without I/O, whether the pod has anything to assign.
	Needed(pod *v1.Pod) bool
	// Assign keeps what the pod already has. With running set, it never fails finally.
	Assign(ctx context.Context, pod *v1.Pod, running bool) error
	Release(ctx context.Context, uid types.UID) error
	// Health is what container status shows of the pod's devices, by container name. It does no I/O.
	Health(uid types.UID) map[string][]v1.ResourceStatus
}

func (j *job) assignHardware(ctx context.Context) error {
	return j.Hardware.Assign(ctx, j.pod.Pod, len(j.runtime.Sandboxes) > 0)
}

func (j *job) releaseHardware(ctx context.Context) error { return j.Hardware.Release(ctx, j.pod.UID) }
