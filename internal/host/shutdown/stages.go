package shutdown

import (
	"cmp"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/pod/podspec"
)

// settleTime follows each stage's grace, for killing what is left and saying so.
const settleTime = 2 * time.Second

// stage is the pods from some priority upwards, which stop together.
type stage struct {
	priority int32
	grace    time.Duration
}

// stages is in the order of stopping. It is empty unless graceful shutdown is configured.
type stages []stage

// Options are the grace periods. A list by priority takes the place of the other two.
type Options struct {
	ShutdownGracePeriod, ShutdownGracePeriodCriticalPods time.Duration
	ShutdownGracePeriodByPodPriority                     []v1beta1.ShutdownGracePeriodByPodPriority
}

func stagesOf(options Options) (list stages) {
	for _, entry := range options.ShutdownGracePeriodByPodPriority {
		list = append(list, stage{entry.Priority, time.Duration(entry.ShutdownGracePeriodSeconds) * time.Second})
	}
	if total := options.ShutdownGracePeriod; len(list) == 0 && total > 0 {
		critical := min(total, options.ShutdownGracePeriodCriticalPods)
		list = stages{{0, total - critical}, {podspec.SystemPriority, critical}}
	}
	if !slices.ContainsFunc(list, func(s stage) bool { return s.grace > 0 }) {
		return nil
	}
	slices.SortFunc(list, func(a, b stage) int { return cmp.Compare(a.priority, b.priority) })
	return list
}

// of finds a pod's stage. A static pod may be the API server that the others report to, so it goes as late as it can
// without losing grace by that.
func (list stages) of(pod *v1.Pod) int {
	own := 0
	for i, s := range list {
		if podspec.Priority(pod) >= s.priority {
			own = i
		}
	}
	latest := own
	for i := own; i < len(list) && podspec.IsStatic(pod); i++ {
		if list[i].grace >= list[own].grace {
			latest = i
		}
	}
	return latest
}

// graceOf is a stage's grace. A last stage that was given none gets what the earlier ones have left.
func (list stages) graceOf(index int, spent time.Duration) time.Duration {
	if grace := list[index].grace; grace > 0 || index < len(list)-1 {
		return grace
	}
	var total time.Duration
	for _, s := range list {
		total += s.grace
	}
	return max(total-spent, 0)
}

// longest is how long the stages can take.
func (list stages) longest() (total time.Duration) {
	for _, s := range list {
		total += s.grace + settleTime
	}
	return total
}
