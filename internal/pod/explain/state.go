package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// aboutState says what the pod is, for when nothing is in its way.
func (s *subject) aboutState() Finding {
	pod, ready := s.pod(), condition(s.pod(), v1.PodReady)
	finding := Finding{rank: rankState, Since: ready.LastTransitionTime.Time}
	switch {
	case !s.GoneAt.IsZero():
		finding.Summary, finding.Cause, finding.Since = "it has left the node", s.whyEnded(), s.GoneAt
	case pod.DeletionTimestamp != nil:
		finding.rank, finding.Summary = rankBusy, "it was deleted, and is leaving the node"
		if podspec.IsTerminal(pod.Status.Phase) {
			finding.Cause, finding.Next = "Nothing of it runs any more.", "cleat has the API server remove it"
		}
		if len(s.Waits)+len(s.Doing) > 0 {
			finding.rank = rankState
		}
	case pod.Status.Phase == v1.PodSucceeded:
		finding.Summary, finding.Cause = "it has finished", "All its containers exited with code 0."
	case s.Ending:
		finding.Summary, finding.Cause = "it has ended", cmp.Or(pod.Status.Message, s.whyEnded())
	case ready.Status == v1.ConditionTrue:
		finding.Summary, finding.Cause = "it is running and Ready", s.slowestStep()
	default:
		finding.Summary, finding.Cause = "it is not Ready", ready.Message
	}
	return finding
}

// whyEnded is the planner's reason, which every step of a teardown carries.
func (s *subject) whyEnded() string {
	if entry := cmp.Or(latest(s.History, plan.RemoveFiles, ""), latest(s.History, plan.UnmountVolumes, "")); entry != nil {
		return entry.Why
	}
	return ""
}

func (s *subject) aboutVerdict() []Finding {
	verdict := s.Verdict
	if verdict == nil {
		return nil
	}
	finding := Finding{rank: rankVerdict, Cause: verdict.Message, Since: s.verdictAt(), Next: "cleat does not run this pod again; a controller may replace it"}
	why, rejected := verdict.WhyRejected()
	switch {
	case rejected:
		finding.Summary, finding.Cause = fmt.Sprintf("the node rejected it (%s)", verdict.Reason), why
		finding.Advice = "Change the pod, or let the scheduler choose its node."
		if name, numbers, short := shortage(why); short {
			finding.Summary, finding.Cause = fmt.Sprintf("the node rejected it for having too little %s", name), numbers
			finding.Advice = "Lower its request, or let the scheduler choose its node. To see what is free now: cleat explain --node"
		}
	case verdict.Reason == podspec.ReasonEvicted && verdict.Disruption:
		finding.Summary = "it was evicted to protect the node"
		finding.Advice = "Pods that use more than they request go first, so request what it needs. See also: cleat explain --node"
	case verdict.Reason == podspec.ReasonEvicted:
		finding.Summary, finding.Advice = "it was evicted for exceeding its own storage limit", "Raise the limit, or have the pod write less."
	case verdict.Reason == podspec.ReasonPreempting:
		finding.Summary = "it was ended to make room for a critical pod"
	case verdict.Reason == podspec.ReasonShutdown:
		finding.Summary = "it was ended because the node shuts down"
	case verdict.Reason == podspec.ReasonDeadline && s.pod().Spec.ActiveDeadlineSeconds != nil:
		finding.Summary = fmt.Sprintf("it ran past its activeDeadlineSeconds of %d", *s.pod().Spec.ActiveDeadlineSeconds)
	default:
		finding.Summary = fmt.Sprintf("the node ended it (%s)", verdict.Reason)
	}
	if s.pod().DeletionTimestamp != nil && len(s.Waits) > 0 {
		finding.rank = rankRestarted // What holds up the deletion matters more.
	}
	return []Finding{finding}
}

func (s *subject) verdictAt() time.Time {
	if at := condition(s.pod(), v1.DisruptionTarget).LastTransitionTime; !at.IsZero() {
		return at.Time
	}
	for _, entry := range slices.Concat(s.History, s.Doing) {
		if strings.HasSuffix(entry.Why, s.Verdict.Message) {
			return entry.Began
		}
	}
	return time.Time{}
}

// shortage puts units on the numbers in a rejection, whose wording other programs match on.
func shortage(message string) (name, numbers string, ok bool) {
	var requested, used, capacity int64
	_, figures, _ := strings.Cut(message, "Node didn't have enough resource: ")
	_, err := fmt.Sscanf(figures, "%s requested: %d, used: %d, capacity: %d", &name, &requested, &used, &capacity)
	if err != nil {
		return "", "", false
	}
	name = strings.TrimSuffix(name, ",")
	if name == string(v1.ResourcePods) {
		return "room for pods", fmt.Sprintf("The node had %d pods, and its maxPods is %d.", used, capacity), true
	}
	amount := func(n int64) string {
		switch kind := v1.ResourceName(name); {
		case kind == v1.ResourceCPU:
			return resource.NewMilliQuantity(n, resource.DecimalSI).String()
		case isBytes(kind):
			return size(n)
		}
		return fmt.Sprint(n)
	}
	return name, fmt.Sprintf("It requests %s %s. The node had %s allocatable, of which other pods had requested %s.",
		amount(requested), name, amount(capacity), amount(used)), true
}

func isBytes(name v1.ResourceName) bool {
	return name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}
