package plan

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Observed is all that Next knows besides the pod and the time.
type Observed struct {
	Runtime Runtime
	// RuntimeKnown is set once Runtime has been read. RuntimeError is set while it cannot be read again.
	RuntimeKnown bool
	RuntimeError string
	// Logged is the highest attempt of each container that had a log when the agent met the pod.
	Logged map[string]int32

	// Withdrawn means that the pod's source no longer has it.
	Withdrawn bool
	// Reported is the status that the API server holds, if any.
	Reported *v1.PodStatus
	// ObjectChanges counts changes to the API objects that the pod uses, MetadataChanges those to its own
	// spec, labels, annotations and allocation.
	ObjectChanges, MetadataChanges int

	Grant Grant
	Node  NodeState
	// NeedsHardware means that the pod has devices, claims or CPUs to be assigned.
	NeedsHardware bool
	DeviceHealth  map[string][]v1.ResourceStatus

	// Steps tells what became of the steps of earlier plans.
	Steps  map[Key]*Progress
	Memory Memory
}

// NodeState holds the facts about the node that planning needs.
type NodeState struct {
	RuntimeName       string // the scheme of container IDs
	IPs               []string
	NetworkError      string // why pods cannot get a network, or empty
	DiskPressure      bool
	RecursiveReadOnly bool
	MaxBackOff        time.Duration // between restarts of a container
}

// Grant is the ledger's answer for a pod.
type Grant struct {
	// Allocation is nil until the pod is admitted. Waiting then says why.
	Allocation *Allocation
	Waiting    string
	// Queued means that an older static pod still has the name, and with it the mirror.
	Queued bool
	// Verdict rejects or ends the pod.
	Verdict *podspec.Verdict
	// ResizeReason is Deferred or Infeasible while the spec asks for other resources than Allocation gives.
	ResizeReason, ResizeMessage string
}

// Progress is what became of the steps with one key.
type Progress struct {
	Running *Attempt
	Done    *Success // the latest success
	Failed  *Failure // the latest failure, if no success followed
}

// Attempt is a step that was begun.
type Attempt struct {
	Step
	Began time.Time
}

// Success is a step that did its work.
type Success struct {
	Step
	At        time.Time
	Answer    bool      // a probe's
	RefreshAt time.Time // MountVolumes: when to repeat it
}

// Failure is a step that did not.
type Failure struct {
	Step
	podspec.Problem
	Count     int // in a row
	First, At time.Time
	// Spread, from 0 up to 1, sets the retry apart from those of other pods.
	Spread float64
	// ObjectChanges is what Observed had when the step began.
	ObjectChanges int
}

// Memory is what one plan tells the next.
type Memory struct {
	// Record outlives the agent. The rest does not need to.
	Record Record
	// Status starts out as the API server's, so that a restart of the agent changes nothing in it.
	Status v1.PodStatus
	// EndWhy is why the pod is ending, once it is.
	EndWhy string
	// EndBy is when an ending pod's containers are killed. EndGrace is the grace period that set it.
	EndBy    time.Time
	EndGrace time.Duration
	// StopBy is the same for instances that are stopped while the pod goes on, by ID.
	StopBy map[string]time.Time
}

func (p *planner) progress(key Key) Progress {
	if progress := p.seen.Steps[key]; progress != nil {
		return *progress
	}
	return Progress{}
}

func (p *planner) done(kind Kind) bool { return p.progress(Key{Kind: kind}).Done != nil }

// underWay reports whether any step of these kinds is running.
func (p *planner) underWay(kinds ...Kind) bool {
	for key, progress := range p.seen.Steps {
		for _, kind := range kinds {
			if key.Kind == kind && progress.Running != nil {
				return true
			}
		}
	}
	return false
}
