package inventory

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// The stages that have drivers prepare a pod's resource claims, and unprepare each when its last pod ends.
// The scheduler has already picked the devices.

// The reasons of the problems with claims.
const (
	ReasonPrepare   = "FailedPrepareDynamicResources"
	ReasonUnprepare = "FailedUnprepareDynamicResources"
)

// Claim is a claim that a driver may have prepared. Its JSON is the upstream kubelet's.
type Claim struct {
	ClaimUID    types.UID
	ClaimName   string
	Namespace   string
	PodUIDs     map[types.UID]struct{}
	DriverState map[string]DriverState

	// prepared is not stored: a reboot may have undone it, and drivers must bear being asked again.
	prepared bool
}

// DriverState is one driver's part of a claim.
type DriverState struct{ Devices []ClaimDevice }

// ClaimDevice is a device as its driver prepared it.
type ClaimDevice struct {
	PoolName     string
	DeviceName   string
	ShareID      *string
	RequestNames []string
	CDIDeviceIDs []string
}

// claimWork is how far a request has got with one claim.
type claimWork struct {
	wanted  Claim
	fetched bool
	// occupied gives the request the sole right to call drivers about the claim.
	occupied bool
	revision int                    // of the checkpoint that has the pod on the claim
	answers  map[string]DriverState // by driver
	failure  error                  // in unpreparing
}

// hasDevices reports whether a driver has prepared the claim, in this run or an earlier one.
func (c Claim) hasDevices() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(c.DriverState)), func(s DriverState) bool { return len(s.Devices) > 0 })
}

// ClaimsInUse counts the claims that are prepared. One may have devices of several drivers.
func (inv *Inventory) ClaimsInUse() (total int64, byDriver map[string]int64) {
	byDriver = map[string]int64{}
	for _, claim := range inv.claims {
		if claim.prepared || claim.hasDevices() {
			total++
			for driver := range claim.DriverState {
				byDriver[driver]++
			}
		}
	}
	return total, byDriver
}

func (inv *Inventory) claimsOf(pod types.UID) (uids []types.UID) {
	for uid, claim := range inv.claims {
		if _, holds := claim.PodUIDs[pod]; holds {
			uids = append(uids, uid)
		}
	}
	slices.Sort(uids)
	return uids
}

func (inv *Inventory) setClaim(claim Claim) {
	if inv.claims[claim.ClaimUID] = claim; len(claim.PodUIDs) == 0 {
		delete(inv.claims, claim.ClaimUID)
		inv.callQueue()
	}
	inv.disk.latest++
}

func (inv *Inventory) listClaims(r *request) (_ Call, err error) {
	if r.references, err = referencesOf(r.Pod); err != nil {
		return nil, prepareProblem(err)
	}
	return nil, nil
}

func prepareProblem(err error) error {
	return podspec.ProblemOf(fmt.Errorf("%s: %w", "Failed to prepare dynamic resources", err), ReasonPrepare)
}

func (r *request) claimProblem(err error) error {
	return prepareProblem(fmt.Errorf("ResourceClaim %s: %w", r.references[0].claimName, err))
}

func (inv *Inventory) prepareClaims(r *request) (Call, error) {
	for ; len(r.references) > 0; r.references, r.claim = r.references[1:], (claimWork{}) {
		ref := r.references[0]
		if uid := inv.recordedClaim(r, ref.claimName); uid != "" {
			r.claimUIDs = with(r.claimUIDs, ref.alias, uid)
			continue
		}
		if call, err := inv.prepareClaim(r); err != nil {
			return nil, r.claimProblem(err)
		} else if call != nil {
			return call, nil
		}
		r.claimUIDs = with(r.claimUIDs, ref.alias, r.claim.wanted.ClaimUID)
	}
	h := inv.holders[r.uid]
	h.uses = usesOf(r.Pod, r.claimUIDs)
	inv.holders[r.uid] = h
	return nil, nil
}

// recordedClaim finds a claim that needs neither the server nor a driver: it is on record with its devices, and
// either the pod has run on or the claim was prepared in this run.
func (inv *Inventory) recordedClaim(r *request, name string) types.UID {
	for _, uid := range inv.claimsOf(r.uid) {
		claim := inv.claims[uid]
		ranOn := r.InUse && claim.hasDevices()
		if claim.ClaimName == name && (ranOn || claim.prepared) {
			return uid
		}
	}
	return ""
}

func (inv *Inventory) prepareClaim(r *request) (Call, error) {
	work := &r.claim
	if !work.fetched {
		return FetchClaim{r.Pod.Namespace, r.references[0].claimName}, nil
	}
	if !work.occupied {
		if call, err := inv.join(r); call != nil || err != nil {
			return call, err
		}
	}
	claim := inv.claims[work.wanted.ClaimUID]
	if claim.prepared {
		return nil, nil
	}
	// On record first: a driver that was asked must be asked to undo it, whatever happens to the agent.
	if call, err := inv.record(&work.revision); call != nil || err != nil {
		return call, err
	}
	if call, more, err := inv.nextDriver(claim, work); more {
		return Prepare{call}, err
	}
	claim.DriverState, claim.prepared = work.answers, true
	inv.setClaim(claim)
	return nil, nil
}

// join enters the pod on the claim, and the claim if it is new.
func (inv *Inventory) join(r *request) (Call, error) {
	wanted := r.claim.wanted
	// A claim that was deleted by force and made again may have been given the same devices.
	for uid, other := range inv.claims {
		sameName := other.Namespace == wanted.Namespace && other.ClaimName == wanted.ClaimName
		if sameName && uid != wanted.ClaimUID {
			return nil, podspec.Awaiting(inv.queue(r.uid), podspec.HardwareHeld,
				"old ResourceClaim with same name %s and different UID %s still exists on the node", other.ClaimName, uid)
		}
	}
	// Before anything is recorded, so that the pod can be deleted without the driver.
	for _, name := range slices.Sorted(maps.Keys(wanted.DriverState)) {
		if _, err := inv.instanceOf(name); err != nil {
			return nil, err
		}
	}
	if wait := (Wait{claim: wanted.ClaimUID}); !inv.IsOver(wait) {
		return wait, nil
	}
	claim, known := inv.claims[wanted.ClaimUID]
	if !known {
		claim = wanted
	}
	claim.PodUIDs, r.claim.occupied = with(claim.PodUIDs, r.uid, struct{}{}), true
	inv.setClaim(claim)
	return nil, nil
}

// nextDriver finds one of the claim's drivers that has not answered yet.
func (inv *Inventory) nextDriver(claim Claim, work *claimWork) (call ClaimCall, more bool, err error) {
	for _, name := range slices.Sorted(maps.Keys(claim.DriverState)) {
		if _, answered := work.answers[name]; !answered {
			instance, err := inv.instanceOf(name)
			return ClaimCall{name, instance, claim}, true, err
		}
	}
	return call, false, nil
}

// fetched accepts a claim that the control plane has given to this very pod.
func (r *request) fetched(answer Answer) error {
	if answer.Err != nil {
		return r.claimProblem(diagnosed(podspec.ClaimUnreadable, "%v", answer.Err))
	}
	object := answer.Claim
	if err := checkClaim(object, r.Pod, r.references[0]); err != nil {
		return r.claimProblem(err)
	}
	r.claim.fetched = true
	r.claim.wanted = Claim{ClaimUID: object.UID, ClaimName: object.Name, Namespace: object.Namespace, DriverState: map[string]DriverState{}}
	for _, result := range object.Status.Allocation.Devices.Results {
		r.claim.wanted.DriverState[result.Driver] = DriverState{}
	}
	return nil
}

func (r *request) prepared(call Prepare, answer Answer) error {
	if answer.Err != nil {
		return r.claimProblem(driverFailure(call.Driver, answer.Err))
	}
	r.claim.answers = with(r.claim.answers, call.Driver, DriverState{answer.Devices})
	return nil
}

// unprepareClaims goes on after a failure, so that one driver's trouble keeps no other's devices.
func (inv *Inventory) unprepareClaims(r *request) (Call, error) {
	for ; len(r.held) > 0; r.held, r.claim = r.held[1:], (claimWork{}) {
		claim := inv.claims[r.held[0]]
		if call, err := inv.unprepareClaim(r, claim); err != nil {
			r.failures = appended(r.failures, fmt.Errorf("ResourceClaim %s: %w", claim.ClaimName, err))
		} else if call != nil {
			return call, nil
		}
	}
	if len(r.failures) > 0 {
		return nil, podspec.ProblemOf(fmt.Errorf("%s: %w", "Failed to unprepare dynamic resources", errors.Join(r.failures...)), ReasonUnprepare)
	}
	return nil, nil
}

func (inv *Inventory) unprepareClaim(r *request, claim Claim) (Call, error) {
	work := &r.claim
	if work.failure != nil {
		return nil, work.failure
	}
	if wait := (Wait{claim: claim.ClaimUID}); !inv.IsOver(wait) {
		return wait, nil
	}
	work.wanted, work.occupied = claim, true
	if len(claim.PodUIDs) == 1 {
		claim.prepared = false
		inv.claims[claim.ClaimUID] = claim
		if call, more, err := inv.nextDriver(claim, work); more {
			return Unprepare{call}, err
		}
	}
	claim.PodUIDs = without(claim.PodUIDs, r.uid)
	inv.setClaim(claim)
	return nil, nil
}

func (r *request) unprepared(call Unprepare, answer Answer) {
	if answer.Err != nil {
		r.claim.failure = driverFailure(call.Driver, answer.Err)
	}
	r.claim.answers = with(r.claim.answers, call.Driver, DriverState{})
}
