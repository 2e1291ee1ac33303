package judge

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri/termination"
)

// conditions are those that the node writes.
var conditions = []v1.PodConditionType{
	v1.PodReadyToStartContainers, v1.PodInitialized, v1.PodReady, v1.ContainersReady,
	v1.PodResizePending, v1.PodResizeInProgress, v1.AllContainersRestarting,
}

func (s *sight) judgeStatus(planned *plan.Plan) {
	if !s.Reported {
		return
	}
	ours := planned.Memory.Status
	if podspec.IsStatic(s.pod()) {
		ours.ObservedGeneration = s.upstream().ObservedGeneration // a mirror's own
	}
	// A pod may be deleted a moment after its end, so that cannot wait for the patience.
	final := podspec.IsTerminal(s.upstream().Phase) && planned.Stage >= plan.Released && !s.blind && s.pod().DeletionTimestamp == nil
	for _, m := range mismatches(Status, s.fieldsOf(s.upstream()), s.fieldsOf(&ours)) {
		m.Final = final && (m.Field == "phase" || m.Field == "state" || m.Field == "restartCount")
		if planned.Stage == plan.Ending {
			m.Allowance = s.longestGrace()
		}
		if s.upstreamIsBehind() {
			m.Allowance += longestLag
		}
		s.Found = append(s.Found, m)
	}
}

// longestLag is how far upstream's status may trail the runtime on an overloaded node. By then it calls itself unhealthy.
const longestLag = 3 * time.Minute

// upstreamIsBehind is true while its status does not yet tell of the pod, of its address, or of a start or an exit.
func (s *sight) upstreamIsBehind() bool {
	addressed := slices.ContainsFunc(s.Runtime.Sandboxes, func(sandbox plan.Sandbox) bool { return sandbox.Ready && len(sandbox.IPs) > 0 })
	return len(s.upstream().ContainerStatuses) == 0 || addressed && len(s.upstream().PodIPs) == 0 ||
		s.anyContainer(func(c *v1.Container, instance *plan.Instance) bool {
			shown := s.shown(c.Name)
			return !strings.HasSuffix(shown.ContainerID, "://"+instance.ID) || instance.Live() != (shown.State.Running != nil)
		})
}

// fieldsOf leaves out times, and the wording of messages.
func (s *sight) fieldsOf(status *v1.PodStatus) fields {
	f := fields{}
	f.add("", "", v1.PodStatus{
		ObservedGeneration: status.ObservedGeneration, Phase: status.Phase, Reason: status.Reason, QOSClass: status.QOSClass,
		HostIPs: status.HostIPs, PodIPs: status.PodIPs, AllocatedResources: status.AllocatedResources, Resources: status.Resources,
	})
	for _, c := range status.Conditions {
		if slices.Contains(conditions, c.Type) {
			f[field{"", "condition " + string(c.Type)}] = strings.TrimSpace(string(c.Status) + " " + c.Reason)
		}
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses) {
		f[field{c.Name, "state"}], f[field{c.Name, "lastState"}] = stateWords(c.State), stateWords(c.LastTerminationState)
		if spec, _ := podspec.Container(s.pod(), c.Name); spec != nil && spec.TerminationMessagePolicy != v1.TerminationMessageFallbackToLogsOnError {
			if ended := c.State.Terminated; ended != nil && termination.KindOf(ended.Reason, ended.ExitCode) == termination.Exited {
				f[field{c.Name, "message"}] = Sealed([]byte(ended.Message))
			}
		}
		c.State, c.LastTerminationState, c.AllocatedResourcesStatus = v1.ContainerState{}, v1.ContainerState{}, nil
		f.add(c.Name, "", c)
		delete(f, field{c.Name, "name"})
	}
	return f
}

func stateWords(state v1.ContainerState) string {
	switch {
	case state.Waiting != nil && isImageTrouble(state.Waiting.Reason):
		return "waiting for its image" // the two reasons take turns
	case state.Waiting != nil:
		return "waiting " + state.Waiting.Reason
	case state.Terminated != nil:
		return fmt.Sprint("terminated ", cmp.Or(state.Terminated.Reason, "-"), " ", state.Terminated.ExitCode)
	case state.Running != nil:
		return "running"
	}
	return ""
}
