package sim

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// What happens to the node.

const runtimeDown Fault = "runtime is down"

// crash kills the agent, and starts it again after a while.
func (w *world) crash(downtime time.Duration) string {
	if w.agent == nil {
		return nothing
	}
	w.agent.Kill()
	w.agent = nil
	w.After(downtime, w.startAgent)
	return "for " + downtime.String()
}

func (w *world) reboot(wipe bool) string {
	if w.rebooting {
		return nothing
	}
	w.rebooting, w.rebooted = true, w.Elapsed()
	w.crash(0)
	for _, s := range w.runtime.Sandboxes {
		w.condemn(s.ID)
	}
	w.runtime.PowerOff(wipe)
	w.storage.powerOff()
	w.devices.powerOff()
	w.recovery.localRouting = localRouting{}
	for _, held := range w.holdings {
		held.cgroup = nil
		clear(held.volumes)
	}
	downtime := w.last(powerOff, 20*time.Second)
	w.After(downtime, func() {
		w.rebooting, w.runtime.Down = false, false
		w.startAgent()
	})
	return "for " + downtime.String()
}

func (w *world) shutDown() string {
	if w.agent == nil || w.agent.shuttingDown {
		return nothing
	}
	w.agent.shuttingDown = true
	w.nodeChanged()
	for _, view := range w.agent.index.All() {
		w.agent.ledger.Shutdown(view.Pod.UID, podspec.Verdict{Reason: podspec.ReasonShutdown, Message: "the node shuts down", Grace: new(int64(3))})
	}
	w.After(w.Between(0, 8*time.Second), func() { w.note("world", "powers off %s", w.reboot(false)) })
	return ""
}

func (w *world) restartRuntime() string {
	if w.runtime.Down {
		return nothing
	}
	w.runtime.Stop()
	if w.agent != nil {
		w.agent.runtimeStream = nil
	}
	if c := w.someInstance(true); c != nil && w.Chance(0.1) {
		c.State = runtimeapi.ContainerState_CONTAINER_UNKNOWN
		w.condemn(c.ID)
		w.note("runtime", "loses track of %v", c)
	}
	downtime := w.last(runtimeDown, 15*time.Second)
	w.After(downtime, func() { w.runtime.Down = w.rebooting })
	return "for " + downtime.String()
}

func (w *world) someSandbox() *containerd.Sandbox {
	if len(w.runtime.Sandboxes) == 0 {
		return nil
	}
	return pick(w, w.runtime.Sandboxes...)
}

func (w *world) someInstance(alive bool) *containerd.Container {
	fitting := slices.DeleteFunc(slices.Clone(w.runtime.Containers), func(c *containerd.Container) bool { return alive && !c.Alive })
	if len(fitting) == 0 {
		return nil
	}
	return pick(w, fitting...)
}

func (w *world) killSandbox() string {
	s := w.someSandbox()
	if s == nil {
		return nothing
	}
	w.condemn(s.ID)
	w.runtime.KillSandbox(s)
	return s.ID
}

func (w *world) removeSandbox() string {
	s := w.someSandbox()
	if s == nil || w.runtime.Down {
		return nothing
	}
	w.condemn(s.ID)
	w.storyOf(s.Config.Annotations).pruned = true
	w.Go(func() {
		_, _ = w.runtime.RemovePodSandbox(context.Background(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: s.ID})
	})
	return s.ID
}

func (w *world) killContainer() string {
	c := w.someInstance(true)
	if c == nil {
		return nothing
	}
	w.runtime.Exit(c, pick[int32](w, 137, ruleCode))
	return c.ID
}

func (w *world) removeContainer() string {
	c := w.someInstance(false)
	if c == nil || w.runtime.Down {
		return nothing
	}
	w.condemn(c.ID)
	w.Go(func() {
		_, _ = w.runtime.RemoveContainer(context.Background(), &runtimeapi.RemoveContainerRequest{ContainerId: c.ID})
	})
	return c.ID
}

// ailment is one of an instance's probes.
type ailment struct {
	id   string
	kind plan.Kind
}

func (w *world) sicken(kind plan.Kind) string {
	c := w.someInstance(true)
	if c == nil {
		return nothing
	}
	w.sick[ailment{c.ID, kind}] = w.Elapsed() + w.Between(time.Second, 20*time.Second)
	return fmt.Sprint(c.ID, " ", kind)
}

func (w *world) changeAllocatable() string {
	amount := fullNode + shrunkNode - w.allocatable[v1.ResourceCPU]
	maps.Copy(w.allocatable, amounts(amount, amount))
	w.nodeChanged()
	return fmt.Sprint("to ", w.allocatable)
}

// damageRecord takes effect when the agent next starts, which sets the file aside.
func (w *world) damageRecord() string {
	if len(w.records) == 0 {
		return nothing
	}
	key := pick(w, slices.Sorted(maps.Keys(w.records))...)
	delete(w.records, key)
	w.recorded(types.UID(key), false)
	w.crash(w.Between(0, time.Second))
	return key
}

func (w *world) stepClock() string { return w.stepClockBy(w.Between(-2*time.Minute, 10*time.Minute)) }

func (w *world) stepClockBy(by time.Duration) string {
	w.StepClock(by)
	w.offerChanged() // the wait for a plugin may be over
	w.leaps, w.setbacks = w.leaps+max(by, 0), w.setbacks-min(by, 0)
	return "by " + by.String()
}

func (w *world) breakWatch() string {
	if w.agent == nil || w.agent.podStream == nil {
		return nothing
	}
	w.agent.podStream = nil
	w.After(w.Between(0, 5*time.Second), w.agent.listPods)
	return ""
}
