package admit

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// feature is a part of a pod that a node's gate can turn off.
type feature struct {
	gate, field string
	isUsed      func(*v1.Pod) bool
}

func gated(gate, field string, isUsed func(*v1.Pod) bool) feature {
	return feature{gate, field, isUsed}
}

var features = []feature{
	gated("ClusterTrustBundleProjection", "clusterTrustBundle", inProjection(func(p v1.VolumeProjection) bool { return p.ClusterTrustBundle != nil })),
	gated("ContainerRestartRules", "restartPolicyRules", inContainer(func(c *v1.Container) bool { return len(c.RestartPolicyRules) > 0 })),
	gated("DRAExtendedResource", "an extended resource from a claim", func(p *v1.Pod) bool { return p.Status.ExtendedResourceClaimStatus != nil }),
	gated("DynamicResourceAllocation", "resourceClaims", func(p *v1.Pod) bool { return len(p.Spec.ResourceClaims) > 0 }),
	gated("EnvFiles", "fileKeyRef", inContainer(func(c *v1.Container) bool {
		return slices.ContainsFunc(c.Env, func(e v1.EnvVar) bool { return e.ValueFrom != nil && e.ValueFrom.FileKeyRef != nil })
	})),
	gated("HostnameOverride", "hostnameOverride", func(p *v1.Pod) bool { return p.Spec.HostnameOverride != nil }),
	gated("ImageVolume", "an image volume", func(p *v1.Pod) bool {
		return slices.ContainsFunc(p.Spec.Volumes, func(v v1.Volume) bool { return v.Image != nil })
	}),
	gated("PodCertificateRequest", "podCertificate", inProjection(func(p v1.VolumeProjection) bool { return p.PodCertificate != nil })),
	gated("ProcMountType", "procMount: Unmasked", inContainer(func(c *v1.Container) bool {
		return c.SecurityContext != nil && ptr.Deref(c.SecurityContext.ProcMount, "") == v1.UnmaskedProcMount
	})),
	gated("RestartAllContainersOnContainerExits", "the action RestartAllContainers", inContainer(func(c *v1.Container) bool {
		return slices.ContainsFunc(c.RestartPolicyRules, func(r v1.ContainerRestartRule) bool {
			return r.Action == v1.ContainerRestartRuleActionRestartAllContainers
		})
	})),
	gated("SELinuxChangePolicy", "seLinuxChangePolicy: MountOption", func(p *v1.Pod) bool {
		return p.Spec.SecurityContext != nil && ptr.Deref(p.Spec.SecurityContext.SELinuxChangePolicy, "") == v1.SELinuxChangePolicyMountOption
	}),
	gated("SupplementalGroupsPolicy", "supplementalGroupsPolicy: Strict", func(p *v1.Pod) bool {
		return p.Spec.SecurityContext != nil && ptr.Deref(p.Spec.SecurityContext.SupplementalGroupsPolicy, "") == v1.SupplementalGroupsPolicyStrict
	}),
	gated("UserNamespacesSupport", "hostUsers: false", func(p *v1.Pod) bool { return !ptr.Deref(p.Spec.HostUsers, true) }),
}

func inContainer(uses func(*v1.Container) bool) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool {
		for c := range podspec.Containers(pod) {
			if uses(c) {
				return true
			}
		}
		return false
	}
}

func inProjection(uses func(v1.VolumeProjection) bool) func(*v1.Pod) bool {
	return func(pod *v1.Pod) bool {
		return slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Projected != nil && slices.ContainsFunc(v.Projected.Sources, uses) })
	}
}

func (h Host) isOff(gate string) bool { return slices.Contains(h.GatesOff, gate) }

func checkGates(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	for _, f := range features {
		if node.Host.isOff(f.gate) && f.isUsed(pod) {
			return reject(ReasonUnsupported, "%s needs the feature gate %s, which is off on this node", f.field, f.gate)
		}
	}
	return nil
}

func checkResizeGates(allocated, wanted *v1.Pod, host Host) *podspec.Rejection {
	var gate string
	obstacle := "feature_gate_off"
	switch {
	case host.isOff("InPlacePodVerticalScaling"):
		gate = "InPlacePodVerticalScaling"
	case host.isOff("InPlacePodLevelResourcesVerticalScaling") && !equality.Semantic.DeepEqual(allocated.Spec.Resources, wanted.Spec.Resources):
		gate, obstacle = "InPlacePodLevelResourcesVerticalScaling", "plr_feature_gate_off"
	case host.isOff("InPlacePodVerticalScalingInitContainers") && resizesInitContainer(allocated, wanted):
		gate = "InPlacePodVerticalScalingInitContainers"
	default:
		return nil
	}
	return infeasible(obstacle, "This resize needs the feature gate %s, which is off on this node", gate)
}

func resizesInitContainer(allocated, wanted *v1.Pod) bool {
	for after, role := range podspec.Containers(wanted) {
		if before, _ := podspec.Container(allocated, after.Name); role == podspec.Init && before != nil && !equality.Semantic.DeepEqual(before.Resources, after.Resources) {
			return true
		}
	}
	return false
}
