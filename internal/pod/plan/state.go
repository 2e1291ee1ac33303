package plan

import (
	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// state is where a container stands.
type state uint8

const (
	live       state = iota // an instance may have processes
	finished                // it has run, and need not again
	notDue                  // its pod is not running, or the init containers before it have not passed
	backingOff              // it keeps exiting
	obstructed              // an instance that will never be started has to be removed first
	needsImage              // from here on, the next step is its own
	needsCreate
	needsStart
)

// deriveStates works out each container's state: init containers and sidecars are due one by one, then the others.
// Nothing is due in a pod that does not run.
func (p *planner) deriveStates(runs bool) {
	for c := range p.each() {
		c.startable = p.isStartable(c)
	}
	reached := p.furthestReached()
	p.initialized = true
	for i := range p.containers {
		c := &p.containers[i]
		due := runs && (p.initialized || c.role == podspec.Ephemeral)
		if c.isInit() {
			c.passed = p.initialized && (i < reached || p.passedHere(c))
			p.initialized = c.passed
		}
		c.state = p.stateOf(c, due)
	}
}

func (p *planner) stateOf(c *container, due bool) state {
	switch {
	case c.live():
		return live
	case p.needsNoRun(c):
		return finished
	case !due, c.role == podspec.Sidecar && p.lastMainIsStopping():
		return notDue
	case c.startable:
		return needsStart
	case c.created != nil:
		return obstructed
	case p.backsOffAfterCrash(c):
		return backingOff
	case !p.hasImage(c):
		return needsImage
	}
	return needsCreate
}

func (p *planner) needsNoRun(c *container) bool {
	switch c.role {
	case podspec.Init:
		return c.passed
	case podspec.Main:
		return p.finished(c)
	case podspec.Ephemeral:
		return c.last != nil
	default:
		return false
	}
}

// lastMainIsStopping reports whether the pod will have finished once the stops under way are over. As in a pod that is
// deleted, no sidecar is then started again.
func (p *planner) lastMainIsStopping() bool {
	stopsForGood := func(c *container) bool {
		stopping := c.live() && (p.begun(c.key(PreStop)) || p.begun(c.key(StopContainer)))
		return stopping && c.role == podspec.Main && p.policy(c) == v1.RestartPolicyNever && !c.replaced()
	}
	goesOn := func(c *container) bool { return c.role == podspec.Main && !p.finished(c) && !stopsForGood(c) }
	return p.anyContainer(stopsForGood) && !p.anyContainer(goesOn)
}

// furthestReached is the index of the last container that has had its turn in this sandbox, or -1. That proves that
// all before it had theirs, even if the runtime has lost them.
func (p *planner) furthestReached() int {
	reached, initRunsAgain := -1, false
	for i := range p.containers {
		c := &p.containers[i]
		// An instance that has yet to start does not overtake an init container that is due another turn.
		aboutToStart := c.startable && (!initRunsAgain || p.begun(c.startKey()))
		if c.role != podspec.Ephemeral && (c.current || aboutToStart) {
			reached = i
		}
		initRunsAgain = initRunsAgain || p.hasTurnAhead(c)
	}
	return reached
}

// hasTurnAhead reports whether an init container is having, or is due, a turn in this sandbox.
func (p *planner) hasTurnAhead(c *container) bool {
	if c.isInit() && c.wasRetired() {
		return true
	}
	unfinished := c.current && !p.hasPassed(c)
	return c.role == podspec.Init && (c.startable || unfinished)
}

// hasPassed reports whether the last instance of an init container has succeeded, or that of a sidecar has started.
func (p *planner) hasPassed(c *container) bool {
	if c.role == podspec.Sidecar {
		return p.started(c)
	}
	return p.finished(c) && !c.failed()
}

func (p *planner) passedHere(c *container) bool { return c.current && p.hasPassed(c) }

// startAttempts is how often an instance that stays Created is told to start before it is replaced. That takes
// two minutes: the runtime also refuses while an earlier call is still starting it, and a removal would then kill it.
const startAttempts = 18

// isStartable reports whether the container has a created instance that is still the right one. Starting it,
// rather than another, is safe even if an earlier agent began to: the runtime starts an instance only once.
func (p *planner) isStartable(c *container) bool {
	created := c.created
	switch {
	case created == nil, p.sandbox == nil, created.SandboxID != p.sandbox.ID:
		return false
	case created.State != Created, c.retired(created), c.live(), c.last != nil && created.Attempt <= c.last.Attempt:
		return false
	case p.begun(Key{Kind: RemoveContainer, Container: c.Name, ID: created.ID}):
		return false
	}
	start := p.progress(c.startKey())
	if start.Failed != nil && start.Failed.Count >= startAttempts {
		return false
	}
	promised := start.Running != nil || c.marks.Started == markOf(created)
	return promised || created.Hash == podspec.ContainerHash(c.Container)
}

func (c *container) startKey() Key {
	return Key{Kind: StartContainer, Container: c.Name, ID: c.created.ID}
}

// trouble is why a container that is due cannot start, as its status shows it, or nil.
func (p *planner) trouble(c *container) *podspec.Problem {
	var failed *Failure
	switch c.state {
	case backingOff:
		return new(p.crashLoop(c).Problem)
	case needsImage:
		if failed = p.failure(p.pullStep(c)); failed != nil {
			return p.pullTrouble(c, failed)
		}
		failed = p.failure(p.createStep(c))
	case needsCreate:
		failed = p.failure(p.createStep(c))
	case needsStart:
		failed = p.progress(c.startKey()).Failed
	default:
	}
	if failed == nil {
		return nil
	}
	return &failed.Problem
}
