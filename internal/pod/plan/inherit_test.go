package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestAResizeThatAnotherAgentLeftUndoneIsCarriedOut(t *testing.T) {
	w := newWorld(t)
	w.apply("pod {containers: [{name: a, resources: {limits: {memory: 200Mi}}}]}")
	w.apply("admit")
	had := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse("100Mi")}}
	w.pod.Status = v1.PodStatus{
		Phase: v1.PodRunning, Conditions: []v1.PodCondition{{Type: v1.PodResizePending}},
		ContainerStatuses: []v1.ContainerStatus{{Name: "a", ContainerID: "cri://theirs", Resources: &had}},
	}
	w.seen.Memory.Status = w.pod.Status
	w.seen.Runtime = Runtime{
		Sandboxes: []Sandbox{{ID: "s", Ready: true, IPs: []string{"10.0.0.1"}}},
		Instances: []Instance{{ID: "theirs", Name: "a", SandboxID: "s", State: Running}},
	}
	if has := Next(w.pod, &w.seen, w.now).Memory.Record.Containers["a"].Resources; has == nil || !sameResources(*has, had) {
		t.Errorf("the container is taken to have %v", has)
	}
}
