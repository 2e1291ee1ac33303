package plan

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// resize brings the pod's cgroup and its running containers to the allocation. The cgroup grows before the
// containers and shrinks after them, so that it is never tighter than they are.
func (p *planner) resize() {
	var outdated []*container
	for i := range p.containers {
		c := &p.containers[i]
		if !c.running() || c.role == podspec.Ephemeral {
			// A resize by restart is complete when the new instance runs.
			p.resizing = p.resizing || c.exited() && c.replaced() && holds(&p.Memory.Status, v1.PodResizeInProgress)
			continue
		}
		p.noteResources(c)
		// A call whose answer was lost may have worked, so it is repeated even if the resize was taken back.
		if !sameResources(p.actuated(c), podspec.Resources(p.Pod, c.Container)) || c.marks.Resizing == c.last.Attempt+1 {
			outdated = append(outdated, c)
		}
	}

	step := Step{Key: Key{Kind: SetCgroup}, Envelope: podspec.EnvelopeOf(p.Pod), Why: "the pod needs its own cgroup"}
	cgroup := p.progress(step.Key)
	if len(outdated) > 0 {
		p.resizing = true
		step.Envelope = step.Envelope.Around(podspec.EnvelopeOf(p.actuatedPod(outdated)))
		if cgroup.Done != nil {
			step.Envelope = step.Envelope.Around(cgroup.Done.Envelope)
		} else if slices.ContainsFunc(outdated, func(c *container) bool { return c.marks.Resizing == c.last.Attempt+1 }) {
			step.Envelope = step.Envelope.Around(podspec.Envelope{}) // an earlier agent may have left any size
		}
	}
	if cgroup.Done == nil || cgroup.Done.Envelope != step.Envelope || cgroup.Failed != nil || cgroup.Running != nil {
		if cgroup.Done != nil {
			p.resizing, step.Why = true, "the pod was resized"
		}
		p.want(step)
		return
	}
	for _, c := range outdated {
		if c.current && !p.resizeRestarts(c) {
			if c.marks.Resizing != c.last.Attempt+1 {
				c.marks.Resizing = c.last.Attempt + 1
				p.mark(c)
			}
			if p.stored() {
				p.want(Step{Key: c.key(ResizeContainer), Revision: p.Memory.Record.Revision, Why: "the container was resized"})
			}
		}
	}
}

// noteResources records what last has, where that is not what it was created with.
func (p *planner) noteResources(c *container) {
	var has v1.ResourceRequirements
	switch done := p.progress(c.key(ResizeContainer)).Done; {
	case done != nil && (c.marks.Resized != c.last.Attempt+1 || done.Revision > c.marks.ResizedAt):
		// The allocation does not change while the step runs, so the step applied the previous plan's.
		pod := p.seen.Memory.Record.Allocation.Apply(p.Pod)
		spec, _ := podspec.Container(pod, c.Name)
		has, c.marks.ResizedAt, c.marks.Resizing = podspec.Resources(pod, spec), done.Revision, 0
	case c.last.Resources == nil && c.marks.Resized != c.last.Attempt+1:
		has = podspec.Resources(p.Pod, c.Container) // another agent made it, and this allocation is from its status
	default:
		return
	}
	c.marks.Resized, c.marks.Resources = c.last.Attempt+1, &has
	p.mark(c)
}

// actuated is what the runtime enforces on last.
func (p *planner) actuated(c *container) v1.ResourceRequirements {
	switch {
	case c.marks.Resized == c.last.Attempt+1 && c.marks.Resources != nil:
		return *c.marks.Resources
	case c.last.Resources != nil:
		return *c.last.Resources
	}
	return podspec.Resources(p.Pod, c.Container)
}

// actuatedPod is the pod as its containers are now.
func (p *planner) actuatedPod(outdated []*container) *v1.Pod {
	allocation := Allocate(p.Pod, nil)
	allocation.Containers = map[string]v1.ResourceRequirements{}
	for i := range p.containers {
		c := &p.containers[i]
		allocation.Containers[c.Name] = c.Resources
		if slices.Contains(outdated, c) {
			allocation.Containers[c.Name] = p.actuated(c)
		}
	}
	return allocation.Apply(p.Pod)
}

// resizeRestarts reports whether a resource has changed that the container cannot take in place.
func (p *planner) resizeRestarts(c *container) bool {
	return slices.ContainsFunc(c.ResizePolicy, func(policy v1.ContainerResizePolicy) bool {
		has, wants, name := p.actuated(c), podspec.Resources(p.Pod, c.Container), policy.ResourceName
		return policy.RestartPolicy == v1.RestartContainer &&
			(!has.Requests[name].Equal(wants.Requests[name]) || !has.Limits[name].Equal(wants.Limits[name]))
	})
}

// resizeFailure is why the resize is not getting on, or empty.
func (p *planner) resizeFailure() string {
	for _, wait := range p.Waits {
		if wait.Step == SetCgroup || wait.Step == ResizeContainer {
			return wait.Why
		}
	}
	return ""
}
