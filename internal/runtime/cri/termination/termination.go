// Package termination reads the reason that a runtime gives for the end of a container. It is pure, and apart from
// cri, because pod status keeps that reason after the runtime has forgotten the container.
package termination

// Kind is how a container came to its end.
type Kind uint8

// The ways to end.
const (
	Exited       Kind = iota // its exit code says the rest
	OutOfMemory              // whatever the exit code, which is 0 if the kernel killed only a child
	NeverStarted             // the runtime could not start its process, and made up an exit code
	Interrupted              // the runtime found it gone, as after a reboot, and made up an exit code
	Lost                     // the runtime has no record of it
)

// What pod status shows for a container that is Lost, and for one that NeverStarted.
const (
	ReasonLost         = "ContainerStatusUnknown"
	ReasonNeverStarted = "StartError"
)

// KindOf takes the reason and the exit code as the runtime, or pod status, has them.
func KindOf(reason string, exitCode int32) Kind {
	switch reason {
	case "OOMKilled":
		return OutOfMemory
	case ReasonNeverStarted:
		return NeverStarted
	case ReasonLost:
		return Lost
	case "Unknown":
		if exitCode == 255 {
			return Interrupted
		}
	}
	return Exited
}

// WasKilled reports whether an instance ran out of memory, or got SIGKILL.
func WasKilled(reason string, exitCode int32) bool {
	kind := KindOf(reason, exitCode)
	return kind == OutOfMemory || kind == Exited && exitCode == 128+9
}
