package plan

import (
	"cmp"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri/termination"
)

// declaredPolicy is the container's own restart policy, or else the pod's.
func (p *planner) declaredPolicy(c *container) v1.RestartPolicy {
	switch {
	case c.role == podspec.Ephemeral:
		return v1.RestartPolicyNever
	case c.RestartPolicy != nil:
		return v1.RestartPolicy(*c.RestartPolicy)
	}
	return p.Pod.Spec.RestartPolicy
}

// policy is the restart policy in effect: an init container that has succeeded is done.
func (p *planner) policy(c *container) v1.RestartPolicy {
	policy := p.declaredPolicy(c)
	if c.role == podspec.Init && policy == v1.RestartPolicyAlways {
		return v1.RestartPolicyOnFailure
	}
	return policy
}

// ruleFor returns the action of the first restart rule that the exit code matches, if any.
func ruleFor(c *container, exitCode int32) v1.ContainerRestartRuleAction {
	for _, rule := range c.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil &&
			slices.Contains(codes.Values, exitCode) == (codes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

func restarts(c *container, policy v1.RestartPolicy, exitCode int32) bool {
	switch {
	case ruleFor(c, exitCode) != "":
		return true
	case policy == v1.RestartPolicyOnFailure:
		return exitCode != 0
	}
	return policy == v1.RestartPolicyAlways
}

// finished reports whether the container has exited, and is not to be restarted for that.
func (p *planner) finished(c *container) bool {
	switch {
	case !c.exitCounts(), c.asksRestartOfAll():
		return false
	case c.role == podspec.Init && !c.failed(): // no rule repeats one that has succeeded
		return true
	case restarts(c, p.policy(c), c.last.ExitCode):
		return false
	}
	return !c.failed() || p.policy(c) == v1.RestartPolicyNever
}

// exitCounts reports whether the container has exited, and not merely in order to run again.
func (c *container) exitCounts() bool { return c.exited() && c.hasRun() && !c.replaced() }

// failed judges the last exit. An init container whose shell outlived a child that was killed for memory has not done
// its work, whatever its exit code.
func (c *container) failed() bool {
	outOfMemory := termination.KindOf(c.last.Reason, c.last.ExitCode) == termination.OutOfMemory
	return c.last.ExitCode != 0 || c.role == podspec.Init && outOfMemory
}

// cutShortForGood reports whether a run-once container was stopped for a lost sandbox. It has not done its work,
// whatever its exit code.
func (p *planner) cutShortForGood(c *container) bool {
	stopped := c.exited() && c.replaced() && !c.lastIs(c.marks.Asked) && !c.wasRetired()
	return stopped && p.policy(c) == v1.RestartPolicyNever && ruleFor(c, c.last.ExitCode) == ""
}

// whyFinished says why the pod has run its course, or is zero.
func (p *planner) whyFinished() Why {
	if p.finalPhase() != "" {
		return because(HasFinished)
	}
	mainsFinished := true
	for c := range p.each() {
		switch c.role {
		case podspec.Init:
			if p.finished(c) && c.failed() || p.cutShortForGood(c) {
				return Why{Motive: InitFailed, Subject: c.Name}
			}
		case podspec.Main:
			mainsFinished = mainsFinished && p.finished(c)
		default:
		}
	}
	switch {
	case mainsFinished:
		return because(AllFinished)
	case p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever && p.anyContainer((*container).ranInLostSandbox):
		return because(OnlySandboxLost)
	}
	return Why{}
}

// finalPhase is the terminal phase that the pod already has in anyone's eyes, if any.
func (p *planner) finalPhase() v1.PodPhase {
	switch reported := p.seen.Reported; {
	case reported != nil && podspec.IsTerminal(reported.Phase) && !podspec.IsStatic(p.Pod):
		return reported.Phase
	case podspec.IsTerminal(p.seen.Memory.Status.Phase):
		return p.seen.Memory.Status.Phase
	}
	return p.Memory.Record.Outcome
}

// asksRestartOfAll reports whether the container's exit matches a RestartAllContainers rule.
func (c *container) asksRestartOfAll() bool {
	return c.exitCounts() && ruleFor(c, c.last.ExitCode) == v1.ContainerRestartRuleActionRestartAllContainers
}

// retireIfAsked retires every instance when one asks for that. An instance in the making has to be retired too,
// so that is waited for.
func (p *planner) retireIfAsked() {
	if !p.anyContainer((*container).asksRestartOfAll) || p.underWay(CreateContainer, StartContainer) {
		return
	}
	for c := range p.each() {
		if newest := cmp.Or(c.created, c.last); newest != nil && c.role != podspec.Ephemeral {
			c.marks.Retired, c.current = markOf(newest), false
			p.mark(c)
		}
	}
}

// clearRetired stops the instances that are retired, with no hook and the least grace, and reports whether everything
// else may go on.
func (p *planner) clearRetired() (cleared bool) {
	for c := range p.each() {
		if c.live() && c.wasRetired() {
			p.want(Step{Key: c.key(StopContainer), Args: StopArgs{}, Why: because(RestartRule)})
		}
	}
	return !p.anyContainer(p.holdsUpRestartOfAll)
}

// holdsUpRestartOfAll reports whether all containers are to restart, and have to wait for this one. Such restarts have
// no back-off, so one that has only just begun holds them up for a moment.
func (p *planner) holdsUpRestartOfAll(c *container) bool {
	switch {
	case c.asksRestartOfAll(), c.created != nil && c.retired(c.created):
		return true
	case !c.wasRetired():
		return false
	}
	began := cmp.Or(c.last.StartedAt, c.last.CreatedAt)
	p.wakeAt(began.Add(pause))
	return c.live() || p.within(began, pause)
}

func (p *planner) mayRestartAll() bool {
	return p.anyContainer(func(c *container) bool {
		return slices.ContainsFunc(c.RestartPolicyRules, func(rule v1.ContainerRestartRule) bool {
			return rule.Action == v1.ContainerRestartRuleActionRestartAllContainers
		})
	})
}
