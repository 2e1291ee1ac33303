package plan

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/runtime/cri/termination"
)

// Observed is all that Next knows besides the pod and the time.
type Observed struct {
	Runtime Runtime
	// RuntimeKnown is set once Runtime has been read. RuntimeError is set while it cannot be read again.
	RuntimeKnown bool
	RuntimeError string
	// Logged is the highest attempt of each container that had a log when the agent met the pod.
	Logged map[string]int32
	Found  Found
	// Discarded has, by container, the latest instance that the runtime removed because it could not start it.
	Discarded map[string]Instance

	// Withdrawn means that the pod's source no longer has it.
	Withdrawn bool
	// Reported is the status that the API server holds, if any.
	Reported *v1.PodStatus
	Contact  Contact
	Changes  Changes
	// Restarts has, by container, the attempt plus one of the instance that somebody on the node wants restarted.
	Restarts map[string]int32

	Grant Grant
	// Readmission is why the ledger last turned down a Plan.Comeback.
	Readmission Holdup
	// HasTurn means that the pod may make its sandbox now. See Plan.NeedsTurn.
	HasTurn bool
	// Staging tells how far the attachment and staging of the pod's volumes are, by name. Most volumes need neither.
	Staging map[string]VolumeState
	Node    NodeState
	// NeedsHardware means that the pod has devices, claims or CPUs to be assigned.
	NeedsHardware bool
	Hardware      Hardware

	// Steps tells what became of the steps of earlier plans.
	Steps  map[Key]*Progress
	Memory Memory
}

// Frozen returns a copy that no later change to o reaches.
func (o *Observed) Frozen() Observed {
	frozen := *o
	frozen.Discarded, frozen.Restarts, frozen.Changes.Latest = maps.Clone(o.Discarded), maps.Clone(o.Restarts), maps.Clone(o.Changes.Latest)
	frozen.Steps = make(map[Key]*Progress, len(o.Steps))
	copies := make([]Progress, 0, len(o.Steps))
	for key, progress := range o.Steps {
		copies = append(copies, *progress)
		frozen.Steps[key] = &copies[len(copies)-1]
	}
	return frozen
}

// NoteFailedStart keeps the outcome of a start that failed, if the runtime has not: CRI-O removes such an instance.
func (o *Observed) NoteFailedStart(instance Instance, failure *Failure) {
	shown := findStatus(&o.Memory.Status, instance.Name)
	wasSeenToRun := bareID(shown.ContainerID) == instance.ID || shown.RestartCount > instance.Attempt // and only the answer was lost
	if o.Runtime.Instance(instance.ID) != nil || wasSeenToRun {
		return
	}
	instance.State, instance.FinishedAt = Exited, failure.At
	instance.ExitCode, instance.Reason, instance.Message = exitCodeNeverStarted, termination.ReasonNeverStarted, failure.Message
	if failure.Count > 1 { // an earlier call may have started it after all
		lost := lostInstance(instance.Name, instance.Attempt)
		instance.ExitCode, instance.Reason, instance.Message = lost.ExitCode, lost.Reason, lost.Message
	}
	if o.Discarded == nil {
		o.Discarded = map[string]Instance{}
	}
	o.Discarded[instance.Name] = instance
}

// Found is what the runtime held of a pod when the agent met it, by ID.
type Found struct {
	DeadSandboxes []string // as after a reboot
	Instances     []string
}

// NodeState holds the facts about the node that planning needs.
type NodeState struct {
	RuntimeName       string // the scheme of container IDs
	IPs               []string
	NetworkError      string // why pods cannot get a network, or empty
	DiskIsShort       bool   // the evictor is making room, and what can be spared has to go
	RecursiveReadOnly bool
	MaxBackOff        time.Duration // between restarts of a container
	OfflineRecovery   bool
}

// Memory is what one plan tells the next.
type Memory struct {
	// Record outlives the agent. The rest does not need to.
	Record Record
	// Status starts out as the API server's, so that a restart of the agent changes nothing in it.
	Status v1.PodStatus
	// EndWhy is why the pod is ending, once it is.
	EndWhy Why
	// EndBy is when an ending pod's containers are killed. EndGrace is the grace period that set it.
	EndBy    time.Time
	EndGrace time.Duration
	// StopBy is the same for instances that are stopped while the pod goes on, by ID.
	StopBy map[string]time.Time
	// PutOff has the later deadlines of instances whose preStop hook has had to wait for the runtime.
	PutOff map[string]time.Time
	// Unsignalled has the instances whose signal was due while the runtime was away.
	Unsignalled []string
	// Overrunning has the preStop hooks that go on although their containers are being signalled.
	Overrunning []Key
	// ReplacedAt is when a container's instance was marked Replaced, by its name, until it is seen to have exited.
	ReplacedAt map[string]time.Time
	Comebacks  Comebacks
}
