package podspec

import "strings"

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
