package manifest

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"cleat/internal/pod/podspec"
)

// Default fills in what the API server would, for the fields that a static pod may use. A second call changes nothing.
func Default(pod *v1.Pod) {
	spec := &pod.Spec
	orElse(&pod.Namespace, metav1.NamespaceDefault)
	orElse(&spec.RestartPolicy, v1.RestartPolicyAlways)
	orElse(&spec.DNSPolicy, v1.DNSClusterFirst)
	orElse(&spec.SchedulerName, v1.DefaultSchedulerName)
	orElse(&spec.ServiceAccountName, spec.DeprecatedServiceAccount)
	orElse(&spec.SecurityContext, &v1.PodSecurityContext{})
	orElse(&spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	orElse(&spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	if *spec.TerminationGracePeriodSeconds < 0 {
		*spec.TerminationGracePeriodSeconds = 1
	}
	for c := range podspec.Containers(pod) {
		defaultContainer(c, spec.HostNetwork)
	}
	for i := range spec.Volumes {
		defaultVolume(&spec.Volumes[i].VolumeSource)
	}
	defaultPodResources(pod)
}

func orElse[T comparable](field *T, value T) {
	var unset T
	if *field == unset {
		*field = value
	}
}

func defaultContainer(c *v1.Container, hostNetwork bool) {
	orElse(&c.ImagePullPolicy, pullPolicy(c.Image))
	orElse(&c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	orElse(&c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	defaultResources(&c.Resources)
	for i := range c.Ports {
		port := &c.Ports[i]
		orElse(&port.Protocol, v1.ProtocolTCP)
		if hostNetwork {
			orElse(&port.HostPort, port.ContainerPort)
		}
	}
	for _, env := range c.Env {
		if from := env.ValueFrom; from != nil {
			defaultFieldRef(from.FieldRef)
			if from.FileKeyRef != nil {
				orElse(&from.FileKeyRef.Optional, new(false))
			}
		}
	}
	for _, probe := range []*v1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
		if probe != nil {
			defaultProbe(probe)
		}
	}
	if c.Lifecycle != nil {
		for _, hook := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				defaultHTTPGet(hook.HTTPGet)
			}
		}
	}
}

// pullPolicy is Always for an image whose tag is "latest", spelt out or implied.
func pullPolicy(image string) v1.PullPolicy {
	name, _, hasDigest := strings.Cut(image, "@")
	_, tag, hasTag := strings.Cut(name[strings.LastIndexByte(name, '/')+1:], ":")
	if tag == "latest" || !hasTag && !hasDigest {
		return v1.PullAlways
	}
	return v1.PullIfNotPresent
}

func defaultResources(resources *v1.ResourceRequirements) {
	for name, limit := range resources.Limits {
		setIfAbsent(&resources.Requests, name, limit)
	}
	for _, list := range []v1.ResourceList{resources.Requests, resources.Limits} {
		for name, quantity := range list {
			quantity.RoundUp(resource.Milli)
			list[name] = quantity
		}
	}
}

func setIfAbsent(list *v1.ResourceList, name v1.ResourceName, quantity resource.Quantity) {
	if *list == nil {
		*list = v1.ResourceList{}
	}
	if _, set := (*list)[name]; !set {
		(*list)[name] = quantity.DeepCopy()
	}
}

// defaultPodResources has a pod with limits of its own request what its containers do or, failing that, its limits.
func defaultPodResources(pod *v1.Pod) {
	resources := pod.Spec.Resources
	if resources == nil {
		return
	}
	if len(resources.Limits) > 0 {
		for name, sum := range resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{}) {
			if name == v1.ResourceCPU || name == v1.ResourceMemory {
				setIfAbsent(&resources.Requests, name, sum)
			}
		}
	}
	defaultResources(resources)
}

func defaultProbe(probe *v1.Probe) {
	orElse(&probe.TimeoutSeconds, 1)
	orElse(&probe.PeriodSeconds, 10)
	orElse(&probe.SuccessThreshold, 1)
	orElse(&probe.FailureThreshold, 3)
	defaultHTTPGet(probe.HTTPGet)
	if probe.GRPC != nil {
		orElse(&probe.GRPC.Service, new(""))
	}
}

func defaultHTTPGet(get *v1.HTTPGetAction) {
	if get != nil {
		orElse(&get.Path, "/")
		orElse(&get.Scheme, v1.URISchemeHTTP)
	}
}

func defaultFieldRef(ref *v1.ObjectFieldSelector) {
	if ref != nil {
		orElse(&ref.APIVersion, "v1")
	}
}

func defaultVolume(source *v1.VolumeSource) {
	orElse(source, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	switch {
	case source.HostPath != nil:
		orElse(&source.HostPath.Type, new(v1.HostPathUnset))
	case source.ConfigMap != nil:
		orElse(&source.ConfigMap.DefaultMode, new(v1.ConfigMapVolumeSourceDefaultMode))
	case source.Secret != nil:
		orElse(&source.Secret.DefaultMode, new(v1.SecretVolumeSourceDefaultMode))
	case source.Image != nil:
		orElse(&source.Image.PullPolicy, pullPolicy(source.Image.Reference))
	case source.DownwardAPI != nil:
		orElse(&source.DownwardAPI.DefaultMode, new(v1.DownwardAPIVolumeSourceDefaultMode))
	case source.Projected != nil:
		orElse(&source.Projected.DefaultMode, new(v1.ProjectedVolumeSourceDefaultMode))
	}
	for _, file := range downwardFiles(source) {
		defaultFieldRef(file.FieldRef)
	}
}

func downwardFiles(source *v1.VolumeSource) (files []v1.DownwardAPIVolumeFile) {
	if source.DownwardAPI != nil {
		files = append(files, source.DownwardAPI.Items...)
	}
	if source.Projected != nil {
		for _, projection := range source.Projected.Sources {
			if projection.DownwardAPI != nil {
				files = append(files, projection.DownwardAPI.Items...)
			}
		}
	}
	return files
}
