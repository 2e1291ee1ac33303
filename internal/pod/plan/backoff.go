package plan

import (
	"fmt"
	"slices"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

const (
	firstBackOff = 10 * time.Second
	// steadyRun is how long an instance has to run for its container's back-off to start afresh.
	steadyRun = 10 * time.Minute
)

// crashBackOff is how long after its exit the container may run again, and the streak of the next instance.
// The first restart after a crash is immediate.
func (p *planner) crashBackOff(c *container) (delay time.Duration, streak int32) {
	switch last := c.last; {
	case last == nil || p.startsAfresh(c):
		return 0, 0
	case last.Streak == 0 || ranSteadily(last):
		return 0, 1
	}
	return retry.Delay(int(c.last.Streak), firstBackOff, p.seen.Node.MaxBackOff), c.last.Streak + 1
}

func ranSteadily(instance *Instance) bool {
	return !instance.StartedAt.IsZero() && instance.FinishedAt.Sub(instance.StartedAt) >= steadyRun
}

// startsAfresh reports whether the container's earlier exits say nothing about its next run: the user asked for the
// restart, or has since changed the image or the resources, or the whole pod or node began again.
func (p *planner) startsAfresh(c *container) bool {
	last := c.last
	if c.lastIs(c.marks.Asked) || c.wasRetired() || slices.Contains(p.seen.FoundDead, last.SandboxID) {
		return true
	}
	newImage := last.Hash != "" && last.Hash != podspec.ContainerHash(c.Container)
	newResources := last.Resources != nil && !sameResources(*last.Resources, podspec.Resources(p.Pod, c.Container))
	return newImage || newResources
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
		Problem: podspec.Problem{Reason: "CrashLoopBackOff", Message: fmt.Sprintf(
			"back-off %s restarting failed container=%s pod=%s_%s(%s)", delay, c.Name, p.Pod.Name, p.Pod.Namespace, p.Pod.UID)},
	}
}
