package crispec

import (
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"
)

func seccomp(node *NodeSettings, profile *v1.SeccompProfile) (*runtimeapi.SecurityProfile, error) {
	if profile == nil {
		profile = &v1.SeccompProfile{Type: v1.SeccompProfileTypeUnconfined}
		if node.SeccompDefault {
			profile.Type = v1.SeccompProfileTypeRuntimeDefault
		}
	}
	name := ptr.Deref(profile.LocalhostProfile, "")
	converted, err := securityProfile("seccompProfile", string(profile.Type), name)
	if err != nil || converted.ProfileType != runtimeapi.SecurityProfile_Localhost {
		return converted, err
	}
	if !filepath.IsLocal(name) {
		return nil, misconfigured("seccompProfile.localhostProfile %q must be a path beneath the node's seccomp folder", name)
	}
	converted.LocalhostRef = filepath.Join(node.Layout.Root, "seccomp", name)
	return converted, nil
}

// appArmor returns nil, which leaves the choice to the runtime, if the pod asks for nothing.
func appArmor(profile *v1.AppArmorProfile) (*runtimeapi.SecurityProfile, error) {
	if profile == nil {
		return nil, nil
	}
	return securityProfile("appArmorProfile", string(profile.Type), ptr.Deref(profile.LocalhostProfile, ""))
}

// securityProfile serves seccomp and AppArmor, whose types have the same three names in the API and in CRI.
func securityProfile(field, kind, localhost string) (*runtimeapi.SecurityProfile, error) {
	number, known := runtimeapi.SecurityProfile_ProfileType_value[kind]
	if !known {
		return nil, misconfigured("%s has the unknown type %q", field, kind)
	}
	profile := &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_ProfileType(number)}
	if profile.ProfileType == runtimeapi.SecurityProfile_Localhost {
		// To a runtime, an empty name can mean no confinement at all.
		if strings.TrimSpace(localhost) == "" {
			return nil, misconfigured("%s.localhostProfile must be set if the type is Localhost", field)
		}
		profile.LocalhostRef = localhost
	}
	return profile, nil
}

// annotatedAppArmor reads the annotation that came before the field. Static pods still rely on it.
func annotatedAppArmor(pod *v1.Pod, container string) *v1.AppArmorProfile {
	value := pod.Annotations[v1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+container]
	if name, ok := strings.CutPrefix(value, v1.DeprecatedAppArmorBetaProfileNamePrefix); ok {
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	}
	switch value {
	case "":
		return nil
	case v1.DeprecatedAppArmorBetaProfileRuntimeDefault:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	case v1.DeprecatedAppArmorBetaProfileNameUnconfined:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined}
	}
	return &v1.AppArmorProfile{Type: v1.AppArmorProfileType("annotation " + value)} // refused, rather than ignored
}
