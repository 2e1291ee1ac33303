package worker

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/base/metrics"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/report"
)

// tally is what the metrics need to remember of a pod. Nothing else reads it.
type tally struct {
	wasUp, allRan bool
	// startingOwnUsers means that a start in a user namespace has been counted, and no failure of it yet.
	startingOwnUsers bool
	// excused is the time in which images were pulled, up to pulledUntil.
	excused      time.Duration
	pulledUntil  time.Time
	writingSince time.Time
}

var firstNetworkPod sync.Once

func (w *Worker) measure(before *plan.Plan, began time.Time) {
	kind, now, status := "sync", w.env.Scheduler.Now(), &w.plan.Memory.Status
	if before.Pod == nil {
		kind = "create"
		w.countArrival(began)
	}
	metrics.PodWorker.WithLabelValues(kind).Observe(now.Sub(began).Seconds())
	if before.Pod != nil {
		w.countPendingResize(before, now)
	}
	if w.origin.Found || status.Phase != v1.PodRunning {
		return
	}
	if !w.tally.wasUp {
		w.tally.wasUp = true
		metrics.PodStart.Observe(now.Sub(w.seenAt).Seconds())
	}
	if !w.tally.allRan && !slices.ContainsFunc(status.ContainerStatuses, func(c v1.ContainerStatus) bool { return c.State.Running == nil }) {
		w.tally.allRan = true
		w.countStart(status, now)
	}
}

func (w *Worker) countArrival(now time.Time) {
	if w.origin.Withdrawn {
		metrics.Orphans.Inc()
		return
	}
	metrics.PodWorkerStart.Observe(now.Sub(w.seenAt).Seconds())
	metrics.PodSize.Observe(float64(len(w.pod.Spec.Containers)))
}

func (w *Worker) countStart(status *v1.PodStatus, now time.Time) {
	total := now.Sub(cmp.Or(w.pod.CreationTimestamp.Time, w.seenAt))
	own := total - w.tally.excused
	for _, c := range status.InitContainerStatuses {
		if ran := c.State.Terminated; ran != nil {
			own -= ran.FinishedAt.Sub(ran.StartedAt.Time)
		}
	}
	metrics.PodStartTotal.Observe(max(0, total.Seconds()))
	metrics.PodStartSLI.Observe(max(0, own.Seconds()))
	if !w.pod.Spec.HostNetwork {
		firstNetworkPod.Do(func() { metrics.FirstNetworkPodStart.Set(max(0, own.Seconds())) })
	}
}

func (w *Worker) typeOf(container string) string {
	switch _, role := podspec.Container(w.pod, container); role {
	case podspec.Init, podspec.Sidecar:
		return "init_container"
	case podspec.Ephemeral:
		return "ephemeral_container"
	default:
		return "container"
	}
}

// countBegun takes each attempt at a sandbox for a start of the pod, and each pull for one of its container.
func (w *Worker) countBegun(step plan.Step) {
	switch step.Kind {
	case plan.RunSandbox:
		metrics.PodsStarted.Inc()
		if w.tally.startingOwnUsers = !ptr.Deref(w.pod.Spec.HostUsers, true); w.tally.startingOwnUsers {
			metrics.UserNamespacedPodsStarted.Inc()
		}
	case plan.PullImage:
		metrics.ContainersStarted.WithLabelValues(w.typeOf(step.Container)).Inc()
	default:
	}
}

func (w *Worker) countEnded(t *task, now time.Time, problem *podspec.Problem) {
	if t.cancelled && problem != nil {
		return
	}
	switch t.Kind {
	case plan.PullImage: // pulls overlap
		w.tally.excused += min(now.Sub(t.Began), now.Sub(w.tally.pulledUntil))
		w.tally.pulledUntil = now
	case plan.CreateContainer:
		volumes, outcome := float64(len(w.images[t.Container].Volumes)), metrics.ImageVolumesMounted
		if problem != nil {
			outcome = metrics.ImageVolumeErrors
		}
		metrics.ImageVolumes.Add(volumes)
		outcome.Add(volumes)
	case plan.ResizeContainer:
		metrics.ResizeDuration.WithLabelValues(strconv.FormatBool(problem == nil)).Observe(float64(now.Sub(t.Began).Milliseconds()))
	default:
	}
	if problem != nil {
		w.countFailed(t.Step, problem)
	}
}

// countFailed looks beyond the sandbox for a pod with its own users, since most trouble with those shows in the first container.
func (w *Worker) countFailed(step plan.Step, problem *podspec.Problem) {
	switch step.Kind {
	case plan.RunSandbox:
		metrics.PodStartErrors.Inc()
	case plan.PullImage, plan.CreateContainer, plan.StartContainer, plan.PostStart:
		metrics.ContainerStartErrors.WithLabelValues(w.typeOf(step.Container), problem.Reason).Inc()
	default:
	}
	starts := step.Kind == plan.RunSandbox || step.Kind == plan.CreateContainer || step.Kind == plan.StartContainer
	if starts && w.tally.startingOwnUsers && !w.tally.wasUp {
		w.tally.startingOwnUsers = false
		metrics.UserNamespacedPodStartErrors.Inc()
	}
}

func (w *Worker) countExit(instance *plan.Instance) {
	metrics.ContainersEnded.WithLabelValues(w.typeOf(instance.Name), strconv.Itoa(int(instance.ExitCode)), instance.Reason).Inc()
}

// countAdmission counts here, and not in the ledger, because a pod can also be rejected for its devices or volumes.
func (w *Worker) countAdmission() {
	before, now := &w.seen.Memory.Record, &w.plan.Memory.Record
	if now.Verdict != before.Verdict && now.Verdict.Rejection != nil {
		metrics.AdmissionRejections.WithLabelValues(now.Verdict.Rejection.Label()).Inc()
	}
	if before.Allocation == nil && now.Allocation != nil {
		metrics.Admissions.WithLabelValues(resourceLevels(w.pod), strings.ToLower(string(podspec.QOS(w.pod)))).Inc()
	}
}

func resourceLevels(pod *v1.Pod) string {
	isSet := func(r *v1.ResourceRequirements) bool { return r != nil && len(r.Requests)+len(r.Limits) > 0 }
	inContainers := false
	for c := range podspec.Containers(pod) {
		inContainers = inContainers || isSet(&c.Resources)
	}
	switch inPod := isSet(pod.Spec.Resources); {
	case inPod && inContainers:
		return "pod_and_container_level"
	case inPod:
		return "pod_level"
	case inContainers:
		return "container_level"
	}
	return ""
}

func countResizes(old, pod *v1.Pod) {
	if old.Generation == pod.Generation {
		return
	}
	for c := range podspec.Containers(pod) {
		if was, _ := podspec.Container(old, c.Name); was != nil {
			countChanges("requests", was.Resources.Requests, c.Resources.Requests)
			countChanges("limits", was.Resources.Limits, c.Resources.Limits)
		}
	}
}

func pendingResize(p *plan.Plan) (pending v1.PodCondition) {
	if i := slices.IndexFunc(p.Memory.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodResizePending }); i >= 0 {
		pending = p.Memory.Status.Conditions[i]
	}
	return pending
}

func (w *Worker) countPendingResize(before *plan.Plan, now time.Time) {
	was, is := pendingResize(before), pendingResize(&w.plan)
	if is.Reason == v1.PodReasonInfeasible && (was.Reason != is.Reason || was.ObservedGeneration != is.ObservedGeneration) {
		metrics.ResizesInfeasible.WithLabelValues(cmp.Or(w.seen.Grant.Holdup.Rejection.Obstacle, "insufficient_node_allocatable")).Inc()
	}
	if was.Reason != v1.PodReasonDeferred || is.Reason != "" {
		return
	}
	resolution := "reverted"
	switch {
	case w.plan.Stage != plan.Alive:
		resolution = "terminated"
	case !sameSizes(before.Pod, w.plan.Pod):
		trigger := "pods_removed"
		if resolution = "accepted"; was.ObservedGeneration != w.pod.Generation {
			trigger = "pod_resized"
		}
		metrics.ResizesUndeferred.WithLabelValues(trigger).Inc()
	}
	metrics.ResizeDeferrals.WithLabelValues(resolution, podspec.PriorityBucket(w.pod)).Observe(now.Sub(was.LastTransitionTime.Time).Seconds())
}

func sameSizes(a, b *v1.Pod) bool {
	same := func(x, y v1.Container) bool { return equality.Semantic.DeepEqual(x.Resources, y.Resources) }
	return equality.Semantic.DeepEqual(a.Spec.Resources, b.Spec.Resources) &&
		slices.EqualFunc(a.Spec.Containers, b.Spec.Containers, same) && slices.EqualFunc(a.Spec.InitContainers, b.Spec.InitContainers, same)
}

func countChanges(requirement string, before, after v1.ResourceList) {
	for _, name := range []v1.ResourceName{v1.ResourceCPU, v1.ResourceMemory} {
		from, to, operation := before[name], after[name], "decrease"
		switch {
		case from.Equal(to):
			continue
		case from.IsZero():
			operation = "add"
		case to.IsZero():
			operation = "remove"
		case from.Cmp(to) < 0:
			operation = "increase"
		}
		metrics.ResizesAsked.WithLabelValues(string(name), requirement, operation).Inc()
	}
}

func (w *Worker) countWriting(request *report.Request) {
	if request.Verb == report.Patch {
		w.tally.writingSince = cmp.Or(w.tally.writingSince, w.env.Scheduler.Now())
	}
}

func (w *Worker) countWritten(reply report.Reply) {
	if since := w.tally.writingSince; !since.IsZero() && reply.Err == nil {
		w.tally.writingSince = time.Time{}
		metrics.StatusWrites.Observe(w.env.Scheduler.Now().Sub(since).Seconds())
	}
}
