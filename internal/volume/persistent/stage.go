package persistent

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

// ReasonAttachLimit rejects a pod whose volume the node has no room to attach.
const ReasonAttachLimit = "VolumeAttachmentLimitExceeded"

// perform does the shared work that the machine has asked for.
func (m *Manager) perform(call staging.Call) (result staging.Result) {
	var err error
	switch isCSI := call.Volume.Driver != ""; {
	case call.Kind == staging.ReadAttachment:
		result.PublishContext, err = m.readAttachment(m.life, call.Volume)
	case call.Kind == staging.Stage && isCSI:
		result.NoEffect, err = m.stageCSI(m.life, call)
	case call.Kind == staging.Stage && call.Volume.Target != "":
		err = m.stageISCSI(m.life, call)
	case call.Kind == staging.Stage:
		err = m.stageLocal(call)
	case isCSI:
		err = m.unstageCSI(m.life, call)
	case call.Volume.Target != "":
		err = m.unstageISCSI(m.life, call.Volume)
	default:
		err = m.unstageLocal(call.Volume)
	}
	if err == nil {
		return result
	}
	if call.Kind == staging.Unstage && m.life.Err() == nil { // no pod is left to be told
		slog.Warn("Cannot unstage a volume that no pod uses", "volume", call.Volume.Name, "error", err)
	}
	result.Problem = podspec.ProblemOf(err, "")
	return result
}

// readAttachment returns what the driver's controller passes to its node.
func (m *Manager) readAttachment(ctx context.Context, volume staging.Volume) (publishContext map[string]string, err error) {
	name := volume.AttachmentName(m.NodeName)
	attachment, err := m.API.Attachment(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("getting VolumeAttachment %s: %w", name, err)
	}
	failure := attachment.Status.AttachError
	switch {
	case attachment.DeletionTimestamp != nil:
		return nil, fmt.Errorf("VolumeAttachment %s is being deleted", name)
	case attachment.Status.Attached:
		return attachment.Status.AttachmentMetadata, nil
	case failure == nil:
		return nil, fmt.Errorf("CSI driver %s has not attached the volume yet (VolumeAttachment %s)", volume.Driver, name)
	}
	problem := &podspec.Problem{Cause: podspec.AttachFailed, Message: fmt.Sprintf("CSI driver %s cannot attach the volume: %s", volume.Driver, failure.Message)}
	limitChanges := m.Drivers.Registered()[volume.Driver].Spec.NodeAllocatableUpdatePeriodSeconds != nil
	if ptr.Deref(failure.ErrorCode, 0) != int32(codes.ResourceExhausted) || !limitChanges {
		return nil, problem
	}
	// The scheduler went by an old limit. With the new one, the pod's successor goes elsewhere.
	if err := m.Drivers.RefreshLimit(ctx, volume.Driver); err != nil {
		return nil, fmt.Errorf("%w; %w", problem, err)
	}
	problem.Reason, problem.Final = ReasonAttachLimit, true
	problem.Message = fmt.Sprintf("CSI driver %s cannot attach more volumes to this node: %s", volume.Driver, failure.Message)
	return nil, problem
}

// describe is what every call about the volume says.
func describe(volume staging.Volume, spec staging.Spec, driver *csi.Driver, label string, publishContext map[string]string) *csi.Volume {
	pv := &spec.PV.Spec
	described := &csi.Volume{
		Handle: volume.Handle, Block: volume.Block, FSType: pv.CSI.FSType, MountOptions: pv.MountOptions,
		FSGroup: spec.FSGroup, ReadOnly: spec.ReadOnly, Attributes: pv.CSI.VolumeAttributes, PublishContext: publishContext,
	}
	if len(pv.AccessModes) > 0 {
		described.AccessMode = pv.AccessModes[0]
	}
	if driver.Stages {
		described.StagingPath = volume.Path
	}
	if label != "" {
		described.MountOptions = append(slices.Clone(pv.MountOptions), fmt.Sprintf("context=%q", label))
	}
	return described
}

func (m *Manager) stageCSI(ctx context.Context, call staging.Call) (noEffect bool, err error) {
	volume := call.Volume
	driver, err := m.Drivers.Get(ctx, volume.Driver)
	if err != nil || !driver.Stages {
		return true, err
	}
	secrets, err := m.secrets(ctx, call.Spec.PV.Spec.CSI.NodeStageSecretRef)
	if err != nil {
		return true, err
	}
	r := record{Handle: volume.Handle, Driver: volume.Driver, SELinuxLabel: call.Label}
	if volume.Block { // its pods have no records of their own
		r = m.podRecord(volume, call.Spec.PV.Name, "")
	}
	if err := m.writeRecord(m.stagingRecord(volume), r); err != nil {
		return true, err
	}
	if err := m.makeMountPoint(volume.Path); err != nil {
		return true, err
	}
	err = driver.Stage(ctx, describe(volume, call.Spec, driver, call.Label, call.PublishContext), secrets)
	return csi.Refused(err), err
}

func (m *Manager) unstageCSI(ctx context.Context, call staging.Call) error {
	volume := call.Volume
	// The folder is made before staging, and removed only after unstaging.
	there, err := m.presenceAt(volume.Path)
	if err != nil {
		return err
	}
	if there == mountPoint && !volume.Block {
		if err := m.checkUnused(volume.Path); err != nil {
			return err
		}
	}
	if mayBeStaged := there == plain && call.Staged != staging.Undone; there == mountPoint || mayBeStaged {
		driver, err := m.Drivers.Get(ctx, volume.Driver)
		if err == nil && driver.Stages {
			err = driver.Unstage(ctx, volume.Handle, volume.Path)
		}
		if err != nil && csi.Code(err) != codes.NotFound {
			return err
		}
	}
	if err := m.removeEmpty(volume.Path); err != nil {
		return fmt.Errorf("CSI driver %s has not cleared the volume's staging path: %w", volume.Driver, err)
	}
	if !volume.Block {
		return m.removeRecord(m.stagingRecord(volume))
	}
	name := filepath.Base(volume.Path)
	if err := m.removeEmpty(m.blockTargets(name), m.deviceMaps(kindCSI, name)); err != nil {
		return err
	}
	if err := m.removeRecord(m.stagingRecord(volume)); err != nil {
		return err
	}
	return m.removeEmpty(m.plugin(kindCSI, devicesFolder, name))
}

// checkUnused keeps a disk from being detached under someone else's mount of it.
func (m *Manager) checkUnused(path string) error {
	others, err := m.Disk.OtherMounts(path)
	// A root folder that is a bind mount shows each of its mounts twice.
	belowRoot := strings.TrimPrefix(path, m.Layout.Root)
	if others = slices.DeleteFunc(others, func(other string) bool { return strings.HasSuffix(other, belowRoot) }); len(others) > 0 {
		return fmt.Errorf("the volume's disk is also mounted at %s", strings.Join(others, ", "))
	}
	return err
}
