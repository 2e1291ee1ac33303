package inventory

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/hardware/placement"
)

// A pod has one request at a time: to be assigned, or to be released. Assign or Release opens it and returns the
// first Call, Next takes each Answer and returns the next, and Close ends it, at any point. A request is over when
// there is no Call. It never tries anything twice: its failure goes to the planner, which owns the back-off.

// Call is what has to happen outside before a request can go on.
type Call interface{ isCall() }

// The kinds of Call.
type (
	// Prefer is a device plugin's GetPreferredAllocation.
	Prefer struct {
		Plugin Connection
		placement.Question
	}
	// Allocate is a device plugin's Allocate, for one container.
	Allocate struct {
		Plugin    Connection
		Resource  v1.ResourceName
		Container string
		IDs       []string
	}
	// FetchClaim gets a ResourceClaim from the API server.
	FetchClaim struct{ Namespace, Name string }
	// Prepare is a DRA driver's NodePrepareResources, for one claim.
	Prepare struct{ ClaimCall }
	// Unprepare is its NodeUnprepareResources.
	Unprepare struct{ ClaimCall }
	// Wait is for something that is under way for the inventory itself. Call Next, with no answer, once it IsOver.
	Wait struct {
		revision int             // of the checkpoint, to be written
		resource v1.ResourceName // whose plugin another pod is asking for its preference
		claim    types.UID       // about which another pod is calling drivers
	}
)

// ClaimCall is a call to a driver.
type ClaimCall struct {
	Driver   string
	Instance Connection
	Claim    Claim
}

func (Prefer) isCall()     {}
func (Allocate) isCall()   {}
func (FetchClaim) isCall() {}
func (Prepare) isCall()    {}
func (Unprepare) isCall()  {}
func (Wait) isCall()       {}

// Answer is what came of a Call.
type Answer struct {
	Err error

	Preferred  []string                   // to Prefer
	Allocation []byte                     // to Allocate: the ContainerAllocateResponse, encoded
	Claim      *resourceapi.ResourceClaim // to FetchClaim
	Devices    []ClaimDevice              // to Prepare
}

// RefusedError is an error that a device plugin itself gave, as against one in reaching it.
type RefusedError struct{ Err error }

func (e RefusedError) Error() string { return e.Err.Error() }

// Assignment asks for all that a pod lacks.
type Assignment struct {
	Pod *v1.Pod
	// InUse means that the pod has a sandbox or a container that is alive, so that what it has cannot be changed.
	InUse bool
	Node  Node
}

// stage is a part of a request. It is called until it returns neither a call nor an error.
type stage func(*Inventory, *request) (Call, error)

type request struct {
	Assignment
	uid    types.UID
	stages []stage // those that are left
	call   Call    // the one that is out

	demands     []placement.Demand
	preferences []placement.Preference
	allocations Pod // the plugins' answers so far

	references []reference          // those that are left
	claimUIDs  map[string]types.UID // by alias
	claim      claimWork
	held       []types.UID // the claims that are left to unprepare
	failures   []error     // of those that were tried

	revision int // of the checkpoint that has the outcome
}

// Assign opens a request that gives a pod what it lacks. A final problem means that this node cannot serve the pod.
func (inv *Inventory) Assign(assignment Assignment) (Call, error) {
	uid := assignment.Pod.UID
	if inv.holders[uid].inherited {
		inv.callQueue()
	}
	h := inv.holders[uid]
	h.inherited = false
	inv.holders[uid] = h

	r := request{Assignment: assignment, uid: uid, demands: inv.machine.Demands(assignment.Pod)}
	r.stages = []stage{(*Inventory).review, (*Inventory).place, (*Inventory).allocate, (*Inventory).listClaims, (*Inventory).prepareClaims, (*Inventory).recordAssignment}
	if assignment.InUse && !h.reviewed {
		r.stages = []stage{(*Inventory).adopt, (*Inventory).listClaims, (*Inventory).prepareClaims}
	}
	return inv.proceed(r)
}

// Release opens a request that frees all that a pod holds. It fails until the drivers have unprepared its claims.
func (inv *Inventory) Release(uid types.UID) (Call, error) {
	if !inv.knows(uid) {
		return nil, nil
	}
	inv.setContainers(uid, nil)
	delete(inv.holders, uid)
	inv.callQueue()
	return inv.proceed(request{uid: uid, held: inv.claimsOf(uid), stages: []stage{(*Inventory).unprepareClaims, (*Inventory).recordRelease}})
}

// Next takes the answer to the request's last call.
func (inv *Inventory) Next(uid types.UID, answer Answer) (Call, error) {
	r := inv.requests[uid]
	var err error
	switch call := r.call.(type) {
	case Prefer:
		err = r.preferred(call, answer)
	case Allocate:
		err = r.allocated(call, answer)
	case FetchClaim:
		err = r.fetched(answer)
	case Prepare:
		err = r.prepared(call, answer)
	case Unprepare:
		r.unprepared(call, answer)
	}
	if err != nil {
		inv.Close(uid)
		return nil, err
	}
	return inv.proceed(r)
}

// Close ends a request. What it has reserved stays the pod's, as its room in the ledger does, until Release.
func (inv *Inventory) Close(uid types.UID) { delete(inv.requests, uid) }

func (inv *Inventory) proceed(r request) (call Call, err error) {
	inv.Close(r.uid) // so that it does not wait for itself
	for ; len(r.stages) > 0; r.stages = r.stages[1:] {
		if r.call, err = r.stages[0](inv, &r); err != nil {
			return nil, err
		}
		if r.call != nil {
			inv.requests[r.uid] = r
			return r.call, nil
		}
	}
	return nil, nil
}

// IsOver reports whether a request that was told to wait can go on.
func (inv *Inventory) IsOver(wait Wait) bool {
	for _, r := range inv.requests {
		if asking, asks := r.call.(Prefer); asks && asking.Resource == wait.resource {
			return false
		}
		if r.claim.occupied && r.claim.wanted.ClaimUID == wait.claim {
			return false
		}
	}
	return inv.disk.tried >= wait.revision
}

func (inv *Inventory) recordAssignment(r *request) (Call, error) { return inv.record(&r.revision) }

// recordRelease ignores a failure. A record that outlives its pod is swept at the next start, so a full disk need not
// keep the pod from going.
func (inv *Inventory) recordRelease(r *request) (Call, error) {
	call, _ := inv.record(&r.revision)
	return call, nil
}

// appended is append for a slice that an earlier copy of the inventory may share.
func appended[T any](s []T, value T) []T { return append(slices.Clip(s), value) }
