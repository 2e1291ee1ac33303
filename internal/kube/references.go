package kube

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

const (
	configMaps     = "configmaps"
	secrets        = "secrets"
	services       = "services"
	runtimeClasses = "runtimeclasses"
	csiDrivers     = "csidrivers"
)

// reference names one object or, without a name, all those of a namespace.
type reference struct{ resource, namespace, name string }

func (r reference) String() string { return r.resource + "/" + r.namespace + "/" + r.name }

func (r reference) dependency() podspec.Dependency {
	switch r.resource {
	case configMaps:
		return podspec.Dependency{Kind: podspec.OnConfigMap, Name: r.name}
	case secrets:
		return podspec.Dependency{Kind: podspec.OnSecret, Name: r.name}
	case runtimeClasses:
		return podspec.Dependency{Kind: podspec.OnRuntimeClass, Name: r.name}
	case csiDrivers:
		return podspec.Dependency{Kind: podspec.OnCSIDriver, Name: r.name}
	}
	return podspec.Dependency{Kind: podspec.OnServices}
}

func (r reference) unreadable(why string) error {
	return podspec.Awaiting(r.dependency(), podspec.ObjectUnreadable, "cannot read %s: %s", r, why)
}

func parseReference(text string) (r reference) {
	r.resource, text, _ = strings.Cut(text, "/")
	r.namespace, r.name, _ = strings.Cut(text, "/")
	return r
}

// apiService is in every container's environment.
var apiService = reference{services, metav1.NamespaceDefault, "kubernetes"}

func servicesOf(namespace string) reference { return reference{services, namespace, ""} }

func wantsLinks(pod *v1.Pod) bool { return ptr.Deref(pod.Spec.EnableServiceLinks, true) }

// references lists all that a pod needs from the API server in order to start its containers.
func references(pod *v1.Pod) map[reference]bool {
	found := map[reference]bool{apiService: true}
	add := func(resource, name string) {
		if name != "" {
			found[reference{resource, pod.Namespace, name}] = true
		}
	}
	if wantsLinks(pod) {
		found[servicesOf(pod.Namespace)] = true
	}
	if class := pod.Spec.RuntimeClassName; class != nil && *class != "" {
		found[reference{runtimeClasses, "", *class}] = true
	}
	if podspec.IsStatic(pod) {
		return found // the server grants a node no Secret or ConfigMap for the sake of a static pod
	}
	contentReferences(pod, add)
	return found
}

// contentReferences gives the ConfigMaps and Secrets that the pod names.
func contentReferences(pod *v1.Pod, add func(resource, name string)) {
	for _, secret := range pod.Spec.ImagePullSecrets {
		add(secrets, secret.Name)
	}
	for c := range podspec.Containers(pod) {
		environmentReferences(c, add)
	}
	for i := range pod.Spec.Volumes {
		volumeReferences(&pod.Spec.Volumes[i], add)
	}
}

// mounted lists what the pod's volumes show.
func mounted(pod *v1.Pod) map[reference]bool {
	found := map[reference]bool{}
	for i := range pod.Spec.Volumes {
		volumeReferences(&pod.Spec.Volumes[i], func(resource, name string) { found[reference{resource, pod.Namespace, name}] = true })
	}
	return found
}

func environmentReferences(c *v1.Container, add func(resource, name string)) {
	for _, source := range c.EnvFrom {
		if source.ConfigMapRef != nil {
			add(configMaps, source.ConfigMapRef.Name)
		}
		if source.SecretRef != nil {
			add(secrets, source.SecretRef.Name)
		}
	}
	for _, variable := range c.Env {
		if source := variable.ValueFrom; source != nil && source.ConfigMapKeyRef != nil {
			add(configMaps, source.ConfigMapKeyRef.Name)
		} else if source != nil && source.SecretKeyRef != nil {
			add(secrets, source.SecretKeyRef.Name)
		}
	}
}

func volumeReferences(volume *v1.Volume, add func(resource, name string)) {
	switch {
	case volume.ConfigMap != nil:
		add(configMaps, volume.ConfigMap.Name)
	case volume.Secret != nil:
		add(secrets, volume.Secret.SecretName)
	case volume.CSI != nil && volume.CSI.NodePublishSecretRef != nil:
		add(secrets, volume.CSI.NodePublishSecretRef.Name)
	case volume.ISCSI != nil && volume.ISCSI.SecretRef != nil:
		add(secrets, volume.ISCSI.SecretRef.Name)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				add(configMaps, source.ConfigMap.Name)
			}
			if source.Secret != nil {
				add(secrets, source.Secret.Name)
			}
		}
	}
}
