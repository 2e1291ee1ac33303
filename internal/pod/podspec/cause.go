package podspec

// Cause is the diagnosis of a Problem, made where the failure is first understood. It is empty if there is none.
// Package explain has the words and the advice for each.
type Cause string

// Causes that lie in the API objects which a pod names.
const (
	ObjectMissing    Cause = "ObjectMissing"
	KeyMissing       Cause = "KeyMissing"
	ObjectUnreadable Cause = "ObjectUnreadable" // the API server has not answered, or has refused
)

// Causes that lie in a volume.
const (
	VolumeVanished         Cause = "VolumeVanished" // it was set up, and is no longer whole
	DriverNotRegistered    Cause = "DriverNotRegistered"
	DriverFailed           Cause = "DriverFailed"      // it refused a call, or did not answer
	VolumeNotReported      Cause = "VolumeNotReported" // the Node does not yet list it as in use
	VolumeNotAttached      Cause = "VolumeNotAttached"
	AttachFailed           Cause = "AttachFailed"
	VolumeNotStaged        Cause = "VolumeNotStaged"
	VolumeHeldByAnotherPod Cause = "VolumeHeldByAnotherPod" // as ReadWriteOncePod, or with another SELinux label
)

// Causes that lie in devices, CPUs, memory nodes or resource claims.
const (
	DevicePluginAbsent  Cause = "DevicePluginAbsent"
	DevicePluginSilent  Cause = "DevicePluginSilent" // it is registered, and a call got no answer
	DevicePluginRefused Cause = "DevicePluginRefused"
	DeviceRecordLost    Cause = "DeviceRecordLost"
	RuntimeLacksCDI     Cause = "RuntimeLacksCDI"
	HardwareHeld        Cause = "HardwareHeld" // by pods that are on their way out, or may be
	HardwareShort       Cause = "HardwareShort"
	HardwareMisaligned  Cause = "HardwareMisaligned" // there is enough, but not where the node's policies want it
	ClaimUnreadable     Cause = "ClaimUnreadable"
	ClaimNotGiven       Cause = "ClaimNotGiven" // the control plane has not made, allocated or reserved it for the pod
	DRADriverAbsent     Cause = "DRADriverAbsent"
	DRADriverFailed     Cause = "DRADriverFailed"
)

// Causes that lie in an image or its registry.
const (
	ImageNameInvalid    Cause = "ImageNameInvalid"
	ImageNotOnNode      Cause = "ImageNotOnNode" // and its policy forbids a pull
	ImageNotFound       Cause = "ImageNotFound"
	ImageWrongPlatform  Cause = "ImageWrongPlatform"
	RegistryDenied      Cause = "RegistryDenied"
	RegistryRateLimited Cause = "RegistryRateLimited"
	RegistryUnreachable Cause = "RegistryUnreachable"
)

// Causes that lie in the node.
const (
	DiskFull            Cause = "DiskFull"
	DiskReadOnly        Cause = "DiskReadOnly"
	FilesBusy           Cause = "FilesBusy" // some process holds what is to be unmounted or removed
	NetworkPluginFailed Cause = "NetworkPluginFailed"
	RuntimeUnavailable  Cause = "RuntimeUnavailable" // the call did not reach it, or it went away before it answered
)
