package report_test

import (
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/report"
)

func mirrored(t tester) *world {
	w := staticWorld(t)
	w.want(running())
	w.expect(time.Hour, "create patch")
	return w
}

func TestAMirrorWaitsForTheNodeAndIsOwnedByIt(t *testing.T) {
	w := staticWorld(t)
	w.r = newReporter()
	w.want(running())
	w.expect(time.Hour, "")
	w.must("nothing is owed to a server that may not exist", w.r.Settled())
	w.r.Synced("node-uid")
	w.expect(0, "create patch")
	owner := w.pod.OwnerReferences[0]
	w.must("owned", owner.UID == "node-uid" && owner.Name == "node" && *owner.Controller && owner.BlockOwnerDeletion == nil)
	w.must("marked", w.pod.Annotations[v1.MirrorPodAnnotationKey] == "hash-1" && !podspec.IsMirror(w.own))
	w.edit(func(pod *v1.Pod) { pod.Generation = 2 })
	w.expect(0, "")
	w.must("not the mirror's generation", w.pod.Status.ObservedGeneration == 1 && w.condition(v1.PodReady).ObservedGeneration == 1)
}

func TestAMirrorIsReplaced(t *testing.T) {
	annotate := func(key, value string) func(*v1.Pod) { return func(pod *v1.Pod) { pod.Annotations[key] = value } }
	for name, c := range map[string]struct {
		spoil func(w *world)
		want  string
	}{
		"when gone":        {func(w *world) { w.remove() }, "create patch"},
		"when terminating": {func(w *world) { w.edit(terminate) }, "delete create patch"},
		"when terminal":    {func(w *world) { w.edit(func(pod *v1.Pod) { pod.Status.Phase = v1.PodFailed }) }, "delete create patch"},
		"with a new Node":  {func(w *world) { w.r.Synced("new-node") }, "delete create patch"},
		"of another hash":  {func(w *world) { w.edit(annotate(v1.MirrorPodAnnotationKey, "old")) }, "delete create patch"},
		"of another manifest under a pinned UID": {func(w *world) {
			w.edit(annotate(podspec.ManifestAnnotation, "old"))
			annotate(podspec.ManifestAnnotation, "new")(w.own)
		}, "delete create patch"},
		"that the watch never showed": {func(w *world) {
			w.r, w.own = newReporter(), staticPod("hash-2")
			w.r.Synced("node-uid")
			w.want(running())
		}, "create get delete create patch"},
		"that goes just after it stood in the way": {func(w *world) {
			w.r, w.own, w.deaf = newReporter(), staticPod("hash-2"), true
			w.r.Synced("node-uid")
			w.want(running())
			w.before = func(verb report.Verb) error {
				if verb == report.Get {
					w.remove()
				}
				return nil
			}
		}, "create get create patch"},
		"that refuses the status": {func(w *world) {
			old := w.pod.UID
			w.edit(func(pod *v1.Pod) { pod.Status.ContainerStatuses[0].RestartCount = 3 })
			w.before = func(verb report.Verb) error {
				if verb == report.Patch && w.pod.UID == old {
					return apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, "web", nil)
				}
				return nil
			}
		}, "patch patch patch delete create patch"},
	} {
		t.Run(name, func(t *testing.T) {
			w := mirrored(t)
			old := w.pod.UID
			c.spoil(w)
			w.expect(time.Hour, c.want)
			w.must("a new mirror has the status", w.pod.UID != old && w.pod.Status.Phase == v1.PodRunning && w.r.Copy().UID == w.pod.UID)
		})
	}
}

func TestUpstreamsMirrorIsKept(t *testing.T) {
	w := mirrored(t)
	w.own.Annotations[podspec.ManifestAnnotation] = "digest"
	w.want(running())
	w.expect(time.Hour, "")
}

func TestAMirrorThatCannotBeMadeCostsLittle(t *testing.T) {
	for name, obstruct := range map[string]func(w *world){
		"an ordinary pod has its name": func(w *world) { w.remove(); w.add(&v1.Pod{Spec: w.own.Spec}) },
		"a finalizer holds the old":    func(w *world) { w.edit(func(pod *v1.Pod) { pod.Finalizers = []string{"hold"}; terminate(pod) }) },
		"a webhook spoils each":        func(w *world) { w.remove(); w.admit = func(pod *v1.Pod) { pod.OwnerReferences[0].UID = "x" } },
	} {
		t.Run(name, func(t *testing.T) {
			w := mirrored(t)
			obstruct(w)
			calls := w.run(time.Hour)
			w.must("few requests", len(strings.Fields(calls)) < 300)
			w.must("an ordinary pod is never deleted", !strings.HasPrefix(name, "an ordinary") || !strings.Contains(calls, "delete"))
			w.admit = nil
			w.remove()
			w.run(30 * time.Second)
			w.must("it is made once the way is clear", w.pod != nil && w.pod.Status.Phase == v1.PodRunning)
		})
	}
}

func TestAWithdrawnPodDeletesOnlyItsOwnMirror(t *testing.T) {
	w := mirrored(t)
	w.r.Want(w.now, report.Wish{Pod: w.own, Status: failed(), Withdrawn: true})
	w.expect(time.Hour, "")
	mirror := w.pod
	for _, pod := range []*v1.Pod{w.own, mirror, nil} {
		w.r = newReporter()
		w.r.Saw(w.store(mirror.DeepCopy()))
		w.r.Want(w.now, report.Wish{Pod: pod, Withdrawn: true, Cleared: true})
		w.expect(time.Hour, "delete")

		successor := mirror.DeepCopy()
		successor.Annotations[v1.MirrorPodAnnotationKey] = "hash-2"
		w.add(successor)
		w.expect(time.Hour, "")
		w.must("settled", w.r.Settled())
		w.remove()
		w.watch()
	}
}
