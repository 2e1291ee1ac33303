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
	// NeedsTurn asks for a turn at making a sandbox, and keeps it. A hundred at once would only slow each other down.
	NeedsTurn bool
	// Unmounted means that the pod has no mounts left, so that what it shared with other pods may be unstaged.
	Unmounted bool
	Stage     Stage
	// Comeback asks the ledger to admit again a pod whose end is provisional. See Observed.ComeBack.
	Comeback *Memory
}

// Provisional reports whether the pod's terminal status is held back from the API server.
func (p *Plan) Provisional() bool { return p.Memory.Comebacks.Withheld }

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
	Container             string // empty for the pod
	Type, Reason, Message string
	Annotations           map[string]string
}

// planner is the working state of one call of Next.
type planner struct {
	Plan
	asked *v1.Pod // with the resources of its spec; it is Plan.Pod itself once those are allocated
	seen  *Observed
	now   time.Time

	containers []container // init containers and sidecars, then main, then ephemeral
	volumes    []volume    // those that the node has to set up
	sandbox    *Sandbox    // the one that containers can run in, if any
	// initialized means that the current sandbox's main containers may start.
	initialized bool
	sizing      sizing
}

// Next plans for one pod. Until the runtime has been read, it plans nothing and gives no status.
func Next(pod *v1.Pod, seen *Observed, now time.Time) Plan {
	p := &planner{Plan: Plan{Pod: pod, Memory: seen.Memory}, asked: pod, seen: seen, now: now}
	if seen.RuntimeError != "" {
		p.wait(Wait{Cause: WaitRuntime, Problem: podspec.Problem{Message: seen.RuntimeError}})
	}
	if !seen.RuntimeKnown {
		return p.Plan
	}

	// What has happened, and what it means for the record.
	p.acceptGrant()
	p.findSandbox()
	p.recallContainers()
	p.reviewReplacements()
	p.deriveVolumes()
	p.acceptVerdict()
	whyEnd := p.whyEnding()
	runs := whyEnd.IsZero() && p.Memory.Record.Allocation != nil
	if runs {
		p.noteOutcomes()
		p.deriveSizing()
	}

	// Where each container stands. The steps and the status both follow from that, and neither from the other.
	p.deriveStates(runs)
	switch {
	case runs:
		p.run()
	case whyEnd.IsZero():
		p.wait(Wait{Cause: WaitAdmission, Holdup: seen.Grant.Holdup})
	default:
		p.end(whyEnd)
	}
	p.moveContainers()
	p.describe()
	p.reviewEnd()
	p.removeSpent()
	p.storeFirst()
	p.tellOfCutHooks()
	return p.Plan
}

// noteOutcomes records what exits, hooks and resizes have brought about.
func (p *planner) noteOutcomes() {
	p.retireIfAsked()
	for c := range p.each() {
		p.noteHook(c)
		p.noteResources(c)
		p.noteImages(c)
	}
}

// whyEnding says why nothing in the pod will run again, or is zero.
func (p *planner) whyEnding() Why {
	switch record := &p.Memory.Record; {
	case record.Verdict != nil:
		return Why{Motive: HasVerdict, Subject: record.Verdict.Message}
	case p.Pod.DeletionTimestamp != nil:
		return because(Deleted)
	case p.seen.Withdrawn && podspec.IsStatic(p.Pod):
		return because(ManifestWithdrawn)
	case p.seen.Withdrawn:
		return because(Unbound)
	}
	// News may show that the pod need not have ended, but its room is promised to others and its teardown has begun.
	return cmp.Or(p.whyFinished(), p.Memory.EndWhy)
}

func (p *planner) wakeAt(at time.Time) {
	if at.After(p.now) && (p.WakeAt.IsZero() || at.Before(p.WakeAt)) {
		p.WakeAt = at
	}
}

func (p *planner) tell(eventType, reason, message string) {
	p.Events = append(p.Events, Event{Type: eventType, Reason: reason, Message: message})
}

func seconds[N int32 | int64](n N) time.Duration {
	const century = 100 * 365 * 24 * 3600 // more would overflow
	return time.Duration(min(int64(n), century)) * time.Second
}
