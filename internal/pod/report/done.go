package report

import (
	"errors"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/retry"
)

const (
	firstRetry = 100 * time.Millisecond
	// Retries slow to quickRetry, so that status catches up soon after an outage. Only a lasting refusal gets slowRetry.
	quickRetry    = 5 * time.Second
	slowRetry     = time.Minute
	quickRefusals = 20
)

var (
	errNameTaken = errors.New("another pod has the name of this static pod's mirror")
	errLingers   = errors.New("the old mirror pod is still being deleted")
)

// Done takes the reply to the request in flight.
func (r *Pod) Done(now time.Time, reply Reply) {
	q := r.flight
	if q == nil {
		return
	}
	r.flight, r.steady = nil, false
	err := reply.Err
	if q.Verb == Get && r.wish.Provisional && (err == nil || apierrors.IsForbidden(err)) {
		r.answered = true
	}
	deleted := q.Verb == Delete && (err == nil || apierrors.IsConflict(err))
	switch {
	case err == nil && q.Verb == Get:
		if err = r.got(q, reply.Pod); err == nil {
			return // no success yet: the write that it serves may fail again
		}
	case deleted, q.Verb != Create && absent(err):
		if q.uid != "" {
			r.bury(q.uid)
		}
		r.suspect, err = false, nil
	case q.Verb == Get:
		// A node is forbidden to read a pod that does not exist, so only another write can tell what happened.
		r.suspect = false
	case err == nil && q.Verb == Create:
		if now.Sub(r.createdAt) > 2*slowRecreation {
			r.creations = 0
		}
		r.creations, r.createdAt = r.creations+1, now
		r.take(q, reply.Pod)
	case err == nil:
		r.patched(now, q, reply.Pod)
	case q.Verb == Create && apierrors.IsAlreadyExists(err):
		r.suspect = r.copy == nil
		return
	case q.Verb == Patch && apierrors.IsConflict(err):
		r.suspect = r.copy != nil && r.news == q.news
		if r.conflicts++; r.conflicts <= conflictLimit {
			return
		}
	case q.Verb == Patch && apierrors.IsInvalid(err):
		r.invalid++
	case q.Verb == Phase && apierrors.IsInvalid(err):
		r.suspect = r.copy != nil && r.news == q.news
	}

	if err == nil {
		r.failures, r.retryAt, r.trouble = 0, time.Time{}, ""
		return
	}
	r.failures++
	r.retryAt = now.Add(r.jitter(retryDelay(r.failures, err)))
	r.trouble = fmt.Sprintf("cannot %s pod %s/%s: %v", q.Verb, q.Namespace, q.Name, err)
}

// absent tells the API server's "no such pod" from a 404 of some proxy in between.
func absent(err error) bool {
	return apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err)
}

func retryDelay(failures int, err error) time.Duration {
	refused := apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsNotFound(err) ||
		errors.Is(err, errNameTaken) || errors.Is(err, errLingers)
	if refused && failures > quickRefusals {
		return slowRetry
	}
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return max(retry.Delay(failures, firstRetry, quickRetry), min(time.Duration(seconds)*time.Second, slowRetry))
}

func (r *Pod) got(q *Request, object *v1.Pod) error {
	r.suspect = false
	if q.uid != "" && object.UID != q.uid {
		defer r.bury(q.uid)
	}
	switch {
	case !r.concerns(object) && r.static():
		return errNameTaken
	case !r.concerns(object):
	case slices.Contains(r.gone, object.UID) && object.DeletionTimestamp != nil:
		return errLingers
	default:
		r.take(q, object)
	}
	return nil
}

// take adopts a reply. If nothing was heard meanwhile it is the truth, even should its version have gone back,
// as after a restore of etcd.
func (r *Pod) take(q *Request, object *v1.Pod) {
	if r.news != q.news {
		r.Saw(object)
		return
	}
	r.gone = slices.DeleteFunc(r.gone, func(uid types.UID) bool { return uid == object.UID })
	r.adopt(object)
}

func (r *Pod) patched(now time.Time, q *Request, object *v1.Pod) {
	r.take(q, object)
	if r.invalid = 0; !q.partial {
		r.conflicts, r.heldSince = 0, time.Time{}
	}
	if r.unsent == q.unsent && !q.partial {
		r.unsent = nil
	}
	if r.copy == nil || r.copy.UID != object.UID {
		return
	}
	r.written, r.writtenAt, r.echo = q.status, now, nil
	// Any difference is a field that this server does not keep; only the phase is ever left out of a patch unchecked.
	// The phase's own patch checks nothing else, so its reply may show what others wrote.
	if q.Verb == Patch && !same(q.status, &object.Status) && q.status.Phase == object.Status.Phase {
		r.echo = &object.Status
	}
}
