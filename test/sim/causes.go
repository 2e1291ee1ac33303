package sim

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// What may make the agent stop an instance or a sandbox, or end a pod.

// reaction is how long the agent may take to act on what it has been told, if its threads are starved.
const reaction = 1500 * time.Millisecond

// exitCodeLost is what counts as the exit code of an instance that vanished unseen.
const exitCodeLost = 137

// condemn gives the agent a cause to stop one instance or one sandbox.
func (w *world) condemn(id string) { w.condemned[id] = true }

// allowEnd lets the node end a pod with that reason in its status. Call it where the model has made the reason true.
func (w *world) allowEnd(uid types.UID, reason string) {
	for _, story := range w.storiesOf(uid) {
		story.grounds[reason] = true
	}
}

// expireGrounds is for a new agent. It has to find its own grounds, unless the disk binds it to an earlier decision.
func (w *world) expireGrounds() {
	for _, story := range w.stories {
		if story.unrecorded {
			story.forgotten = w.Elapsed()
		}
		if verdict := w.records[string(story.pod.UID)].Verdict; verdict == nil {
			clear(story.grounds)
		} else if story.takenBack[verdict.Reason] {
			story.grounds[verdict.Reason] = true
		}
	}
}

// age is the monotonic clock plus the wall clock's steps forward: no reading of either says that more time has passed.
func (w *world) age() time.Duration { return w.Elapsed() + w.leaps }

// leastAge is its opposite: no reading says that less has.
func (w *world) leastAge() time.Duration { return w.Elapsed() - w.setbacks }

func (w *world) pastDeadline(story *story) bool {
	const rounding = time.Second // of the start time in a status
	limit := story.pod.Spec.ActiveDeadlineSeconds
	return limit != nil && w.age()-story.born >= time.Duration(*limit)*time.Second-rounding
}

// waitedOutPlugin reports whether a pod that could run elsewhere has waited for its device plugin as long as it has to.
func (w *world) waitedOutPlugin(story *story) bool {
	const patience = 40 * time.Second
	return story.missedPlugin && !podspec.IsStatic(story.pod) && w.age()-story.unassignedSince >= patience
}

func (w *world) hasGrounds(story *story, reason string) bool {
	wiped := !slices.ContainsFunc(story.sandboxes, func(s *containerd.Sandbox) bool { return slices.Contains(w.runtime.Sandboxes, s) })
	lostWithDevices := (wiped || story.pruned) && story.largest[gpu] > 0 && w.ranItsCourse(story)
	return story.grounds[reason] || reason == podspec.ReasonHardware && (w.waitedOutPlugin(story) || lostWithDevices)
}

// mayEnd reports whether anything ends the pod as a whole.
func (w *world) mayEnd(story *story) bool {
	unwanted := story.pod.DeletionTimestamp != nil || podspec.IsTerminal(story.pod.Status.Phase)
	outOfTime := w.pastDeadline(story) || w.waitedOutPlugin(story)
	return unwanted || len(story.grounds) > 0 || outOfTime || w.ranItsCourse(story)
}

// ranItsCourse reports whether the pod's own restart policies end it.
func (w *world) ranItsCourse(story *story) bool {
	mainsFinished := true
	for spec, role := range podspec.Containers(story.pod) {
		finished, failed := w.mayHaveFinished(story, spec)
		if role == podspec.Init && (failed || w.cutShort(story, spec)) {
			return true
		}
		mainsFinished = mainsFinished && (finished || role != podspec.Main)
	}
	lostItsSandbox := slices.ContainsFunc(story.instances, func(c *containerd.Container) bool { return w.condemned[c.Sandbox.ID] })
	return mainsFinished || story.pod.Spec.RestartPolicy == v1.RestartPolicyNever && lostItsSandbox
}

// cutShort reports whether a run-once container lost its sandbox while it ran.
func (w *world) cutShort(story *story, spec *v1.Container) bool {
	last, runsOnce := story.lastRun(spec.Name), spec.RestartPolicy != nil && *spec.RestartPolicy == v1.ContainerRestartPolicyNever
	return runsOnce && last != nil && w.fateOf(last.ID).interrupted && w.doomed(last.Sandbox)
}

// mayHaveFinished judges a container's newest instance. One that is no longer in the runtime may have gone unseen.
func (w *world) mayHaveFinished(story *story, spec *v1.Container) (finished, failed bool) {
	for _, c := range []*containerd.Container{newest(story.instances, spec.Name), story.lastRun(spec.Name)} {
		switch {
		case c == nil, c.Alive:
		case w.runtime.Container(c.ID) == nil && !apiserver.Restarts(story.pod, spec, exitCodeLost):
			return true, true
		case c.Exited() && !apiserver.Restarts(story.pod, spec, c.ExitCode):
			return true, c.ExitCode != 0
		}
	}
	return false, false
}

// doomed reports whether the model has taken the sandbox from its pod, or the pod's manifest from under it.
func (w *world) doomed(s *containerd.Sandbox) bool {
	withdrawn := w.storyOf(s.Config.Annotations).withdrawn
	return w.condemned[s.ID] || withdrawn > 0 && s.Begun < withdrawn+reaction
}

// mayReplace reports whether there is a cause to stop the instance and run the container again.
func (w *world) mayReplace(c *containerd.Container) bool {
	return w.condemned[c.ID] || w.doomed(c.Sandbox) || w.outdated(c)
}

// outdated reports whether the user has asked for something that takes a new instance.
func (w *world) outdated(c *containerd.Container) bool {
	story := w.storyOfInstance(c)
	spec, _ := podspec.Container(story.pod, c.Name())
	return c.Config.Image.UserSpecifiedImage != spec.Image || story.resizeRestarts(c)
}

// resizeRestarts reports whether the pod was given resources that the instance cannot take in place.
func (s *story) resizeRestarts(c *containerd.Container) bool {
	for _, given := range slices.Backward(s.sizings) {
		spec, _ := podspec.Container(given.pod, c.Name())
		if spec == nil {
			return false
		}
		for _, policy := range spec.ResizePolicy {
			if !wasMadeWith(c, spec, policy.ResourceName) {
				return true
			}
		}
		if given.at < c.Begun-reaction {
			break
		}
	}
	return false
}

func wasMadeWith(c *containerd.Container, spec *v1.Container, name v1.ResourceName) bool {
	made := c.Config.Linux.Resources
	if name == v1.ResourceCPU {
		return made.CpuShares == crispec.CPUShares(spec.Resources.Requests.Cpu().MilliValue())
	}
	return made.MemoryLimitInBytes == spec.Resources.Limits.Memory().Value() // the model's limits follow its requests
}

// restartedWithAll reports whether an exit restarts all containers that were made before that one's successor.
func (s *story) restartedWithAll(c *containerd.Container) bool {
	for i, trigger := range s.instances {
		spec, _ := podspec.Container(s.pod, trigger.Name())
		asks := len(spec.RestartPolicyRules) > 0 && spec.RestartPolicyRules[0].Action == v1.ContainerRestartRuleActionRestartAllContainers
		if !asks || trigger.ExitCode != ruleCode {
			continue
		}
		overtaken := slices.ContainsFunc(s.instances[i+1:], func(next *containerd.Container) bool {
			return next.Name() == trigger.Name() && next.Ran && next.Begun < c.Begun
		})
		if !overtaken {
			return true
		}
	}
	return false
}

// goesWithTheMains reports whether the instance is a sidecar or a debug container, and each main container has finished or may be stopped for good.
func (w *world) goesWithTheMains(c *containerd.Container) bool {
	story := w.storyOfInstance(c)
	for spec, role := range podspec.Containers(story.pod) {
		finished, _ := w.mayHaveFinished(story, spec)
		last := newest(story.instances, spec.Name)
		stopsForGood := last != nil && w.condemned[last.ID] && !apiserver.Restarts(story.pod, spec, exitCodeLost)
		if role == podspec.Main && !finished && !stopsForGood {
			return false
		}
	}
	_, role := podspec.Container(story.pod, c.Name())
	return role == podspec.Sidecar || role == podspec.Ephemeral
}

func (w *world) stopping(c *containerd.Container) {
	story := w.storyOfInstance(c)
	switch {
	case w.condemned[c.ID], w.doomed(c.Sandbox), story.restartedWithAll(c), w.mayEnd(story), w.goesWithTheMains(c):
	case w.outdated(c):
		w.fateOf(c.ID).asked = true
	default:
		w.broke(NoNeedlessStop, "%v is stopped", c)
	}
	w.condemn(c.ID) // a stop that had its cause may be seen through
}

func (w *world) sandboxStopping(s *containerd.Sandbox) {
	if !w.doomed(s) && !w.mayEnd(w.storyOf(s.Config.Annotations)) {
		w.broke(NoNeedlessStop, "sandbox %s of %s is stopped", s.ID, uidOf(s))
	}
	w.condemn(s.ID)
}
