package agent

import (
	"context"
	"os"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/hardware"
	"cleat/internal/hardware/dra"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/crispec"
)

// openHardware precedes the Node's first write, which must name the devices of the last run.
func (a *agent) openHardware(deviceDir string) stage {
	return func() (err error) {
		a.hardware, err = hardware.New(hardware.Options{
			Config: a.cfg, Runtime: a.runtime, Claims: dra.NewServer(a.client, a.cfg.NodeName), Pods: a.pods,
			Sys: os.DirFS("/sys"), DeviceDir: deviceDir, Wake: a.pods.Wake,
			Offer: func(capacity, allocatable v1.ResourceList) {
				a.node.SetDevices(capacity, allocatable)
				a.learnNode()
			},
		})
		return err
	}
}

// runHardware opens the sockets that plugins and monitors call.
func (a *agent) runHardware() error {
	a.background(a.hardware.Run)
	return nil
}

// readyingDevices lets device plugins act before each instance of a container.
type readyingDevices struct {
	worker.Launcher
	hardware *hardware.Manager
}

func (r readyingDevices) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	if err := r.hardware.BeforeStart(ctx, pod.UID, instance.Container); err != nil {
		return nil, err
	}
	return r.Launcher.Container(ctx, pod, instance)
}

// liftingQuota keeps a pod's cgroup from throttling containers that have CPUs of their own.
type liftingQuota struct {
	worker.Cgroups
	hardware *hardware.Manager
}

func (l liftingQuota) SetPod(ctx context.Context, pod *v1.Pod, envelope podspec.Envelope) error {
	if l.hardware.HasOwnCPUs(pod) {
		envelope.CPULimit = 0
	}
	return l.Cgroups.SetPod(ctx, pod, envelope)
}
