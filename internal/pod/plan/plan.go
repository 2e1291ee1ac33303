// Package plan decides a pod's life. Next takes a pod, what has been observed of it and the time, and returns the
// steps to take, the pod's status and when to look again. It does no I/O, reads no clock and changes none of its inputs.
//
// The transcripts in testdata tell the lifecycle story by story.
package plan

import (
	"cmp"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Plan is what should be going on now.
type Plan struct {
	// Pod is the pod with the resources that the node has allocated. Steps act on it.
	Pod *v1.Pod
	// Steps includes those that are under way and should go on.
	Steps  []Step
	Waits  []Wait
	Events []Event
	// Memory must come back in the next Observed. Its Status is the pod's status.
	Memory Memory
	// WakeAt is when the plan would change by time alone. It is zero for never.
	WakeAt time.Time

	// Brief means that a start or an end is going well, and that this status will soon be out of date.
	Brief bool
	Stage Stage
}

// Stage is how far a pod is on its way off the node. The order matters.
type Stage uint8

// The stages.
const (
	Alive    Stage = iota
	Ending         // it is being stopped for good
	Released       // everything has stopped: its room may go to other pods
	Cleared        // its volumes and cgroup are gone too: its API object may be deleted
	Gone           // nothing is left
)

// Event is a decision that is worth telling once. Steps and waits make their own events.
type Event struct {
	Type, Reason, Message string
}

// planner is the working state of one call of Next.
type planner struct {
	Plan
	seen *Observed
	now  time.Time

	containers []container // init containers and sidecars, then main, then ephemeral
	sandbox    *Sandbox    // the one that containers can run in, if any
	// initialized means that the current sandbox's main containers may start.
	initialized bool
	resizing    bool
}

// Next plans for one pod. Until the runtime has been read, it plans nothing and gives no status.
func Next(pod *v1.Pod, seen *Observed, now time.Time) Plan {
	p := &planner{Plan: Plan{Pod: pod, Memory: seen.Memory}, seen: seen, now: now}
	if seen.RuntimeError != "" {
		p.wait(Wait{Cause: WaitRuntime, Why: "the container runtime does not answer: " + seen.RuntimeError})
	}
	if !seen.RuntimeKnown {
		return p.Plan
	}
	p.acceptGrant()
	p.findSandbox()
	p.recallContainers()
	p.acceptVerdict()

	switch why := p.whyEnding(); {
	case why != "":
		p.end(why)
	case p.Memory.Record.Allocation == nil:
		p.wait(Wait{Cause: WaitAdmission, Why: seen.Grant.Waiting})
	default:
		p.run()
	}
	p.describe()
	p.removeSpent()
	p.storeFirst()
	return p.Plan
}

// whyEnding says why nothing in the pod will run again, or is empty.
func (p *planner) whyEnding() string {
	switch record := &p.Memory.Record; {
	case record.Verdict != nil:
		return record.Verdict.Message
	case p.Pod.DeletionTimestamp != nil:
		return "the pod was deleted"
	case p.seen.Withdrawn && podspec.IsStatic(p.Pod):
		return "the pod's manifest was changed or removed"
	case p.seen.Withdrawn:
		return "the pod is no longer bound to this node"
	}
	// News may show that the pod need not have ended, but its room is promised to others and its teardown has begun.
	return cmp.Or(p.whyFinished(), p.Memory.EndWhy)
}

func (p *planner) wait(wait Wait) {
	p.Waits = append(p.Waits, wait)
	p.wakeAt(wait.Until)
}

func (p *planner) wakeAt(at time.Time) {
	if at.After(p.now) && (p.WakeAt.IsZero() || at.Before(p.WakeAt)) {
		p.WakeAt = at
	}
}

func (p *planner) tell(eventType, reason, message string) {
	p.Events = append(p.Events, Event{eventType, reason, message})
}

func seconds[N int32 | int64](n N) time.Duration {
	const century = 100 * 365 * 24 * 3600 // more would overflow
	return time.Duration(min(int64(n), century)) * time.Second
}
