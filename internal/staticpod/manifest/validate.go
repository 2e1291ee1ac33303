package manifest

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"
)

// pod checks what the node acts on, in a defaulted pod. What only the scheduler reads is left to the
// server, which sees it in the mirror pod.
func (k *checker) pod(pod *v1.Pod) {
	meta, at, spec := field.NewPath("metadata"), field.NewPath("spec"), &pod.Spec
	k.add(apivalidation.ValidateObjectMeta(&pod.ObjectMeta, true, apivalidation.NameIsDNSSubdomain, meta)...)
	// A UID becomes part of paths and of cgroup names.
	k.speltIfSet(meta.Child("uid"), strings.ToLower(string(pod.UID)), validation.IsDNS1123Label)

	k.require(len(spec.Containers) > 0, at.Child("containers"))
	k.forbid(len(spec.EphemeralContainers) > 0, at.Child("ephemeralContainers"), "a manifest cannot have ephemeral containers")
	k.forbid(len(spec.SchedulingGates) > 0, at.Child("schedulingGates"), "a static pod is not scheduled")
	k.noReference(spec.ServiceAccountName != "" && !k.hasObjects, at.Child("serviceAccountName"))
	k.noReference(len(spec.ImagePullSecrets) > 0 && !k.hasObjects, at.Child("imagePullSecrets"))
	k.noReference(ptr.Deref(spec.RuntimeClassName, "") != "" && k.hasObjects, at.Child("runtimeClassName"))
	k.noReference(len(spec.ResourceClaims) > 0, at.Child("resourceClaims"))
	oneOf(k, at.Child("restartPolicy"), &spec.RestartPolicy, v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever)
	atLeast(k, at.Child("activeDeadlineSeconds"), spec.ActiveDeadlineSeconds, 1)
	atLeast(k, at.Child("terminationGracePeriodSeconds"), spec.TerminationGracePeriodSeconds, 0)
	k.speltIfSet(at.Child("runtimeClassName"), ptr.Deref(spec.RuntimeClassName, ""), validation.IsDNS1123Subdomain)
	k.speltIfSet(at.Child("priorityClassName"), spec.PriorityClassName, validation.IsDNS1123Subdomain)
	for i, gate := range spec.ReadinessGates {
		k.spelt(at.Child("readinessGates").Index(i).Child("conditionType"), string(gate.ConditionType), validation.IsQualifiedName)
	}
	if affinity := spec.Affinity; affinity != nil && affinity.NodeAffinity != nil {
		if required := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			if _, err := nodeaffinity.NewNodeSelector(required); err != nil {
				k.forbid(true, at.Child("affinity", "nodeAffinity"), err.Error())
			}
		}
	}
	k.names(at, spec)
	k.dns(at, spec)
	k.podSecurity(at, spec)
	k.containers(at, pod, k.volumes(at.Child("volumes"), pod))
	k.podResources(at, pod)
}

// names checks what is written to the pod's hosts file.
func (k *checker) names(at *field.Path, spec *v1.PodSpec) {
	k.speltIfSet(at.Child("hostname"), spec.Hostname, validation.IsDNS1123Label)
	k.speltIfSet(at.Child("subdomain"), spec.Subdomain, validation.IsDNS1123Label)
	if name := spec.HostnameOverride; name != nil {
		at := at.Child("hostnameOverride")
		k.spelt(at, *name, validation.IsDNS1123Subdomain)
		k.forbid(len(*name) > 64, at, "must be at most 64 characters")
		k.forbid(spec.HostNetwork || ptr.Deref(spec.SetHostnameAsFQDN, false), at, "cannot be used with hostNetwork or setHostnameAsFQDN")
	}
	for i, alias := range spec.HostAliases {
		at := at.Child("hostAliases").Index(i)
		k.address(at.Child("ip"), alias.IP)
		for j, name := range alias.Hostnames {
			k.spelt(at.Child("hostnames").Index(j), name, validation.IsDNS1123Subdomain)
		}
	}
}

func (k *checker) address(at *field.Path, ip string) {
	k.add(validation.IsValidIPForLegacyField(at, ip, true, nil)...)
}

// dns checks what is written to the pod's resolv.conf.
func (k *checker) dns(at *field.Path, spec *v1.PodSpec) {
	oneOf(k, at.Child("dnsPolicy"), &spec.DNSPolicy, v1.DNSClusterFirst, v1.DNSClusterFirstWithHostNet, v1.DNSDefault, v1.DNSNone)
	config := ptr.Deref(spec.DNSConfig, v1.PodDNSConfig{})
	at = at.Child("dnsConfig")
	k.require(spec.DNSPolicy != v1.DNSNone || len(config.Nameservers) > 0, at.Child("nameservers"))
	k.forbid(len(config.Nameservers) > 3, at.Child("nameservers"), "must not have more than 3")
	k.forbid(len(config.Searches) > 32, at.Child("searches"), "must not have more than 32")
	for i, server := range config.Nameservers {
		k.address(at.Child("nameservers").Index(i), server)
	}
	for i, search := range config.Searches {
		if search != "." {
			k.spelt(at.Child("searches").Index(i), strings.TrimSuffix(search, "."), validation.IsDNS1123SubdomainWithUnderscore)
		}
	}
	for i, option := range config.Options {
		at := at.Child("options").Index(i)
		k.require(option.Name != "", at.Child("name"))
		k.forbid(strings.ContainsAny(option.Name+ptr.Deref(option.Value, ""), "\r\n"), at, "must not contain a line break")
	}
}

func (k *checker) podSecurity(at *field.Path, spec *v1.PodSpec) {
	k.forbid(spec.HostPID && ptr.Deref(spec.ShareProcessNamespace, false), at.Child("shareProcessNamespace"), "cannot be used with hostPID")
	k.forbid(!ptr.Deref(spec.HostUsers, true) && (spec.HostPID || spec.HostIPC), at.Child("hostUsers"), "cannot be false with hostPID or hostIPC")
	security := spec.SecurityContext
	at = at.Child("securityContext")
	atLeast(k, at.Child("runAsUser"), security.RunAsUser, 0)
	atLeast(k, at.Child("runAsGroup"), security.RunAsGroup, 0)
	atLeast(k, at.Child("fsGroup"), security.FSGroup, 0)
	for i := range security.SupplementalGroups {
		atLeast(k, at.Child("supplementalGroups").Index(i), &security.SupplementalGroups[i], 0)
	}
	oneOf(k, at.Child("fsGroupChangePolicy"), security.FSGroupChangePolicy, v1.FSGroupChangeAlways, v1.FSGroupChangeOnRootMismatch)
	oneOf(k, at.Child("supplementalGroupsPolicy"), security.SupplementalGroupsPolicy, v1.SupplementalGroupsPolicyMerge, v1.SupplementalGroupsPolicyStrict)
	oneOf(k, at.Child("seLinuxChangePolicy"), security.SELinuxChangePolicy, v1.SELinuxChangePolicyRecursive, v1.SELinuxChangePolicyMountOption)
	k.profiles(at, security.SeccompProfile, security.AppArmorProfile)
	seen := map[string]bool{}
	for i, sysctl := range security.Sysctls {
		at := at.Child("sysctls").Index(i).Child("name")
		k.spelt(at, sysctl.Name, isSysctlName)
		k.unique(at, sysctl.Name, seen)
	}
}

func isSysctlName(name string) []string {
	for segment := range strings.SplitSeq(strings.ReplaceAll(name, "/", "."), ".") {
		if len(validation.IsDNS1123Label(strings.ReplaceAll(segment, "_", "-"))) > 0 {
			return []string{"must be lower-case words separated by '.' or '/'"}
		}
	}
	return nil
}

func (k *checker) containerSecurity(at *field.Path, security *v1.SecurityContext, spec *v1.PodSpec) {
	atLeast(k, at.Child("runAsUser"), security.RunAsUser, 0)
	atLeast(k, at.Child("runAsGroup"), security.RunAsGroup, 0)
	oneOf(k, at.Child("procMount"), security.ProcMount, v1.DefaultProcMount, v1.UnmaskedProcMount)
	k.forbid(ptr.Deref(security.ProcMount, "") == v1.UnmaskedProcMount && ptr.Deref(spec.HostUsers, true),
		at.Child("procMount"), "Unmasked needs hostUsers: false")
	k.forbid(ptr.Deref(security.Privileged, false) && !ptr.Deref(security.AllowPrivilegeEscalation, true),
		at.Child("allowPrivilegeEscalation"), "cannot be false for a privileged container")
	k.profiles(at, security.SeccompProfile, security.AppArmorProfile)
}

func (k *checker) profiles(at *field.Path, seccomp *v1.SeccompProfile, appArmor *v1.AppArmorProfile) {
	if seccomp != nil {
		k.profile(at.Child("seccompProfile"), string(seccomp.Type), seccomp.LocalhostProfile)
		k.beneath(at.Child("seccompProfile", "localhostProfile"), ptr.Deref(seccomp.LocalhostProfile, ""))
	}
	if appArmor != nil {
		k.profile(at.Child("appArmorProfile"), string(appArmor.Type), appArmor.LocalhostProfile)
	}
}

func (k *checker) profile(at *field.Path, kind string, name *string) {
	const localhost = "Localhost"
	oneOf(k, at.Child("type"), &kind, localhost, "RuntimeDefault", "Unconfined")
	k.require(kind != localhost || strings.TrimSpace(ptr.Deref(name, "")) != "", at.Child("localhostProfile"))
	k.forbid(kind != localhost && name != nil, at.Child("localhostProfile"), fmt.Sprintf("needs type %s", localhost))
}
