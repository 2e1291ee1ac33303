// Package ledger keeps the books of what pods share: the node's resources, its ports, user ID ranges and the names
// of static pods. It alone admits, resizes and preempts, and every verdict on a pod passes through it.
//
// Each method is one atomic step with no I/O. The ledger tells a pod's worker only to look again; the worker reads
// its Grant, and stores it before acting on it.
package ledger

import (
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Options are the ledger's links to the outside. It calls the functions with no lock held.
type Options struct {
	// Wake tells a pod's worker that its grant has changed.
	Wake func(types.UID)
	// Refresh, if set, reads the Node afresh in the background, passes it to SetNode, and then calls done.
	// The scheduler may have seen a label that our watch has not.
	Refresh func(done func())
	// Rejected, if set, hears of each pod that is turned away, with the resource that was short, if any.
	Rejected func(pod *v1.Pod, short v1.ResourceName)
	UserIDs  UserIDPool
	CPUs     int // the machine's
}

// Ledger is safe for concurrent use.
type Ledger struct {
	options Options

	mu      sync.Mutex
	node    admit.NodeInfo
	entries map[types.UID]*entry
	used    admit.Usage
	leaving map[types.UID]*entry // booked, and being stopped
	waiting []*entry             // for admission or a resize, in order of arrival
	names   map[string]int       // how many booked static pods have each name
	userIDs map[uint32]bool      // the first IDs of the ranges in use
	queue   []types.UID          // for making a sandbox; the first few have their turn
	after   []func()             // what to do once the lock is released

	uncounted bool
}

type entry struct {
	uid   types.UID
	pod   *v1.Pod // nil for a pod known only from before the agent started
	name  string  // a static pod's
	grant plan.Grant

	booked, ending      bool
	refreshing, refresh bool // the Node is being, or was, read afresh for this pod
}

// New returns an empty ledger. Call SetNode before Update.
func New(options Options) *Ledger {
	return &Ledger{
		options: options, entries: map[types.UID]*entry{}, leaving: map[types.UID]*entry{},
		names: map[string]int{}, userIDs: map[uint32]bool{},
	}
}

// step makes a change, lets waiting pods profit from it, and then tells those concerned.
func (l *Ledger) step(change func()) {
	for _, call := range l.locked(change) {
		call()
	}
}

func (l *Ledger) locked(change func()) (after []func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer sched.Unrecoverable()
	change()
	l.settle()
	after, l.after = l.after, nil
	return after
}

func (l *Ledger) entry(uid types.UID) *entry {
	if l.entries[uid] == nil {
		l.entries[uid] = &entry{uid: uid}
	}
	return l.entries[uid]
}

func (l *Ledger) setGrant(e *entry, grant plan.Grant) {
	if grant != e.grant {
		e.grant = grant
		l.after = append(l.after, func() { l.options.Wake(e.uid) })
	}
}

// SetNode takes new facts about the node. They never cost a pod its admission.
func (l *Ledger) SetNode(node admit.NodeInfo) { l.step(func() { l.node = node }) }

// Restore books a pod from its record, before its source has answered.
func (l *Ledger) Restore(uid types.UID, record plan.Record) {
	l.step(func() {
		e := l.entry(uid)
		if record.Source != podspec.SourceAPI {
			e.name = record.Namespace + "/" + record.Name
		}
		e.grant = plan.Grant{Allocation: record.Allocation, Verdict: record.Verdict}
		if record.Allocation != nil && record.Outcome == "" {
			l.book(e, record.Allocation)
		}
		if record.Verdict != nil || record.Outcome != "" {
			l.end(e)
		}
	})
}

// Adopt books, without any check, a pod that is on the node with no record: another agent started it.
func (l *Ledger) Adopt(pod *v1.Pod, userIDs *podspec.IDRange) {
	granted := pod
	if plan.AwaitsResize(pod) {
		granted = plan.AsReported(pod)
	}
	l.step(func() {
		e := l.entry(pod.UID)
		if e.pod = pod; e.grant.Allocation == nil {
			l.bookFound(e, granted, userIDs)
		}
	})
}

// AdoptSketch is Adopt for a pod whose spec is lost. It is never evicted or preempted, since it may be a protected one.
func (l *Ledger) AdoptSketch(sketch *v1.Pod, userIDs *podspec.IDRange) {
	l.step(func() {
		if e := l.entry(sketch.UID); e.grant.Allocation == nil {
			l.bookFound(e, sketch, userIDs)
		}
	})
}

// Inherit books a pod with the resources that the last agent granted it, which outrank its record: that agent may have
// been another. One that has not begun keeps its room only if this agent would run it too.
func (l *Ledger) Inherit(granted *v1.Pod, userIDs *podspec.IDRange, begun bool) {
	l.step(func() {
		e := l.entry(granted.UID)
		switch held := e.grant.Allocation; {
		case held != nil && !held.Matches(granted):
			l.bookFound(e, granted, held.UserIDs)
		case held == nil && (begun || admit.Check(granted, l.node) == nil):
			l.bookFound(e, granted, userIDs)
		}
	})
}

func (l *Ledger) bookFound(e *entry, pod *v1.Pod, userIDs *podspec.IDRange) {
	if e.ending {
		return
	}
	if podspec.IsStatic(pod) {
		e.name = podspec.FullName(pod)
	}
	if userIDs == nil && needsUserIDs(pod) {
		userIDs = l.freeUserIDs()
	}
	l.book(e, plan.Allocate(pod, userIDs))
}

// SetUncounted says whether pods run on the node whose size is not known yet. Meanwhile no pod may grow.
func (l *Ledger) SetUncounted(uncounted bool) { l.step(func() { l.uncounted = uncounted }) }

// Update asks for what the pod's spec needs: admission at first, a resize later.
func (l *Ledger) Update(pod *v1.Pod) {
	l.step(func() {
		e := l.entry(pod.UID)
		e.pod = pod
		if podspec.IsStatic(pod) {
			e.name = podspec.FullName(pod)
		}
		switch {
		case e.ending:
		case pod.DeletionTimestamp != nil, podspec.IsTerminal(pod.Status.Phase):
			l.end(e)
		case (!e.booked || !e.grant.Allocation.Matches(pod)) && !slices.Contains(l.waiting, e):
			l.waiting = append(l.waiting, e)
		}
	})
}

// Grant is what the pod may do.
func (l *Ledger) Grant(uid types.UID) plan.Grant {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.entries[uid]; e != nil {
		return e.grant
	}
	return plan.Grant{}
}

// Evict ends a pod to protect the node, and reports whether that changed anything. It never ends a protected pod.
func (l *Ledger) Evict(uid types.UID, verdict podspec.Verdict) (evicted bool) {
	l.step(func() {
		e := l.entries[uid]
		if evicted = e != nil && e.mayBeEnded() && hastens(&verdict, e.grant.Verdict); evicted {
			l.giveVerdict(e, &verdict)
		}
	})
	return evicted
}

// mayBeEnded reports whether the pod holds room, and is known not to be protected.
func (e *entry) mayBeEnded() bool { return e.booked && e.pod != nil && !podspec.IsProtected(e.pod) }

// hastens reports whether a verdict ends a pod sooner than the one that it has, if any.
func hastens(verdict, earlier *podspec.Verdict) bool {
	return earlier == nil || verdict.Grace != nil && (earlier.Grace == nil || *verdict.Grace < *earlier.Grace)
}

// Shutdown ends any pod, because the node is going down.
func (l *Ledger) Shutdown(uid types.UID, verdict podspec.Verdict) {
	l.step(func() {
		if e := l.entries[uid]; e != nil && e.booked && hastens(&verdict, e.grant.Verdict) {
			l.giveVerdict(e, &verdict)
		}
	})
}

// giveVerdict ends or rejects a pod. A later one can still shorten the grace period: the planner keeps the first reason.
func (l *Ledger) giveVerdict(e *entry, verdict *podspec.Verdict) {
	l.setGrant(e, plan.Grant{Allocation: e.grant.Allocation, Verdict: verdict})
	l.end(e)
}

// End notes that the pod is being stopped, so that others wait for its room instead of being rejected.
func (l *Ledger) End(uid types.UID) { l.step(func() { l.end(l.entry(uid)) }) }

func (l *Ledger) end(e *entry) {
	if e.ending = true; e.booked {
		l.leaving[e.uid] = e
	}
}

// Release frees all that the pod holds. Call it only when everything of the pod has stopped.
func (l *Ledger) Release(uid types.UID) {
	l.step(func() {
		e := l.entry(uid)
		e.ending = true
		l.unbook(e)
	})
}

// Forget drops a released pod, so that its UID starts afresh.
func (l *Ledger) Forget(uid types.UID) {
	l.step(func() {
		e := l.entry(uid)
		e.ending = true
		l.unbook(e)
		delete(l.entries, uid)
	})
}

// Usage returns what is booked, and what could be.
func (l *Ledger) Usage() (requested, allocatable v1.ResourceList) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.used.Requested(), l.allocatable()
}

func (l *Ledger) allocatable() v1.ResourceList {
	if l.node.Object == nil {
		return nil
	}
	return l.node.Object.Status.Allocatable
}

func (l *Ledger) book(e *entry, allocation *plan.Allocation) {
	l.unbook(e)
	e.booked = true
	l.used.Add(allocation.Claim)
	if e.name != "" {
		l.names[e.name]++
	}
	if allocation.UserIDs != nil {
		l.userIDs[allocation.UserIDs.First] = true
	}
	l.setGrant(e, plan.Grant{Allocation: allocation, Verdict: e.grant.Verdict})
}

func (l *Ledger) unbook(e *entry) {
	if !e.booked {
		return
	}
	e.booked = false
	allocation := e.grant.Allocation
	l.used.Remove(allocation.Claim)
	delete(l.leaving, e.uid)
	if l.names[e.name]--; l.names[e.name] <= 0 {
		delete(l.names, e.name)
	}
	if allocation.UserIDs != nil {
		delete(l.userIDs, allocation.UserIDs.First)
	}
}
