package podspec

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// Problem is an error with the reason that clients match on, such as ErrImagePull.
// Its message reaches pod status, events and logs, so it never holds a Secret's value.
type Problem struct {
	Reason  string
	Message string
	// Final means that trying again cannot help: the pod is rejected, unless it already runs.
	Final bool
}

func (p *Problem) Error() string { return p.Message }

// Problemf makes a Problem that is worth trying again.
func Problemf(reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Verdict is the node's decision to end a pod, or never to start it.
type Verdict struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
	// Grace, in seconds, shortens the pod's own grace period.
	Grace *int64 `json:"grace,omitempty"`
	// Disruption adds the DisruptionTarget condition: the pod was not at fault.
	Disruption bool `json:"disruption,omitempty"`
}

// The reasons of verdicts other than rejections.
const (
	ReasonEvicted    = "Evicted"
	ReasonPreempting = "Preempting"
	ReasonShutdown   = "Terminated"
	ReasonDeadline   = "DeadlineExceeded"
)

const rejectionPrefix = "Pod was rejected: "

// Rejection is the verdict on a pod that was not admitted.
func Rejection(reason, why string) *Verdict {
	return &Verdict{Reason: reason, Message: rejectionPrefix + why}
}

// WhyRejected undoes Rejection. The verdict may be nil.
func (v *Verdict) WhyRejected() (why string, rejected bool) {
	if v == nil {
		return "", false
	}
	return strings.CutPrefix(v.Message, rejectionPrefix)
}

// Recorder takes events. It never blocks. The type is v1.EventTypeNormal or v1.EventTypeWarning.
type Recorder interface {
	// Pod records an event about a pod or, if container is not empty, about one of its containers.
	Pod(pod *v1.Pod, container, eventType, reason, message string)
	Node(eventType, reason, message string)
}
