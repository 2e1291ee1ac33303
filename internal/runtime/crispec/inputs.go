// Package crispec turns a pod into requests to the container runtime. It is pure: callers bring the facts.
package crispec

import (
	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Pod is a pod with what the node has given it.
type Pod struct {
	*v1.Pod                  // with the resources that the node allocated
	UserIDs *podspec.IDRange // nil unless hostUsers is false
	IPs     []string         // empty until there is a sandbox; the node's on the host's network
}

// Instance describes the instance to create.
type Instance struct {
	Container *v1.Container
	Attempt   int32
	Streak    int32
	Images    Images
	// TargetID is the instance whose processes an ephemeral container sees, if it names one.
	TargetID string
}

// Images is what the runtime holds for a container.
type Images struct {
	Ref      string // the image's ID
	UID      *int64 // the image's user, if it is a number
	Username string // the image's user otherwise
	// Volumes gives the image ID for each image volume that the container mounts, by volume name.
	Volumes map[string]string
}

// VolumeSource is where one of a container's volume mounts comes from.
type VolumeSource struct {
	HostPath string
	ReadOnly bool // whatever the mount asks for
	Relabel  bool // the runtime should give it the pod's SELinux label
}

// Hardware is what devices, claims and pinning add to a container.
type Hardware struct {
	Env         map[string]string
	Annotations map[string]string
	Mounts      []HostMount
	Devices     []HostDevice
	CDIDevices  []string
	CPUs, Mems  string // cpuset lists; empty for no limit
	// ExclusiveCPUs lifts the CPU quota, which could only throttle a container that has its own cores.
	ExclusiveCPUs bool
}

// HostMount is a path of the node that a device plugin puts into a container.
type HostMount struct {
	HostPath, ContainerPath string
	ReadOnly                bool
}

// HostDevice is a device node that is put into a container.
type HostDevice struct {
	HostPath, ContainerPath string
	Permissions             string // of "rwm"
}
