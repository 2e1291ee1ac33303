// Package devices tests device plugins, DRA drivers and pinning against programs that Kubernetes ships,
// and lends its pods to other tests.
package devices

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/test/cluster"
)

// Resource is what the sample plugin offers two of. A container finds its own as /tmp/Dev-1 or /tmp/Dev-2.
const Resource v1.ResourceName = "example.com/resource"

// SamplePlugin runs Kubernetes' sample device plugin, as a static pod or not. It registers again when the agent restarts.
func SamplePlugin(edits ...func(*v1.Pod)) *v1.Pod {
	pod := cluster.Pod("sample-plugin", "", cluster.HostNetwork, cluster.Grace(1))
	c := &pod.Spec.Containers[0]
	c.Image, c.Command = "registry.k8s.io/e2e-test-images/sample-device-plugin:1.8.0", nil
	for _, dir := range []struct{ name, host, inside string }{
		{"sockets", "/var/lib/kubelet/device-plugins", "/var/lib/kubelet/device-plugins"},
		{"cdi", "/var/run/cdi", "/var/run/cdi"},
	} {
		source := v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dir.host, Type: new(v1.HostPathDirectoryOrCreate)}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: dir.name, VolumeSource: source})
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: dir.name, MountPath: dir.inside})
	}
	for _, edit := range edits {
		edit(pod)
	}
	return pod
}

// Asking is an edit that has the first container ask for so many of the sample plugin's devices.
func Asking(count int64) func(*v1.Pod) {
	return Limit(Resource, resource.NewQuantity(count, resource.DecimalSI).String())
}

// Limit is an edit that sets a limit, and so a request, of the first container.
func Limit(name v1.ResourceName, amount string) func(*v1.Pod) {
	return func(pod *v1.Pod) {
		resources := &pod.Spec.Containers[0].Resources
		if resources.Limits == nil {
			resources.Limits = v1.ResourceList{}
		}
		resources.Limits[name] = resource.MustParse(amount)
	}
}
