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
	"cleat/internal/pod/vitals"
)

// aboutState says what the pod is, for when nothing is in its way.
func (s *subject) aboutState() Finding {
	pod, ready := s.pod(), condition(s.pod(), v1.PodReady)
	finding := Finding{rank: rankState, Since: ready.LastTransitionTime.Time}
	switch {
	case !s.GoneAt.IsZero():
		finding.Summary, finding.Cause, finding.Since = "it has left the node", s.whyEnded(), s.GoneAt
		if earlier := s.lastIncident(); earlier != "" {
			finding.Cause = sentences(finding.Cause, earlier)
		}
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
		finding.Summary, finding.Cause = "it is running and Ready", s.wayToReady()
	default:
		finding.Summary, finding.Cause = "it is not Ready", ready.Message
	}
	return finding
}

// whyEnded is the planner's reason, which every step of a teardown carries.
func (s *subject) whyEnded() string {
	if entry := cmp.Or(latest(s.History, plan.Key{Kind: plan.RemoveFiles}), latest(s.History, plan.Key{Kind: plan.ListVolumes})); entry != nil {
		return entry.Why.String()
	}
	return ""
}

func (s *subject) aboutVerdict() []Finding {
	verdict := s.Verdict
	if verdict == nil {
		return nil
	}
	finding := Finding{rank: rankVerdict, Cause: verdict.Message, Since: s.verdictAt(), Next: "cleat does not run this pod again; a controller may replace it"}
	finding.Figures = s.figures(func(f vitals.Figures) bool { return f.Occasion == vitals.Verdict })
	switch verdict.Kind() {
	case podspec.Rejected:
		finding.Summary, finding.Cause, finding.Advice = aboutRejection(*cmp.Or(verdict.Rejection, &podspec.Rejection{Reason: verdict.Reason, Detail: verdict.Message}))
	case podspec.EvictedForNode:
		finding.Summary = "it was evicted to protect the node"
		finding.Advice = "Pods that use more than they request go first, so request what it needs. See also: cleat explain --node"
	case podspec.EvictedForLimit:
		finding.Summary, finding.Advice = "it was evicted for exceeding its own storage limit", "Raise the limit, or have the pod write less."
	case podspec.Preempted:
		finding.Summary = "it was ended to make room for a critical pod"
	case podspec.ShutDown:
		finding.Summary = "it was ended because the node shuts down"
	case podspec.PastDeadline:
		finding.Summary = "it ran past its activeDeadlineSeconds"
		if limit := s.pod().Spec.ActiveDeadlineSeconds; limit != nil {
			finding.Summary += fmt.Sprintf(" of %d", *limit)
		}
	case podspec.NoVerdict:
	}
	if s.Provisional {
		finding.Next = "cleat runs it again, unless the API server answers first"
	}
	if (s.Provisional || s.pod().DeletionTimestamp != nil) && len(s.Waits) > 0 {
		finding.rank = rankRestarted // What holds up its comeback or its deletion matters more.
	}
	return []Finding{finding}
}

func (s *subject) verdictAt() time.Time {
	if at := condition(s.pod(), v1.DisruptionTarget).LastTransitionTime; !at.IsZero() {
		return at.Time
	}
	for _, entry := range slices.Concat(s.History, s.Doing) {
		if entry.Why.Motive == plan.HasVerdict {
			return entry.Began
		}
	}
	return time.Time{}
}

func aboutRejection(rejection podspec.Rejection) (summary, cause, advice string) {
	if rejection.Shortage.Resource != "" {
		name, figures := aboutShortage(rejection.Shortage)
		return "the node rejected it for having too little " + name, figures,
			"Lower its request, or let the scheduler choose its node. To see what is free now: cleat explain --node"
	}
	advice = "Change the pod, or let the scheduler choose its node."
	if rejection.Field != "" {
		advice = "Do without " + rejection.Field + ", or run the pod on a node that supports it."
	}
	return fmt.Sprintf("the node rejected it (%s)", rejection.Reason), rejection.Detail, advice
}

// aboutShortage names what is short, and gives the figures with their units.
func aboutShortage(short podspec.Shortage) (name, figures string) {
	if short.Resource == v1.ResourcePods {
		return "room for pods", fmt.Sprintf("The node had %d pods, and its maxPods is %d.", short.Used, short.Capacity)
	}
	amount := func(n int64) string {
		switch {
		case short.Resource == v1.ResourceCPU:
			return resource.NewMilliQuantity(n, resource.DecimalSI).String()
		case isBytes(short.Resource):
			return size(n)
		}
		return fmt.Sprint(n)
	}
	return string(short.Resource), fmt.Sprintf("It requests %s %s. The node had %s allocatable, of which other pods had requested %s.",
		amount(short.Requested), short.Resource, amount(short.Capacity), amount(short.Used))
}

func isBytes(name v1.ResourceName) bool {
	return name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}
