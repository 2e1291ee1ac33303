package plan

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/podspec"
)

// sizing is how the pod's cgroup and its running containers stand to the allocation.
type sizing struct {
	inProgress bool
	outdated   []*container
	// cgroup is the step that the pod's cgroup needs first, or nil.
	cgroup *Step
	totals *v1.ResourceRequirements // nil until they are first needed
}

// deriveSizing has the cgroup grow before the containers and shrink after them, so that it is never tighter than they are.
func (p *planner) deriveSizing() {
	s := &p.sizing
	for c := range p.each() {
		switch {
		case c.isResizable():
			// A call whose answer was lost may have worked, so it is repeated even if the resize was taken back.
			if c.sizeIsUnknown() || !sameResources(p.actuated(c), podspec.Resources(p.Pod, c.Container)) {
				s.inProgress, s.outdated = true, append(s.outdated, c)
			}
		case c.exited() && c.replaced() && !c.hasNewImage(): // a resize by restart is complete when the new instance runs
			s.inProgress = s.inProgress || holds(&p.Memory.Status, v1.PodResizeInProgress)
		}
	}
	args := CgroupArgs{Envelope: p.envelope()}
	step := Step{Key: Key{Kind: SetCgroup}, Args: args, Why: because(NeedsCgroup)}
	cgroup := p.progress(step.Key)
	if settled := cgroup.Failed == nil && cgroup.Running == nil; settled && p.success(step) != nil {
		return
	}
	if cgroup.Done != nil {
		s.inProgress, step.Why = true, because(PodResized)
	}
	if s.inProgress && p.sandbox != nil {
		args.SandboxID = p.sandbox.ID
		step.Args = args
	}
	s.cgroup = new(step)
}

func (c *container) isResizable() bool   { return c.running() && c.role != podspec.Ephemeral }
func (c *container) sizeIsUnknown() bool { return c.lastIs(c.marks.Resizing) }

// cgroupIsChanging holds back a new instance, which could otherwise meet the pod's old limit.
func (p *planner) cgroupIsChanging() bool {
	return p.sizing.cgroup != nil && p.failure(*p.sizing.cgroup) == nil
}

func (p *planner) totals() *v1.ResourceRequirements {
	if p.sizing.totals == nil {
		p.sizing.totals = podspec.Totals(p.Pod)
	}
	return p.sizing.totals
}

// envelope holds the containers as they are, and as they will be.
func (p *planner) envelope() podspec.Envelope {
	outdated := p.sizing.outdated
	if len(outdated) == 0 && !p.anyContainer(p.createdOutdated) {
		return podspec.EnvelopeFor(p.totals())
	}
	envelope := podspec.EnvelopeOf(p.widestPod(outdated))
	if set := p.progress(Key{Kind: SetCgroup}).Done; set != nil {
		return envelope.Around(argsOf[CgroupArgs](set.Step).Envelope)
	}
	if slices.ContainsFunc(outdated, (*container).sizeIsUnknown) {
		return envelope.Around(podspec.Envelope{}) // an earlier agent may have left any size
	}
	return envelope
}

// resize brings the pod's cgroup and its running containers to the allocation.
func (p *planner) resize() {
	if step := p.sizing.cgroup; step != nil {
		p.want(*step)
		return
	}
	for _, c := range p.sizing.outdated {
		if !c.current || p.resizeRestarts(c) {
			continue
		}
		if !c.sizeIsUnknown() {
			c.marks.Resizing = markOf(c.last)
			p.mark(c)
		}
		if p.stored() {
			p.want(p.resizeStep(c))
		}
	}
}

func (p *planner) resizeStep(c *container) Step {
	record := &p.Memory.Record
	return Step{Key: c.key(ResizeContainer), Args: ResizeArgs{record.Allocation.Generation, record.Revision}, Why: because(ContainerResized)}
}

// noteResources records what last has, where that is not what it was created with.
func (p *planner) noteResources(c *container) {
	if !c.isResizable() {
		return
	}
	var has v1.ResourceRequirements
	noted := c.lastIs(c.marks.Resized)
	switch done := p.progress(c.key(ResizeContainer)).Done; {
	case done != nil && (!noted || argsOf[ResizeArgs](done.Step).Revision > c.marks.ResizedAt):
		// The allocation does not change while the step runs, so the step applied the previous plan's.
		pod := p.seen.Memory.Record.Allocation.Apply(p.Pod)
		spec, _ := podspec.Container(pod, c.Name)
		has, c.marks.ResizedAt, c.marks.Resizing = podspec.Resources(pod, spec), argsOf[ResizeArgs](done.Step).Revision, 0
	case c.last.Resources == nil && !noted:
		// Another agent made it, and may not have got as far as this allocation.
		pod := p.Pod
		if c.wasShown() {
			pod = AsReported(pod)
		}
		spec, _ := podspec.Container(pod, c.Name)
		has = podspec.Resources(pod, spec)
	default:
		return
	}
	c.marks.Resized, c.marks.Resources = markOf(c.last), new(has)
	p.mark(c)
}

// actuated is what the runtime enforces on last.
func (p *planner) actuated(c *container) v1.ResourceRequirements {
	switch {
	case c.lastIs(c.marks.Resized) && c.marks.Resources != nil:
		return *c.marks.Resources
	case c.last.Resources != nil:
		return *c.last.Resources
	}
	return podspec.Resources(p.Pod, c.Container)
}

// createdOutdated reports whether an instance that has yet to start was made with other resources than the pod now has.
func (p *planner) createdOutdated(c *container) bool {
	return c.created != nil && c.created.Resources != nil && !sameResources(*c.created.Resources, podspec.Resources(p.Pod, c.Container))
}

// widestPod gives each container the most that it has or is about to get, since they are resized in no fixed order.
func (p *planner) widestPod(outdated []*container) *v1.Pod {
	allocation := Allocate(p.Pod, nil)
	allocation.Containers = map[string]v1.ResourceRequirements{}
	for c := range p.each() {
		switch wanted := podspec.Resources(p.Pod, c.Container); {
		case slices.Contains(outdated, c):
			allocation.Containers[c.Name] = wider(wanted, p.actuated(c))
		case p.createdOutdated(c):
			allocation.Containers[c.Name] = wider(wanted, *c.created.Resources)
		default:
			allocation.Containers[c.Name] = c.Resources
		}
	}
	return allocation.Apply(p.Pod)
}

// wider has the larger of each request and limit. What either leaves unlimited stays so.
func wider(a, b v1.ResourceRequirements) v1.ResourceRequirements {
	larger := func(x, y resource.Quantity) resource.Quantity {
		if x.Cmp(y) < 0 {
			return y
		}
		return x
	}
	wide := v1.ResourceRequirements{Requests: v1.ResourceList{}, Limits: v1.ResourceList{}}
	maps.Copy(wide.Requests, a.Requests)
	for name, request := range b.Requests {
		wide.Requests[name] = larger(wide.Requests[name], request)
	}
	for name, limit := range a.Limits {
		if other, limited := b.Limits[name]; limited {
			wide.Limits[name] = larger(limit, other)
		}
	}
	return wide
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
	if step := p.sizing.cgroup; step != nil {
		if failed := p.failure(*step); failed != nil {
			return failed.Message
		}
	}
	for _, c := range p.sizing.outdated {
		if failed := p.failure(p.resizeStep(c)); failed != nil {
			return failed.Message
		}
	}
	return ""
}
