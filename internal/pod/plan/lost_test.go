package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

func TestAnInitContainerThatTheRuntimeLostSaysSo(t *testing.T) {
	for _, test := range []struct {
		role       podspec.Role
		code       int32
		said, want string
	}{
		{podspec.Init, 0, "", initIsGone},
		{podspec.Init, 0, "its own words", "its own words"},
		{podspec.Init, 1, "", ""},
		{podspec.Main, 0, "", ""},
	} {
		ended := &v1.ContainerStateTerminated{ExitCode: test.code, Message: test.said}
		c := container{Container: &v1.Container{}, role: test.role, shown: &v1.ContainerStatus{State: v1.ContainerState{Terminated: ended}}}
		p := planner{Plan: Plan{Pod: &v1.Pod{}}, seen: &Observed{}}
		if p.recallLost(&c); c.last.Message != test.want {
			t.Errorf("%+v: got %q", test, c.last.Message)
		}
	}
}
