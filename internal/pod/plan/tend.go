package plan

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// tend looks after a live instance: it runs the hook and the probes, or stops the instance if it has to go.
func (p *planner) tend(c *container) {
	if why, grace := p.whyStop(c); why != "" {
		p.stop(c.last, why, p.stopBy(c.last, grace), true)
		p.watchReadiness(c)
		return
	}
	if p.hookPending(c) {
		if key := c.key(PostStart); p.progress(key).Done == nil {
			p.want(Step{Key: key, Why: "the container has a postStart hook"})
			return
		}
		c.marks.Hooked = c.last.Attempt + 1
		p.mark(c)
	}
	if !p.started(c) {
		p.want(Step{Key: c.key(ProbeStartup), At: p.firstProbe(c, c.StartupProbe), Why: "the container has a startup probe"})
		p.wait(Wait{
			Cause: WaitStartup, Container: c.Name, Since: c.last.StartedAt,
			Why: fmt.Sprintf("container %s has not passed its startup probe", c.Name),
		})
		return
	}
	p.watchReadiness(c)
	if probe := c.LivenessProbe; probe != nil {
		// Nothing is gained by judging a container in its first period, and a slow starter could be killed.
		first := p.nextProbe(c, max(probe.InitialDelaySeconds, probe.PeriodSeconds), probe)
		p.want(Step{Key: c.key(ProbeLiveness), At: first, Passing: true, Why: "the container has a liveness probe"})
	}
}

// ReasonHookError is a postStart hook that failed, which costs the instance its life.
const ReasonHookError = "PostStartHookError"

// whyStop says why a live instance has to go while its pod goes on, or is empty.
func (p *planner) whyStop(c *container) (why string, grace time.Duration) {
	grace = p.podGrace()
	failed := func(kind Kind, probe *v1.Probe) bool {
		done := p.progress(c.key(kind)).Done
		if done == nil || done.Answer {
			return false
		}
		if probe.TerminationGracePeriodSeconds != nil {
			grace = seconds(*probe.TerminationGracePeriodSeconds)
		}
		return true
	}
	again, hook := p.policy(c) != v1.RestartPolicyNever, p.progress(c.key(PostStart)).Failed
	switch {
	case c.last.State == Unknown:
		why = "is in an unknown state"
	case hook != nil && hook.Reason == ReasonHookError:
		why = "failed its postStart hook"
	case failed(ProbeStartup, c.StartupProbe):
		why = "failed startup probe"
	case failed(ProbeLiveness, c.LivenessProbe):
		why = "failed liveness probe"
	case c.role != podspec.Init && c.role != podspec.Ephemeral && c.last.Hash != podspec.ContainerHash(c.Container):
		why, again = "definition changed", true
	case p.resizeRestarts(c):
		why, again = "resize requires restart", true
	case c.replaced():
		why, again = "was being stopped", true
	default:
		return "", 0
	}
	why = fmt.Sprintf("Container %s %s", c.Name, why)
	if again {
		p.replace(c)
		why += ", will be restarted"
	}
	return why, grace
}

// replace records that the live instance is stopped in order to run again.
func (p *planner) replace(c *container) {
	if !c.replaced() {
		c.marks.Replaced = c.last.Attempt + 1
		p.mark(c)
	}
}

func postStart(c *container) *v1.LifecycleHandler {
	if c.Lifecycle == nil {
		return nil
	}
	return c.Lifecycle.PostStart
}

// hookPending reports whether last still owes its postStart hook. Another agent's instances never do.
func (p *planner) hookPending(c *container) bool {
	return postStart(c) != nil && c.marks.Started == c.last.Attempt+1 && c.marks.Hooked != c.marks.Started
}

// started reports whether last runs, with its hook and its startup probe behind it.
func (p *planner) started(c *container) bool {
	if !c.running() || p.hookPending(c) {
		return false
	}
	if c.StartupProbe == nil {
		return true
	}
	if done := p.progress(c.key(ProbeStartup)).Done; done != nil {
		return done.Answer
	}
	return c.wasShown() && c.shown.Started != nil && *c.shown.Started
}

// ready follows the readiness probe. Until that has answered, the previous status stands.
func (p *planner) ready(c *container) bool {
	if !p.started(c) || !c.current {
		return false
	}
	if c.ReadinessProbe == nil {
		return true
	}
	if done := p.progress(c.key(ProbeReadiness)).Done; done != nil {
		return done.Answer
	}
	return c.wasShown() && c.shown.Ready
}

// watchReadiness keeps the readiness probe going, also while the instance is being stopped.
func (p *planner) watchReadiness(c *container) {
	probe := c.ReadinessProbe
	if probe == nil || !p.started(c) || !c.current {
		return
	}
	step := Step{Key: c.key(ProbeReadiness), Passing: p.ready(c), Why: "the container has a readiness probe"}
	since := c.last.StartedAt
	switch done := p.progress(step.Key).Done; {
	case done != nil:
		step.At, since = done.At.Add(seconds(probe.PeriodSeconds)), done.At
	case step.Passing:
		step.At = p.nextProbe(c, probe.InitialDelaySeconds, probe)
	default:
		step.At = p.firstProbe(c, probe)
	}
	p.want(step)
	if !step.Passing {
		p.wait(Wait{
			Cause: WaitReadiness, Container: c.Name, Since: since,
			Why: fmt.Sprintf("container %s does not pass its readiness probe", c.Name),
		})
	}
}

// firstProbe is as soon as the initial delay allows.
func (p *planner) firstProbe(c *container, probe *v1.Probe) time.Time {
	if delay := seconds(probe.InitialDelaySeconds); p.within(c.last.StartedAt, delay) {
		return c.last.StartedAt.Add(delay)
	}
	return p.now
}

// nextProbe keeps to the instance's own rhythm, so that a restarted agent does not probe everything at once.
func (p *planner) nextProbe(c *container, delay int32, probe *v1.Probe) time.Time {
	first, period := c.last.StartedAt.Add(seconds(delay)), seconds(max(probe.PeriodSeconds, 1))
	switch {
	case c.last.StartedAt.After(p.now):
		return p.now.Add(period)
	case first.After(p.now):
		return first
	}
	return p.now.Add(period - p.now.Sub(first)%period)
}
