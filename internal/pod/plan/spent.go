package plan

import (
	"slices"

	"cleat/internal/pod/podspec"
)

// removeSpent removes the instances and sandboxes that nobody will ask about again, and stops instances that
// the spec has no place for.
func (p *planner) removeSpent() {
	runtime := p.seen.Runtime
	everything, why := p.whyRemoveAll()
	for i := range runtime.Instances {
		instance := &runtime.Instances[i]
		c := p.containerOf(instance)
		key := Key{Kind: RemoveContainer, Container: instance.Name, ID: instance.ID}
		switch {
		case instance.Live():
			if p.Stage == Alive && p.sandbox != nil && instance.SandboxID == p.sandbox.ID && (c == nil || instance != c.last) {
				p.stop(instance, "Stopping container "+instance.Name+": it is not the pod's current instance",
					p.stopBy(instance, p.podGrace()), true)
			}
		case instance.State == Created:
			starting := p.progress(Key{Kind: StartContainer, Container: instance.Name, ID: instance.ID}).Running != nil
			if !starting && (p.Stage != Alive || c == nil || instance != c.created || !p.startable(c)) {
				p.want(Step{Key: key, Why: "the instance was never started, and will not be"})
			}
		case everything:
			// Removing a sandbox takes its instances along, but not the logs of a pod that stays.
			if !p.seen.Withdrawn || !p.hasSandbox(instance.SandboxID) {
				p.want(Step{Key: key, Why: why})
			}
		case c == nil:
			if p.Stage == Alive {
				p.want(Step{Key: key, Why: "the pod has no such container"})
			}
		case instance != c.last && (instance != c.prior || p.seen.Node.DiskPressure):
			p.want(Step{Key: key, Why: "newer instances have taken its place"})
		}
	}
	for i, sandbox := range runtime.Sandboxes {
		used := slices.ContainsFunc(runtime.Instances, func(in Instance) bool { return in.SandboxID == sandbox.ID })
		stopped := p.progress(Key{Kind: StopSandbox, ID: sandbox.ID}).Done != nil
		switch key := (Key{Kind: RemoveSandbox, ID: sandbox.ID}); {
		case everything && (p.seen.Withdrawn || !used):
			p.want(Step{Key: key, Why: why})
		case i > 0 && stopped && !used: // the newest stays, so that attempts count on
			p.want(Step{Key: key, Why: "a newer sandbox has taken its place"})
		}
	}
}

// whyRemoveAll says whether even the last instances should go. They hold the pod's logs and exit codes.
func (p *planner) whyRemoveAll() (bool, string) {
	verdict := p.Memory.Record.Verdict
	reported := p.seen.Reported != nil && podspec.IsTerminal(p.seen.Reported.Phase)
	switch {
	case p.Stage < Released:
		return false, ""
	case p.seen.Withdrawn:
		return true, "the pod is gone"
	case verdict != nil && verdict.Reason == podspec.ReasonEvicted:
		return true, "the pod was evicted"
	}
	return p.seen.Node.DiskPressure && reported, "the pod has finished, and the node is short of disk space"
}

func (p *planner) containerOf(instance *Instance) *container {
	for i := range p.containers {
		if p.containers[i].Name == instance.Name {
			return &p.containers[i]
		}
	}
	return nil
}

func (p *planner) hasSandbox(id string) bool {
	return slices.ContainsFunc(p.seen.Runtime.Sandboxes, func(s Sandbox) bool { return s.ID == id })
}
