package probe

import (
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Outcome is what one attempt says about the container.
type Outcome uint8

// The outcomes.
const (
	Passed      Outcome = iota
	Warned              // passed, with something that the pod's author should know
	Failed              // the container is at fault
	Impossible          // the probe could not be run as written, so it says nothing
	RuntimeAway         // the runtime is down or hung, so it says nothing
)

// Result is one attempt.
type Result struct {
	Outcome   Outcome
	Complaint podspec.Complaint
	Early     bool // it was made ahead of the probe's period, so its failure is no news
}

// said is a result that quotes nothing of the pod's.
func said(outcome Outcome, words string) Result {
	return Result{Outcome: outcome, Complaint: podspec.Complaint{Words: words}}
}

// Event is the warning for the attempt, in the words that tools match on. The reason is empty if there is none: that
// the runtime is away is for the node's condition to say, rather than every pod's events.
func (r Result) Event(kind plan.Kind) (reason, message string) {
	if r.Early {
		return "", ""
	}
	switch r.Outcome {
	case Warned:
		return "ProbeWarning", nameOf(kind) + " probe warning: " + r.Complaint.String()
	case Failed:
		return "Unhealthy", nameOf(kind) + " probe failed: " + r.Complaint.String()
	case Impossible:
		return "Unhealthy", nameOf(kind) + " probe errored and resulted in unknown state: " + r.Complaint.String()
	default:
		return "", ""
	}
}

// Failure is why the attempt did not pass, or zero if it did.
func (r Result) Failure() podspec.Complaint {
	switch r.Outcome {
	case Failed:
		return r.Complaint
	case Impossible:
		return r.Complaint.After("the probe cannot be run")
	case RuntimeAway:
		return r.Complaint.After("the container runtime does not answer")
	default:
		return podspec.Complaint{}
	}
}
