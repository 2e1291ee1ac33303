package podspec

import (
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
)

// Verdict is the node's decision to end a pod, or never to start it. Reason and Message are as pod status shows them.
type Verdict struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
	// Grace, in seconds, shortens the pod's own grace period.
	Grace *int64 `json:"grace,omitempty"`
	// Disruption adds the DisruptionTarget condition: the pod was not at fault.
	Disruption bool `json:"disruption,omitempty"`
	// Annotations go on the event that announces it, for tools that read the figures.
	Annotations map[string]string `json:"-"`
	// Rejection is set if the pod was never let in.
	Rejection *Rejection `json:"rejection,omitempty"`
}

// The reasons of verdicts that end a pod. A pod that is rejected for pressure has ReasonEvicted too.
const (
	ReasonEvicted    = "Evicted"
	ReasonPreempting = "Preempting"
	ReasonShutdown   = "Terminated"
	ReasonDeadline   = "DeadlineExceeded"
)

// ReasonHardware is that of a pod which is rejected for want of particular devices, CPUs or memory nodes.
const ReasonHardware = "UnexpectedAdmissionError"

// VerdictKind is what sort of decision a Verdict is.
type VerdictKind uint8

// The kinds of Verdict.
const (
	NoVerdict VerdictKind = iota
	Rejected
	EvictedForNode  // to relieve pressure
	EvictedForLimit // it exceeded its own storage limit
	Preempted
	ShutDown
	PastDeadline
)

// Kind may be called on nil.
func (v *Verdict) Kind() VerdictKind {
	if v == nil {
		return NoVerdict
	}
	if v.Rejection != nil {
		return Rejected
	}
	switch v.Reason {
	case ReasonEvicted:
		if v.Disruption {
			return EvictedForNode
		}
		return EvictedForLimit
	case ReasonPreempting:
		return Preempted
	case ReasonShutdown:
		return ShutDown
	case ReasonDeadline:
		return PastDeadline
	}
	return Rejected
}

// UnmarshalJSON gives every stored rejection its Rejection, which the format does not require.
func (v *Verdict) UnmarshalJSON(data []byte) error {
	type stored Verdict
	if err := json.Unmarshal(data, (*stored)(v)); err != nil {
		return err
	}
	// An eviction for a limit always sets the grace period.
	rejectedForPressure := v.Kind() == EvictedForLimit && v.Grace == nil
	if v.Rejection == nil && (v.Kind() == Rejected || rejectedForPressure) {
		v.Rejection = &Rejection{Reason: v.Reason, Detail: v.Message}
	}
	return nil
}

// Rejection is why the node cannot take a pod, or give it the resources that it asks for. It is comparable.
type Rejection struct {
	// Reason is what clients match on, such as OutOfcpu.
	Reason string `json:"reason"`
	// Shortage is set if there is too little of something. Otherwise Detail says what is wrong.
	Shortage Shortage `json:"shortage,omitzero"`
	Detail   string   `json:"detail,omitempty"`
	// Field is the part of the pod's spec that the node does not support, if that is why.
	Field string `json:"field,omitempty"`
	// Obstacle is what makes a resize infeasible, as the metrics name it.
	Obstacle string `json:"-"`
}

func (r Rejection) String() string {
	if r.Shortage.Resource != "" {
		return r.Shortage.String()
	}
	return r.Detail
}

// Label is the reason as metrics have it. Anyone can name a resource, so those that are not built in share one.
func (r Rejection) Label() string {
	switch r.Shortage.Resource {
	case "", v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage, v1.ResourcePods:
		return r.Reason
	default:
		return "OutOfExtendedResources"
	}
}

// Verdict makes the rejection final.
func (r Rejection) Verdict() *Verdict {
	return &Verdict{Reason: r.Reason, Message: "Pod was rejected: " + r.String(), Rejection: &r}
}

// Shortage is a request that does not fit. Its figures are millicores for CPU, and whole units for the rest.
type Shortage struct {
	Resource  v1.ResourceName `json:"resource"`
	Requested int64           `json:"requested"`
	Used      int64           `json:"used"` // by other pods
	Capacity  int64           `json:"capacity"`
}

// String uses the words that other programs match on.
func (s Shortage) String() string {
	return fmt.Sprintf("Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d", s.Resource, s.Requested, s.Used, s.Capacity)
}
