package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// OfStatus explains a pod from what the API server has of it. The events come oldest first. Its node may run any agent,
// so nothing is said of what comes next.
func OfStatus(pod *v1.Pod, events []v1.Event, whyNotTheNode string, now time.Time) Pod {
	view := &podview.Pod{Pod: pod, Ending: pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase)}
	for c := range podspec.Containers(pod) {
		if waiting := statusOf(pod, c.Name).State.Waiting; waiting != nil && waiting.Reason == plan.ReasonCrashLoop {
			view.Waits = append(view.Waits, plan.Wait{Cause: plan.WaitBackOff, Container: c.Name}) // or its exit is told twice
		}
	}
	s := &subject{Pod: view, Options: Options{Now: now, Afar: true}}
	state := s.aboutState()
	if isTrue(pod, v1.PodReady) && !view.Ending {
		state.Cause = "Its status shows nothing wrong."
	}
	found := slices.Concat(s.aboutStatus(), s.aboutExits(), s.aboutEvents(events), []Finding{state})
	for i := range found {
		found[i].Next = ""
	}
	found = ranked(found)
	return Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, At: now, Status: cmp.Or(pod.Status.Reason, statusColumn(view)),
		Settled: s.settled(found), Findings: found, Containers: s.containers(), Secondhand: "This is from status and events alone: " + whyNotTheNode,
	}
}

func (s *subject) aboutStatus() (found []Finding) {
	pod := s.pod()
	if scheduled := condition(pod, v1.PodScheduled); pod.Spec.NodeName == "" {
		found = append(found, Finding{rank: rankBlocked, Summary: "it has not been given a node", Cause: scheduled.Message, Since: scheduled.LastTransitionTime.Time})
	}
	if pod.Status.Reason != "" {
		found = append(found, Finding{rank: rankVerdict, Summary: "it was ended (" + pod.Status.Reason + ")", Cause: pod.Status.Message})
	}
	for c, role := range podspec.Containers(pod) {
		status := statusOf(pod, c.Name)
		switch waiting, ended := status.State.Waiting, status.LastTerminationState.Terminated; {
		case s.Ending || role == podspec.Ephemeral:
		case waiting != nil && waiting.Reason == plan.ReasonCrashLoop:
			cause, advice := s.exitOf(c, ended)
			found = append(found, Finding{
				rank: rankCrashing, Summary: s.crashLoop(status, ended), Cause: cause, Advice: cmp.Or(advice, "Read its last words: "+s.logsCommand(c.Name)),
			})
		case waiting != nil && waiting.Message != "":
			found = append(found, Finding{rank: rankBlocked, Summary: "container " + c.Name + " cannot start", Cause: waiting.Message})
		case status.State.Running != nil && role == podspec.Init:
			found = append(found, Finding{rank: rankInit, Summary: "init container " + c.Name + " is still running", Since: status.State.Running.StartedAt.Time})
		}
	}
	return found
}

// aboutEvents quotes the latest warning of each kind that may still hold.
func (s *subject) aboutEvents(events []v1.Event) (found []Finding) {
	pod, ready := s.pod(), condition(s.pod(), v1.PodReady)
	uid := cmp.Or(types.UID(pod.Annotations[v1.MirrorPodAnnotationKey]), pod.UID)
	since := ready.LastTransitionTime.Time
	if ready.Status != v1.ConditionTrue {
		since = since.Add(-time.Minute) // the cause comes first
	}
	told := map[[2]string]bool{}
	for _, event := range slices.Backward(events) {
		kind := [2]string{event.Reason, event.InvolvedObject.FieldPath}
		if event.Type != v1.EventTypeWarning || event.InvolvedObject.UID != uid || event.LastTimestamp.Time.Before(since) || told[kind] {
			continue
		}
		told[kind] = true
		finding := Finding{rank: rankAside, Summary: fmt.Sprintf("it has had a warning (%s)", event.Reason), Cause: event.Message, Since: event.LastTimestamp.Time}
		switch {
		case podspec.IsTerminal(pod.Status.Phase), pod.Spec.NodeName != "" && event.Reason == "FailedScheduling":
		case ready.Status != v1.ConditionTrue:
			finding.rank = rankProbe
		case event.Reason == reasonKilled, event.Reason == reasonThrottled:
			finding.rank = rankSick
		}
		found = append(found, finding)
	}
	return found
}

// OfNodeStatus explains a node from its conditions alone.
func OfNodeStatus(node *v1.Node, whyNotTheNode string, now time.Time) NodeReport {
	report := NodeReport{
		NodeFacts: NodeFacts{Name: node.Name, Unschedulable: node.Spec.Unschedulable, Conditions: node.Status.Conditions},
		At:        now, Secondhand: "This is from its status alone: " + whyNotTheNode,
	}
	ready := v1.NodeCondition{Message: "It has never reported."}
	for _, c := range node.Status.Conditions {
		if c.Type == v1.NodeReady {
			ready = c
		} else if IsPressure(c.Type) && c.Status == v1.ConditionTrue {
			report.Findings = append(report.Findings, Finding{Summary: "it is under " + string(c.Type), Cause: c.Message, Since: c.LastTransitionTime.Time})
		}
	}
	if ready.Status != v1.ConditionTrue {
		report.Findings = slices.Insert(report.Findings, 0, Finding{Summary: "it is not Ready", Cause: ready.Message, Since: ready.LastTransitionTime.Time})
	}
	if report.Healthy = len(report.Findings) == 0; report.Healthy {
		report.Findings = []Finding{{Summary: "it is Ready, and under no pressure"}}
	}
	return report
}
