package kube

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

func TestGivenObjectsTellOnlyThePodsThatNameThem(t *testing.T) {
	configMap := func(namespace, name, value string) *v1.ConfigMap {
		return &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: map[string]string{"k": value}}
	}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", UID: "u"}, Spec: v1.PodSpec{Volumes: []v1.Volume{{
		VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "site"}}},
	}}}}
	var objects GivenObjects
	var told []podspec.Dependency
	objects.Hold(pod, func(changed podspec.Dependency) { told = append(told, changed) })
	for i, step := range []struct {
		given []*v1.ConfigMap
		tells bool
		value string
	}{
		{[]*v1.ConfigMap{configMap("other", "site", "1"), configMap("shop", "other", "1")}, false, ""},
		{[]*v1.ConfigMap{configMap("shop", "site", "1")}, true, "1"},
		{[]*v1.ConfigMap{configMap("shop", "site", "1")}, false, "1"},
		{[]*v1.ConfigMap{configMap("shop", "site", "2")}, true, "2"},
		{nil, true, ""},
	} {
		told = nil
		objects.Replace(step.given, nil, nil)
		if slices.Equal(told, []podspec.Dependency{{Kind: podspec.OnConfigMap, Name: "site"}}) != step.tells {
			t.Errorf("step %d told of %v", i, told)
		}
		if got, err := objects.ConfigMapFor(t.Context(), pod, "site"); apierrors.IsNotFound(err) != (step.value == "") || err == nil && got.Data["k"] != step.value {
			t.Errorf("step %d gave %v and %v", i, got, err)
		}
	}
}
