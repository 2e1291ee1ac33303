package plan

import (
	"fmt"
	"time"

	"cleat/internal/pod/podspec"
)

// Cause is a kind of wait. The values are shown to operators.
type Cause string

// What a pod can wait for, besides its steps.
const (
	WaitAdmission Cause = "Admission" // room that other pods are giving up
	WaitVolume    Cause = "Volume"    // the attachment or staging of a volume that pods share
	WaitNetwork   Cause = "Network"   // the runtime's network plugin
	WaitTurn      Cause = "Turn"      // other pods' sandboxes are being made
	WaitRuntime   Cause = "Runtime"   // the runtime does not answer
	WaitRetry     Cause = "Retry"     // a step failed
	WaitBackOff   Cause = "BackOff"   // a container keeps exiting
	WaitInit      Cause = "Init"      // an init container or a sidecar's start
	WaitStartup   Cause = "Startup"   // a startup probe
	WaitReadiness Cause = "Readiness" // a readiness probe
	WaitGate      Cause = "Gate"      // a readiness gate
	WaitResize    Cause = "Resize"    // room for a resize
	WaitStopOrder Cause = "StopOrder" // a sidecar stops after the containers that need it
	WaitComeback  Cause = "Comeback"  // it has ended offline, and is to run again
	WaitFinalizer Cause = "Finalizer" // nothing is left on the node, but the API object is held
)

// Wait is something that holds a pod back.
type Wait struct {
	Cause     Cause
	Step      Kind // for WaitRetry, the step that failed
	Container string
	Role      podspec.Role // for WaitInit
	Holdup    Holdup       // for WaitAdmission, WaitResize and WaitComeback
	Volume    string
	// Problem is what is wrong, where the cause does not say it all. Its Reason is the one in pod status or events.
	Problem podspec.Problem
	Since   time.Time // zero if not known
	Until   time.Time // when cleat acts next; zero if that is not a matter of time
}

// IsRoutine reports whether the wait is part of a start that is going well.
func (w Wait) IsRoutine() bool {
	return w.Cause == WaitTurn || w.Cause == WaitVolume && w.Problem.Reason == ""
}

// Message puts the wait into a sentence.
func (w Wait) Message() string {
	switch w.Cause {
	case WaitAdmission, WaitResize:
		return w.Holdup.String()
	case WaitComeback:
		if w.Holdup == (Holdup{}) {
			return "the API server is out of reach, so the node will run the pod again"
		}
		return w.Holdup.String()
	case WaitNetwork:
		return "network is not ready: " + w.Problem.Message
	case WaitTurn:
		return "sandboxes are made in turns, and other pods came first"
	case WaitRuntime:
		return "the container runtime does not answer: " + w.Problem.Message
	case WaitVolume:
		if w.IsRoutine() {
			return fmt.Sprintf("volume %q: %s", w.Volume, w.Problem.Message)
		}
		return MountFailure(w.Volume, w.Problem.Message)
	case WaitInit:
		if w.Role == podspec.Sidecar {
			return fmt.Sprintf("sidecar %s has to finish starting before the next container starts", w.Container)
		}
		return fmt.Sprintf("init container %s has to exit before the next container starts", w.Container)
	case WaitStartup:
		return fmt.Sprintf("container %s has not passed its startup probe", w.Container)
	case WaitReadiness:
		return fmt.Sprintf("container %s does not pass its readiness probe", w.Container)
	case WaitStopOrder:
		return fmt.Sprintf("sidecar %s stops after the containers that started later", w.Container)
	default:
		return w.Problem.Message
	}
}

// MountFailure begins as upstream's message does, because runbooks and alerts match on it.
func MountFailure(volume, message string) string {
	return fmt.Sprintf("MountVolume.SetUp failed for volume %q : %s", volume, message)
}

func (p *planner) wait(wait Wait) {
	p.Waits = append(p.Waits, wait)
	p.wakeAt(wait.Until)
}
