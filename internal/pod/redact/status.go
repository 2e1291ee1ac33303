package redact

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/runtime/cri/termination"
)

// Status masks why containers wait, and why the runtime could not start them. Whoever may read the pod's events may
// read those too. A termination message stays whole: the pod wrote it for this place, and programs parse it.
//
// What the API server already shows of a start, if shown is not nil, stays as it is. An agent that has just started, or
// one that finds the pod finished, may not know the Secrets that it was masked for.
func (m Mask) Status(pod *v1.Pod, status v1.PodStatus, shown *v1.PodStatus) v1.PodStatus {
	for _, list := range []*[]v1.ContainerStatus{&status.InitContainerStatuses, &status.ContainerStatuses, &status.EphemeralContainerStatuses} {
		for i, c := range *list {
			state, last := m.state(pod, c.State, shown), m.state(pod, c.LastTerminationState, shown)
			if state != c.State || last != c.LastTerminationState {
				*list = slices.Clone(*list)
				(*list)[i].State, (*list)[i].LastTerminationState = state, last
			}
		}
	}
	return status
}

// state returns the same pointers if there is nothing to mask.
func (m Mask) state(pod *v1.Pod, state v1.ContainerState, shown *v1.PodStatus) v1.ContainerState {
	if waiting := state.Waiting; waiting != nil {
		if message := m.Apply(pod, waiting.Message); message != waiting.Message {
			state.Waiting = &v1.ContainerStateWaiting{Reason: waiting.Reason, Message: message}
		}
	}
	ended := state.Terminated
	if ended == nil || termination.KindOf(ended.Reason, ended.ExitCode) != termination.NeverStarted {
		return state
	}
	message := m.Apply(pod, ended.Message)
	if told := endOf(shown, ended.ContainerID); told != nil {
		message = m.Apply(pod, told.Message)
	}
	if message != ended.Message {
		state.Terminated = ended.DeepCopy()
		state.Terminated.Message = message
	}
	return state
}

func endOf(status *v1.PodStatus, id string) *v1.ContainerStateTerminated {
	if status == nil {
		return nil
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses) {
		for _, ended := range []*v1.ContainerStateTerminated{c.State.Terminated, c.LastTerminationState.Terminated} {
			if ended != nil && ended.ContainerID == id {
				return ended
			}
		}
	}
	return nil
}
