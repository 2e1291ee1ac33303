// Package staging decides all that pods share of a persistent volume: its place in the Node's volumesInUse, the wait
// for its attachment, staging and unstaging, which pods may have it together, and whose turn it is to act on it.
//
// It is pure. A Machine is told what has happened, and Next says what follows. Package persistent does it.
package staging

import (
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// The back-off of a call that has failed.
const (
	FirstRetry = 500 * time.Millisecond
	LastRetry  = time.Minute
)

const (
	// The Node is watched. A VolumeAttachment may not be, and is read this often only to learn of errors.
	firstLook, lastLook = 2 * time.Second, 15 * time.Second
	// registrationPatience covers the moment after the agent's start in which drivers have not registered again.
	registrationPatience = 5 * time.Second
	// turnPatience is how long a pod's step may take before its owner is told why.
	turnPatience = 20 * time.Second
)

// Volume says which volume is meant. The zero value stands for any CSI volume whose record is damaged.
type Volume struct {
	Name           v1.UniqueVolumeName
	Driver, Handle string // CSI only
	// Path is where it is staged. It is empty for a volume that each pod mounts by itself: inline CSI, and NFS.
	Path string
	// Block is set for a CSI or iSCSI volume that is staged as a raw device.
	Block bool
	// Target is an iSCSI disk's. A target's disks share sessions, so they are staged and unstaged one at a time.
	Target string
	// Alias is another spelling of an iSCSI disk's Name, which the Node may have instead.
	Alias v1.UniqueVolumeName
}

// Use is one pod's use of one volume.
type Use struct {
	Pod types.UID
	// Entry is its place in the pod's folder.
	Entry  string
	Volume Volume
}

// Progress is how far a change to the node has come.
type Progress uint8

// The steps of Progress.
const (
	Undone Progress = iota
	Maybe           // tried with an unknown outcome, perhaps before a crash
	Done
)

// Spec is what a volume is staged from.
type Spec struct {
	PV       *v1.PersistentVolume
	FSGroup  *int64
	ReadOnly bool
}

// Want is a pod's wish for a volume.
type Want struct {
	Use
	// Name is the volume's in the pod's spec. Several names may lead to one Use.
	Name string
	Spec Spec
	// ListedAs is the controller's name for an iSCSI disk.
	ListedAs v1.UniqueVolumeName
	// Label is the SELinux label to mount with if the driver can, and LabelError is why the pod has no such label.
	Label      string
	LabelError error
	// Adopted means that the pod's containers have had the mount that is there, so that no conflict can refuse it.
	Adopted bool
}

// Found is what the disk shows when the agent starts. All of it may be mounted.
type Found struct {
	// Uses has one without a Pod for each record of a staged volume.
	Uses   []FoundUse
	Strays []Stray
}

// FoundUse is a Use with the SELinux label that it was mounted with.
type FoundUse struct {
	Use
	Label string
}

// Stray is a mount whose name in volumesInUse cannot be worked out, such as one of a kind that only the upstream
// kubelet sets up. While it lasts, the Node keeps each name that it had which contains Marker and is of no known volume.
type Stray struct {
	Pod    types.UID // empty for a shared mount, which the agent never removes
	Marker string
}

// Driver is a registered CSI driver.
type Driver struct {
	// Registration tells it from earlier ones of its name. It counts from 1.
	Registration int
	// Described means that the API server has said whether it has a CSIDriver object. Until then it is not used.
	Described bool
	Spec      storagev1.CSIDriverSpec
}

// DriverNews is for a pod whose own steps may await a driver that has registered or changed.
type DriverNews struct {
	Pod    types.UID
	Driver string
}

// Node is what one copy of the Node says of volumes.
type Node struct {
	Known           bool
	InUse, Attached []v1.UniqueVolumeName
	// Reported is the part of InUse that no write under way can take out.
	Reported []v1.UniqueVolumeName
	// NoController means that there is nobody to list volumes for, or to attach them.
	NoController bool
}

// CallKind is what a Call does.
type CallKind uint8

// The kinds of Call.
const (
	ReadAttachment CallKind = iota
	Stage
	Unstage
	callKinds
)

func (k CallKind) String() string { return [...]string{"ReadAttachment", "Stage", "Unstage"}[k] }

// Call is work that the Machine wants done. Each is answered by one Finish, and is never cut short.
type Call struct {
	Kind   CallKind
	Volume Volume

	// For Stage.
	Spec           Spec
	Label          string
	PublishContext map[string]string
	// Staged is for Unstage, which has only records to remove if it is Undone.
	Staged Progress
}

// Result is what came of a Call.
type Result struct {
	Problem *podspec.Problem
	// NoEffect means that a failed Stage has certainly mounted nothing, and will not.
	NoEffect       bool
	PublishContext map[string]string
}

// Purpose is what a pod wants its turn for.
type Purpose uint8

// The purposes of a turn.
const (
	Publish Purpose = iota // or anything else that needs the volume staged
	Unpublish
)

// Ticket names one request for a turn.
type Ticket uint64

// Turn lets one pod act on a volume while nothing else does.
type Turn struct {
	Ticket Ticket
	// Refusal is why the pod gets no turn. The rest is then empty.
	Refusal *podspec.Problem

	Volume         Volume
	Label          string
	PublishContext map[string]string
	// Shared means that another pod may have it mounted.
	Shared bool
	Changes
}

// Changes is what a pod may change in its turn, and hands back.
type Changes struct {
	Published Progress
	// Size is the bytes that this node has expanded the volume to, or first saw.
	Size int64
	// Gone means that the pod's folder no longer shows the use.
	Gone bool
}

// Delay is news of a turn that takes long, or is long in coming.
type Delay struct {
	Use
	Purpose Purpose
	Reason  string // of the event, if it is not that of a failure
	Doing   string
}

// PodStates is what a pod's plan sees of its volumes, by their names in its spec.
type PodStates struct {
	Pod    types.UID
	States map[string]plan.VolumeState // nil once it wants none
}

// Decisions is what follows from all that a Machine was told. Each is given once.
type Decisions struct {
	// InUse is the Node's new list, if Relist is set. Next must then be called again, with a Node that was read
	// after the list was handed over.
	InUse  []v1.UniqueVolumeName
	Relist bool
	Calls  []Call
	Turns  []Turn
	Delays []Delay
	Pods   []PodStates
	// WakeAt is when to call Next if nothing happens before, or zero for never.
	WakeAt time.Time
}

func (d *Decisions) wakeBy(at time.Time) {
	if d.WakeAt.IsZero() || at.Before(d.WakeAt) {
		d.WakeAt = at
	}
}

// OnDriver is the dependency that a driver's registration or its CSIDriver object changes.
func OnDriver(name string) podspec.Dependency {
	return podspec.Dependency{Kind: podspec.OnCSIDriver, Name: name}
}

// Unusable is the problem of a driver that is not Described. The zero Driver is one that has not registered,
// and gets upstream's words, which runbooks match on.
func (d Driver) Unusable(name string) *podspec.Problem {
	if d.Registration == 0 {
		return podspec.Awaiting(OnDriver(name), podspec.DriverNotRegistered, "driver name %s not found in the list of registered CSI drivers", name)
	}
	return podspec.Awaiting(OnDriver(name), podspec.ObjectUnreadable, "the API server has not said whether CSI driver %s has a CSIDriver object", name)
}
