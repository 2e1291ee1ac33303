package fleet

import (
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/cri"
)

// leftover is what the node has of a pod that has no worker: it may yet be claimed, or be an orphan.
type leftover struct {
	sketch    *v1.Pod // its source annotation is empty while that is not known
	record    plan.Record
	inRuntime bool
	spared    bool // it was found to be beyond this agent's knowledge
}

// Trace is a pod that has left something on disk or in the kernel. Only the UID is sure to be set.
type Trace struct {
	UID             types.UID
	Namespace, Name string
}

// validUID keeps what others wrote in a label or an annotation from leading out of the pods' folder.
func validUID(uid types.UID) bool {
	return filepath.IsLocal(string(uid)) && uid != "." && !strings.Contains(string(uid), "/")
}

// leftover returns nil for a pod that has a worker.
func (f *Fleet) leftover(uid types.UID) *leftover {
	if f.leftovers[uid] == nil && f.members[uid] == nil && validUID(uid) {
		f.leftovers[uid] = &leftover{sketch: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Annotations: map[string]string{}}}}
	}
	return f.leftovers[uid]
}

// Found gives the pods that have folders, logs, cgroups or devices.
func (f *Fleet) Found(traces []Trace) {
	f.mailbox.Send(func() {
		for _, trace := range traces {
			if left := f.leftover(trace.UID); left != nil && left.sketch.Name == "" {
				left.sketch.Namespace, left.sketch.Name = trace.Namespace, trace.Name
			}
		}
		f.clearOrphans(nil)
	})
}

// Listed gives all that the runtime has. Workers whose picture differs read it again, as do all after a reconnection.
func (f *Fleet) Listed(listing cri.Listing, reconnected bool) {
	f.mailbox.Send(func() {
		for _, uid := range slices.Sorted(maps.Keys(f.members)) {
			if view := f.ByUID(uid); reconnected || view == nil || !listing[uid].Matches(view.Runtime) {
				f.members[uid].worker.Reread()
			}
		}
		for uid, listed := range listing {
			if left := f.leftover(uid); left != nil {
				left.inRuntime = listed.HasBegun()
				listed.Sketch(left.sketch)
			}
		}
		f.clearOrphans(nil)
		f.takeStock()
	})
}

// Hinted passes on a runtime event.
func (f *Fleet) Hinted(hint cri.Hint) {
	if w := f.worker(hint.UID); w != nil {
		w.Hint(hint)
		return
	}
	if hint.Event != runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT {
		return
	}
	// A call that was given up on has worked after all.
	f.mailbox.Send(func() {
		if m := f.members[hint.UID]; m != nil {
			m.worker.Hint(hint)
		} else if f.leftover(hint.UID) != nil {
			f.clearOrphans(nil)
		}
	})
}

// clearOrphans removes the leftovers whose source has answered without them. Nothing is deleted on ignorance:
// one of unknown origin waits for every source.
func (f *Fleet) clearOrphans(claimed map[types.UID]bool) {
	for _, uid := range slices.Sorted(maps.Keys(f.leftovers)) {
		if left := f.leftovers[uid]; f.hasAnswered(left) && !claimed[uid] && !f.spares(left) {
			f.clearOrphan(uid)
		}
	}
	for _, uid := range slices.Sorted(maps.Keys(f.mirrors)) {
		if claimed != nil && !claimed[uid] && f.members[uid] == nil {
			f.clearMirror(uid)
		}
	}
}

func (f *Fleet) hasAnswered(left *leftover) bool {
	return f.allAnswered() || f.answered[sourceOf(left.sketch)]
}

// isUUID tells the form of every UID that an API server gives. A static pod has it only if its manifest says so.
func isUUID(uid types.UID) bool { return len(uid) == 36 && strings.Count(string(uid), "-") == 4 }

// spares reports whether the source that could claim a leftover cannot be asked, or not be understood.
func (f *Fleet) spares(left *leftover) bool {
	uid, source := left.sketch.UID, sourceOf(left.sketch)
	if f.past.Spared(uid) {
		return true
	}
	return f.noAPI && (source == podspec.SourceAPI || source == "" && isUUID(uid))
}

// takeStock tells the ledger and the index how much of the node the fleet does not know.
func (f *Fleet) takeStock() {
	uncounted := false
	for _, uid := range slices.Sorted(maps.Keys(f.leftovers)) {
		switch left := f.leftovers[uid]; {
		case !left.inRuntime:
		case f.spares(left):
			f.spare(left)
		case f.ledger.Grant(uid).Allocation == nil:
			uncounted = true
		}
	}
	f.ledger.SetUncounted(uncounted)
	f.noteProgress(f.allAnswered(), len(f.leftovers), f.awaited())
}

func (f *Fleet) awaited() podview.Awaited {
	if f.answered[podspec.SourceAPI] {
		return podview.Awaited{Answered: true}
	}
	awaited := podview.Awaited{Recalled: f.recalled, Pods: slices.Clone(f.unadmitted)}
	for _, left := range f.leftovers {
		if !podspec.IsStatic(left.sketch) && left.sketch.Name != "" {
			awaited.Pods = append(awaited.Pods, podspec.FullName(left.sketch))
		}
	}
	slices.Sort(awaited.Pods)
	awaited.Pods = slices.Compact(awaited.Pods)
	return awaited
}

// spare keeps the room of a pod that runs on without a worker, if its mirror tells how much that is.
func (f *Fleet) spare(left *leftover) {
	uid := left.sketch.UID
	if !left.spared && f.hasAnswered(left) {
		left.spared = true
		slog.Warn("Leaving a pod as it is, because its source cannot be asked or read", "pod", podspec.FullName(left.sketch), "uid", uid, "source", sourceOf(left.sketch))
	}
	if mirror := f.mirrors[uid]; mirror != nil && podspec.IsStatic(mirror) {
		pod := *mirror
		pod.UID = uid
		f.ledger.Adopt(&pod, f.past.UserIDs(uid))
	}
}

func (f *Fleet) clearOrphan(uid types.UID) *member {
	left := f.leftovers[uid]
	sketch := left.sketch
	if sourceOf(sketch) == "" && f.mirrors[uid] != nil {
		sketch.Annotations[podspec.SourceAnnotation] = podspec.SourceFile
	}
	if podspec.IsStatic(sketch) {
		sketch.Annotations[podspec.HashAnnotation] = string(uid)
	} else {
		sketch.DeletionGracePeriodSeconds = new(int64) // only a forced deletion does not wait for the node
	}
	if left.inRuntime {
		f.ledger.AdoptSketch(sketch, f.past.UserIDs(uid)) // its successor has to wait for it
	}
	f.ledger.End(uid)
	return f.start(worker.Origin{Pod: sketch, Withdrawn: true})
}
