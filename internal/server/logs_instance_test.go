package server

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestWhoseLogIsMeant(t *testing.T) {
	const crashed = "lastState: {terminated: {containerID: 'cri://old'}}"
	for _, c := range []struct {
		status   string
		previous bool
		want     string
	}{
		{"state: {running: {}}, containerID: 'cri://new', " + crashed, false, "new"},
		{"state: {running: {}}, containerID: 'cri://new'", true, `previous terminated container "c" in pod "web" not found`},
		{"state: {terminated: {containerID: 'cri://new'}}, " + crashed, false, "new"},
		{"state: {terminated: {}}, " + crashed, false, "old"},
		{"state: {terminated: {}}", false, "is terminated"},
		{"state: {waiting: {reason: CrashLoopBackOff}}, " + crashed, false, "old"},
		{"state: {waiting: {reason: CrashLoopBackOff}}, " + crashed, true, "old"},
		{"state: {waiting: {reason: PodInitializing}}", false, "is waiting to start: PodInitializing"},
		{"state: {waiting: {reason: ErrImagePull}}", false, "image can't be pulled"},
		{"state: {waiting: {reason: ImagePullBackOff}}", false, "trying and failing to pull image"},
	} {
		var pod v1.Pod
		if err := yaml.UnmarshalStrict([]byte("{metadata: {name: web}, status: {initContainerStatuses: [{name: c, "+c.status+"}]}}"), &pod); err != nil {
			t.Fatal(err)
		}
		got, err := loggedInstance(&pod, "c", c.previous)
		if err != nil {
			got = err.Error()
		}
		if !strings.HasSuffix(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.status, got, c.want)
		}
	}
}
