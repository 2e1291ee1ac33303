package persistent

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"cleat/internal/kube"
	"cleat/internal/volume/csi"
)

const (
	expansionNotRequired = "volume.kubernetes.io/node-expansion-not-required"
	reasonResized        = "FileSystemResizeSuccessful"
)

func (m *Manager) expandCSI(ctx context.Context, t *turn, volume *Volume, driver *csi.Driver) {
	m.expand(ctx, t, volume, func(size resource.Quantity) error {
		secrets, err := m.secrets(ctx, volume.PV.Spec.CSI.NodeExpandSecretRef)
		if err != nil {
			return err
		}
		t.begin("waiting for CSI driver %s to answer NodeExpandVolume", driver.Name)
		return driver.Expand(m.life, m.describeFor(t, volume, driver), size.Value(), secrets)
	})
}

func (m *Manager) expandLocal(ctx context.Context, t *turn, volume *Volume) {
	m.expand(ctx, t, volume, func(resource.Quantity) error {
		if formatted, err := m.Disk.IsMount(t.Volume.Path); !formatted { // a folder or a raw device has its size already
			return err
		}
		t.begin("growing the volume's file system")
		_, err := mountutils.NewResizeFs(exec.New()).Resize(volume.PV.Spec.Local.Path, t.Volume.Path)
		return err
	})
}

// expand does the node's part of a resize, if the claim waits for it. A failure is only an event: the volume is
// as usable as before.
func (m *Manager) expand(ctx context.Context, t *turn, volume *Volume, grow func(resource.Quantity) error) {
	if m.Kept != nil && m.Kept.Away() {
		return // a request that hangs would hold up the pod's start
	}
	t.begin("reading PersistentVolumeClaim %q", volume.Claim)
	claim, err := m.claim(ctx, volume)
	if err != nil {
		return // an outage of the API server is no news about the volume
	}
	capacity := *claim.Status.Capacity.Storage()
	if t.Size == 0 {
		t.Size = capacity.Value()
	}
	size := capacity
	grownElsewhere := capacity.Value() > t.Size && volume.hasMode(v1.ReadWriteMany)
	switch step := claim.Status.AllocatedResourceStatuses[v1.ResourceStorage]; {
	case step == v1.PersistentVolumeClaimNodeResizePending || step == v1.PersistentVolumeClaimNodeResizeInProgress:
		size = *claim.Status.AllocatedResources.Storage()
		if claim, err = m.patchClaim(ctx, claim, kube.Patch{"allocatedResourceStatuses": stepPatch(v1.PersistentVolumeClaimNodeResizeInProgress)}); err == nil {
			err = m.growAndReport(ctx, claim, size, grow)
		}
	case step == "" && grownElsewhere && !metav1.HasAnnotation(claim.ObjectMeta, expansionNotRequired):
		err = grow(size) // another node has done its part and closed the resize
	case step == "":
		if size = m.untrackedSize(ctx, claim, volume); size.IsZero() {
			return
		}
		err = m.growAndReport(ctx, claim, size, grow)
	default:
		return
	}
	if err != nil {
		m.warn(volume, "VolumeResizeFailed", "MountVolume.NodeExpandVolume failed for volume %q : %v", volume.PV.Name, err)
		return
	}
	t.Size = size.Value()
	message := fmt.Sprintf("MountVolume.NodeExpandVolume succeeded for volume %q %s", volume.PV.Name, m.NodeName)
	m.Recorder.Pod(volume.pod, "", v1.EventTypeNormal, reasonResized, message)
	m.Recorder.Claim(claim, v1.EventTypeNormal, reasonResized, message)
}

// untrackedSize is what to grow to in a resize whose steps nobody tracks, or zero. An old controller marks the claim for
// the node. An administrator only gives the PersistentVolume its new size, as is the way with local volumes.
func (m *Manager) untrackedSize(ctx context.Context, claim *v1.PersistentVolumeClaim, volume *Volume) (size resource.Quantity) {
	exceeds := func(sizes v1.ResourceList) bool { return sizes.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0 }
	marked := slices.ContainsFunc(claim.Status.Conditions, awaitsNode)
	mayHaveGrown := exceeds(claim.Spec.Resources.Requests) || exceeds(volume.PV.Spec.Capacity)
	if byHand := claim.Status.AllocatedResources == nil && mayHaveGrown; !marked && !byHand {
		return size
	}
	if pv, err := m.API.PersistentVolume(ctx, volume.PV.Name); err == nil && (marked || exceeds(pv.Spec.Capacity)) {
		size = *pv.Spec.Capacity.Storage()
	}
	return size
}

func awaitsNode(condition v1.PersistentVolumeClaimCondition) bool {
	return condition.Type == v1.PersistentVolumeClaimFileSystemResizePending && condition.Status == v1.ConditionTrue
}

func stepPatch(step v1.ClaimResourceStatus) kube.Patch {
	return kube.Patch{string(v1.ResourceStorage): kube.OrNull(step)}
}

func (m *Manager) growAndReport(ctx context.Context, claim *v1.PersistentVolumeClaim, size resource.Quantity, grow func(resource.Quantity) error) error {
	failure := grow(size)
	if failure == nil {
		var conditions []kube.Patch
		for _, kind := range []v1.PersistentVolumeClaimConditionType{
			v1.PersistentVolumeClaimResizing, v1.PersistentVolumeClaimFileSystemResizePending,
			v1.PersistentVolumeClaimControllerResizeError, v1.PersistentVolumeClaimNodeResizeError,
		} {
			if slices.ContainsFunc(claim.Status.Conditions, func(c v1.PersistentVolumeClaimCondition) bool { return c.Type == kind }) {
				conditions = append(conditions, kube.Patch{"type": kind, "$patch": "delete"})
			}
		}
		status := kube.Patch{"capacity": v1.ResourceList{v1.ResourceStorage: size}}
		if conditions != nil {
			status["conditions"] = conditions
		}
		if len(claim.Status.AllocatedResourceStatuses) > 0 {
			status["allocatedResourceStatuses"] = stepPatch("")
		}
		_, err := m.patchClaim(ctx, claim, status)
		return err
	}
	if csi.Refused(failure) {
		status := kube.Patch{"conditions": []v1.PersistentVolumeClaimCondition{{
			Type: v1.PersistentVolumeClaimNodeResizeError, Status: v1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: failure.Error(),
		}}}
		// This lets the claim's owner ask for less.
		hopeless := slices.Contains([]codes.Code{codes.InvalidArgument, codes.OutOfRange, codes.NotFound}, csi.Code(failure))
		if hopeless || wasGivenUp(claim, size) {
			status["allocatedResourceStatuses"] = stepPatch(v1.PersistentVolumeClaimNodeResizeInfeasible)
		}
		_, _ = m.patchClaim(ctx, claim, status) // the next attempt says it again
	}
	return failure
}

// wasGivenUp reports whether the claim's owner has asked for another size since this one failed. Its controller waits
// until the node lets go of the old one.
func wasGivenUp(claim *v1.PersistentVolumeClaim, size resource.Quantity) bool {
	hasFailed := slices.ContainsFunc(claim.Status.Conditions, func(c v1.PersistentVolumeClaimCondition) bool {
		return c.Type == v1.PersistentVolumeClaimNodeResizeError
	})
	return hasFailed && claim.Status.AllocatedResources != nil && !claim.Spec.Resources.Requests.Storage().Equal(size)
}

// patchClaim fails if the claim has changed since it was read: its controller may have begun another resize.
func (m *Manager) patchClaim(ctx context.Context, claim *v1.PersistentVolumeClaim, status kube.Patch) (*v1.PersistentVolumeClaim, error) {
	patch := kube.Patch{"metadata": kube.Patch{"resourceVersion": claim.ResourceVersion}, "status": status}
	return m.API.PatchClaimStatus(ctx, claim.Namespace, claim.Name, patch.JSON())
}
