package sim

import (
	"bytes"
	"cmp"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// Rule is a promise of the agent's. Each is judged by the models' truth, never by what the agent believes.
type Rule string

// The rules.
const (
	OneSandbox        Rule = "one live sandbox per pod"
	OneInstance       Rule = "one live instance per container"
	RunsOnce          Rule = "a run-once container starts at most once"
	InitOrder         Rule = "init order holds in every sandbox"
	NoNeedlessStop    Rule = "no container is stopped without a cause"
	SetUpComesFirst   Rule = "a container starts only with its volumes, cgroup and devices"
	TeardownComesLast Rule = "nothing is taken from a pod that still runs"
	Fits              Rule = "no admission or resize exceeds what is allocatable"
	Exclusive         Rule = "host ports and static pods' names have one holder"
	Protected         Rule = "no static or system pod is evicted"
	TerminalIsFinal   Rule = "terminal phases are final, and mean that all has stopped"
	CountsNeverFall   Rule = "restart counts never fall"
	ForeignSurvives   Rule = "other writers' fields survive"
	StatusIsTrue      Rule = "status says nothing untrue"
	NoPanic           Rule = "the agent does not panic"
	Converges         Rule = "everything converges"
	NothingLeaks      Rule = "nothing leaks"
)

func (w *world) storyOfInstance(c *containerd.Container) *story {
	return w.storyOf(c.Sandbox.Config.Annotations)
}

func uidOf(s *containerd.Sandbox) types.UID { return types.UID(s.Config.Metadata.Uid) }

// alive returns a running instance of the pod, or nil.
func (w *world) alive(uid types.UID) *containerd.Container {
	for _, c := range w.runtime.Containers {
		if c.Alive && uidOf(c.Sandbox) == uid {
			return c
		}
	}
	return nil
}

func (w *world) mustHaveStopped(rule Rule, uid types.UID, what string) {
	if c := w.alive(uid); c != nil {
		w.broke(rule, "%v still runs at %s", c, what)
	}
}

// forget notes that the disk has lost or refused a record. Static pods may share a UID.
func (w *world) forget(uid types.UID) {
	for _, story := range w.stories {
		story.forgotten = story.forgotten || story.pod.UID == uid
	}
}

// lifeEnded lets a static pod whose files are gone begin afresh under the same UID.
func (w *world) lifeEnded(uid types.UID) {
	for _, story := range w.stories {
		if story.pod.UID == uid && podspec.IsStatic(story.pod) {
			story.runs = nil
		}
	}
}

func (w *world) sandboxReady(s *containerd.Sandbox) {
	w.note("runtime", "has sandbox %s for %s #%d", s.ID, uidOf(s), s.Config.Metadata.Attempt)
	story := w.storyOf(s.Config.Annotations)
	for _, other := range w.runtime.Sandboxes {
		if other == s || !other.Ready || uidOf(other) != uidOf(s) || story.renumbered {
			continue
		}
		// A call that timed out can outlive its manifest, whose successor may have the same UID.
		begunEarlier := cmp.Or(cmp.Compare(len(s.ID), len(other.ID)), cmp.Compare(s.ID, other.ID)) < 0
		if !begunEarlier || w.storyOf(other.Config.Annotations) == story {
			w.broke(OneSandbox, "%s has %s and %s", uidOf(s), other.ID, s.ID)
		}
		w.storyOf(other.Config.Annotations).meddled = true // the agent now starts afresh
	}
}

func (w *world) started(c *containerd.Container) {
	w.note("runtime", "starts %v", c)
	story, held := w.storyOfInstance(c), w.holdingsOf(uidOf(c.Sandbox))
	w.instances[c.ID], held.logs[logFile{c.Name(), int32(c.Config.Metadata.Attempt)}] = c, true
	if story.ended {
		w.broke(TerminalIsFinal, "%v starts after the pod has ended", c)
	}
	if !held.mounted || held.cgroup == nil || !held.hardware && story.pod.Annotations[hardwareAnnotation] != "" {
		w.broke(SetUpComesFirst, "%v starts with %+v", c, *held)
	}
	w.checkNeighbours(c, story)
	w.checkRunsOnce(c, story)
	w.checkInitOrder(c, story)
	story.runs = append(story.runs, c)
	if w.strikes(earlyExit) {
		code := pick[int32](w, 0, 1, 1, ruleCode)
		w.After(pick(w, 0, w.Between(0, 10*time.Second)), func() { w.runtime.Exit(c, code) })
	}
}

func (w *world) exited(c *containerd.Container) {
	w.instances[c.ID] = c
	w.note("runtime", "has %v exit with %d", c, c.ExitCode)
	// Once an exit has ended the pod or restarted all of it, the agent may stop the rest.
	story := w.storyOfInstance(c)
	spec, role := podspec.Container(story.pod, c.Name())
	if role != podspec.Ephemeral && (c.ExitCode == ruleCode && spec.RestartPolicyRules != nil ||
		!apiserver.Restarts(story.pod, spec, c.ExitCode) && (role == podspec.Main || c.ExitCode != 0)) {
		story.decisiveExit = true
	}
}

func (w *world) stopping(c *containerd.Container) {
	if story := w.storyOfInstance(c); !story.meddled && !story.decisiveExit && story.pod.Spec.ActiveDeadlineSeconds == nil {
		w.broke(NoNeedlessStop, "%v is stopped", c)
	}
}

func (w *world) checkNeighbours(c *containerd.Container, story *story) {
	for _, other := range w.runtime.Containers {
		if other == c || !other.Alive {
			continue
		}
		if uidOf(other.Sandbox) == uidOf(c.Sandbox) && other.Name() == c.Name() {
			w.broke(OneInstance, "%v and %v", other, c)
		}
		rival := w.storyOfInstance(other)
		if rival == story || rival.forgotten || story.forgotten {
			continue
		}
		if story.pod.Spec.Containers[0].Ports != nil && rival.pod.Spec.Containers[0].Ports != nil ||
			podspec.IsStatic(story.pod) && rival.pod.Name == story.pod.Name {
			w.broke(Exclusive, "%v runs beside %v", c, other)
		}
	}
}

// checkRunsOnce allows a second start where the API's rules ask for it: after an exit that the policy restarts,
// with another image or size, in a new sandbox for an init container, and when a rule restarts all containers.
func (w *world) checkRunsOnce(c *containerd.Container, story *story) {
	spec, role := podspec.Container(story.pod, c.Name())
	earlier := story.lastRun(c.Name())
	switch {
	case earlier == nil, story.forgotten && w.runtime.Container(earlier.ID) == nil: // nothing may be left to tell of it
		return
	case role == podspec.Ephemeral:
	case apiserver.MayRestartAll(story.pod), spec.Image != "image", spec.ResizePolicy != nil,
		role == podspec.Init && earlier.Sandbox != c.Sandbox && story.pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return
	case apiserver.Restarts(story.pod, spec, 1): // it runs until it has succeeded
		if earlier.ExitCode != 0 || story.meddled || role != podspec.Init && apiserver.Restarts(story.pod, spec, 0) {
			return
		}
	case apiserver.Restarts(story.pod, spec, earlier.ExitCode):
		return
	}
	w.broke(RunsOnce, "%v starts after %v exited with %d", c, earlier, earlier.ExitCode)
}

func (w *world) checkInitOrder(c *containerd.Container, story *story) {
	_, role := podspec.Container(story.pod, c.Name())
	if role == podspec.Ephemeral {
		return
	}
	inSandbox := func(name string, fits func(*containerd.Container) bool) bool {
		return slices.ContainsFunc(story.runs, func(run *containerd.Container) bool {
			return run.Sandbox == c.Sandbox && run.Name() == name && fits(run)
		})
	}
	isAlive := func(run *containerd.Container) bool { return run.Alive }
	passed := false
	for other, otherRole := range podspec.Containers(story.pod) {
		switch passed = passed || other.Name == c.Name(); {
		case other.Name == c.Name(), otherRole == podspec.Ephemeral:
		case passed:
			if role == podspec.Init && inSandbox(other.Name, isAlive) {
				w.broke(InitOrder, "%v starts while %s runs", c, other.Name)
			}
		case otherRole == podspec.Sidecar:
			if !inSandbox(other.Name, func(*containerd.Container) bool { return true }) {
				w.broke(InitOrder, "%v starts before sidecar %s", c, other.Name)
			}
		case otherRole == podspec.Init:
			if inSandbox(other.Name, isAlive) || !inSandbox(other.Name, func(run *containerd.Container) bool { return run.ExitCode == 0 }) {
				w.broke(InitOrder, "%v starts before init container %s has succeeded", c, other.Name)
			}
		}
	}
}

// grantChanged judges a grant as the ledger makes it.
func (a *agent) grantChanged(uid types.UID) {
	w, grant, story := a.w, a.ledger.Grant(uid), a.w.byUID[uid]
	if story == nil {
		return
	}
	if verdict := grant.Verdict; verdict != nil {
		story.meddled = true
		if podspec.IsProtected(story.pod) && (verdict.Reason == podspec.ReasonEvicted || verdict.Reason == podspec.ReasonPreempting) {
			w.broke(Protected, "%s is %s", uid, verdict.Reason)
		}
	}
	if grant.Allocation == nil || grant.Verdict != nil {
		return
	}
	before, wasBooked := a.booked[uid]
	a.booked[uid] = grant.Allocation.Claim.Requests.Cpu().MilliValue()
	if a.booked[uid] <= before || !wasBooked && w.wasOnNode(uid, story) {
		return
	}
	var total int64
	shares := map[types.UID]int64{}
	for other := range w.byUID {
		_, booked := a.booked[other]
		if allocation := a.ledger.Grant(other).Allocation; allocation != nil && (booked || w.alive(other) != nil) {
			shares[other] = allocation.Claim.Requests.Cpu().MilliValue()
			total += shares[other]
		}
	}
	if total > w.allocatable {
		w.broke(Fits, "granting %s %dm makes %dm of %dm: %v", uid, a.booked[uid], total, w.allocatable, shares)
	}
}

// wasOnNode reports whether a restarted agent may book the pod without admission.
func (w *world) wasOnNode(uid types.UID, story *story) bool {
	shown := slices.Concat(story.pod.Status.InitContainerStatuses, story.pod.Status.ContainerStatuses)
	return len(story.runs) > 0 || story.renumbered ||
		slices.ContainsFunc(shown, func(c v1.ContainerStatus) bool { return c.ContainerID != "" }) ||
		slices.ContainsFunc(w.runtime.Sandboxes, func(s *containerd.Sandbox) bool { return uidOf(s) == uid })
}

func (w *world) deleting(pod *v1.Pod, uid types.UID) {
	w.note("api", "is asked to delete %s", uid)
	if pod == nil || pod.UID != uid || podspec.IsMirror(pod) {
		return
	}
	w.mustHaveStopped(TeardownComesLast, uid, "its deletion")
	if held := w.holdingsOf(uid); pod.DeletionTimestamp == nil || held.mounted || held.hardware {
		w.broke(TeardownComesLast, "%s is deleted with %+v", uid, *held)
	}
}

func (w *world) patched(before *v1.Pod, patch []byte, after *v1.Pod, err error) {
	if apierrors.IsBadRequest(err) {
		w.broke(ForeignSurvives, "%v, in %s", err, patch)
	}
	if err != nil {
		return
	}
	w.note("api", "has %v", status{after})
	if w.Patched != nil && !bytes.HasPrefix(patch, []byte("[")) { // a JSON patch is applied by the real library
		w.Patched(before, patch, after)
	}
	if !reflect.DeepEqual(conditionOf(before, gateType), conditionOf(after, gateType)) {
		w.broke(ForeignSurvives, "%s changes a foreign condition", patch)
	}
	story := w.storyOf(after.Annotations)
	switch phase := after.Status.Phase; {
	case podspec.IsTerminal(before.Status.Phase):
		if phase != before.Status.Phase {
			w.broke(TerminalIsFinal, "%s goes from %s to %s", after.UID, before.Status.Phase, phase)
		}
	case podspec.IsTerminal(phase):
		w.checkEnding(after, story)
	}
	for c := range podspec.Containers(after) {
		was, is := apiserver.ContainerStatus(&before.Status, c.Name), apiserver.ContainerStatus(&after.Status, c.Name)
		// Only a rejected pod's statuses may go, and nothing of such a pod has run.
		rejected := is == nil && was != nil && was.ContainerID == "" && was.RestartCount == 0 && len(story.runs) == 0 && story.meddled
		if was != nil && (is == nil || is.RestartCount < was.RestartCount) && !rejected && !podspec.IsMirror(after) {
			w.broke(CountsNeverFall, "%v follows %v", status{after}, status{before})
		}
		if is != nil {
			w.checkContainerStatus(after, is)
		}
	}
}

func (w *world) checkEnding(pod *v1.Pod, story *story) {
	story.ended = !podspec.IsMirror(pod)
	if slices.ContainsFunc(story.runs, func(run *containerd.Container) bool { return run.Alive }) || isTrue(pod, v1.PodReady) {
		w.broke(TerminalIsFinal, "%v has not stopped", status{pod})
	}
	for _, c := range pod.Status.ContainerStatuses {
		// An instance that was taken from the runtime may never have been seen.
		last := story.lastRun(c.Name)
		failed := last != nil && last.ExitCode != 0 && w.runtime.Container(last.ID) != nil
		if pod.Status.Phase == v1.PodSucceeded && (c.State.Terminated == nil || failed) {
			w.broke(StatusIsTrue, "%v has not succeeded", status{pod})
		}
	}
	// The reason goes with the record, if that is damaged while the pod stops.
	late := pod.Status.Reason == podspec.ReasonDeadline || story.damaged && pod.Spec.ActiveDeadlineSeconds != nil
	if !story.meddled && !story.decisiveExit && !late {
		w.broke(StatusIsTrue, "%v has no cause to end", status{pod})
	}
}

// checkContainerStatus lets a status be late, but not wrong.
func (w *world) checkContainerStatus(pod *v1.Pod, shown *v1.ContainerStatus) {
	if c := w.instances[bareID(shown.ContainerID)]; shown.State.Running != nil && (c == nil || !c.Ran || c.Name() != shown.Name) ||
		shown.Ready && shown.State.Waiting != nil {
		w.broke(StatusIsTrue, "container %s does not run in %v", shown.Name, status{pod})
	}
	for _, ended := range []*v1.ContainerStateTerminated{shown.State.Terminated, shown.LastTerminationState.Terminated} {
		if ended == nil {
			continue
		}
		c := w.instances[bareID(ended.ContainerID)]
		if c != nil && c.Alive || ended.Reason != "ContainerStatusUnknown" && (c == nil || c.ExitCode != ended.ExitCode) {
			w.broke(StatusIsTrue, "container %s did not end so in %v", shown.Name, status{pod})
		}
	}
}
