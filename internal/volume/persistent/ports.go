package persistent

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

// The interfaces here are all that a CSI volume touches, so the simulator runs this package as it is.
// Local, NFS and iSCSI mounts, fsGroup and SELinux go to the machine directly.

// Disk is the node's files and mounts. No method asks a mounted file system anything, so none hangs on a dead server.
type Disk interface {
	// List returns the names in a folder in order, or none if there is no folder.
	List(dir string) ([]string, error)
	Exists(path string) (bool, error)
	IsMount(path string) (bool, error)
	// MountsBelow lists the mount points below a folder, relative to it. It does not read the folder.
	MountsBelow(dir string) ([]string, error)
	// OtherMounts lists where else the disk is mounted that is mounted at path.
	OtherMounts(path string) ([]string, error)
	ReadFile(path string) ([]byte, error)

	MkdirAll(dir string) error
	// WriteFile replaces a file atomically.
	WriteFile(path string, content []byte) error
	// Link makes or replaces a symbolic link.
	Link(target, path string) error
	Rename(from, to string) error
	// Remove removes a file or an empty folder, if it is there.
	Remove(path string) error
	Unmount(path string) error

	// MapDevice mounts a block device on path.
	MapDevice(device, path string) error
	// GuardDevice keeps a mapped device open, whether or not the agent runs, until UnmapDevice.
	GuardDevice(path string) error
	UnmapDevice(path string) error
}

// API is the objects of storage. A node may read them but not watch them.
type API interface {
	Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)
	PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error)
	Attachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error)
	PatchClaimStatus(ctx context.Context, namespace, name string, patch []byte) (*v1.PersistentVolumeClaim, error)
}

// NodeStatus is the agent's Node object. No method does I/O.
type NodeStatus interface {
	Current() *v1.Node
	Volumes() staging.Node
	SetVolumesInUse(names []v1.UniqueVolumeName)
}

// Drivers knows the CSI drivers.
type Drivers interface {
	// Registered does no I/O.
	Registered() map[string]staging.Driver
	Get(ctx context.Context, name string) (*csi.Driver, error)
	// RefreshLimit asks a driver for its attach limit again, and has the CSINode show it.
	RefreshLimit(ctx context.Context, name string) error
}

// Objects gives what drivers ask to be passed.
type Objects interface {
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	Token(ctx context.Context, pod *v1.Pod, audience string, expirationSeconds *int64) (string, time.Time, error)
}

// Kept is what offline recovery has of pods' volumes. Only DriverSpec may wait.
type Kept interface {
	// Away reports whether it is of no use to ask the API server.
	Away() bool
	KeepBinding(uid types.UID, volume string, binding kube.Binding)
	KeptBinding(uid types.UID, volume string) (kube.Binding, bool)
	DriverSpec(ctx context.Context, name string) (storagev1.CSIDriverSpec, error)
}

// Recorder also takes events about claims.
type Recorder interface {
	podspec.Recorder
	Claim(claim *v1.PersistentVolumeClaim, eventType, reason, message string)
}

// Pods reaches pods' workers. Neither method blocks.
type Pods interface {
	Wake(uid types.UID)
	DependencyChanged(uid types.UID, dependency podspec.Dependency)
}
