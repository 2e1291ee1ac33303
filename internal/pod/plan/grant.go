package plan

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Grant is the ledger's answer for a pod. It is comparable, so that the ledger can tell when it has news.
type Grant struct {
	// Allocation is nil until the pod is admitted.
	Allocation *Allocation
	// Holdup is why the pod has no allocation yet, or another than its spec asks for.
	Holdup Holdup
	// Verdict rejects or ends the pod.
	Verdict *podspec.Verdict
}

// Holdup is what keeps the ledger from giving a pod what it asks for. The zero value is nothing.
type Holdup struct {
	Kind HoldupKind
	// Rejection is the answer that the pod would get if it could not wait.
	Rejection podspec.Rejection
}

// HoldupKind says what a Holdup waits for.
type HoldupKind uint8

// The kinds of Holdup.
const (
	BehindOlderSelf   HoldupKind = iota + 1 // an older static pod still has the name, and with it the mirror
	BehindLeavingPods                       // it fits once they have stopped
	NodeUnfit                               // it is static and has no other node, or the Node is being read afresh
	ResizeDeferred                          // other pods have the room
	ResizeInfeasible
)

// ResizeReason is the reason of the PodResizePending condition, or empty if that does not hold.
func (h Holdup) ResizeReason() string {
	switch h.Kind {
	case ResizeDeferred:
		return v1.PodReasonDeferred
	case ResizeInfeasible:
		return v1.PodReasonInfeasible
	default:
		return ""
	}
}

func (h Holdup) String() string {
	switch h.Kind {
	case BehindOlderSelf:
		return "an older static pod of the same name has to stop first"
	case BehindLeavingPods:
		return "pods that are stopping still hold what it needs: " + h.Rejection.String()
	case NodeUnfit:
		return fmt.Sprintf("the node cannot take the pod (%s): %s", h.Rejection.Reason, h.Rejection)
	default:
		return h.Rejection.String()
	}
}
