package podspec_test

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

func TestFieldValue(t *testing.T) {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: "web", Namespace: "shop", UID: "u1",
			Labels: map[string]string{"b": "2", "a": "1"}, Annotations: map[string]string{"x/note": "two\n\"lines\""},
		},
		Spec: v1.PodSpec{NodeName: "n1", ServiceAccountName: "robot"},
	}
	for path, want := range map[string]string{
		"metadata.name": "web", "metadata.namespace": "shop", "metadata.uid": "u1",
		"spec.nodeName": "n1", "spec.serviceAccountName": "robot",
		"metadata.labels":                "a=\"1\"\nb=\"2\"",
		"metadata.annotations":           `x/note="two\n\"lines\""`,
		"metadata.labels['b']":           "2",
		"metadata.labels['absent']":      "",
		"metadata.annotations['x/note']": "two\n\"lines\"",
	} {
		if got, err := podspec.FieldValue(pod, path); got != want || err != nil {
			t.Errorf("%s = %q, %v; want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"", "spec.containers", "metadata.labels['", "metadata.labels[']", "metadata.name['a']"} {
		if got, err := podspec.FieldValue(pod, path); err == nil {
			t.Errorf("%q = %q, want an error", path, got)
		}
	}
}

func TestResourceValue(t *testing.T) {
	q := resource.MustParse
	pod := &v1.Pod{Spec: v1.PodSpec{
		Resources:      &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": q("1Gi")}},
		InitContainers: []v1.Container{{Name: "bare"}},
		Containers: []v1.Container{{Name: "app", Resources: v1.ResourceRequirements{
			Requests: v1.ResourceList{"cpu": q("250m")},
			Limits:   v1.ResourceList{"cpu": q("1250m"), "memory": q("65Mi"), "hugepages-2Mi": q("4Mi")},
		}}},
	}}
	allocatable := v1.ResourceList{"cpu": q("8"), "memory": q("16Gi"), "hugepages-2Mi": q("1Gi")}
	for _, tc := range []struct{ container, resource, divisor, want string }{
		{"", "limits.cpu", "0", "2"},
		{"", "requests.cpu", "1m", "250"},
		{"", "limits.memory", "64Mi", "2"},
		{"", "requests.memory", "1", "0"},
		{"", "limits.hugepages-2Mi", "1Mi", "4"},
		{"bare", "limits.cpu", "1", "8"},
		{"bare", "limits.memory", "1Mi", "1024"},
		{"bare", "limits.hugepages-2Mi", "1", "0"},
		{"absent", "limits.cpu", "1", ""},
		{"", "limits.gpu", "1", ""},
		{"", "usage.cpu", "1", ""},
	} {
		selector := &v1.ResourceFieldSelector{ContainerName: tc.container, Resource: tc.resource, Divisor: q(tc.divisor)}
		if got, err := podspec.ResourceValue(pod, "app", selector, allocatable); got != tc.want || (err != nil) != (tc.want == "") {
			t.Errorf("%+v: got %q, %v", tc, got, err)
		}
	}
}
