package admit

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/component-helpers/node/util/sysctl"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// safeSysctls gives, for each sysctl that any pod may set, the first kernel in which it is the pod's own.
var safeSysctls = map[string]string{
	"kernel.shm_rmid_forced":              "",
	"net.ipv4.ip_local_port_range":        "",
	"net.ipv4.ip_unprivileged_port_start": "",
	"net.ipv4.ping_group_range":           "",
	"net.ipv4.tcp_syncookies":             "",
	"net.ipv4.ip_local_reserved_ports":    "3.16",
	"net.ipv4.tcp_keepalive_intvl":        "4.5",
	"net.ipv4.tcp_keepalive_probes":       "4.5",
	"net.ipv4.tcp_keepalive_time":         "4.5",
	"net.ipv4.tcp_fin_timeout":            "4.6",
	"net.ipv4.tcp_notsent_lowat":          "4.6",
	"net.ipv4.tcp_rmem":                   "4.15",
	"net.ipv4.tcp_slow_start_after_idle":  "4.15",
	"net.ipv4.tcp_wmem":                   "4.15",
}

func checkSysctls(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	if pod.Spec.SecurityContext == nil {
		return nil
	}
	for _, setting := range pod.Spec.SecurityContext.Sysctls {
		_, name, _ := sysctl.GetNamespace(setting.Name)
		if !node.Host.allowsSysctl(name) {
			return reject(ReasonSysctl, "forbidden sysctl: %q is neither safe nor in the node's allowedUnsafeSysctls", setting.Name)
		}
		if podspec.SharesSysctl(pod, setting.Name) {
			return reject(ReasonSysctl, "forbidden sysctl: %q would change the node, whose namespace the pod shares", setting.Name)
		}
	}
	return nil
}

func (h Host) allowsSysctl(name string) bool {
	if since, safe := safeSysctls[name]; safe && !older(h.Kernel, since) {
		return true
	}
	return slices.ContainsFunc(h.UnsafeSysctls, func(pattern string) bool {
		_, allowed, isPrefix := sysctl.GetNamespace(pattern)
		return name == allowed || isPrefix && strings.HasPrefix(name, allowed)
	})
}

// older is false if either version does not parse.
func older(have, want string) bool {
	haveVersion, haveErr := version.ParseGeneric(have)
	wantVersion, wantErr := version.ParseGeneric(want)
	return haveErr == nil && wantErr == nil && haveVersion.LessThan(wantVersion)
}

func checkAppArmor(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	for c := range podspec.Containers(pod) {
		switch profile := appArmorProfile(pod, c); {
		case profile == nil || profile.Type == v1.AppArmorProfileTypeUnconfined:
		case !node.Host.AppArmor:
			return reject(ReasonAppArmor, "Cannot enforce AppArmor: container %q has an appArmorProfile, and AppArmor is not enabled on this node", c.Name)
		case profile.Type == v1.AppArmorProfileTypeLocalhost && strings.TrimSpace(ptr.Deref(profile.LocalhostProfile, "")) == "":
			return reject(ReasonAppArmor, "Cannot enforce AppArmor: container %q has an appArmorProfile with an empty localhostProfile", c.Name)
		}
	}
	return nil
}

// appArmorProfile is the container's own profile, else its annotation's, else the pod's.
func appArmorProfile(pod *v1.Pod, c *v1.Container) *v1.AppArmorProfile {
	if c.SecurityContext != nil && c.SecurityContext.AppArmorProfile != nil {
		return c.SecurityContext.AppArmorProfile
	}
	annotation := pod.Annotations[v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+c.Name]
	switch name, local := strings.CutPrefix(annotation, v1.DeprecatedAppArmorBetaProfileNamePrefix); {
	case local:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	case annotation == v1.DeprecatedAppArmorBetaProfileNameUnconfined:
		return nil
	case annotation != "":
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	case pod.Spec.SecurityContext != nil:
		return pod.Spec.SecurityContext.AppArmorProfile
	}
	return nil
}

// checkRuntime refuses what an older runtime would drop without a word.
func checkRuntime(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	if node.Runtime == nil {
		return nil
	}
	lacking := func(reason, field string) *podspec.Rejection {
		return &podspec.Rejection{Reason: reason, Field: field, Detail: field + " is not supported by this node's container runtime"}
	}
	if security := pod.Spec.SecurityContext; security != nil && !node.Runtime.GetFeatures().GetSupplementalGroupsPolicy() &&
		ptr.Deref(security.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict {
		return lacking(ReasonGroupsPolicy, "spec.securityContext.supplementalGroupsPolicy: Strict")
	}
	if !ptr.Deref(pod.Spec.HostUsers, true) && !node.handlerHas(pod, (*runtimeapi.RuntimeHandlerFeatures).GetUserNamespaces) {
		return lacking(ReasonUnsupported, "spec.hostUsers: false")
	}
	for c := range podspec.Containers(pod) {
		for _, mount := range c.VolumeMounts {
			if ptr.Deref(mount.RecursiveReadOnly, "") == v1.RecursiveReadOnlyEnabled &&
				!node.handlerHas(pod, (*runtimeapi.RuntimeHandlerFeatures).GetRecursiveReadOnlyMounts) {
				return lacking(ReasonUnsupported, podspec.FieldPath(pod, c.Name)+".volumeMounts.recursiveReadOnly: Enabled")
			}
		}
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil && node.containerdBefore("2.1") {
			return lacking(ReasonUnsupported, "spec.volumes{"+volume.Name+"}.image")
		}
	}
	if len(pod.Spec.ResourceClaims) > 0 && node.containerdBefore("1.7") {
		return lacking(ReasonUnsupported, "spec.resourceClaims")
	}
	return nil
}

// handlerHas reports whether the pod's runtime handler may have a feature.
// Which handler a RuntimeClass names is not known until the sandbox is made, and is checked then.
func (n NodeInfo) handlerHas(pod *v1.Pod, feature func(*runtimeapi.RuntimeHandlerFeatures) bool) bool {
	anyHandler := ptr.Deref(pod.Spec.RuntimeClassName, "") != ""
	return slices.ContainsFunc(n.Runtime.GetRuntimeHandlers(), func(handler *runtimeapi.RuntimeHandler) bool {
		return (anyHandler || handler.GetName() == "") && feature(handler.GetFeatures())
	})
}

// containerdBefore stands in for features that CRI has no flag for.
func (n NodeInfo) containerdBefore(release string) bool {
	if n.Object == nil {
		return false
	}
	have, isContainerd := strings.CutPrefix(n.Object.Status.NodeInfo.ContainerRuntimeVersion, "containerd://")
	return isContainerd && older(have, release)
}
