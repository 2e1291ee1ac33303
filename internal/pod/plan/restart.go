package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

const (
	firstBackOff = 10 * time.Second
	// steadyRun is how long an instance has to run for its container's back-off to start afresh.
	steadyRun = 10 * time.Minute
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
	return ruleFor(c, exitCode) != "" || policy == v1.RestartPolicyAlways ||
		policy == v1.RestartPolicyOnFailure && exitCode != 0
}

// finished reports whether the container has exited, and is not to be restarted for that.
func (p *planner) finished(c *container) bool {
	return c.exited() && !c.retired(c.last) && !c.replaced() && !restarts(c, p.policy(c), c.last.ExitCode)
}

// whyFinished says why the pod has run its course, or is empty.
func (p *planner) whyFinished() string {
	if p.finalPhase() != "" {
		return "the pod has finished"
	}
	mainsFinished := true
	for i := range p.containers {
		switch c := &p.containers[i]; c.role {
		case podspec.Init:
			if p.finished(c) && c.last.ExitCode != 0 {
				return fmt.Sprintf("init container %s failed, and its restart policy is Never", c.Name)
			}
		case podspec.Main:
			mainsFinished = mainsFinished && p.finished(c)
		default:
		}
	}
	switch {
	case mainsFinished:
		return "all of the pod's containers have finished"
	case p.sandbox == nil && p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever && p.hasRun():
		return "the pod's sandbox was lost, and its restart policy is Never"
	}
	return ""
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

// backOff is how long after its exit the container may run again, and the streak of the next instance.
// The first restart is immediate, and so is one with another image.
func (p *planner) backOff(c *container) (time.Duration, int32) {
	last := c.last
	switch {
	case last == nil:
		return 0, 0
	case last.Streak == 0, last.Hash != podspec.ContainerHash(c.Container),
		!last.StartedAt.IsZero() && last.FinishedAt.Sub(last.StartedAt) >= steadyRun:
		return 0, 1
	}
	return doubling(firstBackOff, p.seen.Node.MaxBackOff, int(last.Streak)), last.Streak + 1
}

// restartAll retires every instance when an exit matches a RestartAllContainers rule, and kills those that are
// retired. It reports whether that holds up everything else.
func (p *planner) restartAll() bool {
	asked := slices.ContainsFunc(p.containers, func(c container) bool {
		return c.exited() && !c.retired(c.last) &&
			ruleFor(&c, c.last.ExitCode) == v1.ContainerRestartRuleActionRestartAllContainers
	})
	if asked && p.underWay(CreateContainer, StartContainer) {
		return true // that instance has to be retired too
	}
	clearing := false
	for i := range p.containers {
		c := &p.containers[i]
		if c.role == podspec.Ephemeral {
			continue
		}
		if newest := cmp.Or(c.created, c.last); asked && newest != nil {
			c.marks.Retired, c.current = newest.Attempt+1, false
			p.mark(c)
		}
		if c.live() && c.retired(c.last) {
			p.want(Step{Key: c.key(StopContainer), Kill: true, Why: "a restart rule restarts all containers"})
			clearing = true
		}
		clearing = clearing || c.created != nil && c.retired(c.created)
	}
	return clearing
}

func (p *planner) mayRestartAll() bool {
	return slices.ContainsFunc(p.containers, func(c container) bool {
		return slices.ContainsFunc(c.RestartPolicyRules, func(rule v1.ContainerRestartRule) bool {
			return rule.Action == v1.ContainerRestartRuleActionRestartAllContainers
		})
	})
}
