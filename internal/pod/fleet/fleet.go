// Package fleet keeps one worker for each pod on the node, and routes what the sources, the API server and the
// runtime say to the right one. What is left on the node of a pod that no source has gets a worker too, so there
// is only one way for a pod to leave.
package fleet

import (
	"cmp"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/worker"
)

// Fleet is a state machine. Its exported methods send it messages, and never block.
type Fleet struct {
	*Index
	env     *worker.Env
	ledger  *ledger.Ledger
	mailbox *sched.Mailbox
	past    Past

	members   map[types.UID]*member
	leftovers map[types.UID]*leftover
	mirrors   map[types.UID]*v1.Pod // by the static pod's UID
	answered  map[string]bool       // by source
	synced    bool                  // the API server itself has listed the pods
	noAPI     bool                  // there is no API server to ask
	nodeUID   types.UID

	recalled   bool     // the pods that were kept on disk stand in for the API server's
	unadmitted []string // those of them that wait for it
}

// Past is what earlier agents have left.
type Past struct {
	Records map[string]plan.Record // by UID
	// UserIDs reads the range that a pod was given, or returns nil.
	UserIDs func(types.UID) *podspec.IDRange
	// Spared reports whether a static pod's manifest may merely be unreadable. Such a pod is left alone.
	Spared func(types.UID) bool
	// Admitted returns the pod with the resources that the last agent granted it, or nil if that is not known.
	Admitted func(*v1.Pod) *v1.Pod
}

type member struct {
	worker    *worker.Worker
	pod       *v1.Pod // nil once withdrawn
	successor *v1.Pod // a pod with the same UID, which starts when this one has gone
	dismissed bool    // the worker leaves its mirror to the successor
}

// New returns a fleet that knows the stored records. The ledger must wake pods through the same index.
// Tell it what else is on the node, with Listed and Found, before any source answers.
func New(env *worker.Env, index *Index, books *ledger.Ledger, past Past) *Fleet {
	f := &Fleet{
		Index: index, env: env, ledger: books, past: past, members: map[types.UID]*member{},
		leftovers: map[types.UID]*leftover{}, mirrors: map[types.UID]*v1.Pod{}, answered: map[string]bool{},
	}
	for _, key := range slices.Sorted(maps.Keys(past.Records)) {
		uid, record := types.UID(key), past.Records[key]
		if left := f.leftover(uid); left != nil {
			left.record, left.sketch.Namespace, left.sketch.Name = record, record.Namespace, record.Name
			left.sketch.Annotations[podspec.SourceAnnotation] = record.Source
			books.Restore(uid, record)
		}
	}
	f.past.Records = nil
	f.mailbox = sched.NewMailbox(env.Scheduler, func() (time.Time, bool) {
		f.mailbox.Deliver()
		return time.Time{}, false
	})
	return f
}

// SetPods gives all the pods of one source, mirrors among them. The fleet owns them from now on.
func (f *Fleet) SetPods(source string, pods []*v1.Pod) {
	f.mailbox.Send(func() {
		f.answered[source] = true
		if source == podspec.SourceAPI {
			f.setMirrors(pods)
			pods = slices.DeleteFunc(slices.Clone(pods), podspec.IsMirror)
			f.synced = true
			f.announceSync()
		}
		f.replace(source, pods)
		f.takeStock()
	})
}

// DoWithoutAPI says that no API server will answer. All that may be one of its pods is left as it is.
func (f *Fleet) DoWithoutAPI() {
	f.mailbox.Send(func() {
		f.noAPI, f.answered[podspec.SourceAPI] = true, true
		f.clearOrphans(nil)
		f.takeStock()
	})
}

func (f *Fleet) allAnswered() bool {
	return f.answered[podspec.SourceAPI] && f.answered[podspec.SourceFile] && f.answered[podspec.SourceHTTP]
}

// Recall gives API pods that were kept on disk. They run as if the API server had sent them, but nothing is
// concluded from what they lack. One that was never admitted waits: without the Node's labels it could be rejected wrongly.
func (f *Fleet) Recall(pods []*v1.Pod) {
	f.mailbox.Send(func() {
		if f.answered[podspec.SourceAPI] {
			return
		}
		var admitted []*v1.Pod
		for _, pod := range pods {
			if f.ledger.Grant(pod.UID).Allocation != nil || podspec.HasStarted(pod) {
				admitted = append(admitted, pod)
			} else if !podspec.IsTerminal(pod.Status.Phase) {
				f.unadmitted = append(f.unadmitted, podspec.FullName(pod))
			}
		}
		f.recalled = true
		f.putAll(podspec.SourceAPI, admitted)
		f.takeStock()
	})
}

// PodChanged gives one new or changed pod from the API server.
func (f *Fleet) PodChanged(pod *v1.Pod) {
	f.mailbox.Send(func() {
		if podspec.IsMirror(pod) {
			f.sawMirror(pod)
			return
		}
		f.put(Stamp(podspec.SourceAPI, pod))
	})
}

// PodDeleted gives the last state of a pod that the API server no longer has.
func (f *Fleet) PodDeleted(pod *v1.Pod) {
	f.mailbox.Send(func() {
		if podspec.IsMirror(pod) {
			f.lostMirror(pod)
		} else if m := f.members[pod.UID]; m != nil && m.pod != nil {
			f.withdraw(m, Stamp(podspec.SourceAPI, pod)) // it carries the grace period of a forced deletion
		}
	})
}

func sourceOf(pod *v1.Pod) string { return pod.Annotations[podspec.SourceAnnotation] }

// replace makes room first: what has left the source is withdrawn before what is new asks for admission.
func (f *Fleet) replace(source string, pods []*v1.Pod) {
	present := map[types.UID]bool{}
	for _, pod := range pods {
		present[pod.UID] = true
	}
	for _, uid := range slices.Sorted(maps.Keys(f.members)) {
		m := f.members[uid]
		if present[uid] {
			continue
		}
		if m.pod != nil && sourceOf(m.pod) == source {
			f.withdraw(m, nil)
		}
		if m.successor != nil && sourceOf(m.successor) == source {
			m.successor = nil
		}
	}
	f.clearOrphans(present)
	f.putAll(source, pods)
}

// putAll books the pods that are on the node already, and then admits the others, oldest first.
// Resizes come last, so that none takes the room of a pod which is bound to the node.
func (f *Fleet) putAll(source string, pods []*v1.Pod) {
	pods = slices.SortedFunc(slices.Values(pods), func(a, b *v1.Pod) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	for i, pod := range pods {
		pods[i] = Stamp(source, pod)
		if f.members[pod.UID] == nil {
			f.adopt(pods[i])
		}
		// Whatever the order below, no pod is rejected for the room of one that is leaving.
		if pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase) {
			f.ledger.End(pod.UID)
		}
	}
	var resized []*v1.Pod
	for _, pod := range pods {
		if held := f.ledger.Grant(pod.UID).Allocation; held != nil && !held.Matches(pod) {
			resized = append(resized, pod)
		} else {
			f.put(pod)
		}
	}
	slices.SortStableFunc(resized, f.resizeOrder)
	if len(resized) > 0 {
		f.takeStock()
	}
	for _, pod := range resized {
		f.put(pod)
	}
}

// resizeOrder has first the resizes that only make room, and then goes by priority and class.
func (f *Fleet) resizeOrder(a, b *v1.Pod) int {
	shrinks := func(pod *v1.Pod) bool {
		grown, _ := f.ledger.Grant(pod.UID).Allocation.Claim.GrowthTo(admit.ClaimOf(pod))
		return len(grown.Requests) == 0
	}
	return cmp.Or(
		podspec.TrueFirst(shrinks(a), shrinks(b)),
		cmp.Compare(podspec.Priority(b), podspec.Priority(a)),
		podspec.TrueFirst(podspec.QOS(a) == v1.PodQOSGuaranteed, podspec.QOS(b) == v1.PodQOSGuaranteed),
	)
}

// Stamp marks an API pod with its source, whatever its own annotations claim.
func Stamp(source string, pod *v1.Pod) *v1.Pod {
	if source != podspec.SourceAPI {
		return pod
	}
	stamped := *pod
	stamped.Annotations = make(map[string]string, len(pod.Annotations)+2)
	maps.Copy(stamped.Annotations, pod.Annotations)
	delete(stamped.Annotations, podspec.ManifestAnnotation)
	stamped.Annotations[podspec.SourceAnnotation] = source
	// The creation time stands in for the time seen: it is the same after a restart, so no file has to change.
	stamped.Annotations[podspec.SeenAnnotation] = pod.CreationTimestamp.UTC().Format(time.RFC3339)
	return &stamped
}

// adopt books a pod that was admitted before, by this agent or another, whether or not there is a record of it.
func (f *Fleet) adopt(pod *v1.Pod) {
	left := f.leftovers[pod.UID]
	inRuntime := left != nil && left.inRuntime
	finished := podspec.IsTerminal(pod.Status.Phase)
	begun := inRuntime || podspec.HasStarted(pod) && !finished
	if granted := f.past.Admitted(pod); granted != nil && !finished {
		f.ledger.Inherit(granted, f.past.UserIDs(pod.UID), begun)
	}
	if begun {
		f.ledger.Adopt(pod, f.past.UserIDs(pod.UID))
	}
}

func (f *Fleet) put(pod *v1.Pod) { f.putFrom(pod, plan.Record{}) }

// putFrom is put with the record that the pod begins with, if it is new.
func (f *Fleet) putFrom(pod *v1.Pod, record plan.Record) {
	manifest := pod.Annotations[podspec.ManifestAnnotation]
	m, left := f.members[pod.UID], f.leftovers[pod.UID]
	// An edited manifest that pins its UID is a new pod all the same.
	if m == nil && left != nil && cmp.Or(left.record.Manifest, left.sketch.Annotations[podspec.ManifestAnnotation], manifest) != manifest {
		m = f.clearOrphan(pod.UID)
	} else if m != nil && m.pod != nil && m.pod.Annotations[podspec.ManifestAnnotation] != manifest {
		f.withdraw(m, nil)
	}
	switch {
	case m == nil:
		f.adopt(pod)
		f.ledger.Update(pod)
		f.start(worker.Origin{Pod: pod, Record: record}).pod = pod
	case m.pod == nil:
		m.successor, m.dismissed = pod, true
		m.worker.Dismiss()
	case !podspec.IsStatic(pod):
		m.pod = pod
		f.ledger.Update(pod)
		m.worker.Update(pod)
	}
}

func (f *Fleet) withdraw(m *member, last *v1.Pod) {
	f.ledger.End(m.pod.UID)
	m.pod = nil
	m.worker.Withdraw(last)
}

// start gives a pod its worker, and with it what was found of the pod so far.
func (f *Fleet) start(origin worker.Origin) *member {
	uid := origin.Pod.UID
	if left := f.leftovers[uid]; left != nil {
		origin.Record, origin.Found = left.record, true
		delete(f.leftovers, uid)
	}
	origin.Mirror, origin.Recalled = f.mirrors[uid], !f.answered[podspec.SourceAPI] && sourceOf(origin.Pod) == podspec.SourceAPI
	origin.Publish = func(view *podview.Pod) {
		f.publish(view)
		if !view.GoneAt.IsZero() {
			f.mailbox.Send(func() { f.gone(view.Pod) })
		}
	}
	m := &member{worker: worker.New(f.env, origin)}
	f.members[uid] = m
	f.add(uid, m.worker)
	if f.synced && f.nodeUID != "" {
		m.worker.Synced(f.nodeUID)
	}
	m.worker.Wake()
	return m
}

func (f *Fleet) gone(pod *v1.Pod) {
	uid := pod.UID
	m := f.members[uid]
	delete(f.members, uid)
	f.remove(uid)
	f.ledger.Forget(uid)
	switch {
	case m.successor != nil:
		metrics.PodsRestarted.WithLabelValues(map[bool]string{true: "true"}[podspec.IsStatic(pod)]).Inc()
		f.putFrom(m.successor, plan.Succeeding(pod, m.successor))
	case m.dismissed && f.mirrors[uid] != nil: // the successor was withdrawn too
		f.clearMirror(uid)
	}
}
