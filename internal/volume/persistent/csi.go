package persistent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/volume/csi"
	"cleat/internal/volume/safefs"
)

// Calls that change something run under m.life, not under the use's context. Were a pod's deletion to cut one
// short, the driver might mount the volume after it had answered the call to unmount it.

func (m *Manager) driverOf(ctx context.Context, u *use) (*csi.Driver, error) {
	m.begin(u, "waiting for CSI driver %s to register, or to answer NodeGetCapabilities", u.driver)
	return m.Drivers.Get(ctx, u.driver)
}

func lifecycle(volume *Volume) storagev1.VolumeLifecycleMode {
	if volume.Claim == "" {
		return storagev1.VolumeLifecycleEphemeral
	}
	return storagev1.VolumeLifecyclePersistent
}

func (m *Manager) setUpCSI(ctx context.Context, u *use, volume *Volume) error {
	driver, err := m.driverOf(ctx, u)
	if err != nil {
		return err
	}
	mode, modes := lifecycle(volume), driver.Spec.VolumeLifecycleModes
	if !slices.Contains(modes, mode) && (len(modes) > 0 || mode != storagev1.VolumeLifecyclePersistent) {
		return fmt.Errorf("CSI driver %s has no CSIDriver object that lists %s in volumeLifecycleModes", u.driver, mode)
	}
	if mode == storagev1.VolumeLifecyclePersistent && needsAttaching(driver) {
		if u.publishContext, err = m.awaitAttachment(ctx, u, driver); err != nil {
			return err
		}
		if driver, err = m.driverOf(ctx, u); err != nil { // that can have taken long
			return err
		}
	}
	return m.inTurn(ctx, u, func() error {
		if err := m.traceCSI(u, volume, driver); err != nil {
			return err
		}
		if err := m.stage(ctx, u, volume, driver); err != nil {
			return err
		}
		if err := m.publish(ctx, u, volume, driver); err != nil {
			return err
		}
		if u.block {
			err = m.mapDevice(u, m.target(u.place))
		} else if agentSetsGroup(volume, driver) {
			err = m.setGroup(ctx, u, volume)
		}
		if err == nil {
			m.expandCSI(ctx, u, volume, driver)
		}
		return err
	})
}

// traceCSI puts on the disk all that tearing down needs.
func (m *Manager) traceCSI(u *use, volume *Volume, driver *csi.Driver) error {
	label, held := u.shared.holders[u.place]
	if !held {
		var err error
		if label, err = mountLabel(volume, driver); err != nil {
			return err
		}
	}
	if err := admit(u, volume, label); err != nil {
		return err
	}
	u.shared.holders[u.place] = label
	m.edit(u, func() { u.label = label })
	r := record{
		Name: u.name, Handle: u.handle, Driver: u.driver, Node: m.NodeName,
		Attachment: m.attachmentName(u.identity), SELinuxLabel: label,
	}
	if !u.block {
		r.Lifecycle = string(lifecycle(volume))
		return writeRecord(m.recordPath(u.place), r)
	}
	target := m.target(u.place)
	if err := errors.Join(writeRecord(m.recordPath(u.place), r), os.MkdirAll(filepath.Dir(target), folderMode)); err != nil {
		return err
	}
	return link(target, m.trace(u.place))
}

// describe needs the turn.
func (m *Manager) describe(u *use, volume *Volume, driver *csi.Driver) *csi.Volume {
	spec := &volume.PV.Spec
	described := &csi.Volume{
		Handle: u.handle, Block: u.block, FSType: spec.CSI.FSType, MountOptions: spec.MountOptions,
		FSGroup: volume.security().FSGroup, ReadOnly: volume.mountReadOnly,
		Attributes: spec.CSI.VolumeAttributes, PublishContext: u.publishContext, TargetPath: m.target(u.place),
	}
	if len(spec.AccessModes) > 0 {
		described.AccessMode = spec.AccessModes[0]
	}
	if driver.Stages && volume.Claim != "" {
		described.StagingPath = m.staging(u.place, u.identity)
	}
	if label := u.shared.holders[u.place]; label != "" {
		described.MountOptions = append(slices.Clone(spec.MountOptions), fmt.Sprintf("context=%q", label))
	}
	return described
}

// after is the progress of a step after a call. A refusal changes nothing, not even what is unknown.
func after(before progress, err error) progress {
	switch {
	case err == nil:
		return done
	case csi.Refused(err):
		return before
	}
	return max(before, maybe)
}

func (m *Manager) stage(ctx context.Context, u *use, volume *Volume, driver *csi.Driver) error {
	described := m.describe(u, volume, driver)
	path := described.StagingPath
	if path == "" || u.shared.staged[path] == done {
		return nil
	}
	secrets, err := m.secrets(ctx, volume.PV.Spec.CSI.NodeStageSecretRef)
	if err != nil {
		return err
	}
	if !u.block {
		err = writeRecord(filepath.Join(filepath.Dir(path), recordFile), record{Handle: u.handle, Driver: u.driver, SELinuxLabel: u.shared.holders[u.place]})
	}
	if err := errors.Join(err, makeMountPoint(path), ctx.Err()); err != nil {
		return err
	}
	m.begin(u, "waiting for CSI driver %s to answer NodeStageVolume", u.driver)
	err = driver.Stage(m.life, described, secrets)
	u.shared.staged[path] = after(u.shared.staged[path], err)
	return err
}

func (m *Manager) publish(ctx context.Context, u *use, volume *Volume, driver *csi.Driver) error {
	described := m.describe(u, volume, driver)
	secrets, err := m.addPodFacts(ctx, described, volume, driver)
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	m.begin(u, "waiting for CSI driver %s to answer NodePublishVolume", u.driver)
	err = driver.Publish(m.life, described, secrets)
	u.published = after(u.published, err)
	return err
}

func agentSetsGroup(volume *Volume, driver *csi.Driver) bool {
	switch policy := ptr.Deref(driver.Spec.FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy); {
	case driver.SetsGroup || policy == storagev1.NoneFSGroupPolicy:
		return false
	case policy == storagev1.FileFSGroupPolicy:
		return true
	}
	return volume.PV.Spec.CSI.FSType != "" && (volume.hasMode(v1.ReadWriteOnce) || volume.hasMode(v1.ReadWriteOncePod))
}

func (m *Manager) tendCSI(ctx context.Context, u *use, volume *Volume) error {
	driver, err := m.driverOf(ctx, u)
	if err != nil {
		return err
	}
	return m.inTurn(ctx, u, func() error {
		m.expandCSI(ctx, u, volume, driver)
		if !ptr.Deref(driver.Spec.RequiresRepublish, false) {
			return nil
		}
		if err := m.publish(ctx, u, volume, driver); err != nil || u.block || !agentSetsGroup(volume, driver) || volume.Claim != "" {
			return err
		}
		return m.changeGroup(ctx, u, volume) // the driver of an inline volume may have written new files
	})
}

func (m *Manager) tearDownCSI(ctx context.Context, u *use) error {
	if u.uid != "" {
		if err := m.unpublish(ctx, u); err != nil {
			return err
		}
	}
	last := u.id != "" && m.isLast(u)
	if last {
		if err := m.unstage(ctx, u); err != nil {
			return err
		}
	}
	switch {
	case u.uid == "":
		return nil
	case !u.block:
		return removeRecord(m.recordPath(u.place))
	case last:
		maps := filepath.Dir(m.deviceMap(u.place))
		if err := removeEmpty(filepath.Dir(m.target(u.place)), maps); err != nil {
			return err
		}
		if err := removeRecord(m.recordPath(u.place)); err != nil {
			return err
		}
		return removeEmpty(filepath.Dir(maps), m.trace(u.place))
	}
	return removeEmpty(m.trace(u.place))
}

func (m *Manager) unpublish(ctx context.Context, u *use) error {
	target := m.target(u.place)
	if err := m.unmapDevice(u); err != nil {
		return err
	}
	if u.id == "" { // no driver can be asked
		return safefs.Release(target)
	}
	if mounted, _ := safefs.IsMount(target); mounted || u.published != undone {
		driver, err := m.driverOf(ctx, u)
		if err != nil {
			return err
		}
		m.begin(u, "waiting for CSI driver %s to answer NodeUnpublishVolume", u.driver)
		if err := driver.Unpublish(ctx, u.handle, target); err != nil && csi.Code(err) != codes.NotFound {
			return err
		}
	}
	if err := removeEmpty(target); err != nil {
		return fmt.Errorf("CSI driver %s has not cleared the volume's path: %w", u.driver, err)
	}
	u.published = undone
	return nil
}

func (m *Manager) unstage(ctx context.Context, u *use) error {
	path := m.staging(u.place, u.identity)
	// The folder is made before staging, and removed only after unstaging.
	if mounted, _ := safefs.IsMount(path); mounted || u.shared.staged[path] != undone && exists(path) {
		driver, err := m.driverOf(ctx, u)
		if err != nil {
			return err
		}
		u.shared.staged[path] = maybe
		if driver.Stages {
			m.begin(u, "waiting for CSI driver %s to answer NodeUnstageVolume", u.driver)
			if err := driver.Unstage(ctx, u.handle, path); err != nil && csi.Code(err) != codes.NotFound {
				return err
			}
		}
	}
	if err := removeEmpty(path); err != nil {
		return fmt.Errorf("CSI driver %s has not cleared the volume's staging path: %w", u.driver, err)
	}
	delete(u.shared.staged, path)
	if u.block {
		return nil
	}
	return removeRecord(filepath.Join(filepath.Dir(path), recordFile))
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, os.ErrNotExist)
}

// makeMountPoint does not look into what is mounted there already, which may be broken.
func makeMountPoint(path string) error {
	if mounted, err := safefs.IsMount(path); mounted || err != nil {
		return err
	}
	return os.MkdirAll(path, folderMode)
}
