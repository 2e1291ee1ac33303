package explain

import "cleat/internal/pod/podspec"

const cniAdvice = "Check that the network add-on runs on this node, and its configuration, usually in /etc/cni/net.d."

// causes has the words for each podspec.Cause.
var causes = map[podspec.Cause]struct{ diagnosis, advice string }{
	podspec.ObjectMissing: {
		"a ConfigMap or Secret is not available",
		"Create it in the pod's namespace, correct the reference, or mark it optional. cleat notices at once.",
	},
	podspec.KeyMissing: {
		"a key is missing from a ConfigMap or Secret", "Add the key, correct the reference, or mark it optional. cleat notices at once.",
	},
	podspec.ObjectUnreadable: {"the API server does not give it an object that the pod names", "See the connection with: cleat explain --node"},

	podspec.VolumeVanished: {"a volume is no longer whole", "If this repeats, find what unmounts or deletes the pod's files on the node."},
	podspec.DriverNotRegistered: {
		"a CSI driver is not registered on this node", "Check that the driver's node plugin runs here, and that its name is spelt right.",
	},
	podspec.DriverFailed:      {"its CSI driver has refused a call, or has not answered", "See the log of the driver's node plugin on this node."},
	podspec.VolumeNotReported: {"the Node does not yet list the volume as in use", "See the connection with: cleat explain --node"},
	podspec.VolumeNotAttached: {
		"the volume is not attached to this node", "See its VolumeAttachment, and whether another node still has the volume.",
	},
	podspec.AttachFailed:           {"its CSI driver cannot attach the volume", "See the log of the driver's controller plugin."},
	podspec.VolumeNotStaged:        {"the volume is not yet mounted on this node", "If this lasts, see the log of the driver's node plugin, or the kernel's."},
	podspec.VolumeHeldByAnotherPod: {"another pod has the volume and cannot share it", "It starts once that pod has left the node."},

	podspec.DevicePluginAbsent:  {"a device plugin is not registered on this node", pluginAdvice},
	podspec.DevicePluginSilent:  {"a device plugin does not answer", pluginAdvice},
	podspec.DevicePluginRefused: {"a device plugin refuses", pluginAdvice},
	podspec.DeviceRecordLost:    {"the record of who has which device is lost", "Delete the pods that use those devices, so that they are made anew."},
	podspec.RuntimeLacksCDI:     {"the container runtime cannot pass the devices on", "Upgrade containerd."},
	podspec.HardwareHeld:        {"other pods have yet to give them up", "See which pods are stopping with: cleat pods"},
	podspec.HardwareShort:       {"too few are healthy and free", "Compare the Node's capacity and allocatable, or ask for less."},
	podspec.HardwareMisaligned:  {"what is free does not suit the node's CPU or topology policy", "Change what the pod asks for, or the policy."},
	podspec.ClaimUnreadable:     {"the API server does not give it a ResourceClaim", "Check that the claim exists, and the connection with: cleat explain --node"},
	podspec.ClaimNotGiven:       {"a ResourceClaim is not ready for this pod", "See its allocation and reservedFor with kubectl describe resourceclaim."},
	podspec.DRADriverAbsent:     {"a DRA driver is not registered on this node", pluginAdvice},
	podspec.DRADriverFailed:     {"a DRA driver fails", pluginAdvice},

	podspec.ImageNameInvalid:   {"its name is not valid", "Correct the image's name."},
	podspec.ImageNotOnNode:     {"it is not on the node", "Load the image onto the node, or change imagePullPolicy."},
	podspec.ImageNotFound:      {"the registry has no such image or tag", "Correct the image's name or tag, or push it."},
	podspec.ImageWrongPlatform: {"it is not built for this node's architecture", "Use an image for this architecture."},
	podspec.RegistryDenied: {
		"the registry denies access", "Check the pod's imagePullSecrets. Some registries also answer so for a name that does not exist.",
	},
	podspec.RegistryRateLimited: {"the registry limits its rate", "Pull with credentials, or through a mirror."},
	podspec.RegistryUnreachable: {
		"the registry cannot be reached", "Check the registry's address, and the node's DNS, proxy and trusted certificates.",
	},

	podspec.DiskFull:            {"the disk is full", "Free space on the node; cleat explain --node shows how much is left."},
	podspec.DiskReadOnly:        {"a file system is read-only", "Find it with findmnt -T PATH. If the kernel made it so, dmesg says why."},
	podspec.FilesBusy:           {"something still uses its files", "Find the process with fuser -vm PATH."},
	podspec.NetworkPluginFailed: {"the network plugin (CNI) fails", cniAdvice},
	podspec.RuntimeUnavailable:  {"the container runtime does not answer", runtimeAdvice},
}

const pluginAdvice = "Check that its pod runs on this node, and read its log."

const runtimeAdvice = "Check the runtime: systemctl status containerd"

// diagnosed adds what is known of the cause, if anything.
func (f Finding) diagnosed(cause podspec.Cause) Finding {
	if words, known := causes[cause]; known {
		f.Summary, f.Advice, f.diagnosis = f.Summary+": "+words.diagnosis, words.advice, cause
	}
	return f
}
