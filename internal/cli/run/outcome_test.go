package run

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

func TestHowARunEnds(t *testing.T) {
	type views = []*podview.Pod
	pod := func(policy v1.RestartPolicy, phase v1.PodPhase, waits ...plan.Wait) *podview.Pod {
		view := &podview.Pod{Pod: &v1.Pod{Spec: v1.PodSpec{RestartPolicy: policy}, Status: v1.PodStatus{Phase: phase}}, Waits: waits}
		if phase == v1.PodRunning {
			view.Pod.Status.Conditions = []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}}
		}
		return view
	}
	job := func(phase v1.PodPhase, waits ...plan.Wait) *podview.Pod {
		return pod(v1.RestartPolicyNever, phase, waits...)
	}
	pull := func(cause podspec.Cause) plan.Wait {
		return plan.Wait{Cause: plan.WaitRetry, Step: plan.PullImage, Problem: podspec.Problem{Cause: cause}}
	}
	cpus := func(requested int64) plan.Wait {
		shortage := podspec.Shortage{Resource: v1.ResourceCPU, Requested: requested, Used: 2, Capacity: 2}
		return plan.Wait{Cause: plan.WaitAdmission, Holdup: plan.Holdup{Kind: plan.NodeUnfit, Rejection: podspec.Rejection{Shortage: shortage}}}
	}
	server := pod(v1.RestartPolicyAlways, v1.PodRunning)
	for name, test := range map[string]struct {
		views     views
		over      bool
		atTimeout int
	}{
		"scaled to nothing":              {nil, false, 0},
		"all succeeded":                  {views{job(v1.PodSucceeded)}, true, 0},
		"one has not begun":              {views{job(v1.PodSucceeded), nil}, false, timedOut},
		"a server is ready":              {views{server, job(v1.PodSucceeded)}, false, 0},
		"a job is ready, but not done":   {views{job(v1.PodRunning)}, false, timedOut},
		"a failure outranks the time":    {views{job(v1.PodRunning), job(v1.PodFailed)}, false, 1},
		"a job's image does not exist":   {views{job(v1.PodPending, pull(podspec.ImageNotFound))}, true, 1},
		"a server's may yet be pushed":   {views{pod(v1.RestartPolicyAlways, v1.PodPending, pull(podspec.ImageNotFound))}, false, timedOut},
		"a rate limit passes":            {views{job(v1.PodPending, pull(podspec.RegistryRateLimited))}, false, timedOut},
		"other pods have the room":       {views{job(v1.PodPending, cpus(2))}, false, timedOut},
		"the machine has never the room": {views{job(v1.PodPending, cpus(3))}, true, 1},
	} {
		if over, code := isOver(test.views), exitCodeOf(test.views, errTimedOut); over != test.over || code != test.atTimeout {
			t.Errorf("%s: over is %t, and the code %d", name, over, code)
		}
	}
	if code := exitCodeOf(views{job(v1.PodSucceeded), nil}, errInterrupted); code != interrupted {
		t.Errorf("interrupted before a pod began, the code is %d", code)
	}
}
