package podspec

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// IsExtended reports whether a resource is not Kubernetes' own, so that a device plugin or an administrator may
// offer it. Its name has a domain other than kubernetes.io, and is still valid with the prefix that a quota gives it.
func IsExtended(resource v1.ResourceName) bool {
	name := string(resource)
	native := !strings.Contains(name, "/") || strings.Contains(name, v1.ResourceDefaultNamespacePrefix)
	if native || strings.HasPrefix(name, v1.DefaultResourceRequestsPrefix) {
		return false
	}
	return len(validation.IsQualifiedName(v1.DefaultResourceRequestsPrefix+name)) == 0
}
