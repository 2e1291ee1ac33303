package persistent

import (
	"crypto/sha256"
	"encoding/hex"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/safefs"
)

// The kinds of volume, as their folders are named.
const (
	kindCSI   = "csi"
	kindLocal = "local-volume"
	kindNFS   = "nfs"
)

const (
	folderMode  = 0o750
	recordFile  = "vol_data.json"
	globalMount = "globalmount"
)

// place is where in a pod's folder a volume is. One without a UID stands for a staged volume that no pod uses.
type place struct {
	uid   types.UID
	kind  string
	name  string // the PersistentVolume's, or the inline volume's
	block bool
}

func csiIdentity(driver, handle string) identity {
	return identity{id: v1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + handle), driver: driver, handle: handle}
}

// builtInIdentity gives each pod's NFS mount an identity of its own, since those share nothing.
func (p place) builtInIdentity() identity {
	id := "kubernetes.io/" + p.kind + "/" + p.name
	if p.kind == kindNFS {
		id += "/" + string(p.uid)
	}
	return identity{id: v1.UniqueVolumeName(id)}
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}

// trace is the entry in the pod's folder: a folder or, for a device, a link.
func (m *Manager) trace(at place) string {
	if at.block {
		return filepath.Join(m.Layout.Pod(at.uid), "volumeDevices", "kubernetes.io~"+at.kind, at.name)
	}
	return m.Layout.Volume(at.uid, at.kind, at.name)
}

func (m *Manager) plugin(kind string, below ...string) string {
	return filepath.Join(m.Layout.Root, "plugins", "kubernetes.io", kind, filepath.Join(below...))
}

// target is what the runtime is given.
func (m *Manager) target(at place) string {
	switch {
	case at.kind == kindCSI && at.block:
		return m.plugin(kindCSI, "volumeDevices", "publish", at.name, string(at.uid))
	case at.kind == kindCSI:
		return filepath.Join(m.trace(at), "mount")
	}
	return m.trace(at)
}

// staging is the mount that a volume's pods share.
func (m *Manager) staging(at place, who identity) string {
	switch {
	case at.kind == kindLocal:
		return m.plugin(kindLocal, "mounts", at.name)
	case at.block:
		return m.plugin(kindCSI, "volumeDevices", "staging", at.name)
	}
	return m.plugin(kindCSI, who.driver, digest(who.handle), globalMount)
}

// recordPath is the file that names a CSI volume's driver and handle.
func (m *Manager) recordPath(at place) string {
	if at.block {
		return m.plugin(kindCSI, "volumeDevices", at.name, "data", recordFile)
	}
	return filepath.Join(m.trace(at), recordFile)
}

// deviceMap is a bind mount of a device, one for each pod that has it.
func (m *Manager) deviceMap(at place) string {
	if at.kind == kindCSI {
		return m.plugin(kindCSI, "volumeDevices", at.name, "dev", string(at.uid))
	}
	return filepath.Join(m.Layout.Root, "plugins", "kubernetes.io~"+at.kind, "volumeDevices", at.name, string(at.uid))
}

func (m *Manager) isMounted(at place) bool {
	path := m.target(at)
	if at.block {
		path = m.deviceMap(at)
	}
	mounted, _ := safefs.IsMount(path)
	return mounted
}

// isLast reports whether no other holder needs the use's staging. It needs the turn.
func (m *Manager) isLast(u *use) bool {
	for other := range u.shared.holders {
		if other != u.place && m.staging(other, u.identity) == m.staging(u.place, u.identity) {
			return false
		}
	}
	return true
}
