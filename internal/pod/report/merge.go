package report

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

// exclusive lists the conditions that only the node writes, and so removes when it no longer has them.
var exclusive = []v1.PodConditionType{
	v1.PodReadyToStartContainers, v1.PodInitialized, v1.PodReady, v1.ContainersReady,
	v1.PodResizePending, v1.PodResizeInProgress, v1.AllContainersRestarting,
}

// merge returns the node's part of the status that the API's copy should have. It shares memory with both.
func (r *Pod) merge(wished *v1.PodStatus, now time.Time) *v1.PodStatus {
	old, status := &r.copy.Status, *wished
	if old.StartTime != nil {
		status.StartTime = old.StartTime
	}
	ended := podspec.IsTerminal(old.Phase)
	losesReason := status.Reason == "" && old.Reason != ""
	if ended && (status.Phase != old.Phase || losesReason) {
		status.Phase, status.Reason, status.Message = old.Phase, old.Reason, old.Message
	}
	status.ObservedGeneration = max(status.ObservedGeneration, old.ObservedGeneration)

	status.Conditions = slices.Clone(status.Conditions)
	for i := range status.Conditions {
		c := &status.Conditions[i]
		isReadiness := c.Type == v1.PodReady || c.Type == v1.ContainersReady
		if ended && isReadiness && c.Status == v1.ConditionTrue {
			c.Status, c.Reason, c.Message, c.LastTransitionTime = v1.ConditionFalse, "PodFailed", "", metav1.Time{}
			if old.Phase == v1.PodSucceeded {
				c.Reason = "PodCompleted"
			}
		}
		before := condition(old, c.Type)
		if before == nil {
			before = &v1.PodCondition{}
		}
		c.ObservedGeneration = max(c.ObservedGeneration, before.ObservedGeneration)
		// Only a change that this agent saw moves the time. Otherwise a restart would.
		witnessed := slices.Contains(r.moved, c.Type) && !c.LastTransitionTime.IsZero()
		if before.Status == c.Status && !before.LastTransitionTime.IsZero() && !witnessed {
			c.LastTransitionTime = before.LastTransitionTime
		}
		if c.LastTransitionTime.IsZero() {
			c.LastTransitionTime = metav1.NewTime(now.Truncate(time.Second))
		}
	}
	return &status
}

func condition(status *v1.PodStatus, kind v1.PodConditionType) *v1.PodCondition {
	for i := range status.Conditions {
		if status.Conditions[i].Type == kind {
			return &status.Conditions[i]
		}
	}
	return nil
}

// same reports whether have holds all that the node owns of want.
func same(want, have *v1.PodStatus) bool {
	for _, f := range fields {
		if !f.same(want, have) {
			return false
		}
	}
	for i := range want.Conditions {
		if c := &want.Conditions[i]; isOurs(c) && !sameCondition(c, condition(have, c.Type)) {
			return false
		}
	}
	return !slices.ContainsFunc(exclusive, func(kind v1.PodConditionType) bool {
		return condition(want, kind) == nil && condition(have, kind) != nil
	})
}

// isOurs includes the two conditions that the node shares with the control plane, and never removes.
func isOurs(c *v1.PodCondition) bool {
	endedByNode := c.Type == v1.DisruptionTarget && c.Reason == v1.PodReasonTerminationByKubelet
	return c.Type == v1.PodScheduled || endedByNode || slices.Contains(exclusive, c.Type)
}

func sameCondition(a, b *v1.PodCondition) bool {
	return b != nil && a.Status == b.Status && a.Reason == b.Reason && a.Message == b.Message &&
		a.ObservedGeneration == b.ObservedGeneration && a.LastTransitionTime.Equal(&b.LastTransitionTime)
}

func semantic[T any](a, b T) bool { return equality.Semantic.DeepEqual(a, b) }
