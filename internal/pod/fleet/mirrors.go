package fleet

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// SetNode names the Node that owns mirrors.
func (f *Fleet) SetNode(uid types.UID) {
	f.mailbox.Send(func() {
		if uid != f.nodeUID {
			f.nodeUID = uid
			f.announceSync()
		}
	})
}

func (f *Fleet) announceSync() {
	if f.synced && f.nodeUID != "" {
		for _, uid := range slices.Sorted(maps.Keys(f.members)) {
			f.members[uid].worker.Synced(f.nodeUID)
		}
	}
}

// staticUID is the pod that a mirror stands for.
func staticUID(mirror *v1.Pod) types.UID {
	if uid := types.UID(mirror.Annotations[v1.MirrorPodAnnotationKey]); validUID(uid) {
		return uid
	}
	return mirror.UID
}

func (f *Fleet) setMirrors(pods []*v1.Pod) {
	present := map[types.UID]bool{}
	for _, pod := range pods {
		present[pod.UID] = true
	}
	for _, uid := range slices.Sorted(maps.Keys(f.mirrors)) {
		if !present[f.mirrors[uid].UID] {
			f.lostMirror(f.mirrors[uid])
		}
	}
	// A mirror that came and went while the watch was broken is known only to the worker that made it.
	for _, view := range f.All() {
		mirrorIsGone := podspec.IsStatic(view.Pod) && view.APIUID != "" && !present[view.APIUID]
		if m := f.members[view.Pod.UID]; m != nil && mirrorIsGone {
			m.worker.LostMirror(view.APIUID)
		}
	}
	for _, pod := range pods {
		if podspec.IsMirror(pod) {
			f.sawMirror(pod)
		}
	}
}

func (f *Fleet) sawMirror(mirror *v1.Pod) {
	uid := staticUID(mirror)
	f.mirrors[uid] = mirror
	if m := f.members[uid]; m != nil {
		m.worker.SawMirror(mirror)
	} else {
		f.clearMirror(uid)
	}
}

// clearMirror removes a mirror that stands for nothing, once the manifests have been read.
// What is still on the node under that UID is left to its own source's answer.
func (f *Fleet) clearMirror(uid types.UID) {
	mirror := f.mirrors[uid]
	if f.leftovers[uid] != nil || !f.answered[podspec.SourceFile] || !f.answered[podspec.SourceHTTP] {
		return
	}
	sketch := f.leftover(uid).sketch
	sketch.Namespace, sketch.Name = mirror.Namespace, mirror.Name
	sketch.Annotations[podspec.SourceAnnotation] = podspec.SourceFile
	f.clearOrphan(uid)
}

func (f *Fleet) lostMirror(mirror *v1.Pod) {
	uid := staticUID(mirror)
	if known := f.mirrors[uid]; known != nil && known.UID == mirror.UID {
		delete(f.mirrors, uid)
	}
	if m := f.members[uid]; m != nil {
		m.worker.LostMirror(mirror.UID)
	}
}
