package plan

// Kind is a kind of step. The values are shown to operators.
type Kind string

// The kinds of step, in the order in which a pod meets them.
const (
	Store           Kind = "Store"          // write the pod's Record to disk
	AssignHardware  Kind = "AssignHardware" // devices, claims, exclusive CPUs
	AcquireVolumes  Kind = "AcquireVolumes" // get one volume's API objects, or its claim
	SetCgroup       Kind = "SetCgroup"
	MountVolumes    Kind = "MountVolumes" // set one volume up, or refresh it
	RunSandbox      Kind = "RunSandbox"
	PullImage       Kind = "PullImage"  // or find it on the node
	PullAhead       Kind = "PullAhead"  // for a container whose turn is yet to come; it never fails
	FindImage       Kind = "FindImage"  // look whether it has come by another way, while a pull backs off
	ReuseImage      Kind = "ReuseImage" // take the one that the container ran last, while the registry is away
	CreateContainer Kind = "CreateContainer"
	StartContainer  Kind = "StartContainer"
	PostStart       Kind = "PostStart"
	ProbeStartup    Kind = "ProbeStartup" // a probe step lasts until its probe changes its mind
	ProbeReadiness  Kind = "ProbeReadiness"
	ProbeLiveness   Kind = "ProbeLiveness"
	ResizeContainer Kind = "ResizeContainer"
	SetCPUs         Kind = "SetCPUs" // move a running instance, under the static CPU policy
	PreStop         Kind = "PreStop"
	StopContainer   Kind = "StopContainer"
	StopSandbox     Kind = "StopSandbox"
	ReleaseHardware Kind = "ReleaseHardware"
	ListVolumes     Kind = "ListVolumes"    // read which volumes the disk shows
	UnmountVolumes  Kind = "UnmountVolumes" // take one of those down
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
	case AssignHardware, AcquireVolumes, MountVolumes, PullImage, PullAhead, FindImage, ReuseImage, PostStart, PreStop, StopContainer:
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
	Volume    string // its name, if the step is about a volume
}

// Step is one thing to do.
type Step struct {
	Key
	Why  Why
	Args Args // nil for a kind whose key says it all
}

// Same reports whether two steps are attempts at the same thing. A step shares the back-off of an earlier one that is
// the same, and replaces one under way that is not.
func (s Step) Same(other Step) bool {
	return s.Key == other.Key && (s.Args == nil || s.Args.sameAs(other.Args))
}
