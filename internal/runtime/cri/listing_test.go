package cri

import (
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestAStrayInstanceIsNoSignOfAdmission(t *testing.T) {
	one := func(state runtimeapi.ContainerState) []*runtimeapi.Container {
		return []*runtimeapi.Container{{State: state}}
	}
	for name, c := range map[string]struct {
		listed Listed
		want   bool
	}{
		"a sandbox":                    {Listed{Sandboxes: []*runtimeapi.PodSandbox{{}}}, true},
		"an instance that has run":     {Listed{Containers: one(runtimeapi.ContainerState_CONTAINER_EXITED)}, true},
		"an instance that has not run": {Listed{Containers: one(runtimeapi.ContainerState_CONTAINER_CREATED)}, false},
	} {
		if got := c.listed.HasBegun(); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
