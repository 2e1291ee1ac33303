package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

const (
	// ReasonCrashLoop is what status calls a back-off after an exit.
	ReasonCrashLoop = "CrashLoopBackOff"

	firstBackOff = 10 * time.Second
	// steadyRun is how long an instance has to run for its container's back-off to start afresh.
	steadyRun = 10 * time.Minute
)

// crashBackOff is how long after its exit the container may run again, and the streak of the next instance.
// The first restart after a crash is immediate.
func (p *planner) crashBackOff(c *container) (delay time.Duration, streak int32) {
	switch last := c.last; {
	case last == nil:
		return 0, 0
	case p.crashedAtNewSize(c):
		return 0, 1
	case p.startsAfresh(c):
		return 0, 0
	case c.replaced() && last.Attempt == 0 && !p.hookPending(c): // upstream begins to count at the first exit that it finds
		return 0, 0
	case last.Streak == 0 || ranSteadily(last):
		return 0, 1
	case slices.Contains(p.seen.Found.Instances, last.ID): // people restart the agent to have a container tried again
		return 0, 1
	}
	delay = retry.Delay(int(c.last.Streak), firstBackOff, p.seen.Node.MaxBackOff)
	if c.replaced() && c.sinceExitBefore() >= delay {
		delay = 0 // as upstream, which stops and starts it in one go
	}
	return delay, c.last.Streak + 1
}

// sinceExitBefore is the time from the exit of prior to that of last, or as much of it as is known.
func (c *container) sinceExitBefore() time.Duration {
	began := c.last.StartedAt
	if c.prior != nil {
		began = cmp.Or(c.prior.FinishedAt, began)
	}
	if began.IsZero() {
		return 0
	}
	return c.last.FinishedAt.Sub(began)
}

// leavesBackOff reports whether the next instance is being made, after a back-off that the status has shown.
func (p *planner) leavesBackOff(c *container) bool {
	shown := c.shown.State.Waiting
	if c.state < needsImage || shown == nil || shown.Reason != ReasonCrashLoop {
		return false
	}
	delay, _ := p.crashBackOff(c)
	return delay > 0 && c.wasShown()
}

func ranSteadily(instance *Instance) bool {
	return !instance.StartedAt.IsZero() && instance.FinishedAt.Sub(instance.StartedAt) >= steadyRun
}

// startsAfresh reports whether the container's earlier exits say nothing about its next run: the user asked for the
// restart, or has since changed the image or the resources, or the whole pod or node began again.
func (p *planner) startsAfresh(c *container) bool {
	return p.exitSaysNothing(c) || p.hasNewSize(c)
}

func (p *planner) exitSaysNothing(c *container) bool {
	rebooted := slices.Contains(p.seen.Found.DeadSandboxes, c.last.SandboxID)
	return c.lastIs(c.marks.Asked) || p.restartIsAsked(c) || c.wasRetired() || rebooted || c.hasNewImage()
}

func (c *container) hasNewImage() bool {
	return c.last.Hash != "" && c.last.Hash != podspec.ContainerHash(c.Container)
}

func (p *planner) hasNewSize(c *container) bool {
	return c.last.Resources != nil && !sameResources(*c.last.Resources, podspec.Resources(p.Pod, c.Container))
}

// crashedAtNewSize reports whether last was resized in place, so that its exit is the first of a new count.
func (p *planner) crashedAtNewSize(c *container) bool {
	resized := p.hasNewSize(c) && sameResources(p.actuated(c), podspec.Resources(p.Pod, c.Container))
	return resized && !c.replaced() && !p.exitSaysNothing(c)
}

func (p *planner) backsOffAfterCrash(c *container) bool {
	delay, _ := p.crashBackOff(c)
	return delay > 0 && p.within(c.last.FinishedAt, delay)
}

// crashLoop is the wait of a container that backs off.
func (p *planner) crashLoop(c *container) Wait {
	delay, _ := p.crashBackOff(c)
	return Wait{
		Cause: WaitBackOff, Container: c.Name, Since: c.last.FinishedAt, Until: c.last.FinishedAt.Add(delay),
		Problem: podspec.Problem{Reason: ReasonCrashLoop, Message: fmt.Sprintf(
			"back-off %s restarting failed container=%s pod=%s_%s(%s)", delay, c.Name, p.Pod.Name, p.Pod.Namespace, p.Pod.UID)},
	}
}
