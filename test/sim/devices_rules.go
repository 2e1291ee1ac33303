package sim

import (
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

// The rules of hardware. What an instance has is read from the request that the runtime got.
const (
	OneHolder      Rule = "no device or exclusive CPU has two holders"
	HasItsHardware Rule = "no container starts without the devices, claims and CPUs that it asked for"
)

func gpusIn(c *containerd.Container) (ids []string) {
	for _, device := range c.Config.Devices {
		if slices.Contains(gpus, device.HostPath) {
			ids = append(ids, device.HostPath)
		}
	}
	return ids
}

func hasClaim(c *containerd.Container, claim types.UID) bool {
	return slices.ContainsFunc(c.Config.CDIDevices, func(device *runtimeapi.CDIDevice) bool { return device.Name == cdiName(claim) })
}

func cpusOf(c *containerd.Container) cpuset.CPUSet {
	cpus, _ := cpuset.Parse(c.Resources.CpusetCpus) // empty if it makes no sense
	return cpus
}

func claimOf(pod *v1.Pod) types.UID {
	if len(pod.Spec.ResourceClaims) == 0 {
		return ""
	}
	return types.UID(*pod.Spec.ResourceClaims[0].ResourceClaimName)
}

func (w *world) specOf(c *containerd.Container) *v1.Container {
	spec, _ := podspec.Container(w.storyOfInstance(c).pod, c.Name())
	return spec
}

func (w *world) aliveInstances() []*containerd.Container {
	return slices.DeleteFunc(slices.Clone(w.runtime.Containers), func(c *containerd.Container) bool { return !c.Alive })
}

// checkHardware is for an instance that starts.
func (w *world) checkHardware(c *containerd.Container) {
	spec, ids, claim := w.specOf(c), gpusIn(c), claimOf(w.storyOfInstance(c).pod)
	notSetUp := func(id string) bool { return !w.devices.allocated[id] }
	switch {
	case int64(len(ids)) != gpusOf(spec) || slices.ContainsFunc(ids, notSetUp):
		w.broke(HasItsHardware, "%v asks for %d devices and has %v, while the plugin has set up %v", c, gpusOf(spec), ids, w.devices.allocated)
	case len(spec.Resources.Claims) > 0 && (!hasClaim(c, claim) || !w.devices.prepared[claim]):
		w.broke(HasItsHardware, "%v has %v, while the driver has prepared %v", c, c.Config.CDIDevices, w.devices.prepared)
	case isPinned(spec) && (cpusOf(c).Size() != 1 || cpusOf(c).Contains(0)):
		w.broke(HasItsHardware, "%v asks for a CPU of its own, and has %q", c, c.Resources.CpusetCpus)
	}
	for _, other := range w.aliveInstances() {
		sameGPU := slices.ContainsFunc(gpusIn(other), func(id string) bool { return slices.Contains(ids, id) })
		sameCPU := isPinned(spec) && isPinned(w.specOf(other)) && cpusOf(c).Equals(cpusOf(other))
		if other != c && (sameGPU || sameCPU) {
			w.broke(OneHolder, "%v has %v and CPU %v, and %v has %v and CPU %v", c, ids, cpusOf(c), other, gpusIn(other), cpusOf(other))
		}
	}
}

func (w *world) checkNotUsedByOthers(ids []string) {
	for _, c := range w.aliveInstances() {
		if slices.ContainsFunc(gpusIn(c), func(id string) bool { return slices.Contains(ids, id) }) {
			w.broke(OneHolder, "%v are reset for a start while %v has %v", ids, c, gpusIn(c))
		}
	}
}

func (w *world) checkClaimUnused(claim types.UID) {
	for _, c := range w.aliveInstances() {
		if hasClaim(c, claim) {
			w.broke(TeardownComesLast, "claim %s is unprepared while %v runs", claim, c)
		}
	}
}

// judgeRefusal holds picking to admission's count: a pod that was let in may be refused only if its plugin has said
// no, or devices have been unhealthy.
func (w *world) judgeRefusal(pod *v1.Pod, problem *podspec.Problem, asked time.Duration, pluginRefused bool) {
	lately := func(until time.Duration) bool { return asked < until+reaction }
	if short := slices.ContainsFunc(slices.Collect(maps.Values(w.devices.sickUntil)), lately); !short && !pluginRefused {
		w.broke(NoNeedlessVerdict, "%s is refused its hardware: %v", pod.UID, problem)
	}
	if story := w.storyOf(pod.Annotations); !podspec.IsStatic(pod) && !w.knownToHaveRun(story) {
		w.allowEnd(pod.UID, problem.Reason)
	}
}

// whyHardwareDiffers is for a node that has healed.
func (w *world) whyHardwareDiffers() string {
	if w.agent == nil {
		return "the agent is down"
	}
	if w.allocatable[gpu] != int64(len(gpus)) {
		return fmt.Sprintf("the node offers %d devices", w.allocatable[gpu])
	}
	holders, claims := map[types.UID]bool{w.stuck: true}, map[types.UID]bool{}
	for _, pod := range w.api.List() {
		if story := w.storyOf(pod.Annotations); !podspec.IsTerminal(pod.Status.Phase) {
			holders[story.pod.UID], claims[claimOf(pod)] = true, true
		}
	}
	for _, claim := range slices.Sorted(maps.Keys(w.devices.prepared)) {
		if !claims[claim] {
			return fmt.Sprintf("claim %s is left prepared", claim)
		}
	}
	recorded := slices.Sorted(maps.Keys(w.devices.stored.Pods))
	for _, claim := range w.devices.stored.Claims {
		recorded = append(recorded, slices.Sorted(maps.Keys(claim.PodUIDs))...)
	}
	for _, uid := range append(recorded, w.agent.hardware.Holders()...) {
		if !holders[uid] {
			return fmt.Sprintf("%s still holds hardware", uid)
		}
	}
	for _, c := range w.aliveInstances() {
		if why := w.whyHardwareOfInstanceDiffers(c); why != "" && uidOf(c.Sandbox) != w.stuck {
			return fmt.Sprintf("%v %s", c, why)
		}
	}
	return ""
}

func (w *world) whyHardwareOfInstanceDiffers(c *containerd.Container) string {
	var shownHealthy []string
	if pod := w.api.Pod(c.Sandbox.Config.Metadata.Name); pod != nil {
		if shown := apiserver.ContainerStatus(&pod.Status, c.Name()); shown != nil {
			shownHealthy = healthyGPUs(shown)
		}
	}
	if !slices.Equal(shownHealthy, slices.Sorted(slices.Values(gpusIn(c)))) {
		return fmt.Sprintf("has %v, and its status shows %v as healthy", gpusIn(c), shownHealthy)
	}
	if !w.devices.staticCPU || isPinned(w.specOf(c)) {
		return ""
	}
	shared := allCPUs
	for _, story := range w.stories {
		if pod := w.api.Pod(story.pod.Name); pod == nil || pod.UID != story.pod.UID || podspec.IsTerminal(pod.Status.Phase) {
			continue
		}
		for spec := range podspec.Containers(story.pod) {
			if run := story.lastRun(spec.Name); run != nil && isPinned(spec) {
				shared = shared.Difference(cpusOf(run))
			}
		}
	}
	if !cpusOf(c).Equals(shared) {
		return fmt.Sprintf("runs on CPUs %v, while %v are shared", cpusOf(c), shared)
	}
	return ""
}

func healthyGPUs(shown *v1.ContainerStatus) (ids []string) {
	for _, status := range shown.AllocatedResourcesStatus {
		for _, device := range status.Resources {
			if status.Name == gpu && device.Health == v1.ResourceHealthStatusHealthy {
				ids = append(ids, string(device.ResourceID))
			}
		}
	}
	return ids
}
