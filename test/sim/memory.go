package sim

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// What containers use of the node's memory, and what the kernel does about it.

// restingMemory is below every limit, so a pod that is left alone comes to rest.
const restingMemory = gibibyte / 2

// surge is a while in which something uses more than it does at rest.
type surge struct {
	bytes        int64
	began, until time.Duration
}

func (w *world) newSurge(bytes int64) surge {
	return surge{bytes, w.Elapsed(), w.Elapsed() + w.Between(time.Second, 40*time.Second)}
}

func (w *world) level(s surge) int64 {
	if w.Elapsed() < s.until {
		return s.bytes
	}
	return 0
}

func (w *world) memoryOf(c *containerd.Container) int64 {
	if c == nil || !c.Alive {
		return 0
	}
	return max(restingMemory, w.level(w.memorySurges[c.ID]))
}

func (w *world) memoryOfPod(uid types.UID) (total int64) {
	for _, c := range w.runtime.Containers {
		if uidOf(c.Sandbox) == uid {
			total += w.memoryOf(c)
		}
	}
	return total
}

func (w *world) overItsLimit(c *containerd.Container) bool {
	limit := c.Resources.MemoryLimitInBytes
	return limit > 0 && w.memoryOf(c) > limit
}

func (w *world) growMemory() string {
	c := w.someInstance(true)
	if c == nil {
		return nothing
	}
	bytes := pick[int64](w, 3, 5, 5, 10, 10, 100) * gibibyte
	if limit := c.Resources.MemoryLimitInBytes; limit > 0 && w.Chance(0.7) {
		bytes = limit
	}
	if w.memorySurges[c.ID] = w.newSurge(bytes); w.overItsLimit(c) {
		w.count(outOfMemory, c.ID)
		w.runtime.KillForMemory(c)
	}
	return fmt.Sprint(c.ID, " to ", bytes/gibibyte, "Gi")
}

// resized lets the kernel enforce a new limit. The agent cannot know of growth that came after it looked.
func (w *world) resized(c *containerd.Container) {
	w.checkSize(c)
	if !w.overItsLimit(c) {
		w.checkCgroupHoldsStart(c)
		return
	}
	const oneCall = 20 * time.Millisecond
	if w.Elapsed()-w.memorySurges[c.ID].began > oneCall {
		w.broke(LimitsHold, "%v uses %d bytes, and is limited to %d", c, w.memoryOf(c), c.Resources.MemoryLimitInBytes)
	}
	w.runtime.KillForMemory(c)
}

// setCgroup refuses what the real one refuses.
func (w *world) setCgroup(uid types.UID, envelope podspec.Envelope) error {
	held := w.holdingsOf(uid)
	shrinks := held.cgroup != nil && envelope.MemoryLimit > 0 && envelope.MemoryLimit < held.cgroup.MemoryLimit
	if used := w.memoryOfPod(uid); shrinks && envelope.MemoryLimit < used {
		return fmt.Errorf("attempting to set pod memory limit (%d) below current usage (%d)", envelope.MemoryLimit, used)
	}
	held.cgroup = &envelope
	w.checkCgroupHolds(uid)
	return nil
}

// checkCgroupHoldsStart gives way to a cgroup that cannot be set: that keeps no container down, here or upstream.
func (w *world) checkCgroupHoldsStart(c *containerd.Container) {
	if uid := uidOf(c.Sandbox); !w.holdingsOf(uid).cgroupFailed {
		w.checkCgroupHolds(uid)
	}
}

// checkCgroupHolds finds a pod whose cgroup would kill a container that keeps to its own limit.
func (w *world) checkCgroupHolds(uid types.UID) {
	cgroup := w.holdingsOf(uid).cgroup
	if cgroup == nil || cgroup.MemoryLimit == 0 {
		return
	}
	var promised int64
	for _, c := range w.runtime.Containers {
		if c.Alive && uidOf(c.Sandbox) == uid && !w.condemned[c.ID] && !w.doomed(c.Sandbox) && !w.storyOfInstance(c).forgot(c.Begun) {
			promised += c.Resources.MemoryLimitInBytes
		}
	}
	if promised > cgroup.MemoryLimit {
		w.broke(LimitsHold, "the containers of %s may use %d bytes, and its cgroup %d", uid, promised, cgroup.MemoryLimit)
	}
}
