// Package report tells the API server about pods: their status, their mirrors, their deletion, and events.
// It is the only writer of those, so that the rules for living with other writers are in one place.
package report

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"cleat/internal/pod/podspec"
)

// rememberedGone bounds the UIDs kept of deleted objects. A forgotten one costs a single futile request.
const rememberedGone = 8

// Wish is what the API server should show of a pod. Nothing in it may be changed afterwards.
type Wish struct {
	// Pod is the node's own copy. It may be nil for a leftover mirror.
	Pod *v1.Pod
	// Status has only what the node owns, with times cut to seconds.
	Status v1.PodStatus
	// Brief means that a start or an end is under way and nothing is wrong, so the status may wait a little for a better one.
	Brief bool
	// Cleared means that nothing is left on the node: a terminating pod is deleted once its final status is
	// written, and so is the mirror of a withdrawn static pod.
	Cleared bool
	// Withdrawn means that the source no longer has the pod: no status is written and no mirror created.
	Withdrawn bool
	// Provisional means that the status may yet be taken back. Nothing is written, and the server is only asked for
	// the pod until it has Answered.
	Provisional bool
}

// Pod brings one pod's API object in line with the latest Wish. It is a step function: it has no goroutine, clock
// or I/O. Its owner feeds it, calls Next after every input, and sends the requests. It is not safe for concurrent use.
type Pod struct {
	jitter  func(time.Duration) time.Duration
	nodeUID types.UID // empty until Synced

	wish   Wish
	wished bool
	moved  []v1.PodConditionType // conditions that changed from one wish to the next
	// unsent is a status that was not Brief and that a Brief one replaced, perhaps before it was written.
	unsent    *v1.PodStatus
	heldSince time.Time

	copy     *v1.Pod
	gone     []types.UID
	leftover string // the hash of the first mirror seen
	news     int    // counts changes of copy and gone, to tell whether a reply may have been overtaken
	answered bool   // since the wish became Provisional
	suspect  bool   // the server has shown that copy is out of date

	flight    *Request
	steady    bool // nothing is owed, and no input has come since that was worked out
	conflicts int
	failures  int
	invalid   int // refusals of a status as invalid, in a row
	retryAt   time.Time
	trouble   string

	written   *v1.PodStatus // the last status sent, for as long as echo or the pace of repairs needs it
	writtenAt time.Time
	echo      *v1.PodStatus // what the server made of written, if it dropped or changed something
	creations int           // of mirrors, in quick succession
	createdAt time.Time
}

// NewPod takes the function that spreads retries: given a delay, it returns the one to use.
func NewPod(jitter func(time.Duration) time.Duration) *Pod { return &Pod{jitter: jitter} }

// Saw takes a watched copy of the pod or of its mirror. It may be stale or repeated.
func (r *Pod) Saw(seen *v1.Pod) {
	switch {
	case slices.Contains(r.gone, seen.UID) || !r.concerns(seen):
	case r.copy == nil || newer(seen, r.copy):
		r.adopt(seen)
	case seen.UID == r.copy.UID && seen.ResourceVersion == r.copy.ResourceVersion:
		r.copy = seen // the same as a reply: share the watcher's memory
	}
}

// Lost says that an API object is gone.
func (r *Pod) Lost(uid types.UID) {
	r.bury(uid)
	if r.copy == nil {
		r.retryAt = time.Time{} // it may have stood in the way of a new mirror
	}
}

// Synced says that the pod watch has answered and that the Node exists, so mirrors may be created.
func (r *Pod) Synced(nodeUID types.UID) {
	if nodeUID != r.nodeUID {
		r.nodeUID, r.steady, r.retryAt = nodeUID, false, time.Time{}
	}
}

// Want replaces the wish.
func (r *Pod) Want(now time.Time, wish Wish) {
	for _, c := range wish.Status.Conditions {
		if before := condition(&r.wish.Status, c.Type); before != nil && before.Status != c.Status && !slices.Contains(r.moved, c.Type) {
			r.moved = append(r.moved, c.Type)
		}
	}
	switch {
	case !wish.Brief:
		r.heldSince, r.unsent = time.Time{}, nil
	case r.wished && !r.wish.Brief && r.wish.Status.Phase != "":
		r.heldSince, r.unsent = now, new(r.wish.Status)
	case r.heldSince.IsZero():
		r.heldSince = now
	}
	r.wish, r.wished, r.steady, r.answered = wish, true, false, r.answered && wish.Provisional
	if r.copy != nil && !r.concerns(r.copy) {
		r.copy = nil
	}
}

// Copy returns the newest known copy of the pod or of its own mirror, or nil. It must not be changed.
func (r *Pod) Copy() *v1.Pod {
	if r.wished && r.hasMirror() && !r.ownsMirror() {
		return nil
	}
	return r.copy
}

func (r *Pod) hasMirror() bool { return r.copy != nil && podspec.IsMirror(r.copy) }

// Settled reports whether nothing is in flight and nothing is owed. A mirror is not owed before Synced.
func (r *Pod) Settled() bool {
	if r.flight != nil {
		return false
	}
	verb, _ := r.owed(r.writtenAt)
	return verb == ""
}

// Answered reports whether the server has shown, since the wish became Provisional, that it is there to be told.
func (r *Pod) Answered() bool { return r.answered }

// Trouble is why the last request failed. It is empty once one succeeds or nothing is owed.
func (r *Pod) Trouble() string { return r.trouble }

func (r *Pod) static() bool { return r.wish.Pod != nil && podspec.IsStatic(r.wish.Pod) }

// concerns tells the pod and its mirrors from strangers of the same name.
func (r *Pod) concerns(object *v1.Pod) bool {
	pod := r.wish.Pod
	switch {
	case pod == nil:
		return true
	case podspec.IsMirror(object) && (r.static() || r.wish.Withdrawn):
		return pod.Spec.NodeName == "" || pod.Spec.NodeName == object.Spec.NodeName
	}
	return !r.static() && object.UID == pod.UID
}

func (r *Pod) adopt(object *v1.Pod) {
	if r.leftover == "" {
		r.leftover = object.Annotations[v1.MirrorPodAnnotationKey]
	}
	if r.copy == nil || r.copy.UID != object.UID {
		r.written, r.echo, r.conflicts, r.invalid = nil, nil, 0, 0
	}
	r.copy, r.suspect, r.steady = object, false, false
	r.news++
}

func (r *Pod) bury(uid types.UID) {
	if !slices.Contains(r.gone, uid) {
		r.gone = append(r.gone[max(0, len(r.gone)-rememberedGone+1):], uid)
	}
	if r.copy != nil && r.copy.UID == uid {
		r.copy, r.suspect = nil, false
	}
	r.steady = false
	r.news++
}

// newer orders copies of one name, even across UIDs. Versions that are not numbers are taken in order of arrival.
func newer(a, b *v1.Pod) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return order > 0 || err != nil
}
