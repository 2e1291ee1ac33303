package judge

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// mostRounds is many times the steps that a pod takes in a row without touching the runtime.
const mostRounds = 20

// imagine plans, and lets each step succeed that leaves the runtime as it is. What remains in the plan is what cleat
// would now do. If only names a container, the others get no image, so that none of them has to go first.
func (s *sight) imagine(runtime plan.Runtime, previous v1.PodStatus, now time.Time, only string) (planned plan.Plan) {
	reported := previous
	seen := plan.Observed{
		Runtime: s.withBackOffs(runtime), RuntimeKnown: true, Withdrawn: s.Withdrawn, Reported: &reported,
		Grant: s.Grant, HasTurn: true, Node: s.Node,
	}
	seen.Recall(s.memory.Record)
	seen.Memory.Status, seen.Memory.ReplacedAt = previous, s.memory.ReplacedAt
	for round, acted := 0, true; acted && round < mostRounds; round++ {
		moment := flight.Begin(now, s.pod(), &seen, s.Mask, now)
		planned = plan.Next(s.pod(), &seen, now)
		moment.Plan, moment.Panicked = planned, false
		s.moments, seen.Memory, acted = append(s.moments, moment), planned.Memory, false
		for _, step := range planned.Steps {
			if progress := seen.Steps[step.Key]; progress == nil || progress.Running == nil {
				seen.Begin(step, now)
				acted = s.carryOut(&seen, step, now, only) || acted
			}
		}
	}
	s.memory = planned.Memory
	s.memory.Record.Outcome = "" // each look has to earn that again
	return planned
}

// carryOut reports whether the step has an outcome.
func (s *sight) carryOut(seen *plan.Observed, step plan.Step, now time.Time, only string) bool {
	var result plan.Result
	problem, unready := s.Unready[step.Container]
	waiting := s.shown(step.Container).State.Waiting
	if waiting == nil || only != "" {
		waiting, problem, unready = &v1.ContainerStateWaiting{}, nil, false
	}
	switch step.Kind {
	case plan.PullImage:
		switch {
		case only != "" && only != step.Container, isImageTrouble(waiting.Reason):
			_ = seen.Fail(step.Key, podspec.Problem{Reason: waiting.Reason}, now, 0)
			return true
		case unready && problem == nil:
			return false
		}
	case plan.CreateContainer:
		if isRuntimeTrouble(waiting.Reason) {
			problem = &podspec.Problem{Reason: waiting.Reason}
		}
		if problem != nil {
			_ = seen.Fail(step.Key, *problem, now, 0)
		}
		return problem != nil
	case plan.StopSandbox:
		if seen.Runtime.Sandbox(step.ID).Ready {
			return false
		}
	case plan.AcquireVolumes:
		result = plan.Answer(true)
	case plan.Store, plan.SetCgroup, plan.MountVolumes, plan.PostStart, plan.ResizeContainer, plan.ReleaseHardware,
		plan.ListVolumes, plan.RemoveCgroup:
	default:
		return false
	}
	seen.Succeed(step.Key, result, now)
	return true
}

func isImageTrouble(reason string) bool {
	return plan.IsPullFailure(reason) || slices.Contains([]string{plan.ReasonPullBackOff, "InvalidImageName", "ErrImageNeverPull", "ImageInspectError"}, reason)
}

// isRuntimeTrouble is true of what only making the call can show.
func isRuntimeTrouble(reason string) bool {
	return slices.Contains([]string{plan.ReasonCreateError, "RunContainerError", "PostStartHookError", "PreStartHookError", "PreCreateHookError"}, reason)
}

// withBackOffs has the containers back off that do so under upstream. How long that lasts is a matter of timing.
func (s *sight) withBackOffs(runtime plan.Runtime) plan.Runtime {
	runtime.Instances = slices.Clone(runtime.Instances)
	for i := range runtime.Instances {
		instance := &runtime.Instances[i]
		if instance.Streak = 0; s.backsOff(instance.Name) && s.shown(instance.Name).RestartCount == instance.Attempt {
			instance.Streak = 100
		}
	}
	return runtime
}

func (s *sight) backsOff(container string) bool {
	waiting := s.shown(container).State.Waiting
	return waiting != nil && waiting.Reason == plan.ReasonCrashLoop
}

func statusOf(status *v1.PodStatus, container string) v1.ContainerStatus {
	for _, list := range [][]v1.ContainerStatus{status.ContainerStatuses, status.InitContainerStatuses, status.EphemeralContainerStatuses} {
		if i := slices.IndexFunc(list, func(c v1.ContainerStatus) bool { return c.Name == container }); i >= 0 {
			return list[i]
		}
	}
	return v1.ContainerStatus{}
}

func (s *sight) shown(container string) v1.ContainerStatus { return statusOf(s.upstream(), container) }

// seed is the status that the planner carries on from. It lacks upstream's phase, which the planner would take on trust,
// unless nothing in the runtime can account for that.
func (s *sight) seed() v1.PodStatus {
	seed := *s.upstream()
	leftNoTrace := len(s.Runtime.Instances) == 0 && (podspec.HasStarted(s.pod()) || !s.New)
	endedByOthers := seed.Reason == "" && slices.ContainsFunc(s.Runtime.Instances, func(i plan.Instance) bool { return i.Live() }) &&
		slices.ContainsFunc(seed.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.DisruptionTarget })
	if !podspec.IsTerminal(seed.Phase) || !leftNoTrace && !endedByOthers {
		seed.Phase, seed.Reason, seed.Message = v1.PodPending, "", ""
	}
	return seed
}

// completed is the runtime with the exits that cleat would still have: upstream removes them sooner.
func (s *sight) completed() plan.Runtime {
	runtime := s.Runtime
	runtime.Instances = slices.Clone(runtime.Instances)
	for _, was := range s.picture.Instances {
		if runtime.Instance(was.ID) != nil {
			continue
		}
		if newest := s.Runtime.Newest(was.Name); was.State != plan.Exited {
			s.blind = true
		} else if newest == nil && was.Attempt+2 > s.picture.Newest(was.Name).Attempt || newest != nil && was.Attempt+2 >= newest.Attempt {
			runtime.Instances = append(runtime.Instances, was)
		}
	}
	slices.SortStableFunc(runtime.Instances, func(a, b plan.Instance) int { return int(b.Attempt - a.Attempt) })
	return runtime
}

// asOf is the runtime just before that time, by its own timestamps. Those do not say when a sandbox stopped.
func (s *sight) asOf(at time.Time) (then plan.Runtime) {
	for _, instance := range s.Runtime.Instances {
		if !instance.CreatedAt.Before(at) {
			continue
		}
		if instance.State == plan.Exited && !instance.FinishedAt.Before(at) {
			instance.State, instance.FinishedAt, instance.ExitCode, instance.Reason = plan.Running, time.Time{}, 0, ""
		}
		then.Instances = append(then.Instances, instance)
	}
	for i, sandbox := range s.Runtime.Sandboxes {
		usedLater := slices.ContainsFunc(s.Runtime.Instances, func(i plan.Instance) bool { return i.SandboxID == sandbox.ID && !i.CreatedAt.Before(at) })
		if sandbox.Ready = sandbox.Ready || i == 0 || usedLater; sandbox.Ready && len(sandbox.IPs) == 0 {
			sandbox.IPs = []string{"192.0.2.0"} // it had one
		}
		if sandbox.CreatedAt.Before(at) {
			then.Sandboxes = append(then.Sandboxes, sandbox)
		}
	}
	return then
}

// seedFor is a status in which all that runs has passed its probes.
func (s *sight) seedFor(runtime plan.Runtime) v1.PodStatus {
	seed := v1.PodStatus{Phase: v1.PodPending, StartTime: s.upstream().StartTime}
	for _, instance := range runtime.Instances {
		if instance.State == plan.Running {
			seed.ContainerStatuses = append(seed.ContainerStatuses, v1.ContainerStatus{
				Name: instance.Name, ContainerID: instance.ID, RestartCount: instance.Attempt, Started: new(true), Ready: true,
			})
		}
	}
	return seed
}
