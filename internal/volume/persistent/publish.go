package persistent

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

// setUpCSI reports whether the driver calls for it to be repeated.
func (m *Manager) setUpCSI(ctx context.Context, t *turn, volume *Volume, phase mountPhase) (repeats bool, err error) {
	t.begin("waiting for CSI driver %s to answer NodeGetCapabilities", t.Volume.Driver)
	driver, err := m.Drivers.Get(ctx, t.Volume.Driver)
	if err != nil {
		return false, err
	}
	republishes := ptr.Deref(driver.Spec.RequiresRepublish, false)
	if phase != complete || republishes {
		if err := m.publish(ctx, t, volume, driver, phase); err != nil {
			return false, err
		}
	}
	// The driver of an inline volume may write new files each time.
	newFiles := phase == notSetUp || republishes && volume.Claim == ""
	switch {
	case volume.Block() && phase != complete:
		err = m.mapDevice(volume, m.target(volume.place()))
	case !volume.Block() && newFiles && agentSetsGroup(volume, driver):
		err = m.setGroup(ctx, t, volume)
	}
	if err != nil {
		return false, err
	}
	expands := driver.Expands && volume.canGrow()
	if expands {
		m.expandCSI(ctx, t, volume, driver)
	}
	return republishes || expands, nil
}

func (m *Manager) describeFor(t *turn, volume *Volume, driver *csi.Driver) *csi.Volume {
	described := describe(t.Volume, volume.spec(), driver, t.Label, t.PublishContext)
	described.TargetPath = m.target(volume.place())
	return described
}

func (m *Manager) publish(ctx context.Context, t *turn, volume *Volume, driver *csi.Driver, phase mountPhase) error {
	t.begin("getting the secrets and tokens that CSI driver %s asks for", driver.Name)
	described := m.describeFor(t, volume, driver)
	secrets, err := m.addPodFacts(ctx, described, volume, driver)
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	if err := m.recordUse(t, volume); err != nil {
		return err
	}
	if phase == notSetUp && !podspec.HasStarted(volume.pod) { // a crash may have cut the last failure's clearing short
		m.clearTarget(volume)
	}
	t.begin("waiting for CSI driver %s to answer NodePublishVolume", driver.Name)
	before := t.Published
	t.Published = max(before, staging.Maybe)
	switch err = driver.Publish(m.life, described, secrets); {
	case err == nil:
		t.Published = staging.Done
		return nil
	case csi.Refused(err): // which changes nothing, not even what is unknown
		t.Published = before
	}
	if phase == notSetUp {
		m.clearTarget(volume)
	}
	return err
}

// clearTarget removes the empty folder that a failed publish has left. The secrets-store driver would take it for
// a volume that it has just filled.
func (m *Manager) clearTarget(volume *Volume) {
	target := m.target(volume.place())
	if there, _ := m.presenceAt(target); there != plain || volume.Block() {
		return
	}
	if err := m.Disk.Remove(target); err != nil && !isNotEmpty(err) {
		slog.Warn("Cannot remove what a failed NodePublishVolume has left", "uid", volume.pod.UID, "error", err)
	}
}

// recordUse puts on the disk all that unpublishing needs.
func (m *Manager) recordUse(t *turn, volume *Volume) error {
	at := volume.place()
	r := m.podRecord(t.Volume, at.name, t.Label)
	if err := m.writeRecord(m.recordPath(at), r); err != nil || !at.block {
		return err
	}
	if err := m.Disk.MkdirAll(filepath.Dir(m.target(at))); err != nil {
		return err
	}
	return m.link(m.target(at), m.trace(at))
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
