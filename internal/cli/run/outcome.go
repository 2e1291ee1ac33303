package run

import (
	"cmp"
	"errors"
	"slices"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/services/routing"
)

// These functions only decide. A nil snapshot is that of a pod which has not begun.

// The exit codes that are no container's.
const (
	interrupted = 128 + int(syscall.SIGINT) // before some pod began
	timedOut    = 124                       // as timeout(1) has it
)

// isOver reports whether nothing more will happen. With no pods at all, the next edit is waited for.
func isOver(views []*podview.Pod) bool {
	return len(views) > 0 && !slices.ContainsFunc(views, func(view *podview.Pod) bool { return view == nil || !hasEnded(view) && !cannotStart(view) })
}

func hasEnded(view *podview.Pod) bool {
	return podspec.IsTerminal(view.Pod.Status.Phase) || !view.GoneAt.IsZero()
}

func runsOnce(pod *v1.Pod) bool { return pod.Spec.RestartPolicy != v1.RestartPolicyAlways }

// isSettled reports whether a pod has done what it is for: to succeed if it runs once, and else to be ready.
func isSettled(view *podview.Pod) bool {
	if runsOnce(view.Pod) {
		return view.Pod.Status.Phase == v1.PodSucceeded
	}
	return routing.IsReady(view.Pod)
}

// cannotStart reports whether a pod that runs once waits for what only a person can mend. A node would try on for ever.
func cannotStart(view *podview.Pod) bool {
	return runsOnce(view.Pod) && !view.Ending && slices.ContainsFunc(view.Waits, isInVain)
}

func isInVain(wait plan.Wait) bool {
	if wait.Cause == plan.WaitAdmission {
		rejection := wait.Holdup.Rejection
		othersHaveIt := rejection.Reason == admit.ReasonPorts || rejection.Shortage.Resource != "" && rejection.Shortage.Requested <= rejection.Shortage.Capacity
		return wait.Holdup.Kind == plan.NodeUnfit && !othersHaveIt
	}
	switch wait.Problem.Cause {
	case podspec.ObjectMissing, podspec.KeyMissing, podspec.ImageNameInvalid, podspec.ImageNotOnNode, podspec.ImageNotFound,
		podspec.ImageWrongPlatform, podspec.RegistryDenied, podspec.RegistryUnreachable:
		return true
	case "": // the container cannot be made as it is written, or its image not be had
		return wait.Cause == plan.WaitRetry && (wait.Step == plan.CreateContainer || wait.Step == plan.PullImage)
	}
	return false
}

// exitCodeOf is the result of the first pod that failed. Failing that, it tells whether the end came too early for any.
func exitCodeOf(views []*podview.Pod, why error) int {
	var failure, early int
	for _, view := range views {
		switch {
		case view != nil && hasEnded(view):
			failure = cmp.Or(failure, resultOf(view.Pod))
		case view != nil && cannotStart(view):
			failure = cmp.Or(failure, 1)
		case !errors.Is(why, errTimedOut):
			early = interrupted
		case view == nil || !isSettled(view):
			early = timedOut
		}
	}
	return cmp.Or(failure, early)
}

// resultOf is 0 for a pod that succeeded, else the exit code of its first container that failed, else 1.
func resultOf(pod *v1.Pod) int {
	if pod.Status.Phase == v1.PodSucceeded {
		return 0
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		_, role := podspec.Container(pod, status.Name)
		if end := status.State.Terminated; end != nil && end.ExitCode > 0 && end.ExitCode < 256 && role != podspec.Sidecar {
			return int(end.ExitCode)
		}
	}
	return 1
}
