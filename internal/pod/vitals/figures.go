package vitals

import "time"

// Occasion is why figures were taken. Recordings hold the values.
type Occasion string

// The occasions.
const (
	Killed      Occasion = "Killed" // by the kernel, or at least not by cleat
	FailedProbe Occasion = "FailedProbe"
	Verdict     Occasion = "Verdict" // the node ends the pod
	LostProcess Occasion = "LostProcess"
	Throttled   Occasion = "Throttled"
)

// Figures is how a container and its node stood when something went wrong. Memory is in bytes, and zero if unknown.
type Figures struct {
	At       time.Time
	Occasion Occasion
	// Container and Instance are empty if the occasion is the whole pod's.
	Container, Instance string
	// OfPod means that the memory is the pod's. A container's cgroup goes with its last process.
	OfPod                           bool
	Memory, MemoryPeak, MemoryLimit int64
	Throttling                      Throttling

	NodeAvailable int64
	Load          float64 // over the last minute
	CPUs          int64
}
