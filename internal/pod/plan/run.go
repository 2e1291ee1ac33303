package plan

import (
	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri/termination"
)

// run plans for a pod that is admitted and has more to do. It also runs for a pod that the agent finds running,
// and then changes nothing that is right already.
func (p *planner) run() {
	assigned := p.assignHardware()
	p.setUpVolumes()
	p.resize()
	if p.clearRetired() {
		p.runContainers(assigned && p.done(SetCgroup))
	}
	p.refreshVolumes()
}

func (p *planner) runContainers(prepared bool) {
	// The runtime lists a sandbox that it is still making as not ready.
	cleared := p.underWay(RunSandbox) || p.clearLostSandboxes()
	mayStart := prepared && cleared
	if p.sandbox == nil {
		if !mayStart || !p.volumesAllowSandbox() {
			return
		}
		p.runSandbox()
	}
	for c := range p.each() {
		if c.state == live && c.current {
			p.tend(c)
		}
	}
	if mayStart {
		p.startDue()
		p.pullAhead()
	}
	p.waitForInit()
}

// startDue takes each container that is due one step on. Main containers start in their order, because people rely on
// a postStart hook holding back the rest. One that is in trouble holds back none.
func (p *planner) startDue() {
	queued := false
	for c := range p.each() {
		switch {
		case c.role != podspec.Main:
			p.advance(c)
		case c.state == live:
			queued = queued || p.hookPending(c)
		case queued && !c.current && c.state > needsImage: // only its pull goes ahead
		default:
			queued = p.advance(c) || queued
		}
	}
}

// waitForInit names the init container or sidecar that runs and holds back the next.
func (p *planner) waitForInit() {
	for c := range p.each() {
		if !c.isInit() || c.passed {
			continue
		}
		if c.running() {
			p.wait(Wait{Cause: WaitInit, Container: c.Name, Role: c.role, Since: c.last.StartedAt})
		}
		return
	}
}

// advance takes the container one step towards a new instance, and reports whether a start is going well.
func (p *planner) advance(c *container) bool {
	switch c.state {
	case backingOff:
		p.wait(p.crashLoop(c))
		return false
	case obstructed: // removeSpent clears the way
		return true
	case needsImage:
		return p.pull(c)
	case needsCreate:
		if p.sandbox == nil || !p.volumesAllowStart(c) {
			return p.volumesAreWell(c)
		}
		return p.cgroupIsChanging() || p.want(p.createStep(c))
	case needsStart:
		return p.start(c)
	default:
		return false
	}
}

func (p *planner) createStep(c *container) Step {
	args := CreateArgs{ImageArgs: ImageArgs{c.Image, p.nextAttempt(c)}, Generation: p.Memory.Record.Allocation.Generation}
	_, args.Streak = p.crashBackOff(c)
	if p.sandbox != nil {
		args.SandboxID = p.sandbox.ID
	}
	return Step{Key: Key{Kind: CreateContainer, Container: c.Name}, Args: args, Why: p.whyStart(c)}
}

func (p *planner) start(c *container) bool {
	step := Step{Key: c.startKey(), Why: p.whyStart(c)}
	runsOnce := p.policy(c) == v1.RestartPolicyNever
	mustBeKnown := runsOnce || c.role == podspec.Init || postStart(c) != nil
	if mustBeKnown && c.marks.Started != markOf(c.created) {
		c.marks.Started, c.marks.StartedIn = markOf(c.created), c.created.SandboxID
		p.mark(c)
	}
	switch {
	case p.progress(step.Key).Running != nil:
	case p.progress(Key{Kind: CreateContainer, Container: c.Name}).Running != nil:
		return true // the instance came late, and a second attempt is still readying its devices and files
	case !p.volumesAllowStart(c):
		return p.volumesAreWell(c)
	case runsOnce && !p.stored(), p.cgroupIsChanging():
		return true
	}
	return p.want(step)
}

func (p *planner) whyStart(c *container) Why {
	switch {
	case c.last == nil:
		return because(FirstRun)
	case c.wasRetired() && p.mayRestartAll():
		return because(RestartRule)
	case !c.current && c.last.Reason != termination.ReasonLost:
		return because(NewSandbox)
	case c.replaced():
		return because(WasReplaced)
	}
	return Why{Motive: HasExited, ExitCode: c.last.ExitCode, Subject: c.last.Reason}
}
