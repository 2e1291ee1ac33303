package plan

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// tend looks after a live instance: it runs the hook and the probes, or stops the instance if it has to go.
func (p *planner) tend(c *container) {
	if why, grace := p.whyStop(c); !why.IsZero() {
		if why.Again {
			p.replace(c, why.Motive)
		}
		p.stop(c.last, why, p.stopBy(c.last, grace), true)
		p.watchReadiness(c)
		return
	}
	if grace, ends := p.endsByProbe(); ends && (c.role == podspec.Sidecar || c.role == podspec.Ephemeral) {
		p.stop(c.last, because(LastFailedProbe), p.stopBy(c.last, grace), c.role == podspec.Ephemeral)
		p.watchReadiness(c)
		return
	}
	if p.hookPending(c) {
		p.want(Step{Key: c.key(PostStart), Why: because(HasPostStart)})
		return
	}
	if !p.started(c) {
		p.want(Step{Key: c.key(ProbeStartup), Args: p.startupArgs(c), Why: because(HasStartupProbe)})
		p.wait(Wait{Cause: WaitStartup, Container: c.Name, Since: c.last.StartedAt})
		return
	}
	p.watchReadiness(c)
	if c.LivenessProbe != nil {
		p.want(Step{Key: c.key(ProbeLiveness), Args: p.livenessArgs(c), Why: because(HasLivenessProbe)})
	}
}

// whyStop says why a live instance has to go while its pod goes on, or is zero.
func (p *planner) whyStop(c *container) (why Why, grace time.Duration) {
	saidNo := func(kind Kind) bool {
		done := p.progress(c.key(kind)).Done
		return done != nil && !done.Yes()
	}
	why, grace = Why{Again: p.policy(c) != v1.RestartPolicyNever}, p.podGrace()
	switch hook := p.progress(c.key(PostStart)).Failed; {
	case c.last.State == Unknown:
		why.Motive = StateUnknown
	case hook != nil && hook.Cause != podspec.RuntimeUnavailable:
		why.Motive = PostStartFailed
	case saidNo(ProbeStartup):
		why.Motive, grace = StartupProbeFailed, graceAfter(c.StartupProbe, grace)
	case saidNo(ProbeLiveness):
		why.Motive, grace = LivenessProbeFailed, graceAfter(c.LivenessProbe, grace)
	case c.isLongRunning() && c.last.Hash != podspec.ContainerHash(c.Container):
		why = Why{Motive: DefinitionChanged, Again: true}
	case p.resizeRestarts(c):
		why = Why{Motive: ResizeNeedsRestart, Again: true}
	case p.restartIsAsked(c):
		why = Why{Motive: RestartAsked, Again: true}
	case c.replaced():
		why = Why{Motive: WasBeingStopped, Again: true}
	}
	return why, grace
}

// endsByProbe reports whether probes are stopping all main containers that are left, and nothing can bring one back.
// As in a deletion, the sidecars and debug containers share their grace period.
func (p *planner) endsByProbe() (grace time.Duration, ends bool) {
	for c := range p.each() {
		if c.role != podspec.Main || p.finished(c) {
			continue
		}
		if !c.live() || c.replaced() || len(c.RestartPolicyRules) > 0 {
			return 0, false
		}
		why, own := p.whyStop(c)
		if byProbe := why.Motive == StartupProbeFailed || why.Motive == LivenessProbeFailed; !byProbe || why.Again {
			return 0, false
		}
		grace, ends = max(grace, own, p.podGrace()), true
	}
	return grace, ends
}

func graceAfter(probe *v1.Probe, pods time.Duration) time.Duration {
	if probe.TerminationGracePeriodSeconds != nil {
		return seconds(*probe.TerminationGracePeriodSeconds)
	}
	return pods
}

func (c *container) isLongRunning() bool { return c.role == podspec.Main || c.role == podspec.Sidecar }

// replace records that the live instance is stopped in order to run again.
func (p *planner) replace(c *container, motive Motive) {
	if c.replaced() {
		return
	}
	c.marks.Replaced = markOf(c.last)
	if motive == DefinitionChanged || motive == ResizeNeedsRestart || motive == RestartAsked || motive == HasVerdict {
		c.marks.Asked = c.marks.Replaced
	}
	p.mark(c)
	replacedAt := map[string]time.Time{}
	maps.Copy(replacedAt, p.Memory.ReplacedAt)
	replacedAt[c.Name], p.Memory.ReplacedAt = p.now, replacedAt
}

// reviewReplacements takes back the mark of an instance that only seemed to be live, because the event of its exit was
// lost. Its own exit code decides then, or a job that has finished would run twice.
func (p *planner) reviewReplacements() {
	for c := range p.each() {
		decided, pending := p.Memory.ReplacedAt[c.Name]
		if !pending || !c.exited() {
			continue
		}
		p.Memory.ReplacedAt = maps.Clone(p.Memory.ReplacedAt)
		delete(p.Memory.ReplacedAt, c.Name)
		finishedFirst := !c.last.FinishedAt.IsZero() && c.last.FinishedAt.Before(decided)
		if clockWentBack := decided.After(p.now); c.replaced() && finishedFirst && !clockWentBack {
			c.marks.Replaced, c.marks.Asked = 0, 0
			p.mark(c)
		}
	}
}

// noteHook records that the postStart hook has succeeded.
func (p *planner) noteHook(c *container) {
	if p.inHook(c) && p.progress(c.key(PostStart)).Done != nil {
		c.marks.Hooked = markOf(c.last)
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
	return postStart(c) != nil && c.lastIs(c.marks.Started) && c.marks.Hooked != c.marks.Started
}

func (p *planner) inHook(c *container) bool { return c.live() && p.hookPending(c) }

// started reports whether last runs, with its hook and its startup probe behind it.
func (p *planner) started(c *container) bool {
	if !c.running() || p.hookPending(c) {
		return false
	}
	if c.StartupProbe == nil {
		return true
	}
	if done := p.progress(c.key(ProbeStartup)).Done; done != nil {
		return done.Yes()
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
		return done.Yes()
	}
	return c.wasShown() && c.shown.Ready
}

// watchReadiness keeps the readiness probe going, also while the instance is being stopped.
func (p *planner) watchReadiness(c *container) {
	if c.ReadinessProbe == nil || !p.started(c) || !c.current {
		return
	}
	key, ready := c.key(ProbeReadiness), p.ready(c)
	p.want(Step{Key: key, Args: p.readinessArgs(c, ready), Why: because(HasReadinessProbe)})
	if !ready {
		wait := Wait{Cause: WaitReadiness, Container: c.Name, Since: c.last.StartedAt}
		if done := p.progress(key).Done; done != nil {
			wait.Since = done.At
		}
		p.wait(wait)
	}
}
