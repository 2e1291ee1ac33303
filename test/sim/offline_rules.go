package sim

import (
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// The rules of offline recovery. Those in rules.go hold too: above all, nothing starts once the API has shown the pod's end.
const (
	WishHolds      Rule = "a pod that its controller would replace runs again during an outage"
	ComebackIsDue  Rule = "a pod comes back only if its owner would have it, and after its back-off"
	NoOldRecord    Rule = "a volume that another node could have is not mounted on an old record"
	ImageHasRun    Rule = "a container falls back only on an image that it has run"
	ServicesWork   Rule = "a ready pod is reached by its Service's name while the cluster cannot route to it"
	LocalCountsAre Rule = "the restart counts that the node shows never fall"
)

func isKeptUp(pod *v1.Pod) bool {
	return metav1.GetControllerOf(pod) != nil && pod.Spec.RestartPolicy == v1.RestartPolicyAlways
}

// Readmit judges a comeback, and opens the books for it.
func (l ledgerPort) Readmit(uid types.UID) plan.Holdup {
	w, story := l.w, l.w.byUID[uid]
	verdict := l.ledger.Grant(uid).Verdict
	delete(l.judged, uid)
	refusal := l.ledger.Readmit(uid)
	if refusal != (plan.Holdup{}) {
		l.judged[uid] = l.ledger.Grant(uid)
		return refusal
	}
	pod, shutDown := story.pod, verdict.Kind() == podspec.ShutDown || w.records[string(uid)].Verdict.Kind() == podspec.ShutDown || story.grounds[podspec.ReasonShutdown]
	cutShort := len(story.grounds) > 0 || w.hasGrounds(story, podspec.ReasonHardware)
	switch owned := metav1.GetControllerOf(pod) != nil; {
	case !w.recovery.enabled, podspec.IsStatic(pod), pod.Spec.RestartPolicy == v1.RestartPolicyNever:
		w.broke(ComebackIsDue, "%s comes back", uid)
	case !isKeptUp(pod) && !shutDown && (!owned || !cutShort):
		w.broke(ComebackIsDue, "%s comes back, although nobody would replace it", uid)
	case l.shuttingDown || len(l.pressure) > 0 && !story.protected:
		w.broke(ComebackIsDue, "%s comes back while the node has %v, or shuts down", uid, l.pressure)
	case !shutDown && w.since(story.released) < firstCrashWait-reaction:
		w.broke(ComebackIsDue, "%s comes back %v after its end", uid, w.since(story.released))
	}
	w.count(podComesBack, string(uid))
	maps.Copy(story.takenBack, story.grounds)
	clear(story.grounds)
	story.cameBack = w.Elapsed()
	l.forgetAttempts(uid)
	return refusal
}

// mayRunAfterComeback allows what the pod's replacement would run.
func (w *world) mayRunAfterComeback(earlier *containerd.Container, story *story) bool {
	return earlier.Begun < story.cameBack && isKeptUp(story.pod)
}

// sawView holds what `cleat pods` shows to what it has shown before, under any agent.
func (a *agent) sawView(view *podview.Pod) {
	story := a.w.byUID[view.Pod.UID]
	if story == nil || podspec.IsStatic(story.pod) || len(view.Pod.Spec.Containers) == 0 || view.Withdrawn || a.listed && !a.wasRecalled(view.Pod.UID) {
		return
	}
	for _, shown := range slices.Concat(view.Pod.Status.InitContainerStatuses, view.Pod.Status.ContainerStatuses) {
		if before := story.shownCounts[shown.Name]; shown.RestartCount < before && story.forgotten == 0 && a.w.hasTraceOf(story, shown.Name, before) {
			a.w.broke(LocalCountsAre, "container %s had %d restarts before %v", shown.Name, before, status{view.Pod})
		}
		story.shownCounts[shown.Name] = shown.RestartCount
	}
}

// hasTraceOf reports whether the attempt was started. One that never was leaves nothing but what the runtime may lose.
func (w *world) hasTraceOf(story *story, container string, attempt int32) bool {
	return slices.ContainsFunc(story.runs, func(c *containerd.Container) bool {
		return c.Name() == container && int32(c.Config.Metadata.Attempt) == attempt
	})
}

func (a *agent) wasRecalled(uid types.UID) bool {
	return slices.ContainsFunc(a.recalled, func(pod *v1.Pod) bool { return pod.UID == uid })
}

func (w *world) checkReuse(pod *v1.Pod, c *v1.Container, id string) {
	if story := w.storyOf(pod.Annotations); !story.createFailed && !slices.ContainsFunc(story.instances, func(run *containerd.Container) bool {
		return run.Name() == c.Name && run.Config.Image.Image == id && run.Config.Image.UserSpecifiedImage == c.Image
	}) {
		w.broke(ImageHasRun, "%s of %s falls back on %q for %s", c.Name, pod.UID, id, c.Image)
	}
}

// mayBeTaken reports whether the cluster could give one of its claims to another node.
func (s *storage) mayBeTaken(name string) bool {
	return slices.Contains(claimNames, name) && (s.attaches() || name == exclusiveClaim)
}

// checkAcquired is for a claim that has been acquired, and is not mounted, without an answer from the API server.
func (s *storage) checkAcquired(uid types.UID, name string) {
	if s.mayBeTaken(name) {
		s.w.broke(NoOldRecord, "%s gets %s", uid, name)
	}
	s.w.count(claimRecalled, name)
}

// checkShop looks at the pods at the end of a long outage.
func (w *world) checkShop() {
	a := w.agent
	for _, view := range a.index.All() {
		story := w.byUID[view.Pod.UID]
		if story == nil || podspec.IsStatic(view.Pod) || view.Withdrawn || view.Pod.UID == w.stuck {
			continue
		}
		if why := w.whyNotUp(view.Pod, story); why != "" && w.mustRunOffline(view, story) {
			w.broke(WishHolds, "%s: %v", why, status{view.Pod})
		}
		ready := isTrue(view.Pod, v1.PodReady) && !view.Ending && view.Pod.Labels[serviceLabel] != ""
		if ip := view.Pod.Status.PodIP; ready && (!a.listed || ip != view.ReportedIP) {
			if why := w.whyUnreachable(view.Pod.Name, ip); why != "" {
				w.broke(ServicesWork, "%s: %v", why, status{view.Pod})
			}
		}
	}
	for _, pod := range a.recalled {
		if record := w.records[string(pod.UID)]; a.index.ByUID(pod.UID) == nil && record.Allocation != nil && !a.listed && pod.UID != w.stuck {
			w.broke(WishHolds, "%s was kept and admitted, and has no worker", pod.UID)
		}
	}
}

func (w *world) whyNotUp(pod *v1.Pod, story *story) string {
	for _, c := range pod.Spec.Containers {
		if last := story.lastRun(c.Name); apiserver.Restarts(pod, &c, 0) && (last == nil || !last.Alive) {
			return c.Name + " does not run"
		}
	}
	return ""
}

// mustRunOffline reports whether the owner wants the pod, the cluster has not heard of its end, and the node has all that it needs.
func (w *world) mustRunOffline(view *podview.Pod, story *story) bool {
	pod, record := view.Pod, w.records[string(view.Pod.UID)]
	told := record.Told || story.ended || podspec.IsTerminal(story.pod.Status.Phase) || pod.DeletionTimestamp != nil
	if !isKeptUp(pod) || told || pod.Spec.ActiveDeadlineSeconds != nil || len(story.runs) == 0 || story.forgotten > 0 {
		return false
	}
	needsServer := len(pod.Spec.ResourceClaims) > 0 || slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool {
		return w.storage.mayBeTaken(volume.Name)
	})
	for c, role := range podspec.Containers(pod) {
		last := story.lastRun(c.Name)
		hasImage := w.images[c.Image] && (c.ImagePullPolicy != v1.PullAlways || last != nil && record.Containers[c.Name].Images[c.Image] != "")
		mayFail := role == podspec.Init && !apiserver.Restarts(pod, c, 1)
		needsServer = needsServer || role != podspec.Ephemeral && (!hasImage && w.holds(registryDown) || mayFail)
	}
	return !needsServer && w.hasRoomForAll()
}

// hasRoomForAll reports whether all the pods that the agent has would fit together, so that none waits for another's room.
func (w *world) hasRoomForAll() bool {
	total, ports := size{}, 0
	for _, view := range w.agent.index.All() {
		if story := w.byUID[view.Pod.UID]; story != nil {
			if total.add(story.largest); hasHostPort(story) {
				ports++
			}
		}
	}
	return ports < 2 && !slices.ContainsFunc(counted, func(name v1.ResourceName) bool { return total[name] > w.allocatable[name] })
}

// whyRecoveryDiffers is for when the outage is long over.
func (w *world) whyRecoveryDiffers() string {
	if w.standsIn() {
		return "the node still routes Services itself"
	}
	for _, pod := range w.api.List() {
		life, has := w.recovery.tokens[pod.UID]
		if now := w.Now(); has && w.alive(pod.UID) != nil && pod.UID != w.stuck && (now.After(life.Expires) || life.Expires.Sub(now) > tokenLife+time.Hour) {
			return fmt.Sprintf("%s has a token that ends at %v", pod.UID, life.Expires)
		}
	}
	return ""
}
