package plan

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// run plans for a pod that is admitted and has more to do.
func (p *planner) run() {
	prepared := p.prepare()
	if p.restartAll() {
		return
	}
	// The runtime lists a sandbox that it is still making as not ready.
	cleared := p.underWay(RunSandbox) || p.clearLostSandboxes()
	if p.sandbox == nil {
		if !cleared || !prepared {
			return
		}
		p.runSandbox()
	}
	for i := range p.containers {
		if c := &p.containers[i]; c.live() && c.current {
			p.tend(c)
		}
	}
	p.startInOrder(prepared && cleared)
}

// startInOrder starts what is due: init containers and sidecars one by one, then the others.
func (p *planner) startInOrder(prepared bool) {
	// An instance in this sandbox proves that all before it had their turn, even if the runtime has lost them.
	// One that has yet to start does not overtake an init container that is having, or is due, another turn.
	reached, rerunning := -1, false
	for i := range p.containers {
		c := &p.containers[i]
		if c.role != podspec.Ephemeral && (c.current || p.startable(c) && (!rerunning || p.starting(c))) {
			reached = i
		}
		rerunning = rerunning || c.role == podspec.Init && (p.startable(c) || c.current && !p.passed(c)) ||
			c.isInit() && c.last != nil && c.retired(c.last)
	}
	p.initialized = true
	queued := false // behind a main container that is starting: people rely on a postStart hook holding back the rest
	for i := range p.containers {
		c := &p.containers[i]
		switch {
		case c.role == podspec.Ephemeral:
			if prepared && c.last == nil {
				p.start(c)
			}
		case !p.initialized:
		case c.role == podspec.Main:
			switch {
			case !prepared || p.finished(c):
			case c.live():
				queued = queued || p.hookPending(c)
			case queued && !c.current:
				p.pull(c)
			default:
				queued = p.start(c) || queued
			}
		default:
			passed := i < reached || c.current && p.passed(c)
			if prepared && !c.live() && (c.role == podspec.Sidecar || !passed) {
				p.start(c)
			}
			p.initialized = passed
			if !passed && c.running() {
				p.wait(Wait{Cause: WaitInit, Container: c.Name, Since: c.last.StartedAt, Why: initWait(c)})
			}
		}
	}
}

// passed reports whether an init container or sidecar lets the next container start.
func (p *planner) passed(c *container) bool {
	if c.role == podspec.Sidecar {
		return p.started(c)
	}
	return p.finished(c) && c.last.ExitCode == 0
}

func initWait(c *container) string {
	if c.role == podspec.Sidecar {
		return fmt.Sprintf("sidecar %s has to finish starting before the next container starts", c.Name)
	}
	return fmt.Sprintf("init container %s has to exit before the next container starts", c.Name)
}

// start takes the container one step towards a new instance, and reports whether that is going well.
func (p *planner) start(c *container) bool {
	if c.created != nil {
		return !p.startable(c) || p.startInstance(c) // if not, removeSpent clears the way
	}
	delay, streak := p.backOff(c)
	if delay > 0 && p.within(c.last.FinishedAt, delay) {
		message := fmt.Sprintf("back-off %s restarting failed container=%s pod=%s_%s(%s)",
			delay, c.Name, p.Pod.Name, p.Pod.Namespace, p.Pod.UID)
		c.waiting = &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: message}
		p.wait(Wait{
			Cause: WaitBackOff, Container: c.Name, Reason: c.waiting.Reason, Why: message,
			Since: c.last.FinishedAt, Until: c.last.FinishedAt.Add(delay),
		})
		return false
	}
	if pulled, well := p.pull(c); !pulled {
		return well
	}
	if p.sandbox == nil || !p.done(MountVolumes) {
		return true
	}
	step := Step{
		Key: Key{Kind: CreateContainer, Container: c.Name}, Why: whyStart(c),
		Attempt: p.nextAttempt(c), Image: c.Image, SandboxID: p.sandbox.ID, Streak: streak,
	}
	p.showFailure(c, step)
	return p.want(step)
}

func whyStart(c *container) string {
	switch {
	case c.last == nil:
		return "the container has not run yet"
	case c.retired(c.last):
		return "a restart rule restarts all containers"
	case !c.current && c.last.Reason != reasonLost:
		return "the pod has a new sandbox"
	case c.replaced():
		return "the container was stopped in order to be restarted"
	}
	return fmt.Sprintf("the container exited with code %d (%s), and is to be restarted", c.last.ExitCode, c.last.Reason)
}

// ReasonCreateError is a failure of the runtime to create an instance, for example because its image has gone.
const ReasonCreateError = "CreateContainerError"

// pull gets the image for the container's next instance.
func (p *planner) pull(c *container) (pulled, well bool) {
	step := Step{
		Key: Key{Kind: PullImage, Container: c.Name}, Attempt: p.nextAttempt(c), Image: c.Image,
		Why: "the container needs image " + c.Image,
	}
	create := Step{Key: Key{Kind: CreateContainer, Container: c.Name}, Image: c.Image}
	progress, failed := p.progress(step.Key), p.progress(create.Key).Failed
	if done := progress.Done; done != nil && done.Same(step) {
		if failed == nil || failed.Reason != ReasonCreateError || !done.At.Before(failed.At) || p.now.Before(p.retryAt(failed)) {
			return true, true
		}
		p.showFailure(c, create)
	}
	p.showFailure(c, step)
	return false, p.want(step) && failed == nil
}

// errorShown is how long status shows a failed pull before it shows the back-off.
const errorShown = 3 * pause

// showFailure puts the step's latest failure into the container's status.
func (p *planner) showFailure(c *container, step Step) {
	failed := p.progress(step.Key).Failed
	if failed == nil || outdates(step, failed.Step) {
		return
	}
	c.waiting = &v1.ContainerStateWaiting{Reason: failed.Reason, Message: failed.Message}
	if failed.Reason != ReasonPullError {
		return
	}
	if p.within(failed.At, errorShown) {
		p.wakeAt(failed.At.Add(errorShown))
		return
	}
	c.waiting.Reason = "ImagePullBackOff"
	c.waiting.Message = fmt.Sprintf("Back-off pulling image %q: %s: %s", c.Image, failed.Reason, failed.Message)
}

// ReasonPullError is a pull that failed, and is retried with back-off.
const ReasonPullError = "ErrImagePull"

// startAttempts is how often an instance that stays Created is told to start before it is replaced. That takes
// two minutes: the runtime also refuses while an earlier call is still starting it, and a removal would then kill it.
const startAttempts = 18

// startable reports whether the container has a created instance that is still the right one. Starting it,
// rather than another, is safe even if an earlier agent began to: the runtime starts an instance only once.
func (p *planner) startable(c *container) bool {
	created := c.created
	if created == nil || p.sandbox == nil || created.SandboxID != p.sandbox.ID || c.retired(created) || c.live() {
		return false
	}
	start := p.progress(Key{Kind: StartContainer, Container: c.Name, ID: created.ID})
	removing := p.progress(Key{Kind: RemoveContainer, Container: c.Name, ID: created.ID}) != Progress{}
	promised := start.Running != nil || c.marks.Started == created.Attempt+1
	return !removing && (promised || created.Hash == podspec.ContainerHash(c.Container)) &&
		(c.last == nil || created.Attempt > c.last.Attempt) && (start.Failed == nil || start.Failed.Count < startAttempts)
}

// starting reports whether the runtime has been told to start the created instance. That cannot be taken back.
func (p *planner) starting(c *container) bool {
	return p.progress(Key{Kind: StartContainer, Container: c.Name, ID: c.created.ID}) != Progress{}
}

func (p *planner) startInstance(c *container) bool {
	step := Step{Key: Key{Kind: StartContainer, Container: c.Name, ID: c.created.ID}, Why: whyStart(c)}
	once := p.policy(c) == v1.RestartPolicyNever
	if (once || c.role == podspec.Init || postStart(c) != nil) && c.marks.Started != c.created.Attempt+1 {
		c.marks.Started, c.marks.StartedIn = c.created.Attempt+1, c.created.SandboxID
		p.mark(c)
	}
	if !p.done(MountVolumes) || once && !p.stored() && p.progress(step.Key).Running == nil {
		return true
	}
	p.showFailure(c, step)
	return p.want(step)
}
