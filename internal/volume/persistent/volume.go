package persistent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/storage/ephemeral"
	translation "k8s.io/csi-translation-lib"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

const (
	groupAnnotation = "pv.beta.kubernetes.io/gid"
	claimProtection = "kubernetes.io/pvc-protection"
)

// Volume is one of a pod's volumes, looked up.
type Volume struct {
	// PV is the claim's, with an in-tree kind translated to CSI. For an inline volume it is made up.
	PV    *v1.PersistentVolume
	Claim string // empty for an inline volume
	// ReadOnly is for containers. The mount itself is writable if the pod names the claim again without it.
	ReadOnly   bool
	AcquiredAt time.Time

	pod           *v1.Pod
	claim         *v1.PersistentVolumeClaim
	barred        string // why it must not be mounted on this record, which is from before an outage
	mountReadOnly bool
	lun           string   // the folder of an iSCSI disk
	names         []string // the pod's volumes that are this one
}

// Handles reports whether a pod's volume is one for Acquire.
func Handles(volume *v1.Volume) bool {
	return volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil || volume.CSI != nil || volume.NFS != nil || volume.ISCSI != nil
}

// CheckRemount says why the volume of a pod that has started could not be mounted again. It reads only the API.
func CheckRemount(ctx context.Context, api API, pod *v1.Pod, source *v1.Volume) error {
	if !podspec.HasStarted(pod) || !Handles(source) {
		return nil
	}
	_, err := (&Manager{Options: Options{API: api}}).resolve(ctx, pod, source)
	return err
}

func (m *Manager) resolve(ctx context.Context, pod *v1.Pod, source *v1.Volume) (*Volume, error) {
	volume := &Volume{pod: pod, names: []string{source.Name}, Claim: claimName(pod, source)}
	if volume.Claim == "" {
		volume.PV = inline(pod, source)
	} else if err := m.resolveClaim(ctx, volume, source); err != nil {
		return nil, err
	}
	return volume, volume.check(source)
}

// check completes a volume that has its PV, and refuses one that cannot be mounted.
func (v *Volume) check(source *v1.Volume) error {
	spec := &v.PV.Spec
	// A PersistentVolume's csi.readOnly is for the driver's controller alone.
	if source.CSI != nil && spec.CSI.ReadOnly || spec.NFS != nil && spec.NFS.ReadOnly || spec.ISCSI != nil && spec.ISCSI.ReadOnly {
		v.ReadOnly, v.mountReadOnly = true, true
	}
	switch {
	case spec.CSI != nil:
		if err := csi.CheckName(spec.CSI.Driver); err != nil {
			return err
		}
	case spec.ISCSI != nil:
		if err := v.resolveLUN(); err != nil {
			return err
		}
	case spec.Local != nil:
	case spec.NFS == nil && spec.HostPath == nil:
		return fmt.Errorf("PersistentVolume %q is of kind %s, which cleat does not support; use a CSI driver", v.PV.Name, kindName(spec))
	case v.Block():
		return fmt.Errorf("PersistentVolume %q is of kind %s, which cannot have volumeMode Block", v.PV.Name, kindName(spec))
	case spec.HostPath != nil && len(mountOptions(v.PV, false)) > 0:
		return fmt.Errorf("PersistentVolume %q is a hostPath, which cannot have mountOptions", v.PV.Name)
	}
	return checkMode(v.pod, source.Name, v.Block())
}

func claimName(pod *v1.Pod, source *v1.Volume) string {
	switch {
	case source.PersistentVolumeClaim != nil:
		return source.PersistentVolumeClaim.ClaimName
	case source.Ephemeral != nil:
		return ephemeral.VolumeClaimName(pod, source)
	}
	return ""
}

func inline(pod *v1.Pod, source *v1.Volume) *v1.PersistentVolume {
	pv := &v1.PersistentVolume{}
	pv.Name, pv.Spec.NFS, pv.Spec.AccessModes = source.Name, source.NFS, []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	if source.ISCSI != nil {
		pv.Spec.ISCSI = inlineISCSI(source.ISCSI)
	}
	if s := source.CSI; s != nil {
		pv.Spec.CSI = &v1.CSIPersistentVolumeSource{
			Driver: s.Driver, VolumeHandle: "csi-" + digest(string(pod.UID)+source.Name),
			ReadOnly: ptr.Deref(s.ReadOnly, false), FSType: ptr.Deref(s.FSType, ""), VolumeAttributes: s.VolumeAttributes,
		}
		if s.NodePublishSecretRef != nil {
			pv.Spec.CSI.NodePublishSecretRef = &v1.SecretReference{Namespace: pod.Namespace, Name: s.NodePublishSecretRef.Name}
		}
	}
	return pv
}

func (m *Manager) resolveClaim(ctx context.Context, volume *Volume, source *v1.Volume) error {
	pod := volume.pod
	claim, err := m.claim(ctx, volume)
	switch {
	case err != nil:
		return err
	case isLeaving(claim) && !podspec.HasStarted(pod):
		return fmt.Errorf("PersistentVolumeClaim %q is being deleted", claim.Name)
	case claim.Status.Phase != v1.ClaimBound || claim.Spec.VolumeName == "":
		return fmt.Errorf("PersistentVolumeClaim %q is not bound", claim.Name)
	case source.Ephemeral != nil:
		if err := ephemeral.VolumeIsForPod(pod, claim); err != nil {
			return err
		}
	}
	pv, err := m.API.PersistentVolume(ctx, claim.Spec.VolumeName)
	if err != nil {
		return fmt.Errorf("getting PersistentVolume %q: %w", claim.Spec.VolumeName, unlessAnswered(err))
	}
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return fmt.Errorf("PersistentVolume %q is not bound to PersistentVolumeClaim %q", pv.Name, claim.Name)
	}
	if err := m.checkAffinity(ctx, pod, pv); err != nil {
		return err
	}
	if translator := translation.New(); translator.IsPVMigratable(pv) {
		if pv, err = translator.TranslateInTreePVToCSI(klog.Background(), pv); err != nil {
			return fmt.Errorf("translating PersistentVolume %q to CSI: %w", claim.Spec.VolumeName, err)
		}
	}
	volume.bind(claim, pv, source)
	return nil
}

func (v *Volume) bind(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume, source *v1.Volume) {
	readOnly := func(source *v1.Volume) bool {
		return source.PersistentVolumeClaim != nil && source.PersistentVolumeClaim.ReadOnly
	}
	v.claim, v.PV, v.ReadOnly, v.mountReadOnly, v.names = claim, pv, readOnly(source), true, nil
	for i := range v.pod.Spec.Volumes {
		if other := &v.pod.Spec.Volumes[i]; claimName(v.pod, other) == v.Claim {
			v.mountReadOnly = v.mountReadOnly && readOnly(other)
			v.names = append(v.names, other.Name)
		}
	}
}

// isLeaving is false for a deleted claim that is kept for its pods. Refusing one of those would leave both stuck.
func isLeaving(claim *v1.PersistentVolumeClaim) bool {
	return claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, claimProtection)
}

func (m *Manager) claim(ctx context.Context, volume *Volume) (*v1.PersistentVolumeClaim, error) {
	claim, err := m.API.Claim(ctx, volume.pod.Namespace, volume.Claim)
	if err != nil {
		return nil, fmt.Errorf("getting PersistentVolumeClaim %q: %w", volume.Claim, unlessAnswered(err))
	}
	return claim, nil
}

// checkAffinity keeps a pod that bypassed the scheduler from taking this node's folder for another node's.
func (m *Manager) checkAffinity(ctx context.Context, pod *v1.Pod, pv *v1.PersistentVolume) error {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil || podspec.HasStarted(pod) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_ = m.Scheduler.Await(ctx, m.stager.nodeKnown) // or else go by the labels that the configuration gives
	matches, err := scheduling.MatchNodeSelectorTerms(m.Node.Current(), pv.Spec.NodeAffinity.Required)
	if !matches {
		return errors.Join(fmt.Errorf("the node affinity of PersistentVolume %q does not match this node", pv.Name), err)
	}
	return nil
}

func checkMode(pod *v1.Pod, name string, block bool) error {
	for c := range podspec.Containers(pod) {
		if block && slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == name }) {
			return fmt.Errorf("volume %s has volumeMode Block, but is specified in volumeMounts", name)
		}
		if !block && slices.ContainsFunc(c.VolumeDevices, func(device v1.VolumeDevice) bool { return device.Name == name }) {
			return fmt.Errorf("volume %s has volumeMode Filesystem, but is specified in volumeDevices", name)
		}
	}
	return nil
}

// kindName is the source's field, as users spell it.
func kindName(spec *v1.PersistentVolumeSpec) string {
	var fields map[string]json.RawMessage
	if text, err := json.Marshal(spec.PersistentVolumeSource); err != nil || json.Unmarshal(text, &fields) != nil || len(fields) == 0 {
		return "unknown"
	}
	return strings.Join(slices.Sorted(maps.Keys(fields)), ", ")
}

// Block reports whether containers get a raw device.
func (v *Volume) Block() bool { return isBlock(v.PV) }

func isBlock(pv *v1.PersistentVolume) bool {
	return ptr.Deref(pv.Spec.VolumeMode, "") == v1.PersistentVolumeBlock
}

func (v *Volume) canGrow() bool { return v.Claim != "" && !v.mountReadOnly }

// Group is the supplemental group that the PersistentVolume's annotation gives its pods, or nil.
func (v *Volume) Group() *int64 {
	group, err := strconv.ParseUint(v.PV.Annotations[groupAnnotation], 10, 31)
	if err != nil {
		return nil
	}
	return new(int64(group))
}

// Kind is the volume's kind as its folder is named.
func (v *Volume) Kind() string {
	switch spec := &v.PV.Spec; {
	case spec.CSI != nil:
		return kindCSI
	case spec.Local != nil:
		return kindLocal
	case spec.NFS != nil:
		return kindNFS
	case spec.ISCSI != nil:
		return kindISCSI
	}
	return "host-path"
}

func (v *Volume) hasMode(mode v1.PersistentVolumeAccessMode) bool {
	return slices.Contains(v.PV.Spec.AccessModes, mode)
}

func (v *Volume) place() place {
	return place{uid: v.pod.UID, kind: v.Kind(), name: v.PV.Name, block: v.Block(), lun: v.lun}
}

func (v *Volume) spec() staging.Spec {
	return staging.Spec{PV: v.PV, FSGroup: v.security().FSGroup, ReadOnly: v.mountReadOnly}
}

func (v *Volume) security() v1.PodSecurityContext {
	return ptr.Deref(v.pod.Spec.SecurityContext, v1.PodSecurityContext{})
}
