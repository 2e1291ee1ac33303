package persistent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

// Owns reports whether an entry of a pod's folder, such as volumes/kubernetes.io~csi/pv1, is one for TearDown.
func Owns(entry string) bool {
	_, ok := placeOf("", entry)
	return ok
}

// TearDown unmounts one volume from a pod's folder and removes its entry, from what the disk shows. It unstages nothing.
func (m *Manager) TearDown(ctx context.Context, uid types.UID, entry string) error {
	at, ok := placeOf(uid, entry)
	if !ok {
		return fmt.Errorf("%q is not the entry of a persistent volume", entry)
	}
	at = m.locate(at)
	found, _ := m.useAt(at) // without a record it is unmounted without its driver
	return m.stager.inTurn(ctx, found.Use, staging.Unpublish, func(t *turn) error {
		t.begin("unmounting %s", m.target(at))
		if at.block {
			if err := m.Disk.UnmapDevice(m.deviceMap(at)); err != nil {
				return err
			}
		}
		if err := m.unpublish(ctx, t, at); err != nil {
			return err
		}
		if err := m.removeTarget(at); err != nil {
			return err
		}
		t.Published = staging.Undone
		var err error
		if at.kind == kindCSI && !at.block {
			err = m.removeRecord(m.recordPath(at))
		} else {
			err = m.removeEmpty(m.trace(at))
		}
		t.Gone = err == nil
		return err
	})
}

func (m *Manager) unpublish(ctx context.Context, t *turn, at place) error {
	target := m.target(at)
	if t.Volume.Driver == "" {
		return m.Disk.Unmount(target)
	}
	if isMount, err := m.Disk.IsMount(target); err != nil || !isMount && t.Published == staging.Undone {
		return err
	}
	driver, err := m.Drivers.Get(ctx, t.Volume.Driver)
	if err != nil {
		return err
	}
	t.begin("waiting for CSI driver %s to answer NodeUnpublishVolume", driver.Name)
	t.Published = staging.Maybe
	if err := driver.Unpublish(m.life, t.Volume.Handle, target); err != nil && csi.Code(err) != codes.NotFound {
		return err
	}
	if isMount, err := m.Disk.IsMount(target); isMount || err != nil {
		return errors.Join(fmt.Errorf("CSI driver %s has not cleared the volume's path: %s is still mounted", driver.Name, target), err)
	}
	return nil
}

// removeTarget removes an unmounted mount point. Files in it were written beside the volume, and may be the only
// copy. They are moved out of the pod's folder, so that the pod can leave.
func (m *Manager) removeTarget(at place) error {
	target := m.target(at)
	err := m.removeEmpty(target)
	if !isNotEmpty(err) {
		return err
	}
	if below, belowErr := m.Disk.MountsBelow(target); len(below) > 0 || belowErr != nil {
		return errors.Join(fmt.Errorf("something is still mounted below %s", target), belowErr)
	}
	kept := filepath.Join(m.Layout.State(), "leftovers", fmt.Sprintf("%s_%s_%d", at.uid, at.name, m.Scheduler.Now().Unix()))
	if err := m.Disk.MkdirAll(filepath.Dir(kept)); err != nil {
		return err
	}
	if moveErr := m.Disk.Rename(target, kept); moveErr != nil {
		return errors.Join(err, moveErr)
	}
	slog.Warn("Kept files that were left where a volume had been mounted", "uid", at.uid, "volume", at.name, "path", kept)
	return nil
}
