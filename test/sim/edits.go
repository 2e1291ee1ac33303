package sim

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// What users and controllers do.

func (w *world) somePod() *v1.Pod {
	names := slices.DeleteFunc(slices.Clone(apiNames), func(name string) bool {
		pod := w.api.Pod(name)
		return pod == nil || podspec.IsTerminal(pod.Status.Phase) && w.Chance(0.7)
	})
	if len(names) == 0 {
		return nil
	}
	return w.api.Pod(pick(w, names...))
}

// edit changes some pod, if change finds it fit for that.
func (w *world) edit(change func(pod *v1.Pod, story *story) (detail string)) string {
	pod := w.somePod()
	if pod == nil {
		return nothing
	}
	edited := pod.DeepCopy()
	detail := change(edited, w.byUID[pod.UID])
	if detail == nothing {
		return nothing
	}
	w.api.Update(pod.Name, func(stored *v1.Pod) { *stored = *edited })
	return fmt.Sprint(pod.UID, " ", detail)
}

func (w *world) someContainer(pod *v1.Pod) *v1.Container {
	var all []*v1.Container
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral {
			all = append(all, c)
		}
	}
	return pick(w, all...)
}

func (w *world) deletePod() string {
	pod := w.somePod()
	if pod == nil {
		return nothing
	}
	usual := *pod.Spec.TerminationGracePeriodSeconds
	grace := pick(w, usual, usual, usual, 1, 0)
	_ = w.api.Delete(pod.Name, pod.UID, grace) // it exists
	return fmt.Sprint(pod.UID, " grace=", grace)
}

func (w *world) forceDelete(pod *v1.Pod) {
	_ = w.api.Delete(pod.Name, pod.UID, 0) // it exists
	w.api.Update(pod.Name, func(held *v1.Pod) { held.Finalizers = nil })
}

func (w *world) replacePod() string {
	pod := w.somePod()
	if pod == nil {
		return nothing
	}
	w.forceDelete(pod)
	return fmt.Sprint(pod.UID, " by ", w.createNamed(pod.Name))
}

func (w *world) changeImage() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		c := w.someContainer(pod)
		pod.Generation++
		c.Image = fmt.Sprint("image", pod.Generation)
		return c.Name
	})
}

func (w *world) resizePod() string {
	return w.edit(func(pod *v1.Pod, story *story) string {
		c := w.someContainer(pod)
		if c.Resources.Requests.Cpu().IsZero() || isPinned(c) || story.protected || pod.DeletionTimestamp != nil {
			return nothing
		}
		pod.Generation++
		requests := size{v1.ResourceCPU: c.Resources.Requests.Cpu().MilliValue(), v1.ResourceMemory: c.Resources.Requests.Memory().Value()}
		name, amount := pick(w, v1.ResourceCPU, v1.ResourceMemory), pick[int64](w, 100, 100, 300, 600, 1200, 3000)
		requests[name] = amounts(amount, amount)[name]
		setResources(c, resources(requests, !c.Resources.Limits.Memory().IsZero()))
		return fmt.Sprint(c.Name, " to ", requests)
	})
}

// shrinkBelowUse asks for a limit that the kernel could enforce only by killing.
func (w *world) shrinkBelowUse() string {
	return w.edit(func(pod *v1.Pod, story *story) string {
		c := w.someContainer(pod)
		least, run := amounts(c.Resources.Requests.Cpu().MilliValue(), 100), story.lastRun(c.Name)
		hasMore := run != nil && run.Alive && run.Resources.MemoryLimitInBytes > 2*least[v1.ResourceMemory]
		if !hasMore || isPinned(c) || pod.DeletionTimestamp != nil {
			return nothing
		}
		pod.Generation++
		w.memorySurges[run.ID] = w.newSurge(run.Resources.MemoryLimitInBytes)
		setResources(c, resources(least, true))
		return c.Name
	})
}

func (w *world) addEphemeral() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		name := fmt.Sprint("e", len(pod.Spec.EphemeralContainers))
		pod.Generation++
		var mounts []v1.VolumeMount
		if w.Chance(0.6) {
			mounts = []v1.VolumeMount{{Name: debugVolume, MountPath: "/" + debugVolume}}
		}
		if mounts != nil && w.Chance(0.5) {
			w.hideConfigMap(debugVolume, w.Between(time.Second, 40*time.Second))
			w.count(debugVolumeFails, string(pod.UID))
		}
		pod.Spec.EphemeralContainers = append(pod.Spec.EphemeralContainers, v1.EphemeralContainer{
			EphemeralContainerCommon: v1.EphemeralContainerCommon{
				Name: name, Image: "image", VolumeMounts: mounts,
				Command: containerd.Program{Seconds: pick(w, 0, 5, containerd.Forever)}.Command(),
			},
		})
		return name
	})
}

func (w *world) touchPod() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		pod.Labels = map[string]string{"touched": pod.ResourceVersion, serviceLabel: pod.Labels[serviceLabel]}
		return ""
	})
}

func conditionOf(pod *v1.Pod, kind v1.PodConditionType) *v1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return &pod.Status.Conditions[i]
	}
	return nil
}

func isTrue(pod *v1.Pod, kind v1.PodConditionType) bool {
	condition := conditionOf(pod, kind)
	return condition != nil && condition.Status == v1.ConditionTrue
}

// scribble is another writer's change to a status.
func (w *world) scribble(pod *v1.Pod) {
	if conditionOf(pod, gateType) == nil {
		pod.Status.Conditions = append(pod.Status.Conditions, v1.PodCondition{Type: gateType})
	}
	gate := conditionOf(pod, gateType)
	gate.Status, gate.Message = pick(w, v1.ConditionTrue, v1.ConditionTrue, v1.ConditionFalse), pod.ResourceVersion
	pod.Status.NominatedNodeName = pod.ResourceVersion
}

func (w *world) writeGate() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		w.scribble(pod)
		return string(conditionOf(pod, gateType).Status)
	})
}

func (w *world) markUnready() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		if !isTrue(pod, v1.PodReady) {
			return nothing
		}
		conditionOf(pod, v1.PodReady).Status = v1.ConditionFalse
		return ""
	})
}

const reasonNodeLost = "NodeLost"

// markFailed is what the pod collector does when it takes the node for gone.
func (w *world) markFailed() string {
	return w.edit(func(pod *v1.Pod, _ *story) string {
		if podspec.IsTerminal(pod.Status.Phase) {
			return nothing
		}
		pod.Status.Phase, pod.Status.Reason = v1.PodFailed, reasonNodeLost
		return ""
	})
}

// setManifest puts a static pod in the place of another. Either may be missing.
func (w *world) setManifest(name string, pod *v1.Pod) {
	if old := w.manifests[name]; old != nil {
		w.storyOf(old.Annotations).withdrawn = w.Elapsed()
	}
	if delete(w.manifests, name); pod != nil {
		w.manifests[name] = pod
		w.specChanged(pod)
		w.note("user", "writes the manifest of %v", spec{pod})
	}
	if w.agent != nil && w.agent.reading {
		w.agent.readManifests()
	}
}

func (w *world) editManifest() string {
	name := pick(w, staticNames...)
	w.setManifest(name, w.asManifest(w.randomPod(name, true)))
	return name
}

// removeManifest sometimes puts it back, as people do in order to restart a static pod.
func (w *world) removeManifest() string {
	name := pick(w, staticNames...)
	pod := w.manifests[name]
	if pod == nil {
		return nothing
	}
	if w.setManifest(name, nil); w.Chance(0.5) {
		w.After(w.Between(0, 5*time.Second), func() {
			if w.rates != nil && w.manifests[name] == nil {
				w.setManifest(name, pod)
			}
		})
	}
	return name
}

func (w *world) deleteMirror() string {
	mirror := w.api.Pod(pick(w, staticNames...))
	if mirror == nil {
		return nothing
	}
	_ = w.api.Delete(mirror.Name, mirror.UID, pick[int64](w, 0, 30)) // it exists
	return string(mirror.UID)
}

func (w *world) removeEverything() {
	w.note("user", "removes everything")
	for _, name := range staticNames {
		w.setManifest(name, nil)
	}
	for _, pod := range w.api.List() {
		if !podspec.IsMirror(pod) {
			_ = w.api.Delete(pod.Name, pod.UID, *pod.Spec.TerminationGracePeriodSeconds) // it exists
			w.api.Update(pod.Name, func(held *v1.Pod) { held.Finalizers = nil })
		}
	}
}
