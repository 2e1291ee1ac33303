package plan

import (
	"time"

	"cleat/internal/pod/podspec"
)

// Kind is a kind of step. The values are shown to operators.
type Kind string

// The kinds of step, in the order in which a pod meets them.
const (
	Store           Kind = "Store"          // write the pod's Record to disk
	AssignHardware  Kind = "AssignHardware" // devices, claims, exclusive CPUs
	AcquireVolumes  Kind = "AcquireVolumes" // mount persistent volumes, get the API objects of the others
	SetCgroup       Kind = "SetCgroup"
	MountVolumes    Kind = "MountVolumes" // also refreshes their files
	RunSandbox      Kind = "RunSandbox"
	PullImage       Kind = "PullImage" // or find it on the node
	CreateContainer Kind = "CreateContainer"
	StartContainer  Kind = "StartContainer"
	PostStart       Kind = "PostStart"
	ProbeStartup    Kind = "ProbeStartup" // a probe step lasts until its probe changes its mind
	ProbeReadiness  Kind = "ProbeReadiness"
	ProbeLiveness   Kind = "ProbeLiveness"
	ResizeContainer Kind = "ResizeContainer"
	PreStop         Kind = "PreStop"
	StopContainer   Kind = "StopContainer"
	StopSandbox     Kind = "StopSandbox"
	ReleaseHardware Kind = "ReleaseHardware"
	UnmountVolumes  Kind = "UnmountVolumes"
	RemoveCgroup    Kind = "RemoveCgroup"
	RemoveContainer Kind = "RemoveContainer"
	RemoveSandbox   Kind = "RemoveSandbox"
	RemoveFiles     Kind = "RemoveFiles" // the pod's folder, logs and record
)

// IsProbe reports whether the step watches a container rather than changes anything.
func (k Kind) IsProbe() bool { return k == ProbeStartup || k == ProbeReadiness || k == ProbeLiveness }

// Interruptible reports whether a step is cancelled once the plan no longer asks for it.
// The others are short, and cutting them off would leave their outcome unknown.
func (k Kind) Interruptible() bool {
	switch k {
	case AssignHardware, AcquireVolumes, MountVolumes, PullImage, PostStart, PreStop, StopContainer:
		return true
	default:
		return k.IsProbe()
	}
}

// Key identifies a step. At most one step with a given key is under way.
type Key struct {
	Kind      Kind
	Container string // its name, if the step is about a container
	ID        string // the instance or sandbox, if it exists already
}

// Step is one thing to do. A step that is asked for again with other arguments replaces the one under way.
type Step struct {
	Key
	Why string

	Attempt   int32            // RunSandbox, PullImage, CreateContainer
	Image     string           // PullImage, CreateContainer: as the spec names it
	SandboxID string           // CreateContainer
	Streak    int32            // CreateContainer
	At        time.Time        // StopContainer: when to kill. A probe: when to begin.
	Kill      bool             // StopContainer: give no grace at all
	Revision  int              // Store, ResizeContainer: the record's. MountVolumes: that of what the files are made from.
	Passing   bool             // ProbeReadiness: the answer that holds until the step ends
	Envelope  podspec.Envelope // SetCgroup
}

// Same reports whether two steps ask for the same thing, whatever their reasons.
func (s Step) Same(other Step) bool {
	s.Why = other.Why
	return s == other
}

// Cause is a kind of wait. The values are shown to operators.
type Cause string

// What a pod can wait for, besides its steps.
const (
	WaitAdmission Cause = "Admission" // room that other pods are giving up
	WaitNetwork   Cause = "Network"   // the runtime's network plugin
	WaitRuntime   Cause = "Runtime"   // the runtime does not answer
	WaitRetry     Cause = "Retry"     // a step failed
	WaitBackOff   Cause = "BackOff"   // a container keeps exiting
	WaitInit      Cause = "Init"      // an init container or a sidecar's start
	WaitStartup   Cause = "Startup"   // a startup probe
	WaitReadiness Cause = "Readiness" // a readiness probe
	WaitGate      Cause = "Gate"      // a readiness gate
	WaitResize    Cause = "Resize"    // room for a resize
	WaitStopOrder Cause = "StopOrder" // a sidecar stops after the containers that need it
	WaitFinalizer Cause = "Finalizer" // nothing is left on the node, but the API object is held
)

// Wait is something that holds a pod back.
type Wait struct {
	Cause     Cause
	Step      Kind // for WaitRetry, the step that failed
	Container string
	Reason    string // as in pod status or events, such as ErrImagePull; may be empty
	Why       string
	Since     time.Time // zero if not known
	Until     time.Time // when cleat acts next; zero if that is not a matter of time
}
