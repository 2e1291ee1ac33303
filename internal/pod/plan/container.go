package plan

import (
	"cmp"
	"iter"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri/termination"
)

// container is a container of the spec, with its history.
type container struct {
	*v1.Container
	role  podspec.Role
	marks Marks
	// shown is its entry in the previous status, or an empty one.
	shown *v1.ContainerStatus

	// last is the newest instance that was started, prior the one before. The runtime may have lost either.
	last, prior *Instance
	// created is a newer instance that has not been started.
	created *Instance
	// current means that last belongs to this sandbox, and came after any restart of all containers.
	current bool

	// See deriveStates.
	state     state
	startable bool // created is still the right instance to start
	passed    bool // an init container or sidecar lets the next container start
}

// What status shows for a container whose fate is not known, and for one that could not be started.
const (
	exitCodeLost         = 137
	exitCodeNeverStarted = 128
)

// initIsGone begins with the words that clients know from upstream.
const initIsGone = "Unable to get init container status from container runtime; this is the last that was known"

var neverShown v1.ContainerStatus

func (p *planner) recallContainers() {
	spec := &p.Pod.Spec
	p.containers = make([]container, 0, len(spec.InitContainers)+len(spec.Containers)+len(spec.EphemeralContainers))
	for spec, role := range podspec.Containers(p.Pod) {
		c := container{
			Container: spec, role: role,
			marks: p.Memory.Record.Containers[spec.Name], shown: findStatus(&p.Memory.Status, spec.Name),
		}
		for i := range p.seen.Runtime.Instances {
			switch instance := &p.seen.Runtime.Instances[i]; {
			case instance.Name != c.Name:
			case instance.State != Created && !p.brokeUnstarted(&c, instance):
				c.recall(instance)
			case c.created == nil && c.last == nil:
				c.created = instance
			}
		}
		if discarded, has := p.seen.Discarded[c.Name]; has {
			c.recall(&discarded)
		}
		p.recallLost(&c)
		if c.role == podspec.Init && c.lastIs(c.marks.Started) && c.last.SandboxID == "" {
			c.last.SandboxID = c.marks.StartedIn // recallLost made this instance, so no input changes
		}
		c.current = c.hasRun() && p.inSandbox(c.last)
		p.containers = append(p.containers, c)
	}
}

// brokeUnstarted reports whether the runtime, killed while it created a run-once instance, has left one that looks ended
// and was never told to start. That is no outcome, so another takes its place.
func (p *planner) brokeUnstarted(c *container, instance *Instance) bool {
	if p.policy(c) != v1.RestartPolicyNever || instance.State == Running || !instance.StartedAt.IsZero() {
		return false
	}
	refused := termination.KindOf(instance.Reason, instance.ExitCode) == termination.NeverStarted
	known := c.marks.Started >= markOf(instance) || bareID(c.shown.ContainerID) == instance.ID
	return !refused && !known
}

// inSandbox takes a lost instance of a Never pod to be of the current sandbox: such a pod never gets a second one.
func (p *planner) inSandbox(instance *Instance) bool {
	switch {
	case p.sandbox == nil:
		return false
	case instance.SandboxID == "":
		return p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever
	}
	return instance.SandboxID == p.sandbox.ID
}

func (p *planner) each() iter.Seq[*container] {
	return func(yield func(*container) bool) {
		for i := range p.containers {
			if !yield(&p.containers[i]) {
				return
			}
		}
	}
}

func (p *planner) anyContainer(fits func(*container) bool) bool {
	for c := range p.each() {
		if fits(c) {
			return true
		}
	}
	return false
}

func (p *planner) container(name string) *container {
	for c := range p.each() {
		if c.Name == name {
			return c
		}
	}
	return nil
}

func findStatus(status *v1.PodStatus, name string) *v1.ContainerStatus {
	for _, list := range [][]v1.ContainerStatus{
		status.ContainerStatuses, status.InitContainerStatuses, status.EphemeralContainerStatuses,
	} {
		if i := slices.IndexFunc(list, func(s v1.ContainerStatus) bool { return s.Name == name }); i >= 0 {
			return &list[i]
		}
	}
	return &neverShown
}

// recall files an instance by its attempt. Of two accounts of one attempt the first stands.
func (c *container) recall(instance *Instance) {
	switch {
	case c.last == nil || instance.Attempt > c.last.Attempt && !c.last.Live():
		c.last, c.prior = instance, c.last
	case instance.Attempt < c.last.Attempt && (c.prior == nil || instance.Attempt > c.prior.Attempt):
		c.prior = instance
	}
}

// recallLost adds the instances that the runtime no longer has, so that losing one never undoes what it did.
func (p *planner) recallLost(c *container) {
	shown, attempt := c.shown, c.shown.RestartCount
	ended := shown.State.Terminated
	if shown.State.Waiting != nil {
		ended = shown.LastTerminationState.Terminated
	}
	if id := bareID(shown.ContainerID); p.seen.Runtime.Instance(id) == nil {
		switch {
		case ended != nil:
			lost := remembered(shown, ended, attempt)
			if c.role == podspec.Init && lost.ExitCode == 0 {
				lost.Message = cmp.Or(lost.Message, initIsGone)
			}
			c.recall(lost)
		case shown.State.Running != nil:
			lost := lostInstance(c.Name, attempt)
			lost.ID, lost.StartedAt, lost.Image, lost.ImageID = id, shown.State.Running.StartedAt.Time, shown.Image, shown.ImageID
			c.recall(lost)
		}
	}
	if before := shown.LastTerminationState.Terminated; before != nil && shown.State.Waiting == nil && c.last != nil {
		c.recall(remembered(shown, before, attempt-1))
	}
	started := c.marks.Reached
	if p.policy(c) == v1.RestartPolicyNever || p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever {
		started = max(started, c.marks.Started)
		if logged, ok := p.seen.Logged[c.Name]; ok {
			started = max(started, logged+1)
		}
	}
	if started > 0 && (c.created == nil || c.created.Attempt < started-1) {
		c.recall(lostInstance(c.Name, started-1))
	}
}

func remembered(shown *v1.ContainerStatus, ended *v1.ContainerStateTerminated, attempt int32) *Instance {
	return &Instance{
		ID: bareID(ended.ContainerID), Name: shown.Name, Attempt: attempt, State: Exited,
		StartedAt: ended.StartedAt.Time, FinishedAt: ended.FinishedAt.Time,
		ExitCode: ended.ExitCode, Reason: ended.Reason, Message: ended.Message,
		Image: shown.Image, ImageID: shown.ImageID, User: shown.User,
	}
}

func lostInstance(name string, attempt int32) *Instance {
	return &Instance{
		Name: name, Attempt: attempt, State: Exited, ExitCode: exitCodeLost, Reason: termination.ReasonLost,
		Message: "The container runtime has no record of this container",
	}
}

// bareID strips the runtime's name from an ID in pod status.
func bareID(id string) string {
	if _, bare, ok := strings.Cut(id, "://"); ok {
		return bare
	}
	return id
}

func (c *container) retired(instance *Instance) bool { return instance.Attempt < c.marks.Retired }
func (c *container) replaced() bool                  { return c.lastIs(c.marks.Replaced) }
func (c *container) live() bool                      { return c.last != nil && c.last.Live() }
func (c *container) running() bool                   { return c.last != nil && c.last.State == Running }
func (c *container) exited() bool                    { return c.last != nil && c.last.State == Exited }
func (c *container) isInit() bool                    { return c.role == podspec.Init || c.role == podspec.Sidecar }

func (c *container) ranInLostSandbox() bool { return c.hasRun() && !c.current }
func (c *container) isCurrent() bool        { return c.current }
func (c *container) succeeded() bool        { return c.exited() && c.hasRun() && c.last.ExitCode == 0 }

// lastIs reports whether one of the container's marks is about last.
func (c *container) lastIs(mark int32) bool { return c.last != nil && mark == markOf(c.last) }

// hasRun reports whether the container was started since the latest restart of them all. wasRetired is the
// opposite for one that was started before.
func (c *container) hasRun() bool     { return c.last != nil && !c.retired(c.last) }
func (c *container) wasRetired() bool { return c.last != nil && c.retired(c.last) }

// wasShown reports whether the previous status described last.
func (c *container) wasShown() bool {
	return c.last.ID != "" && bareID(c.shown.ContainerID) == c.last.ID
}

// key names a step on last.
func (c *container) key(kind Kind) Key { return Key{Kind: kind, Container: c.Name, ID: c.last.ID} }

func (p *planner) nextAttempt(c *container) int32 {
	attempt := c.marks.Retired
	if c.last != nil {
		attempt = max(attempt, c.last.Attempt+1)
	}
	if logged, ok := p.seen.Logged[c.Name]; ok {
		attempt = max(attempt, logged+1)
	}
	return attempt
}

func (p *planner) hasRun() bool { return p.anyContainer((*container).hasRun) }
