package podspec

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/utils/ptr"
)

// SharesSysctl reports whether setting it for the pod would change the node.
func SharesSysctl(pod *v1.Pod, name string) bool {
	switch namespace, _, _ := sysctl.GetNamespace(name); namespace {
	case sysctl.NetNamespace, sysctl.UTSNamespace:
		return pod.Spec.HostNetwork
	case sysctl.IPCNamespace:
		return pod.Spec.HostIPC
	case sysctl.UserNamespace:
		return ptr.Deref(pod.Spec.HostUsers, true)
	}
	return true
}
