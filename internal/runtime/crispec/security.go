package crispec

import (
	"cmp"
	"math"
	"slices"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// What the default procMount hides and protects.
var (
	maskedPaths = []string{
		"/proc/asound", "/proc/acpi", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
		"/proc/timer_list", "/proc/timer_stats", "/proc/sched_debug", "/proc/scsi",
		"/sys/firmware", "/sys/devices/virtual/powercap",
	}
	readonlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
)

func podSecurity(pod *v1.Pod) *v1.PodSecurityContext {
	return cmp.Or(pod.Spec.SecurityContext, &v1.PodSecurityContext{})
}

func sandboxSecurity(node *NodeSettings, pod Pod, handler string) (*runtimeapi.LinuxSandboxSecurityContext, error) {
	namespaces, err := namespaceOptions(pod, ReasonSandbox)
	if err != nil {
		return nil, err
	}
	if pod.UserIDs != nil && !node.handlerFeatures(handler).GetUserNamespaces() {
		return nil, node.unsupported(ReasonUnsupported, "user namespaces (spec.hostUsers: false)")
	}
	shared := podSecurity(pod.Pod)
	policy := groupsPolicy(shared)
	if policy == runtimeapi.SupplementalGroupsPolicy_Strict && !node.Runtime.GetFeatures().GetSupplementalGroupsPolicy() {
		return nil, node.unsupported("SupplementalGroupsPolicyNotSupported", "supplementalGroupsPolicy: Strict")
	}
	security := &runtimeapi.LinuxSandboxSecurityContext{
		NamespaceOptions:         namespaces,
		SelinuxOptions:           seLinux(shared.SELinuxOptions),
		RunAsUser:                optionalID(shared.RunAsUser),
		SupplementalGroups:       supplementalGroups(shared),
		SupplementalGroupsPolicy: policy,
		// The pod's own profile is written for its containers, and may forbid what the sandbox's process needs.
		Seccomp: &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault},
	}
	if shared.RunAsUser != nil { // CRI forbids a group without a user
		security.RunAsGroup = optionalID(shared.RunAsGroup)
	}
	for c := range podspec.Containers(pod.Pod) {
		if c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false) {
			security.Privileged = true
		}
	}
	return security, nil
}

func containerSecurity(node *NodeSettings, pod Pod, instance Instance) (*runtimeapi.LinuxContainerSecurityContext, error) {
	c := instance.Container
	own, shared := cmp.Or(c.SecurityContext, &v1.SecurityContext{}), podSecurity(pod.Pod)
	security := &runtimeapi.LinuxContainerSecurityContext{
		Capabilities:             capabilities(own.Capabilities),
		Privileged:               ptr.Deref(own.Privileged, false),
		SelinuxOptions:           seLinux(cmp.Or(own.SELinuxOptions, shared.SELinuxOptions)),
		RunAsUser:                optionalID(cmp.Or(own.RunAsUser, shared.RunAsUser, instance.Images.UID)),
		RunAsGroup:               optionalID(cmp.Or(own.RunAsGroup, shared.RunAsGroup)),
		ReadonlyRootfs:           ptr.Deref(own.ReadOnlyRootFilesystem, false),
		SupplementalGroups:       supplementalGroups(shared),
		SupplementalGroupsPolicy: groupsPolicy(shared),
		NoNewPrivs:               !ptr.Deref(own.AllowPrivilegeEscalation, true),
	}
	if security.RunAsUser == nil {
		if security.RunAsUsername = instance.Images.Username; security.RunAsUsername == "" {
			security.RunAsUser = &runtimeapi.Int64Value{} // an image that names no user runs as root
		}
	}
	if ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) {
		if err := checkNonRoot(security, cmp.Or(own.RunAsUser, shared.RunAsUser) != nil); err != nil {
			return nil, err
		}
	}
	if ptr.Deref(own.ProcMount, v1.DefaultProcMount) != v1.UnmaskedProcMount {
		security.MaskedPaths, security.ReadonlyPaths = slices.Concat(maskedPaths, node.MaskedPaths), readonlyPaths
	}
	var err error
	if security.Seccomp, err = seccomp(node, cmp.Or(own.SeccompProfile, shared.SeccompProfile)); err != nil {
		return nil, err
	}
	if security.Apparmor, err = appArmor(cmp.Or(own.AppArmorProfile, annotatedAppArmor(pod.Pod, c.Name), shared.AppArmorProfile)); err != nil {
		return nil, err
	}
	if security.NamespaceOptions, err = namespaceOptions(pod, ReasonContainer); err != nil {
		return nil, err
	}
	if namespaces := security.NamespaceOptions; instance.TargetID != "" && namespaces.Pid == runtimeapi.NamespaceMode_CONTAINER {
		namespaces.Pid, namespaces.TargetId = runtimeapi.NamespaceMode_TARGET, instance.TargetID
	}
	return security, nil
}

func checkNonRoot(security *runtimeapi.LinuxContainerSecurityContext, userFromSpec bool) error {
	switch uid := security.RunAsUser.GetValue(); {
	case security.RunAsUser == nil:
		return misconfigured("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", security.RunAsUsername)
	case uid == 0 && userFromSpec:
		return misconfigured("container's runAsUser breaks non-root policy")
	case uid == 0:
		return misconfigured("container has runAsNonRoot and image will run as root")
	case uid < 0 || uid > math.MaxInt32: // cut to 32 bits, it could be root after all
		return misconfigured("container has runAsNonRoot and an invalid user id (%d)", uid)
	}
	return nil
}

func namespaceOptions(pod Pod, reason string) (*runtimeapi.NamespaceOption, error) {
	options := &runtimeapi.NamespaceOption{
		Network:       runtimeapi.NamespaceMode_POD,
		Ipc:           runtimeapi.NamespaceMode_POD,
		Pid:           runtimeapi.NamespaceMode_CONTAINER,
		UsernsOptions: &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_NODE},
	}
	if pod.Spec.HostNetwork {
		options.Network = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostIPC {
		options.Ipc = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostPID {
		options.Pid = runtimeapi.NamespaceMode_NODE
	} else if ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
		options.Pid = runtimeapi.NamespaceMode_POD
	}
	if ids := idMappings(pod); ids != nil {
		options.UsernsOptions = &runtimeapi.UserNamespace{Mode: runtimeapi.NamespaceMode_POD, Uids: ids, Gids: ids}
	} else if !ptr.Deref(pod.Spec.HostUsers, true) {
		return nil, podspec.Problemf(reason, "spec.hostUsers is false, but the pod has no range of user IDs")
	}
	return options, nil
}

func idMappings(pod Pod) []*runtimeapi.IDMapping {
	if pod.UserIDs == nil {
		return nil
	}
	return []*runtimeapi.IDMapping{{HostId: pod.UserIDs.First, ContainerId: 0, Length: pod.UserIDs.Length}}
}

func supplementalGroups(shared *v1.PodSecurityContext) []int64 {
	var groups []int64
	if shared.FSGroup != nil {
		groups = append(groups, *shared.FSGroup)
	}
	return append(groups, shared.SupplementalGroups...)
}

func groupsPolicy(shared *v1.PodSecurityContext) runtimeapi.SupplementalGroupsPolicy {
	if ptr.Deref(shared.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict {
		return runtimeapi.SupplementalGroupsPolicy_Strict
	}
	return runtimeapi.SupplementalGroupsPolicy_Merge
}

func optionalID(id *int64) *runtimeapi.Int64Value {
	if id == nil {
		return nil
	}
	return &runtimeapi.Int64Value{Value: *id}
}

func seLinux(options *v1.SELinuxOptions) *runtimeapi.SELinuxOption {
	if options == nil {
		return nil
	}
	return &runtimeapi.SELinuxOption{User: options.User, Role: options.Role, Type: options.Type, Level: options.Level}
}

func capabilities(wanted *v1.Capabilities) *runtimeapi.Capability {
	if wanted == nil {
		return nil
	}
	changes := &runtimeapi.Capability{}
	for _, name := range wanted.Add {
		changes.AddCapabilities = append(changes.AddCapabilities, string(name))
	}
	for _, name := range wanted.Drop {
		changes.DropCapabilities = append(changes.DropCapabilities, string(name))
	}
	return changes
}
