package persistent

import (
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/staging"
)

// survey is one reading of the disk.
type survey struct {
	*Manager
	staging.Found
	err error
}

// recover reads all that may be mounted, whichever agent mounted it.
func (m *Manager) recover() (staging.Found, error) {
	s := &survey{Manager: m}
	s.stagedDevices() // first, since it may add to pods' folders
	for _, uid := range s.list(m.Layout.Pods()) {
		s.pod(types.UID(uid))
	}
	for _, driver := range s.list(m.plugin(kindCSI)) {
		if driver != devicesFolder {
			s.stagedBy(driver)
		}
	}
	for _, name := range append(s.list(m.plugin(kindLocal, "mounts")), s.list(m.deviceMaps(kindLocal, ""))...) {
		s.staged(m.builtInVolume(place{kind: kindLocal, name: name}), "")
	}
	for _, volume := range m.luns(s.list) {
		s.staged(volume, "")
	}
	for _, kind := range s.list(m.plugin("")) {
		if kind == kindCSI || kind == kindLocal || kind == kindISCSI {
			continue
		}
		if below, err := m.Disk.MountsBelow(m.plugin(kind)); mayBe(len(below) > 0, err) {
			s.Strays = append(s.Strays, staging.Stray{Marker: "kubernetes.io/" + kind + "/"})
		}
	}
	return s.Found, s.err
}

// list goes by the mount table if a folder cannot be read, so that this costs only the pod or volume that it belongs to.
// What is not mounted can wait until its owner's steps read the folder again.
func (s *survey) list(dir string) []string {
	names, err := s.Disk.List(dir)
	if err == nil {
		return names
	}
	slog.Warn("Cannot read a folder of volumes, so only what is mounted there is known", "error", err)
	top, _, _ := strings.Cut(strings.TrimPrefix(dir, s.Layout.Root+"/"), "/")
	top = filepath.Join(s.Layout.Root, top) // the way to it leads through no folder of a pod or a driver
	mounts, err := s.Disk.MountsBelow(top)
	s.err = errors.Join(s.err, err)
	for _, mount := range mounts {
		if path, inside := strings.CutPrefix(filepath.Join(top, mount), dir+"/"); inside {
			name, _, _ := strings.Cut(path, "/")
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *survey) used(found staging.FoundUse) {
	if !slices.Contains(s.Uses, found) {
		s.Uses = append(s.Uses, found)
	}
}

// mayBe takes what cannot be looked at to be there. One unreadable mount must not keep the agent from starting.
func mayBe(there bool, err error) bool {
	if err != nil {
		slog.Warn("Cannot tell whether a volume is mounted", "error", err)
	}
	return there || err != nil
}

func (s *survey) staged(volume staging.Volume, label string) {
	s.Uses = append(s.Uses, staging.FoundUse{Use: staging.Use{Volume: volume}, Label: label})
}

func (s *survey) pod(uid types.UID) {
	for _, folder := range []string{volumesFolder, devicesFolder} {
		for _, kind := range s.list(filepath.Join(s.Layout.Pod(uid), folder)) {
			for _, name := range s.list(filepath.Join(s.Layout.Pod(uid), folder, kind)) {
				if at, ours := placeOf(uid, filepath.Join(folder, kind, name)); ours {
					s.podVolume(s.locate(at))
				} else { // a kind that needs no attaching is in no name
					s.Strays = append(s.Strays, staging.Stray{Pod: uid, Marker: strings.ReplaceAll(kind, "~", "/") + "/"})
				}
			}
		}
	}
}

func (s *survey) podVolume(at place) {
	found, err := s.useAt(at)
	if err != nil {
		if !mayBe(s.Disk.IsMount(s.target(at))) {
			return // a crash came before the record was written, or after it was removed
		}
		slog.Warn("The record of a mounted CSI volume is damaged", "uid", at.uid, "volume", at.name, "error", err)
	}
	s.used(found)
}

// useAt says which volume is at a place. With the error of a record that cannot be read, it names no volume.
func (m *Manager) useAt(at place) (staging.FoundUse, error) {
	found := staging.FoundUse{Use: staging.Use{Pod: at.uid, Entry: at.entry()}}
	if at.kind != kindCSI {
		found.Volume = m.builtInVolume(at)
		return found, nil
	}
	r, err := m.readRecord(m.recordPath(at))
	if err == nil {
		found.Volume, found.Label = m.csiVolume(at, r.Driver, r.Handle, r.Lifecycle == storagev1.VolumeLifecycleEphemeral), r.SELinuxLabel
	}
	return found, err
}

func (s *survey) stagedBy(driver string) {
	for _, hash := range s.list(s.plugin(kindCSI, driver)) {
		path := s.plugin(kindCSI, driver, hash, globalMount)
		r, err := s.readRecord(s.plugin(kindCSI, driver, hash, recordFile))
		switch volume := s.csiVolume(place{}, r.Driver, r.Handle, false); {
		case err == nil && volume.Path == path:
			s.staged(volume, r.SELinuxLabel)
		case mayBe(s.Disk.IsMount(path)):
			s.unnamed(path, staging.CSIPrefix+driver+"^", err)
		}
	}
}

// unnamed notes a staging that no driver can be asked to undo, unless a pod's record names the volume.
func (s *survey) unnamed(path, marker string, err error) {
	slog.Warn("The record of a staged CSI volume is damaged", "path", path, "error", err)
	s.Strays = append(s.Strays, staging.Stray{Marker: marker})
}

func (s *survey) stagedDevices() {
	for _, name := range s.list(s.plugin(kindCSI, devicesFolder)) {
		at := place{kind: kindCSI, name: name, block: true}
		found, err := s.useAt(at)
		if err != nil {
			if path := s.csiVolume(at, "", "", false).Path; mayBe(s.Disk.Exists(path)) {
				s.unnamed(path, staging.CSIPrefix, err)
			}
			continue
		}
		s.staged(found.Volume, "")
		for _, uid := range s.list(s.blockTargets(name)) {
			at.uid, found.Pod = types.UID(uid), types.UID(uid)
			s.used(found) // the pod's folder has only a link, which no mount table shows
			// The upstream kubelet makes that link only after the device is published.
			if mayBe(s.Disk.Exists(s.trace(at))) {
				continue
			}
			if err := s.link(s.target(at), s.trace(at)); err != nil {
				slog.Warn("Cannot link a published device into its pod's folder, so it stays staged", "uid", uid, "volume", name, "error", err)
			}
		}
	}
}
