package agent

import (
	"context"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/worker"
	"cleat/internal/runtime/crispec"
	"cleat/internal/volume"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/persistent"
)

// openVolumes learns from the disk what is mounted, before any pod can act on it.
func (a *agent) openVolumes() error {
	a.drivers = csi.NewDrivers(a.api.driverObjects, a.node, a.cfg.NodeName)
	claims, err := persistent.New(a.ctx, persistent.Options{
		Layout: a.cfg.Layout, NodeName: a.cfg.NodeName, Scheduler: a.scheduler, Disk: persistent.NodeDisk{}, API: a.api.storage,
		Node: a.node, Drivers: a.drivers, Objects: a.api.objects, Recorder: a.api.events, Pods: a.pods,
		Kept: a.api.keptVolumes, NoController: a.api.noController, MountsWithLabel: a.mountsWithLabel,
	})
	if err != nil {
		return err
	}
	a.background(func(ctx context.Context) {
		for ctx.Err() == nil {
			nodeChanged, driversChanged := a.node.Changed(), a.drivers.Changed()
			claims.Wake()
			select {
			case <-ctx.Done():
			case <-nodeChanged:
			case <-driversChanged:
			}
		}
	})
	a.volumes = volume.New(volume.Options{
		Layout: a.cfg.Layout, Objects: a.api.objects, Bundles: a.api.bundles, Certificates: a.api.certificates,
		Recorder: a.api.events, Persistent: claims, Allocatable: a.machine.Allocatable,
	})
	return nil
}

func (a *agent) keepCSINode() error {
	a.background(func(ctx context.Context) { a.drivers.KeepCSINode(ctx, a.client) })
	return nil
}

// joiningGroups puts containers in the groups that their pod's PersistentVolumes name.
type joiningGroups struct {
	worker.Launcher
	volumes *volume.Manager
}

func (j joiningGroups) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	if groups := j.volumes.Groups(pod.UID); len(groups) > 0 {
		security := ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{})
		security.SupplementalGroups = append(groups, security.SupplementalGroups...)
		pod.Pod = new(*pod.Pod)
		pod.Spec.SecurityContext = &security
	}
	return j.Launcher.Container(ctx, pod, instance)
}

// mountsWithLabel gives SELinuxMount the default of the cluster's own version. Pods with different labels share
// volumes in clusters before 1.37, and would wait for each other.
func (a *agent) mountsWithLabel(ctx context.Context, oncePod bool) (bool, error) {
	if on := a.cfg.Gate("SELinuxMountReadWriteOncePod"); oncePod || !on {
		return on, nil
	}
	if _, set := a.cfg.FeatureGates["SELinuxMount"]; set {
		return a.cfg.Gate("SELinuxMount"), nil
	}
	minor, err := a.client.FirstSeenMinor(ctx)
	return minor >= 37, err
}
