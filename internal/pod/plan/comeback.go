package plan

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

// With offline recovery, the end of a pod that its owner would replace is provisional. The pod is taken down as always,
// but its terminal status is held back. If the API server answers, it is told, and the end is final. If it does not,
// the pod comes back once the ledger has room for it again, and the cluster never learns that it had ended.

// Contact is what came of asking the API server about a pod whose end is provisional.
type Contact uint8

// The kinds of Contact.
const (
	NoAnswerYet Contact = iota
	ServerAway
	ServerAnswers
)

// Comebacks is what one plan tells the next of a pod's provisional ends.
type Comebacks struct {
	// Withheld means that the terminal status has not gone to the reporter. Since is when it was first.
	Withheld bool
	Since    time.Time
	// Count is of the comebacks in quick succession. At is when the latest was, and Revision the record that it began with.
	Count, Revision int
	At              time.Time
	// After is the end that has just been taken back, until that has been told of.
	After Why
}

// ReasonComeback is that of the event about a comeback.
const ReasonComeback = "RestartedOffline"

const (
	// readmissionPeriod is how often a pod that the ledger has turned down asks again.
	readmissionPeriod = 5 * time.Second
	// tellingPatience is how long a final status waits for a disk that does not answer.
	tellingPatience = 5 * time.Second
)

// mayComeBack reports whether the node would take the pod's end back.
func (p *planner) mayComeBack() bool {
	record, reported := &p.Memory.Record, p.seen.Reported
	untold := !record.Told && reported != nil && !podspec.IsTerminal(reported.Phase)
	return p.isKept() && untold && record.Allocation != nil && p.ownerWantsMore()
}

// isKept reports whether the next agent may have to run the pod from the disk.
func (p *planner) isKept() bool {
	return p.seen.Node.OfflineRecovery && !podspec.IsStatic(p.Pod) && p.Pod.DeletionTimestamp == nil && !p.seen.Withdrawn
}

func (p *planner) ownerWantsMore() bool {
	record := &p.Memory.Record
	switch verdict := record.Verdict.Kind(); {
	case p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever, verdict == podspec.PastDeadline:
		return false
	case !IsReplaced(p.Pod):
		return verdict == podspec.ShutDown // it would have outlived a power cut
	case p.isKeptUp():
		return verdict != podspec.NoVerdict || !p.anyContainer(p.isFinalInAPI)
	default:
		return verdict != podspec.NoVerdict && record.Outcome != v1.PodSucceeded
	}
}

// IsReplaced reports whether the pod has a controller, which makes another if it fails.
func IsReplaced(pod *v1.Pod) bool { return metav1.GetControllerOfNoCopy(pod) != nil }

// isKeptUp reports whether the pod is replaced however it ends, as a Deployment's is and a Job's is not.
func (p *planner) isKeptUp() bool {
	return IsReplaced(p.Pod) && p.Pod.Spec.RestartPolicy == v1.RestartPolicyAlways
}

// isFinalInAPI reports whether the container has an outcome for its pod that the API would never see undone.
func (p *planner) isFinalInAPI(c *container) bool {
	return p.decidesOutcome(c) && p.staysTerminated(c, p.seen.Reported)
}

func (p *planner) decidesOutcome(c *container) bool {
	return p.finished(c) && (c.role == podspec.Main || c.role == podspec.Init && c.failed())
}

// prepareComeback records what the pod's next life, or the next agent, has to know before an eviction removes the instances.
func (p *planner) prepareComeback() {
	if !p.isKept() || p.Memory.Record.Verdict == nil {
		return
	}
	for c := range p.each() {
		if c.last == nil || c.role == podspec.Ephemeral {
			continue
		}
		if !c.lastIs(c.marks.Reached) {
			c.marks.Reached = markOf(c.last)
			p.mark(c)
		}
		if c.live() && p.policy(c) != v1.RestartPolicyNever && p.mayComeBack() {
			p.replace(c, HasVerdict)
		}
	}
}

// reviewEnd decides what becomes of a terminal status: it is held back, taken back, or told.
func (p *planner) reviewEnd() {
	record, comebacks := &p.Memory.Record, &p.Memory.Comebacks
	if after := comebacks.After; !after.IsZero() {
		comebacks.After = Why{}
		p.tell(v1.EventTypeWarning, ReasonComeback, "The API server is out of reach, so the node runs the pod again. It had ended: "+after.String())
	}
	if !p.seen.Node.OfflineRecovery || record.Outcome == "" || podspec.IsStatic(p.Pod) {
		return
	}
	provisional := p.mayComeBack()
	if provisional && !comebacks.Withheld {
		comebacks.Withheld, comebacks.Since = true, p.now
	}
	if provisional && p.seen.Contact != ServerAnswers {
		p.awaitComeback()
		return
	}
	// The disk hears first. After a crash it must not say that the cluster does not know.
	if !record.Told {
		p.decide().Told, comebacks.Since = true, p.now
	}
	storing := !p.stored() && p.failure(p.storeStep()) == nil && !p.seen.Withdrawn
	if comebacks.Withheld = comebacks.Withheld && storing && p.within(comebacks.Since, tellingPatience); comebacks.Withheld {
		p.wakeAt(comebacks.Since.Add(tellingPatience))
	}
}

func (p *planner) awaitComeback() {
	comebacks := p.Memory.Comebacks
	if p.seen.Contact != ServerAway || p.Stage != Cleared {
		return
	}
	if comebacks.Since.Sub(comebacks.At) >= steadyRun {
		comebacks.Count = 0
	}
	delay := retry.Delay(comebacks.Count+1, firstBackOff, p.seen.Node.MaxBackOff)
	if p.Memory.Record.Verdict.Kind() != podspec.ShutDown && p.within(comebacks.Since, delay) {
		p.wait(Wait{Cause: WaitComeback, Since: comebacks.Since, Until: comebacks.Since.Add(delay)})
		return
	}
	if refusal := p.seen.Readmission; refusal != (Holdup{}) {
		p.wait(Wait{Cause: WaitComeback, Since: comebacks.Since, Holdup: refusal})
	}
	p.wakeAt(p.now.Add(readmissionPeriod))
	p.Comeback = p.nextLife(comebacks.Count + 1)
}

// nextLife is the Memory of the pod as if it had merely lost its sandbox.
func (p *planner) nextLife(count int) *Memory {
	record, status := p.Memory.Record, p.Memory.Status
	record.Revision, record.Verdict, record.Outcome = record.Revision+1, nil, ""
	record.Containers = map[string]Marks{}
	maps.Copy(record.Containers, p.Memory.Record.Containers)
	status.Phase, status.Reason, status.Message = p.seen.Reported.Phase, "", ""
	status.InitContainerStatuses, status.ContainerStatuses = slices.Clone(status.InitContainerStatuses), slices.Clone(status.ContainerStatuses)
	for c := range p.each() {
		retire := p.isKeptUp() && p.decidesOutcome(c) && !p.isFinalInAPI(c)
		if marks := c.marks; retire {
			marks.Retired = markOf(c.last)
			record.Containers[c.Name] = marks
		}
		shown := findStatus(&status, c.Name)
		if runsAgain := retire || c.role != podspec.Ephemeral && !p.finished(c); runsAgain && shown.State.Terminated != nil {
			shown.State, shown.LastTerminationState = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{}}, shown.State
		}
	}
	after := p.Memory.EndWhy
	if after.Motive == HasFinished { // which is all that a stored outcome says
		after = because(AllFinished)
	}
	return &Memory{Record: record, Status: status, Comebacks: Comebacks{Count: count, Revision: record.Revision, At: p.now, After: after}}
}

// ComeBack begins the life that a plan has asked for, once the ledger has agreed and no step is under way.
func (o *Observed) ComeBack(life *Memory) {
	o.Memory = *life
	maps.DeleteFunc(o.Steps, func(key Key, _ *Progress) bool { return key.ID == "" && key.Kind != Store })
}

// comebackIsStored is false while the disk still says that the pod has ended. It must not run then: after a crash
// it would be reported as failed while it does.
func (p *planner) comebackIsStored() bool {
	var stored StoreArgs
	if done := p.progress(Key{Kind: Store}).Done; done != nil {
		stored = argsOf[StoreArgs](done.Step)
	}
	return stored.Revision >= p.Memory.Comebacks.Revision
}
