package report

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

const (
	// How long a Brief status is held back, before and after the API has any status from the node.
	firstHold = time.Second
	laterHold = 10 * time.Second
	// After so many conflicts in a row a write goes without a resourceVersion, so a busy writer cannot starve it.
	conflictLimit = 3
	// Whoever keeps undoing our status, or deleting our mirror, gets an answer no more often than this.
	repairPeriod    = time.Second
	firstRecreation = 250 * time.Millisecond
	slowRecreation  = 30 * time.Second
)

// Next returns the request to send now, if any. Otherwise wakeAt is when to ask again, or zero to wait for input.
func (r *Pod) Next(now time.Time) (request *Request, wakeAt time.Time) {
	if r.flight != nil || r.steady {
		return nil, time.Time{}
	}
	r.clampToClock(now)
	verb, status := r.owed(now)
	if verb == "" {
		r.steady, r.suspect, r.trouble, r.unsent = true, false, "", nil
		r.heldSince, r.retryAt, r.conflicts, r.failures = time.Time{}, time.Time{}, 0, 0
		return nil, time.Time{}
	}
	if wakeAt = r.due(now, verb, status); wakeAt.After(now) {
		return nil, wakeAt
	}

	request = &Request{Verb: verb, status: status, news: r.news, unsent: r.unsent}
	if r.copy != nil {
		request.Namespace, request.Name, request.uid = r.copy.Namespace, r.copy.Name, r.copy.UID
	} else {
		request.Namespace, request.Name = r.wish.Pod.Namespace, r.wish.Pod.Name
	}
	switch {
	case r.suspect && verb != Delete:
		request.Verb = Get
	case verb == Patch && r.conflicts >= conflictLimit && status.Phase != r.copy.Status.Phase:
		// A write with no resourceVersion could undo a terminal phase that somebody has just set.
		// So the rest goes first, and then the phase alone, with a guard of its own.
		rest, old := *status, &r.copy.Status
		rest.Phase, rest.Reason, rest.Message = old.Phase, old.Reason, old.Message
		if r.shows(&rest) {
			request.Verb, request.patch = Phase, phasePatch(r.copy, status)
		} else {
			request.status, request.patch, request.partial = &rest, statusPatch(r.copy, &rest, true), true
		}
	case verb == Patch:
		request.patch = statusPatch(r.copy, status, r.conflicts >= conflictLimit)
	case verb == Create:
		request.mirror = mirrorOf(r.wish.Pod, r.nodeUID)
	}
	r.flight = request
	return request, time.Time{}
}

// owed says what the server lacks, whenever it may be sent: nothing, or a verb and, for a patch, the status.
func (r *Pod) owed(now time.Time) (Verb, *v1.PodStatus) {
	switch {
	case !r.wished:
		return "", nil
	case r.wish.Withdrawn:
		if r.wish.Cleared && r.hasMirror() && r.ownsMirror() {
			return Delete, nil
		}
		return "", nil
	case r.copy == nil:
		if r.static() && r.nodeUID != "" {
			return Create, nil
		}
		return "", nil
	case r.wish.Provisional:
		if r.answered {
			return "", nil
		}
		return Get, nil
	case r.static() && !r.mirrorServes():
		if r.nodeUID == "" {
			return "", nil // no new one could be made
		}
		return Delete, nil
	}
	if r.wish.Status.Phase != "" {
		if status := r.merge(&r.wish.Status, now); !r.shows(status) {
			return Patch, status
		}
	}
	if r.wish.Cleared && r.copy.DeletionTimestamp != nil && podspec.IsTerminal(r.copy.Status.Phase) {
		return Delete, nil
	}
	return "", nil
}

// shows reports whether the API's copy has this status, or as much of it as the server will keep.
func (r *Pod) shows(status *v1.PodStatus) bool {
	if same(status, &r.copy.Status) {
		return true
	}
	return r.echo != nil && same(status, r.written) && same(r.echo, &r.copy.Status)
}

func (r *Pod) due(now time.Time, verb Verb, status *v1.PodStatus) time.Time {
	var at time.Time
	switch {
	case verb == Create && r.creations > 0:
		at = r.createdAt.Add(retry.Delay(r.creations, firstRecreation, slowRecreation))
	case verb != Patch:
	case r.written != nil && same(status, r.written):
		at = r.writtenAt.Add(repairPeriod)
	case r.wish.Brief:
		at = r.heldUntil(now)
	}
	if at.Before(r.retryAt) {
		return r.retryAt
	}
	return at
}

func (r *Pod) heldUntil(now time.Time) time.Time {
	if r.unsent != nil {
		if !r.shows(r.merge(r.unsent, now)) {
			return now
		}
		r.unsent = nil
	}
	if r.heldSince.IsZero() {
		r.heldSince = now
	}
	if r.copy.Status.StartTime == nil && len(r.copy.Status.ContainerStatuses) == 0 {
		return r.heldSince.Add(firstHold)
	}
	return r.heldSince.Add(laterHold)
}

// clampToClock keeps a clock that was set back from stretching any wait.
func (r *Pod) clampToClock(now time.Time) {
	for _, past := range []*time.Time{&r.heldSince, &r.writtenAt, &r.createdAt} {
		if past.After(now) {
			*past = now
		}
	}
	if r.retryAt.Sub(now) > 2*slowRetry {
		r.retryAt = now
	}
}
