package persistent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/volume/iscsi"
	"cleat/internal/volume/staging"
)

// lunRecord is in a disk's folder, beneath its mount.
const lunRecord = "iscsi.json"

func inlineISCSI(s *v1.ISCSIVolumeSource) *v1.ISCSIPersistentVolumeSource {
	source := &v1.ISCSIPersistentVolumeSource{
		TargetPortal: s.TargetPortal, Portals: s.Portals, IQN: s.IQN, Lun: s.Lun, ISCSIInterface: s.ISCSIInterface, InitiatorName: s.InitiatorName,
		FSType: s.FSType, ReadOnly: s.ReadOnly, DiscoveryCHAPAuth: s.DiscoveryCHAPAuth, SessionCHAPAuth: s.SessionCHAPAuth,
	}
	if s.SecretRef != nil {
		source.SecretRef = &v1.SecretReference{Name: s.SecretRef.Name}
	}
	return source
}

// resolveLUN checks the disk's names, and gives its Secret a namespace.
func (v *Volume) resolveLUN() error {
	lun, err := iscsi.Of(v.PV.Name, v.PV.Spec.ISCSI)
	if err != nil {
		return err
	}
	v.PV, v.lun = v.PV.DeepCopy(), lun.Folder()
	if ref := v.PV.Spec.ISCSI.SecretRef; ref != nil && ref.Namespace == "" {
		ref.Namespace = v.pod.Namespace
	}
	return nil
}

// lunName is the name that the controller gives a disk, which has the portal as the volume spells it.
func lunName(portal, target string, number int32) v1.UniqueVolumeName {
	return v1.UniqueVolumeName(fmt.Sprintf("kubernetes.io/iscsi/%s:%s:%d", portal, target, number))
}

func (m *Manager) lunsFolder(block bool) string {
	if block {
		return m.plugin(kindISCSI, devicesFolder)
	}
	return m.plugin(kindISCSI)
}

func (m *Manager) lunVolume(folder string, block bool) staging.Volume {
	lun, _ := iscsi.InFolder(folder)
	return staging.Volume{
		Name: lunName(lun.Portals[0], lun.Target, lun.Number), Target: lun.Target, Block: block,
		Alias: lunName(strings.TrimSuffix(lun.Portals[0], ":"+iscsi.DefaultPort), lun.Target, lun.Number),
		Path:  filepath.Join(m.lunsFolder(block), folder),
	}
}

// luns lists the disks that have a folder.
func (m *Manager) luns(list func(dir string) []string) (volumes []staging.Volume) {
	for _, block := range []bool{false, true} {
		for _, iface := range list(m.lunsFolder(block)) {
			for _, name := range list(filepath.Join(m.lunsFolder(block), iface)) {
				if lun, ok := iscsi.InFolder(filepath.Join(iface, name)); ok {
					volumes = append(volumes, m.lunVolume(lun.Folder(), block))
				}
			}
		}
	}
	return volumes
}

// locate finds the disk that is at a pod's place. Nothing but the mounts says which it is, so it may find none.
func (m *Manager) locate(at place) place {
	if at.kind != kindISCSI {
		return at
	}
	var candidates []string
	if at.block {
		for _, volume := range m.luns(m.listed) {
			if sameDevice(filepath.Join(volume.Path, string(at.uid)), m.trace(at)) {
				candidates = append(candidates, volume.Path)
			}
		}
	} else {
		candidates, _ = m.Disk.OtherMounts(m.target(at))
	}
	for _, path := range candidates {
		if lun, ok := iscsi.InFolder(path); ok {
			at.lun = lun.Folder()
		}
	}
	return at
}

func (m *Manager) listed(dir string) []string {
	names, _ := m.Disk.List(dir)
	return names
}

func (m *Manager) stageISCSI(ctx context.Context, call staging.Call) error {
	pv, path := call.Spec.PV, call.Volume.Path
	if isMount, err := m.Disk.IsMount(path); isMount || err != nil {
		return err
	}
	source := pv.Spec.ISCSI
	lun, err := iscsi.Of(pv.Name, source)
	if err != nil {
		return err
	}
	chap := iscsi.CHAP{Discovery: source.DiscoveryCHAPAuth, Session: source.SessionCHAPAuth}
	if chap.Discovery || chap.Session {
		if chap.Secret, err = m.secrets(ctx, source.SecretRef); err != nil {
			return err
		}
	}
	if err := m.writeJSON(filepath.Join(path, lunRecord), lun); err != nil {
		return err
	}
	device, err := lun.Connect(ctx, chap)
	if err != nil || call.Volume.Block {
		return err
	}
	return mounter().FormatAndMount(device, path, source.FSType, mountOptions(pv, call.Spec.ReadOnly))
}

// readLUN goes by the folder's name if the record is lost or hidden.
func (m *Manager) readLUN(path string) iscsi.LUN {
	named, _ := iscsi.InFolder(path)
	var recorded iscsi.LUN
	content, err := m.Disk.ReadFile(filepath.Join(path, lunRecord))
	if err != nil || json.Unmarshal(content, &recorded) != nil || len(recorded.Portals) == 0 || recorded.Folder() != named.Folder() {
		return named
	}
	return recorded
}

func (m *Manager) unstageISCSI(ctx context.Context, volume staging.Volume) error {
	if there, err := m.presenceAt(volume.Path); there == absent || err != nil {
		return err
	} else if there == mountPoint {
		if err := m.checkUnused(volume.Path); err != nil {
			return err
		}
	}
	if err := m.Disk.Unmount(volume.Path); err != nil {
		return err
	}
	lun, record := m.readLUN(volume.Path), filepath.Join(volume.Path, lunRecord)
	for _, name := range m.listed(volume.Path) { // the maps of pods that a crash or a reboot has ended
		if volume.Block && name != lunRecord {
			if err := m.Disk.UnmapDevice(filepath.Join(volume.Path, name)); err != nil {
				return err
			}
		}
	}
	others := slices.DeleteFunc(m.luns(m.listed), func(other staging.Volume) bool { return other == volume || other.Target != volume.Target })
	sameDisk := func(other staging.Volume) bool { // through another portal or interface
		named, _ := iscsi.InFolder(other.Path)
		return named.Number == lun.Number
	}
	if !slices.ContainsFunc(others, sameDisk) {
		if err := lun.Remove(ctx); errors.Is(err, iscsi.ErrHeld) {
			// A container that mounts the node's root may have a copy of the mount, which goes only with the folder.
			return errors.Join(err, m.removeRecord(record), m.writeJSON(record, lun))
		} else if err != nil {
			return err
		}
	}
	if err := lun.LogOut(ctx, len(others) > 0); err != nil {
		return err
	}
	if err := m.removeRecord(record); err != nil {
		return err
	}
	if err := m.Disk.Remove(filepath.Dir(volume.Path)); !isNotEmpty(err) {
		return err
	}
	return nil
}
