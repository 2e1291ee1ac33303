package redact

import (
	"reflect"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestStatusQuotesNoSecret(t *testing.T) {
	knowing := Mask{}.With(&v1.Secret{Data: map[string][]byte{"password": []byte("hunter2")}})
	waiting := func(message string) *v1.PodStatus {
		return &v1.PodStatus{InitContainerStatuses: []v1.ContainerStatus{{State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Message: message}}}}}
	}
	ended := func(id, reason, message string) *v1.PodStatus {
		state := v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: id, Reason: reason, Message: message}}
		return &v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{{State: state}, {LastTerminationState: state}}}
	}
	failedStart := func(id, value string) *v1.PodStatus { return ended(id, "StartError", "cannot run "+value) }
	for name, c := range map[string]struct {
		mask                Mask
		status, shown, want *v1.PodStatus
	}{
		"a wait":                       {knowing, waiting("no folder hunter2"), nil, waiting("no folder [secret]")},
		"a failed start":               {knowing, failedStart("a", "hunter2"), nil, failedStart("a", Hidden)},
		"one that was masked before":   {Mask{}, failedStart("a", "hunter2"), failedStart("a", Hidden), failedStart("a", Hidden)},
		"one that was told unmasked":   {knowing, failedStart("a", "hunter2"), failedStart("a", "hunter2"), failedStart("a", Hidden)},
		"the next one":                 {knowing, failedStart("b", "other"), failedStart("a", Hidden), failedStart("b", "other")},
		"what the pod chose to report": {knowing, ended("a", "Completed", "hunter2"), nil, ended("a", "Completed", "hunter2")},
	} {
		before := c.status.DeepCopy()
		if got := c.mask.Status(&v1.Pod{}, *c.status, c.shown); !reflect.DeepEqual(&got, c.want) {
			t.Errorf("%s: got %v, want %v", name, &got, c.want)
		}
		if !reflect.DeepEqual(before, c.status) {
			t.Errorf("%s: the planner's status was changed", name)
		}
	}
}
