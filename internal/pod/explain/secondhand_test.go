package explain

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

func TestStatusAndEventsGiveAnAnswer(t *testing.T) {
	warning := func(uid types.UID, age int, reason, message string) v1.Event {
		return v1.Event{
			InvolvedObject: v1.ObjectReference{UID: uid}, Type: v1.EventTypeWarning, Reason: reason, Message: message, LastTimestamp: metav1.NewTime(ago(age)),
		}
	}
	unready := func(view *podview.Pod) { view.Pod.Status.Conditions[0].Status = v1.ConditionFalse }
	waits := func(reason, message string) func(*podview.Pod) {
		return func(view *podview.Pod) {
			unready(view)
			view.Pod.Status.ContainerStatuses[0].State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason, Message: message}}
		}
	}
	mirror := func(view *podview.Pod) { view.Pod.Annotations = map[string]string{v1.MirrorPodAnnotationKey: "static"} }
	for name, c := range map[string]struct {
		view    *podview.Pod
		events  []v1.Event
		settled bool
		want    string
	}{
		"well":         {ready(), []v1.Event{warning("own", 5, "Unhealthy", "once")}, true, "it is running and Ready"},
		"throttled":    {ready(), []v1.Event{warning("own", 5, reasonThrottled, "held back")}, false, "(CPUThrottled).\nHeld back."},
		"was once":     {ready(), []v1.Event{warning("own", 300, reasonThrottled, "held back")}, true, "it is running and Ready"},
		"its forebear": {ready(), []v1.Event{warning("other", 5, reasonThrottled, "held back")}, true, "it is running and Ready"},
		"static":       {ready(mirror), []v1.Event{warning("static", 5, reasonKilled, "lost one")}, false, "Lost one."},
		"unready":      {ready(unready), []v1.Event{warning("own", 120, "Unhealthy", "older"), warning("own", 110, "Unhealthy", "newer")}, false, "Newer."},
		"no volume": {
			ready(waits("ContainerCreating", "")), []v1.Event{warning("own", 9, "FailedMount", "no such claim"), warning("own", 5, "FailedScheduling", "full")}, false, "No such claim.",
		},
		"no image": {ready(waits("ErrImagePull", "not found")), nil, false, "(ErrImagePull): container main cannot start.\nNot found."},
		"crashing": {
			ready(restarted(4, v1.ContainerStateTerminated{ExitCode: 3}), waits("CrashLoopBackOff", "back-off")), nil, false, "keeps exiting (restarts: 4).\nIt exited with code 3",
		},
		"evicted": {ready(exited(137, "Error"), func(view *podview.Pod) {
			view.Pod.Status.Phase, view.Pod.Status.Reason, view.Pod.Status.Message = v1.PodFailed, "Evicted", "low on memory"
		}), nil, false, "it was ended (Evicted).\nLow on memory."},
		"deleted": {ready(deleted), nil, false, "it was deleted"},
	} {
		pod := c.view.Pod
		pod.UID, pod.Spec.NodeName, pod.Status.Conditions[0].LastTransitionTime = "own", "node1", metav1.NewTime(ago(100))
		got := OfStatus(pod, c.events, "you may not", now)
		text := got.Text(false)
		lines := strings.SplitAfterN(text, "\n", 3)
		if !strings.Contains(lines[0]+lines[1], c.want) || got.Settled != c.settled ||
			!strings.Contains(text, "status and events alone: you may not.") || strings.Contains(text, "cleat") || strings.Contains(text, "Older") || strings.Count(text, "It exited") > 1 {
			t.Errorf("%s: want %q and settled %t, got %t:\n%s", name, c.want, c.settled, got.Settled, text)
		}
	}
}

func TestPodsOfOneCauseAreToldOnce(t *testing.T) {
	var pods []Pod
	for i, view := range []*podview.Pod{
		ready(), ready(failing(plan.PullImage, podspec.ImageNotFound, "no")),
		ready(restarted(4, v1.ContainerStateTerminated{ExitCode: 3})), ready(restarted(11, v1.ContainerStateTerminated{ExitCode: 3})), ready(), ready(),
	} {
		view.Pod.Name = "web-" + string(rune('a'+i))
		pods = append(pods, OfPod(view, Options{Now: now}))
	}
	grouped, rest := ByCause(pods), ByCause(pods).Text(false)
	for _, want := range []string{"2 pods (Running): container main keeps exiting", "web-c, web-d\n", "1 pod (", "no such image", "web-b\n", "3 pods: settled", "web-a, web-e, web-f\n"} {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found || grouped.Settled {
			t.Fatalf("want %q next in:\n%s", want, grouped.Text(false))
		}
	}
}
