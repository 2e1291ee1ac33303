package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// whyNotConverged compares the node and the API with what the specs ask for. It is empty if they agree.
func (w *world) whyNotConverged() string {
	if w.agent == nil {
		return "the agent is down"
	}
	if len(w.agent.pressure) > 0 {
		return fmt.Sprint("the node keeps ", w.agent.pressure)
	}
	wanted := map[types.UID]bool{w.stuck: true}
	for _, name := range staticNames {
		switch manifest, mirror := w.manifests[name], w.api.Pod(name); {
		case manifest == nil && mirror != nil:
			return fmt.Sprintf("mirror %s stands for nothing", mirror.UID)
		case manifest != nil && (mirror == nil || w.storyOf(mirror.Annotations).pod != manifest):
			return fmt.Sprintf("%s has no mirror", manifest.UID)
		}
	}
	for _, pod := range w.api.List() {
		story := w.storyOf(pod.Annotations)
		if wanted[story.pod.UID] = true; pod.UID == w.stuck {
			continue
		}
		if why := w.whyPodDiffers(pod, story); why != "" {
			return fmt.Sprintf("%s: %v", why, status{pod})
		}
	}
	return cmp.Or(w.traceOfOthers(wanted), w.whyHardwareDiffers(), w.whyRecoveryDiffers())
}

func (w *world) whyPodDiffers(pod *v1.Pod, story *story) string {
	uid := story.pod.UID
	held := w.holdingsOf(uid)
	var sandbox *containerd.Sandbox
	for _, s := range w.runtime.Sandboxes {
		switch {
		case uidOf(s) != uid:
		case s.Ready:
			sandbox = s
		case s.IP != "":
			return "a dead sandbox keeps its address"
		}
	}
	switch ended := podspec.IsTerminal(pod.Status.Phase); {
	case pod.Status.ObservedGeneration != generationToObserve(pod) && pod.DeletionTimestamp == nil:
		return "the status is of an older spec"
	case pod.DeletionTimestamp != nil && (!ended || pod.Finalizers == nil):
		return "the deletion is not over"
	case ended && (sandbox != nil || w.alive(uid) != nil || held.mounted() || held.cgroup != nil):
		return "a finished pod still holds something"
	case ended && podspec.IsMirror(pod) && !mayFinish(pod):
		return "a static pod is kept down"
	case ended:
		return ""
	case pod.Spec.ActiveDeadlineSeconds != nil:
		return "the deadline has passed"
	case sandbox == nil || pod.Status.Phase != v1.PodRunning:
		return "the pod does not run"
	case w.storyOf(sandbox.Config.Annotations) != story:
		return "the sandbox is of another manifest"
	case !pod.Spec.HostNetwork && pod.Status.PodIP != sandbox.IP:
		return "the address is not the sandbox's"
	}
	return w.whyRunningPodDiffers(pod, story)
}

// mayFinish reports whether any exit could be the last of one of the pod's containers.
func mayFinish(pod *v1.Pod) bool {
	for c, role := range podspec.Containers(pod) {
		if !apiserver.Restarts(pod, c, 1) || role == podspec.Main && !apiserver.Restarts(pod, c, 0) {
			return true
		}
	}
	return false
}

func (w *world) whyRunningPodDiffers(pod *v1.Pod, story *story) string {
	resizePending := isTrue(pod, v1.PodResizePending)
	if isTrue(pod, v1.PodResizeInProgress) || resizePending && w.agent.hasRoomFor(pod) {
		return "the resize is not over"
	}
	if cgroup := w.holdingsOf(story.pod.UID).cgroup; cgroup == nil || !resizePending && *cgroup != envelopeOf(pod) {
		return "the pod's cgroup is wrong"
	}
	allRun, mainRuns := true, false
	for spec, role := range podspec.Containers(pod) {
		shown := apiserver.ContainerStatus(&pod.Status, spec.Name)
		i := slices.IndexFunc(story.runs, func(run *containerd.Container) bool { return run.Alive && run.Name() == spec.Name })
		switch {
		case shown == nil:
			return spec.Name + " has no status"
		case i >= 0:
			why := whyInstanceDiffers(story.runs[i], spec, role, shown)
			// Only the record tells what a resize has left.
			if why == "" && role != podspec.Ephemeral && !story.forgot(story.runs[i].Begun) {
				why = whySizeDiffers(story.runs[i], spec, shown, resizePending)
			}
			if why != "" {
				return spec.Name + " " + why
			}
			mainRuns = mainRuns || role == podspec.Main
		case shown.State.Terminated == nil:
			return spec.Name + " neither runs nor has finished"
		case role == podspec.Main || role == podspec.Sidecar:
			if allRun = false; apiserver.Restarts(pod, spec, shown.State.Terminated.ExitCode) {
				return spec.Name + " is not restarted"
			}
		}
	}
	switch {
	case !mainRuns:
		return "the pod does not end"
	case isTrue(pod, v1.ContainersReady) != allRun || !isTrue(pod, v1.PodInitialized),
		isTrue(pod, v1.PodReady) != (allRun && (pod.Spec.ReadinessGates == nil || isTrue(pod, gateType))):
		return "the conditions are wrong"
	}
	return ""
}

func whyInstanceDiffers(c *containerd.Container, spec *v1.Container, role podspec.Role, shown *v1.ContainerStatus) string {
	switch {
	case shown.State.Running == nil || bareID(shown.ContainerID) != c.ID:
		return "runs as " + c.ID + ", which the status does not show"
	case role == podspec.Ephemeral:
	case !shown.Ready:
		return "is not ready"
	case c.Config.Image.UserSpecifiedImage != spec.Image:
		return "runs an old image"
	}
	return ""
}

func whySizeDiffers(c *containerd.Container, spec *v1.Container, shown *v1.ContainerStatus, resizePending bool) string {
	switch {
	case !enforces(c, &v1.Container{Resources: *shown.Resources}):
		return "has other resources than the status shows"
	case !resizePending && !equality.Semantic.DeepEqual(*shown.Resources, spec.Resources):
		return "has other resources than the spec asks for"
	}
	return ""
}

// traceOfOthers names something on the node that belongs to none of the wanted pods.
func (w *world) traceOfOthers(wanted map[types.UID]bool) string {
	for _, s := range w.runtime.Sandboxes {
		if !wanted[uidOf(s)] {
			return fmt.Sprintf("sandbox %s of %s is left", s.ID, uidOf(s))
		}
	}
	for _, c := range w.runtime.Containers {
		if !wanted[uidOf(c.Sandbox)] {
			return fmt.Sprintf("%v is left", c)
		}
	}
	for _, uid := range slices.Sorted(maps.Keys(w.holdings)) {
		if _, recorded := w.records[string(uid)]; !wanted[uid] && (recorded || !w.holdings[uid].empty()) {
			return fmt.Sprintf("%s has left %+v, and a record: %v", uid, *w.holdings[uid], recorded)
		}
	}
	return w.storage.whatIsSpare()
}

// whatIsLeft looks inside the agent too.
func (w *world) whatIsLeft() string {
	if pods := w.api.List(); len(pods) > 0 {
		return fmt.Sprintf("the API still has %v", status{pods[0]})
	}
	if trace := cmp.Or(w.traceOfOthers(nil), w.whyHardwareDiffers()); trace != "" {
		return trace
	}
	a := w.agent
	requested, _ := a.ledger.Usage()
	// The fleet, the evictor, the stager, the hardware manager and any router are machines. The runtime's watcher is a task.
	machines := 4
	if w.recovery.enabled {
		machines++
	}
	if a.Machines > machines || a.Tasks > 1 || len(a.index.All())+len(a.held)+len(a.tracked) > 0 || !requested.Pods().IsZero() || len(requested) > 1 {
		return fmt.Sprintf("the agent has %d machines, %d tasks, %d snapshots, the objects of %v, the logs of %v, and %s pods booked",
			a.Machines, a.Tasks, len(a.index.All()), slices.Sorted(maps.Keys(a.held)), a.tracked, requested.Pods())
	}
	return ""
}

func generationToObserve(pod *v1.Pod) int64 {
	if podspec.IsMirror(pod) {
		return 0
	}
	return pod.Generation
}
