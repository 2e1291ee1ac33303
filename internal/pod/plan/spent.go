package plan

import "cleat/internal/pod/podspec"

// removeSpent removes the instances and sandboxes that nobody will ask about again, and stops instances that
// the spec has no place for.
func (p *planner) removeSpent() {
	runtime, whyAll := p.seen.Runtime, p.whyRemoveAll()
	for i := range runtime.Instances {
		instance := &runtime.Instances[i]
		if instance.Live() {
			p.stopIfStray(instance)
		} else if why := p.whyRemove(instance, whyAll); !why.IsZero() {
			p.want(Step{Key: Key{Kind: RemoveContainer, Container: instance.Name, ID: instance.ID}, Why: why})
		}
	}
	for i, sandbox := range runtime.Sandboxes {
		used := runtime.hasInstanceIn(sandbox.ID)
		stopped := p.progress(Key{Kind: StopSandbox, ID: sandbox.ID}).Done != nil
		switch key := (Key{Kind: RemoveSandbox, ID: sandbox.ID}); {
		case !whyAll.IsZero() && (p.seen.Withdrawn || !used):
			p.want(Step{Key: key, Why: whyAll})
		case i > 0 && stopped && !used: // the newest stays, so that attempts count on
			p.want(Step{Key: key, Why: because(SandboxSpent)})
		}
	}
}

// stopIfStray leaves alone what other sandboxes hold, and an ending pod: those are being stopped anyway.
func (p *planner) stopIfStray(instance *Instance) {
	if p.Stage != Alive || p.sandbox == nil || instance.SandboxID != p.sandbox.ID {
		return
	}
	if c := p.container(instance.Name); c == nil || instance != c.last {
		p.stop(instance, because(NotCurrent), p.stopBy(instance, p.podGrace()), true)
	}
}

// whyRemove says why an instance without processes should go, or is zero.
func (p *planner) whyRemove(instance *Instance, whyAll Why) Why {
	switch c := p.container(instance.Name); {
	case instance.State == Created, c != nil && instance == c.created:
		starting := p.progress(Key{Kind: StartContainer, Container: instance.Name, ID: instance.ID}).Running != nil
		startable := c != nil && instance == c.created && c.startable
		if wanted := startable && p.Stage == Alive; !starting && !wanted {
			return because(NeverStarted)
		}
	case !whyAll.IsZero():
		// Removing a sandbox takes its instances along, but not the logs of a pod that stays.
		if !p.seen.Withdrawn || p.seen.Runtime.Sandbox(instance.SandboxID) == nil {
			return whyAll
		}
	case c == nil:
		if p.Stage == Alive {
			return because(NotInSpec)
		}
	case instance != c.last && (instance != c.prior || p.seen.Node.DiskIsShort):
		return because(InstanceSpent)
	}
	return Why{}
}

// whyRemoveAll says why even the last instances should go, or is zero. They hold the pod's logs and exit codes.
func (p *planner) whyRemoveAll() Why {
	reported := p.seen.Reported != nil && podspec.IsTerminal(p.seen.Reported.Phase)
	switch {
	case p.Stage < Released:
	case p.seen.Withdrawn:
		return because(PodGone)
	case p.evicted():
		return because(PodEvicted)
	case p.seen.Node.DiskIsShort && reported:
		return because(DiskIsShort)
	}
	return Why{}
}
