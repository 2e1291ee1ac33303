package plan

import "fmt"

// Why is the reason for a step. Events, the log and explanations turn it into a sentence with String.
type Why struct {
	Motive Motive
	// Subject is what the motive is about: an image, an init container, the reason of an exit, a verdict's message.
	Subject  string
	ExitCode int32
	// Stops names the container that is stopped for this reason, if any. Again means that it will be restarted.
	Stops string
	Again bool
}

// Motive is a kind of reason. The zero value is none. Recordings hold the values.
type Motive string

// Why something is set up.
const (
	MustBeStored        Motive = "MustBeStored"
	NeedsHardware       Motive = "NeedsHardware"
	NeedsCgroup         Motive = "NeedsCgroup"
	NeedsVolumeSource   Motive = "NeedsVolumeSource"
	NeedsVolume         Motive = "NeedsVolume"
	VolumeSourceChanged Motive = "VolumeSourceChanged"
	VolumeRenewalDue    Motive = "VolumeRenewalDue"
	VolumeVanished      Motive = "VolumeVanished"
	NeedsSandbox        Motive = "NeedsSandbox"
	NeedsNewSandbox     Motive = "NeedsNewSandbox"
	NeedsImage          Motive = "NeedsImage"
	NeedsImageLater     Motive = "NeedsImageLater"
	PullBacksOff        Motive = "PullBacksOff"
	RegistryAway        Motive = "RegistryAway"
	HasPostStart        Motive = "HasPostStart"
	HasStartupProbe     Motive = "HasStartupProbe"
	HasReadinessProbe   Motive = "HasReadinessProbe"
	HasLivenessProbe    Motive = "HasLivenessProbe"
	PodResized          Motive = "PodResized"
	ContainerResized    Motive = "ContainerResized"
	CPUsChanged         Motive = "CPUsChanged"

	// Why a container is started.
	FirstRun    Motive = "FirstRun"
	RestartRule Motive = "RestartRule"
	NewSandbox  Motive = "NewSandbox"
	WasReplaced Motive = "WasReplaced"
	HasExited   Motive = "HasExited"

	// Why a container is stopped while its pod goes on.
	StateUnknown        Motive = "StateUnknown"
	PostStartFailed     Motive = "PostStartFailed"
	StartupProbeFailed  Motive = "StartupProbeFailed"
	LivenessProbeFailed Motive = "LivenessProbeFailed"
	DefinitionChanged   Motive = "DefinitionChanged"
	ResizeNeedsRestart  Motive = "ResizeNeedsRestart"
	RestartAsked        Motive = "RestartAsked"
	WasBeingStopped     Motive = "WasBeingStopped"
	NotCurrent          Motive = "NotCurrent"
	SandboxLost         Motive = "SandboxLost"

	// Why a pod ends.
	HasVerdict        Motive = "HasVerdict"
	Deleted           Motive = "Deleted"
	ManifestWithdrawn Motive = "ManifestWithdrawn"
	Unbound           Motive = "Unbound"
	HasFinished       Motive = "HasFinished"
	InitFailed        Motive = "InitFailed"
	AllFinished       Motive = "AllFinished"
	OnlySandboxLost   Motive = "OnlySandboxLost"
	LastFailedProbe   Motive = "LastFailedProbe"

	// Why something is removed.
	NeverStarted  Motive = "NeverStarted"
	NotInSpec     Motive = "NotInSpec"
	InstanceSpent Motive = "InstanceSpent"
	SandboxSpent  Motive = "SandboxSpent"
	PodGone       Motive = "PodGone"
	PodEvicted    Motive = "PodEvicted"
	DiskIsShort   Motive = "DiskIsShort"
)

var motiveWords = map[Motive]string{
	MustBeStored:        "a decision must survive a crash",
	CPUsChanged:         "the CPUs that the container may use have changed",
	NeedsHardware:       "the pod asks for devices, claims or its own CPUs",
	NeedsCgroup:         "the pod needs its own cgroup",
	NeedsVolumeSource:   "volumes come before the sandbox",
	NeedsVolume:         "containers need their volumes",
	VolumeSourceChanged: "the source of a volume has changed",
	VolumeRenewalDue:    "a volume is due for renewal",
	VolumeVanished:      "a volume is no longer whole",
	NeedsSandbox:        "the pod has no sandbox yet",
	NeedsNewSandbox:     "the pod's sandbox was lost, and containers are still to run",
	PullBacksOff:        "the image may have come onto the node by another way",
	RegistryAway:        "the registry is out of reach, and the container has run before",
	RestartAsked:        "was picked by cleat restart",
	HasPostStart:        "the container has a postStart hook",
	HasStartupProbe:     "the container has a startup probe",
	HasReadinessProbe:   "the container has a readiness probe",
	HasLivenessProbe:    "the container has a liveness probe",
	PodResized:          "the pod was resized",
	ContainerResized:    "the container was resized",
	FirstRun:            "the container has not run yet",
	RestartRule:         "a restart rule restarts all containers",
	NewSandbox:          "the pod has a new sandbox",
	WasReplaced:         "the container was stopped in order to be restarted",
	StateUnknown:        "is in an unknown state",
	PostStartFailed:     "failed its postStart hook",
	StartupProbeFailed:  "failed startup probe",
	LivenessProbeFailed: "failed liveness probe",
	DefinitionChanged:   "definition changed",
	ResizeNeedsRestart:  "resize requires restart",
	WasBeingStopped:     "was being stopped",
	NotCurrent:          "it is not the pod's current instance",
	SandboxLost:         "the pod's sandbox was lost",
	Deleted:             "the pod was deleted",
	ManifestWithdrawn:   "the pod's manifest was changed or removed",
	Unbound:             "the pod is no longer bound to this node",
	HasFinished:         "the pod has finished",
	AllFinished:         "all of the pod's containers have finished",
	OnlySandboxLost:     "the pod's sandbox was lost, and its restart policy is Never",
	LastFailedProbe:     "the pod's last container has failed a probe, and will not be restarted",
	NeverStarted:        "the instance was never started, and will not be",
	NotInSpec:           "the pod has no such container",
	InstanceSpent:       "newer instances have taken its place",
	SandboxSpent:        "a newer sandbox has taken its place",
	PodGone:             "the pod is gone",
	PodEvicted:          "the pod was evicted",
	DiskIsShort:         "the pod has finished, and the node is short of disk space",
}

// LiesInContainer reports whether the motive for a stop is the container's own, and not its pod's or its sandbox's.
func (m Motive) LiesInContainer() bool {
	switch m {
	case StateUnknown, PostStartFailed, StartupProbeFailed, LivenessProbeFailed, DefinitionChanged, ResizeNeedsRestart, RestartAsked, WasBeingStopped:
		return true
	default:
		return false
	}
}

// IsZero reports whether there is no reason.
func (w Why) IsZero() bool { return w.Motive == "" }

func (w Why) String() string {
	switch {
	case w.Stops == "":
		return w.clause()
	case !w.Motive.LiesInContainer():
		return fmt.Sprintf("Stopping container %s: %s", w.Stops, w.clause())
	case w.Again:
		return fmt.Sprintf("Container %s %s, will be restarted", w.Stops, w.clause())
	}
	return fmt.Sprintf("Container %s %s", w.Stops, w.clause())
}

func (w Why) clause() string {
	switch w.Motive {
	case NeedsImage:
		return "the container needs image " + w.Subject
	case NeedsImageLater:
		return "the container will need image " + w.Subject
	case HasExited:
		return fmt.Sprintf("the container exited with code %d (%s), and is to be restarted", w.ExitCode, w.Subject)
	case InitFailed:
		return fmt.Sprintf("init container %s failed, and its restart policy is Never", w.Subject)
	case HasVerdict:
		return w.Subject
	default:
		return motiveWords[w.Motive]
	}
}

func because(motive Motive) Why { return Why{Motive: motive} }
