package judge

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// The values of a decision.
const (
	admits = "admits it"
	starts = "starts it"
	stops  = "stops it"
	leaves = "leaves it"
)

func (s *sight) decided(container, field, upstream, cleat string) *Mismatch {
	s.Found = append(s.Found, Mismatch{Area: Decision, Container: container, Field: field, Upstream: upstream, Cleat: cleat})
	return &s.Found[len(s.Found)-1]
}

// judgeAdmission settles the grant to plan with, and reports whether there is more to judge.
func (s *sight) judgeAdmission() bool {
	upstream, ours := s.upstream(), s.Grant.Verdict
	begun := len(s.Runtime.Sandboxes) > 0 || podspec.HasStarted(s.pod())
	verdict := &podspec.Verdict{Reason: upstream.Reason, Message: upstream.Message, Disruption: podspec.HasCondition(s.pod(), v1.DisruptionTarget)}
	ended := upstream.Phase == v1.PodFailed && upstream.Reason != ""
	switch rejected := ended && !begun && len(upstream.ContainerStatuses) == 0; {
	case rejected && s.New && s.looked:
		if refusal := "refuses it: " + upstream.Reason; ours == nil {
			s.decided("", "admission", refusal, cmp.Or(waitsFor(s.Grant.Holdup), admits)).Final = true
		} else if ours.Reason != upstream.Reason {
			s.decided("", "admission", refusal, "refuses it: "+ours.Reason).Final = true
		}
		return false
	case rejected:
		return false
	case ours.Kind() == podspec.Rejected && begun:
		s.decided("", "admission", admits, "refuses it: "+ours.Rejection.String()).Final = true
		s.Overruled, s.Grant = true, plan.Grant{Allocation: plan.Allocate(s.pod(), nil)}
	case ours.Kind() == podspec.Rejected:
		return false
	case s.Grant.Allocation == nil && begun:
		if holdup := waitsFor(s.Grant.Holdup); holdup != "" && !podspec.IsTerminal(upstream.Phase) {
			s.decided("", "admission", admits, holdup)
		}
		s.Grant = plan.Grant{Allocation: plan.Allocate(s.pod(), nil)}
	}
	if kind := verdict.Kind(); ended && ours == nil && kind != podspec.PastDeadline && kind != podspec.Preempted {
		s.Grant.Verdict, s.Unjudged = verdict, append(s.Unjudged, GapEviction)
	}
	return true
}

func waitsFor(holdup plan.Holdup) string {
	if holdup == (plan.Holdup{}) {
		return ""
	}
	return "waits: " + holdup.String()
}

// judgeStarts goes through what has happened since the last look, and asks of each new instance whether cleat would have
// made it. The planner sees the exits in between too, since what it notes of those bears on the answer.
func (s *sight) judgeStarts() {
	if !s.looked && !s.New {
		return
	}
	type event struct {
		at      time.Time
		created *plan.Instance
	}
	var events []event
	for i := range s.Runtime.Instances {
		instance, was := &s.Runtime.Instances[i], s.picture.Instance(s.Runtime.Instances[i].ID)
		if was == nil {
			events = append(events, event{instance.CreatedAt, instance})
		}
		if instance.State == plan.Exited && (was == nil || was.State != plan.Exited) {
			events = append(events, event{at: instance.FinishedAt})
		}
	}
	s.Changes += len(events)
	if s.pod().DeletionTimestamp != nil || s.Withdrawn || s.Grant.Verdict != nil {
		return // a start may have been under way by then
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
	for _, each := range events {
		then := s.asOf(each.at)
		if each.created == nil {
			s.imagine(then, s.seedFor(then), each.at, "-")
			continue
		}
		planned := s.imagine(then, s.seedFor(then), each.at, each.created.Name)
		s.judgeStart(each.created, then, &planned)
	}
}

func (s *sight) judgeStart(instance *plan.Instance, then plan.Runtime, planned *plan.Plan) {
	name := instance.Name
	if slices.ContainsFunc(planned.Steps, func(step plan.Step) bool { return step.Kind == plan.CreateContainer && step.Container == name }) ||
		slices.ContainsFunc(planned.Waits, func(wait plan.Wait) bool { return wait.Cause == plan.WaitBackOff && wait.Container == name }) {
		return
	}
	before := cmp.Or(then.Newest(name), &plan.Instance{Attempt: -1, State: plan.Exited})
	if s.blind || before.Attempt != instance.Attempt-1 || before.State == plan.Created || s.mayRestartAll() {
		s.Unjudged = append(s.Unjudged, GapUnseen)
		return
	}
	s.decided(name, fmt.Sprint("run ", instance.Attempt+1), starts, "does not start it").Final = true
	s.memory = plan.Memory{}
}

// mayRestartAll is true of a pod whose instances upstream removes as soon as one asks for that.
func (s *sight) mayRestartAll() bool {
	for c := range podspec.Containers(s.pod()) {
		if slices.ContainsFunc(c.RestartPolicyRules, func(rule v1.ContainerRestartRule) bool {
			return rule.Action == v1.ContainerRestartRuleActionRestartAllContainers
		}) {
			return true
		}
	}
	return false
}

// judgeSteps has a mismatch for each thing that cleat would now do. Those pass when upstream does the same.
func (s *sight) judgeSteps(planned *plan.Plan) {
	s.Runs = s.pod().DeletionTimestamp == nil && !s.Withdrawn && s.upstream().Phase == v1.PodRunning
	for _, step := range planned.Steps {
		switch step.Kind {
		case plan.CreateContainer, plan.StartContainer:
			if m := s.decided(step.Container, "start", leaves, starts); s.Runtime.Newest(step.Container) != nil && !podspec.IsTerminal(s.upstream().Phase) {
				m.Allowance = s.Node.MaxBackOff // upstream's status does not always show its back-off
			}
		case plan.PreStop, plan.StopContainer:
			s.decided(step.Container, "stop, as "+string(step.Why.Motive), leaves, stops).Allowance = s.longestGrace()
		case plan.StopSandbox:
			s.decided("", "the sandbox's stop, as "+string(step.Why.Motive), leaves, stops)
		case plan.RunSandbox:
			if podspec.IsTerminal(s.upstream().Phase) || podspec.IsStatic(s.pod()) && !s.Reported {
				s.decided("", "sandbox", leaves, starts)
			} else if s.looked && s.Now.Sub(s.memory.Record.StartedAt) > s.Patience {
				s.Unjudged = append(s.Unjudged, GapSandbox)
			}
		case plan.ProbeStartup, plan.ProbeReadiness, plan.ProbeLiveness:
			s.Unjudged = append(s.Unjudged, GapProbes)
		default:
		}
	}
	if slices.ContainsFunc(planned.Waits, func(wait plan.Wait) bool { return wait.Step == plan.PullImage }) {
		s.Unjudged = append(s.Unjudged, GapPull)
	}
}

func (s *sight) longestGrace() time.Duration {
	const longest = 1 << 30 // seconds that a Duration can hold
	seconds := int64(v1.DefaultTerminationGracePeriodSeconds)
	if own := s.pod().Spec.TerminationGracePeriodSeconds; own != nil {
		seconds = *own
	}
	if given := s.pod().DeletionGracePeriodSeconds; given != nil {
		seconds = max(seconds, *given)
	}
	return time.Duration(min(seconds, longest)) * time.Second
}
