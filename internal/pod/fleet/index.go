package fleet

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
	"cleat/internal/pod/worker"
)

// endedLength is how many pods are remembered after they have left.
const endedLength = 32

// Index finds workers and their latest snapshots. It implements podview.Lister, and is safe for concurrent use.
// It is made before the fleet, so that the parts which workers use can be given it.
type Index struct {
	mu      sync.Mutex
	workers map[types.UID]*worker.Worker
	views   map[types.UID]*podview.Pod
	names   map[string][]types.UID
	ended   []*podview.Pod
	changed chan struct{} // nil while nobody waits
	waiting []func()      // for the next change

	sourcesAnswered, complete bool
	leftovers                 int
	awaited                   podview.Awaited

	observers []func(*podview.Pod) // never changed once there are workers
}

// NewIndex returns an empty index.
func NewIndex() *Index {
	return &Index{workers: map[types.UID]*worker.Worker{}, views: map[types.UID]*podview.Pod{}, names: map[string][]types.UID{}}
}

// Wake has a pod's worker plan again.
func (x *Index) Wake(uid types.UID) {
	if w := x.worker(uid); w != nil {
		w.Wake()
	}
}

// DependencyChanged tells a pod's worker that something has changed which the pod is made from, or waits for.
func (x *Index) DependencyChanged(uid types.UID, dependency podspec.Dependency) {
	if w := x.worker(uid); w != nil {
		w.DependencyChanged(dependency)
	}
}

// Restart passes on to a pod's worker what plan.RestartsFor has made of a person's wish.
func (x *Index) Restart(uid types.UID, restarts map[string]int32) {
	if w := x.worker(uid); w != nil {
		w.Restart(restarts)
	}
}

// Noticed passes the figures of a mishap on to a pod's worker.
func (x *Index) Noticed(uid types.UID, figures vitals.Figures) {
	if w := x.worker(uid); w != nil {
		w.Noticed(figures)
	}
}

// WakeAll is for a change to the node.
func (x *Index) WakeAll() {
	x.mu.Lock()
	uids := slices.Sorted(maps.Keys(x.workers))
	x.mu.Unlock()
	for _, uid := range uids {
		x.Wake(uid)
	}
}

// All implements podview.Lister. The pods are ordered by namespace and name.
func (x *Index) All() []*podview.Pod {
	x.mu.Lock()
	views := slices.Collect(maps.Values(x.views))
	x.mu.Unlock()
	slices.SortFunc(views, func(a, b *podview.Pod) int {
		return cmp.Or(cmp.Compare(a.Pod.Namespace, b.Pod.Namespace), cmp.Compare(a.Pod.Name, b.Pod.Name), cmp.Compare(a.Pod.UID, b.Pod.UID))
	})
	return views
}

// ByUID implements podview.Lister.
func (x *Index) ByUID(uid types.UID) *podview.Pod {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.views[uid]
}

// ByName implements podview.Lister.
func (x *Index) ByName(namespace, name string) (found *podview.Pod) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, uid := range x.names[namespace+"/"+name] {
		if found == nil || found.Ending {
			found = x.views[uid]
		}
	}
	return found
}

// Ended implements podview.Lister.
func (x *Index) Ended() []*podview.Pod {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.ended
}

// Changed implements podview.Lister.
func (x *Index) Changed() <-chan struct{} {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.changed == nil {
		x.changed = make(chan struct{})
	}
	return x.changed
}

// AfterChange is Changed for a state machine: it calls wake once, when any pod next changes.
func (x *Index) AfterChange(wake func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.waiting = append(x.waiting, wake)
}

// Complete reports whether every source has answered, and every pod that they gave has had a snapshot.
func (x *Index) Complete() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.complete = x.complete || x.sourcesAnswered && len(x.views) == len(x.workers)
	return x.complete
}

// KnowsAll is Complete, and that nothing is on the node of a pod which has been left alone.
func (x *Index) KnowsAll() bool {
	complete := x.Complete()
	x.mu.Lock()
	defer x.mu.Unlock()
	return complete && x.leftovers == 0
}

// Awaited tells how far the API server's pods are known.
func (x *Index) Awaited() podview.Awaited {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.awaited
}

// ShowsAPIPods reports whether the API server's pods, or those that stand in for them, have all had a snapshot.
func (x *Index) ShowsAPIPods() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return (x.awaited.Answered || x.awaited.Recalled) && len(x.views) == len(x.workers)
}

func (x *Index) noteProgress(sourcesAnswered bool, leftovers int, awaited podview.Awaited) {
	var waiting []func()
	x.mu.Lock()
	if awaited.Answered != x.awaited.Answered || awaited.Recalled != x.awaited.Recalled {
		waiting = x.change()
	}
	x.sourcesAnswered, x.leftovers, x.awaited = sourcesAnswered, leftovers, awaited
	x.mu.Unlock()
	for _, wake := range waiting {
		wake()
	}
}

// Observe has each worker call saw with each of its snapshots. Call it before the fleet is made.
func (x *Index) Observe(saw func(*podview.Pod)) { x.observers = append(x.observers, saw) }

func (x *Index) worker(uid types.UID) *worker.Worker {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.workers[uid]
}

func (x *Index) add(uid types.UID, w *worker.Worker) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.workers[uid] = w
}

func (x *Index) remove(uid types.UID) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.workers, uid)
}

func (x *Index) publish(view *podview.Pod) {
	for _, saw := range x.observers {
		saw(view)
	}
	for _, wake := range x.store(view) {
		wake()
	}
}

func (x *Index) store(view *podview.Pod) (waiting []func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	uid := view.Pod.UID
	if x.views[uid] == nil {
		name := podspec.FullName(view.Pod)
		x.names[name] = append(x.names[name], uid)
	}
	x.views[uid] = view
	if !view.GoneAt.IsZero() {
		name := podspec.FullName(view.Pod)
		if x.names[name] = slices.DeleteFunc(x.names[name], func(other types.UID) bool { return other == uid }); len(x.names[name]) == 0 {
			delete(x.names, name)
		}
		delete(x.views, uid)
		if len(view.Pod.Spec.Containers) > 0 {
			x.ended = append([]*podview.Pod{view}, x.ended[:min(len(x.ended), endedLength-1)]...)
		}
	}
	return x.change()
}

// change tells those who wait for one. The caller holds the lock, and calls the results once it does not.
func (x *Index) change() (waiting []func()) {
	if x.changed != nil {
		close(x.changed)
		x.changed = nil
	}
	waiting, x.waiting = x.waiting, nil
	return waiting
}
