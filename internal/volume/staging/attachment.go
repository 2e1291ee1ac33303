package staging

import (
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// CSIPrefix begins the name of every CSI volume.
const CSIPrefix = "kubernetes.io/csi/"

// list is the Node's volumesInUse.
type list struct {
	takenOver bool
	// inherited has the names that the Node had when the agent started, and that are of no known volume.
	inherited []v1.UniqueVolumeName
	strays    []Stray
	sent      []v1.UniqueVolumeName // sorted
	everSent  bool
}

// takeOverList keeps listed what the disk shows, before any driver has said whether it attaches.
func (m *Machine) takeOverList(node Node) {
	if m.inUse.takenOver || !node.Known {
		return
	}
	m.inUse.takenOver, m.inUse.inherited = true, slices.Clone(node.InUse)
	for _, v := range m.volumes {
		if v.Alias != "" && slices.Contains(node.InUse, v.Alias) {
			v.listedAs = v.Alias
		}
		v.listed = v.listed || slices.Contains(node.InUse, v.listedAs)
		m.inUse.inherited = slices.DeleteFunc(m.inUse.inherited, func(name v1.UniqueVolumeName) bool { return name == v.listedAs })
	}
}

func (m *Machine) needsAttaching(v *volume) bool {
	if v.Target != "" { // attaching does nothing to such a disk, but keeps it to one node
		return !m.noController
	}
	driver := m.drivers[v.Driver]
	return driver.Described && v.Path != "" && ptr.Deref(driver.Spec.AttachRequired, true)
}

// followAttachment lists the volume, and then looks for it among those attached.
//
// The order matters. The controller takes a volume out of volumesAttached before it detaches it, and does not detach
// one that is in volumesInUse. So a volume that is seen attached after it was listed stays attached.
func (m *Machine) followAttachment(v *volume, node Node, now time.Time) {
	switch {
	case m.needsAttaching(v):
		v.listed = v.listed || len(v.uses) > 0
	case !m.lacksDriver(v) && !v.recorded:
		// Drivers are often installed together with the object that says that they need no attaching.
		v.listed = false
	}
	wasReported, wasAttached := v.reported, v.attached
	_, sent := slices.BinarySearch(m.inUse.sent, v.listedAs)
	v.reported = v.listed && sent && slices.Contains(node.Reported, v.listedAs)
	v.attached = v.reported && slices.Contains(node.Attached, v.listedAs)

	read := &v.calls[ReadAttachment]
	switch {
	case v.Target != "": // it has no VolumeAttachment
		v.attachmentRead = v.attached
	case v.attached && !wasAttached:
		read.causeChanged()
	case wasAttached && !v.attached: // by force: the next attachment may be another device
		read.causeChanged()
		v.attachmentRead, v.staged = false, min(v.staged, Maybe)
		v.calls[Stage].outdated = v.calls[Stage].running
	case v.reported && !wasReported:
		read.retryAt = now.Add(firstLook)
	}
}

// hasDamagedUse reports whether some pod has a CSI mount that may be of any volume.
func (m *Machine) hasDamagedUse() bool {
	return slices.ContainsFunc(m.volumes, func(v *volume) bool { return v.Name == "" && len(v.uses) > 0 })
}

func (m *Machine) relist(d *Decisions) {
	l := &m.inUse
	if !l.takenOver {
		return
	}
	var names []v1.UniqueVolumeName
	for _, v := range m.volumes {
		// A damaged record's volume is known from when its pod asks for it.
		if v.listed = v.listed || slices.Contains(l.inherited, v.listedAs); v.listed {
			names = append(names, v.listedAs)
		}
	}
	l.inherited = slices.DeleteFunc(l.inherited, func(name v1.UniqueVolumeName) bool { return !m.mayBeStray(string(name)) })
	names = append(names, l.inherited...)
	slices.Sort(names)
	if names = slices.Compact(names); !l.everSent || !slices.Equal(names, l.sent) {
		l.sent, l.everSent = names, true
		d.InUse, d.Relist = names, true
	}
}

func (m *Machine) mayBeStray(name string) bool {
	if strings.HasPrefix(name, CSIPrefix) && m.hasDamagedUse() {
		return true
	}
	return slices.ContainsFunc(m.inUse.strays, func(stray Stray) bool { return strings.Contains(name, stray.Marker) })
}
