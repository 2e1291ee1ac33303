package plan

import "cleat/internal/pod/podspec"

// Grant is the ledger's answer for a pod.
type Grant struct {
	// Allocation is nil until the pod is admitted. Waiting then says why.
	Allocation *Allocation
	Waiting    string
	// Queued means that an older static pod still has the name, and with it the mirror.
	Queued bool
	// Verdict rejects or ends the pod.
	Verdict *podspec.Verdict
	// ResizeReason is Deferred or Infeasible while the spec asks for other resources than Allocation gives.
	ResizeReason, ResizeMessage string
}
