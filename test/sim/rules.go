package sim

import (
	"bytes"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// Rule is a promise of the agent's. Each is judged by the models' truth, never by what the agent believes.
type Rule string

// The rules.
const (
	OneSandbox         Rule = "one live sandbox per pod"
	OneInstance        Rule = "one live instance per container"
	RunsOnce           Rule = "a run-once container starts at most once"
	InitOrder          Rule = "init order holds in every sandbox"
	NoNeedlessStop     Rule = "no container is stopped without a cause"
	NoNeedlessVerdict  Rule = "no pod is rejected or preempted without a cause"
	NoNeedlessEviction Rule = "no pod is evicted without a cause"
	BacksOff           Rule = "no step repeats faster than its back-off"
	NoNeedlessWait     Rule = "only a crash makes a container back off"
	MountsWhole        Rule = "every start finds its mounts whole"
	LimitsHold         Rule = "no memory limit is set below what it has to hold"
	SetUpComesFirst    Rule = "a container starts only with its cgroup"
	TeardownComesLast  Rule = "nothing is taken from a pod that still runs"
	Fits               Rule = "no admission or resize exceeds what is allocatable"
	Exclusive          Rule = "host ports and static pods' names have one holder"
	Protected          Rule = "no static or system pod is evicted"
	TerminalIsFinal    Rule = "terminal phases are final, and mean that all has stopped"
	CountsNeverFall    Rule = "restart counts never fall"
	ForeignSurvives    Rule = "other writers' fields survive"
	StatusIsTrue       Rule = "status says nothing untrue"
	NoPanic            Rule = "the agent does not panic"
	Converges          Rule = "everything converges"
	NothingLeaks       Rule = "nothing leaks"
	Replays            Rule = "a recording replays with no difference"
)

func (w *world) mustHaveStopped(rule Rule, uid types.UID, what string) {
	if c := w.alive(uid); c != nil {
		w.broke(rule, "%v still runs at %s", c, what)
	}
}

func (w *world) sandboxListed(s *containerd.Sandbox) {
	story := w.storyOf(s.Config.Annotations)
	if story.sandboxes = append(story.sandboxes, s); s.Ready {
		w.note("runtime", "has sandbox %s for %s #%d", s.ID, uidOf(s), s.Config.Metadata.Attempt)
	}
	for _, other := range w.runtime.Sandboxes {
		if other == s || !other.Ready || uidOf(other) != uidOf(s) {
			continue
		}
		// A call that timed out can outlive the count of attempts, or its manifest, whose successor may have the same UID.
		earlier, later := s, other
		if later.Begun < earlier.Begun {
			earlier, later = later, earlier
		}
		recounted := story.pruned && later.Config.Metadata.Attempt < earlier.Config.Metadata.Attempt
		outlived := earlier == s && w.storyOf(other.Config.Annotations) != story
		if s.Ready && !recounted && !outlived {
			w.broke(OneSandbox, "%s has %s and %s", uidOf(s), other.ID, s.ID)
		}
		if recounted || outlived {
			w.condemn(s.ID)
			w.condemn(other.ID)
		}
	}
}

func (w *world) created(c *containerd.Container) {
	story := w.storyOfInstance(c)
	w.instances[c.ID], story.instances = c, append(story.instances, c)
	w.fateOf(c.ID).created = w.moment()
	w.checkCrashBackOff(c, story)
}

func (w *world) started(c *containerd.Container) {
	w.note("runtime", "starts %v", c)
	story, held := w.storyOfInstance(c), w.holdingsOf(uidOf(c.Sandbox))
	held.logs[logFile{c.Name(), int32(c.Config.Metadata.Attempt)}] = true
	if story.ended {
		w.broke(TerminalIsFinal, "%v starts after the pod has ended", c)
	}
	w.storage.checkStart(c, story.pod)
	if held.cgroup == nil {
		w.broke(SetUpComesFirst, "%v starts with %+v", c, *held)
	}
	w.checkMounts(c, story)
	w.checkSize(c)
	w.checkCgroupHoldsStart(c)
	w.checkHardware(c)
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
	w.note("runtime", "has %v exit with %d", c, c.ExitCode)
	fate := w.fateOf(c.ID)
	fate.ended, fate.interrupted, fate.outdated = w.moment(), w.mayReplace(c), w.outdated(c)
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
		if rival == story || rival.forgot(other.Sandbox.Begun) || story.forgot(c.Sandbox.Begun) {
			continue
		}
		if hasHostPort(story) && hasHostPort(rival) || podspec.IsStatic(story.pod) && rival.pod.Name == story.pod.Name {
			w.broke(Exclusive, "%v runs beside %v", c, other)
		}
	}
}

func (w *world) checkRunsOnce(c *containerd.Container, story *story) {
	if earlier := story.lastRun(c.Name()); earlier != nil && !w.mayRunAgain(earlier, c.Sandbox) {
		w.broke(RunsOnce, "%v starts after %v exited with %d", c, earlier, earlier.ExitCode)
	}
}

// mayRunAgain allows a second start where the API's rules ask for it: after an exit that the policy restarts,
// with another image or size, in a new sandbox for an init container, and when a rule restarts all containers.
func (w *world) mayRunAgain(earlier *containerd.Container, in *containerd.Sandbox) bool {
	story := w.storyOfInstance(earlier)
	spec, role := podspec.Container(story.pod, earlier.Name())
	vanished := w.runtime.Container(earlier.ID) == nil
	// Without the instance, or a clock to go by, the agent cannot tell whether it ended before it was to be replaced.
	fate := w.fateOf(earlier.ID)
	undated := earlier.Ended < w.agentStarted || w.since(fate.ended) == forever
	interrupted := fate.interrupted || vanished && !fate.shownEnded || undated
	initSucceeded := role == podspec.Init && earlier.ExitCode == 0
	switch {
	case vanished && story.forgot(earlier.Begun): // nothing may be left to tell of it
		return true
	case role == podspec.Ephemeral:
		return false
	case story.restartedWithAll(earlier), w.mayRunAfterComeback(earlier, story), apiserver.Restarts(story.pod, spec, earlier.ExitCode) && !initSucceeded:
		return true
	case role == podspec.Init && earlier.Sandbox != in:
		return story.pod.Spec.RestartPolicy != v1.RestartPolicyNever
	case !apiserver.Restarts(story.pod, spec, exitCodeLost):
		return interrupted && w.outdated(earlier)
	}
	// It runs until it is known to have succeeded. A mirror is no record of that.
	return interrupted && w.mayReplace(earlier) || vanished && podspec.IsStatic(story.pod)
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

func (w *world) deleting(pod *v1.Pod, uid types.UID) {
	w.note("api", "is asked to delete %s", uid)
	if pod == nil || pod.UID != uid || podspec.IsMirror(pod) {
		return
	}
	w.mustHaveStopped(TeardownComesLast, uid, "its deletion")
	if held := w.holdingsOf(uid); pod.DeletionTimestamp == nil || held.mounted() {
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
		// Only a rejected pod's statuses may go, and nothing of such a pod is known to have run.
		rejected := is == nil && !w.knownToHaveRun(story) && (len(story.grounds) > 0 || w.waitedOutPlugin(story))
		if was != nil && (is == nil || is.RestartCount < was.RestartCount) && !rejected && !podspec.IsMirror(after) {
			w.broke(CountsNeverFall, "%v follows %v", status{after}, status{before})
		}
		if is != nil {
			w.checkContainerStatus(after, c, is)
			w.checkWaitsForCrash(after, c, is)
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
	if !w.explainsEnd(pod, story) {
		w.broke(StatusIsTrue, "%v has no such cause to end", status{pod})
	}
}

// explainsEnd holds the reason in a terminal status to the model's facts.
func (w *world) explainsEnd(pod *v1.Pod, story *story) bool {
	switch reason := pod.Status.Reason; reason {
	case podspec.ReasonDeadline:
		return w.pastDeadline(story)
	case "":
		lateUnrecorded := story.forgotten > 0 && w.pastDeadline(story) // the reason went with the record
		withdrawn := story.withdrawn > 0 && (len(story.sandboxes) == 0 || w.doomed(story.sandboxes[len(story.sandboxes)-1]))
		return story.pod.DeletionTimestamp != nil || withdrawn || lateUnrecorded || w.ranItsCourse(story)
	default:
		return w.hasGrounds(story, reason)
	}
}

// checkContainerStatus lets a status be late, but not wrong.
func (w *world) checkContainerStatus(pod *v1.Pod, spec *v1.Container, shown *v1.ContainerStatus) {
	c := w.instances[bareID(shown.ContainerID)]
	hasRun := c != nil && c.Ran && c.Name() == shown.Name
	if hasRun {
		w.fateOf(c.ID).shown = true
	}
	switch {
	case shown.State.Running != nil && !hasRun, shown.Ready && shown.State.Waiting != nil:
		w.broke(StatusIsTrue, "container %s does not run in %v", shown.Name, status{pod})
	case shown.State.Running == nil:
	case shown.RestartCount != int32(c.Config.Metadata.Attempt):
		w.broke(StatusIsTrue, "%v has another count in %v", c, status{pod})
	case shown.Ready && spec.ReadinessProbe != nil && !w.passed[ailment{c.ID, plan.ProbeReadiness}],
		shown.Ready && spec.StartupProbe != nil && !w.passed[ailment{c.ID, plan.ProbeStartup}]:
		w.broke(StatusIsTrue, "%v has never passed its probes in %v", c, status{pod})
	}
	for _, ended := range []*v1.ContainerStateTerminated{shown.State.Terminated, shown.LastTerminationState.Terminated} {
		if ended != nil && !w.endedSo(ended) && !w.succeededUnseen(pod, shown.Name, ended) {
			w.broke(StatusIsTrue, "container %s did not end so in %v", shown.Name, status{pod})
		}
	}
}

// succeededUnseen lets a status tell of a success that the agent has inferred, and so has no instance for.
func (w *world) succeededUnseen(pod *v1.Pod, container string, ended *v1.ContainerStateTerminated) bool {
	succeeded := func(c *containerd.Container) bool { return c.Name() == container && c.Exited() && c.ExitCode == 0 }
	return ended.ContainerID == "" && ended.ExitCode == 0 && slices.ContainsFunc(w.storyOf(pod.Annotations).instances, succeeded)
}

func (w *world) endedSo(ended *v1.ContainerStateTerminated) bool {
	id := bareID(ended.ContainerID)
	if ended.Reason == "ContainerStatusUnknown" {
		return w.runtime.Container(id) == nil
	}
	c := w.instances[id]
	w.fateOf(id).shownEnded = true
	if c != nil && !c.Ran && !c.Exited() && w.runtime.Container(id) == nil { // removed while its start failed, so it has no exit
		return ended.Reason == "StartError" && ended.ExitCode == 128
	}
	return c != nil && c.Exited() && c.ExitCode == ended.ExitCode && c.Reason == ended.Reason
}
