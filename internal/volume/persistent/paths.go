package persistent

import (
	"crypto/sha256"
	"encoding/hex"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/staging"
)

// The kinds of volume, as their folders are named.
const (
	kindCSI   = "csi"
	kindLocal = "local-volume"
	kindNFS   = "nfs"
	kindISCSI = "iscsi"
)

const (
	folderMode    = 0o750
	recordFile    = "vol_data.json"
	globalMount   = "globalmount"
	volumesFolder = "volumes"
	devicesFolder = "volumeDevices"
	kindPrefix    = "kubernetes.io~"
)

// place is where in a pod's folder a volume is.
type place struct {
	uid   types.UID
	kind  string
	name  string // the PersistentVolume's, or the inline volume's
	block bool
	lun   string // the folder of an iSCSI disk, if it is known
}

// entry is the place's path below the pod's folder.
func (p place) entry() string {
	if p.block {
		return filepath.Join(devicesFolder, kindPrefix+p.kind, p.name)
	}
	return filepath.Join(volumesFolder, kindPrefix+p.kind, p.name)
}

// placeOf reports false for an entry of any other kind of volume.
func placeOf(uid types.UID, entry string) (place, bool) {
	parts := strings.Split(entry, "/")
	if len(parts) != 3 {
		return place{}, false
	}
	at := place{uid: uid, kind: strings.TrimPrefix(parts[1], kindPrefix), name: parts[2], block: parts[0] == devicesFolder}
	known := at.kind == kindCSI || at.kind == kindLocal || at.kind == kindISCSI || at.kind == kindNFS && !at.block
	return at, known && at.entry() == entry
}

// csiVolume names a CSI volume. The place is any pod's for it.
func (m *Manager) csiVolume(at place, driver, handle string, inline bool) staging.Volume {
	volume := staging.Volume{Name: v1.UniqueVolumeName(staging.CSIPrefix + driver + "^" + handle), Driver: driver, Handle: handle, Block: at.block}
	switch {
	case at.block:
		volume.Path = m.plugin(kindCSI, devicesFolder, "staging", at.name)
	case !inline:
		volume.Path = m.plugin(kindCSI, driver, digest(handle), globalMount)
	}
	return volume
}

// builtInVolume makes each pod's NFS mount a volume of its own, since those share nothing. So is the place
// of an iSCSI disk that is no longer mounted.
func (m *Manager) builtInVolume(at place) staging.Volume {
	if at.lun != "" {
		return m.lunVolume(at.lun, at.block)
	}
	name := v1.UniqueVolumeName("kubernetes.io/" + at.kind + "/" + at.name)
	if at.kind != kindLocal {
		return staging.Volume{Name: name + "/" + v1.UniqueVolumeName(at.uid)}
	}
	return staging.Volume{Name: name, Path: m.plugin(kindLocal, "mounts", at.name)}
}

func (m *Manager) use(volume *Volume) staging.Use {
	at := volume.place()
	use := staging.Use{Pod: at.uid, Entry: at.entry()}
	if source := volume.PV.Spec.CSI; source != nil {
		use.Volume = m.csiVolume(at, source.Driver, source.VolumeHandle, volume.Claim == "")
	} else {
		use.Volume = m.builtInVolume(at)
	}
	return use
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}

// trace is the entry in the pod's folder: a folder or, for a device, a link.
func (m *Manager) trace(at place) string { return filepath.Join(m.Layout.Pod(at.uid), at.entry()) }

func (m *Manager) plugin(kind string, below ...string) string {
	return filepath.Join(m.Layout.Plugins(), "kubernetes.io", kind, filepath.Join(below...))
}

// target is what the runtime is given.
func (m *Manager) target(at place) string {
	switch {
	case at.kind == kindCSI && at.block:
		return filepath.Join(m.blockTargets(at.name), string(at.uid))
	case at.kind == kindCSI:
		return filepath.Join(m.trace(at), "mount")
	}
	return m.trace(at)
}

// blockTargets is the folder in which a CSI driver publishes a raw device, once for each pod.
func (m *Manager) blockTargets(name string) string {
	return m.plugin(kindCSI, devicesFolder, "publish", name)
}

// recordPath is the file that names a CSI volume's driver and handle. A raw device's pods share one.
func (m *Manager) recordPath(at place) string {
	if at.block {
		return m.plugin(kindCSI, devicesFolder, at.name, "data", recordFile)
	}
	return filepath.Join(m.trace(at), recordFile)
}

// stagingRecord is the record that outlives a CSI volume's pods.
func (m *Manager) stagingRecord(volume staging.Volume) string {
	if volume.Block {
		return m.recordPath(place{name: filepath.Base(volume.Path), block: true})
	}
	return filepath.Join(filepath.Dir(volume.Path), recordFile)
}

// deviceMaps is the folder of a device's bind mounts, one for each pod that has it.
func (m *Manager) deviceMaps(kind, name string) string {
	if kind == kindCSI {
		return m.plugin(kindCSI, devicesFolder, name, "dev")
	}
	return filepath.Join(m.Layout.Plugins(), kindPrefix+kind, devicesFolder, name)
}

func (m *Manager) deviceMap(at place) string {
	if at.kind == kindISCSI {
		return filepath.Join(m.lunsFolder(true), at.lun, string(at.uid))
	}
	return filepath.Join(m.deviceMaps(at.kind, at.name), string(at.uid))
}

// lastMount is the last mount that setting up makes.
func (m *Manager) lastMount(at place) string {
	if at.block {
		return m.deviceMap(at)
	}
	return m.target(at)
}
