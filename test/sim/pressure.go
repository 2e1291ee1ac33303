package sim

import (
	"context"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/evict"
	"cleat/internal/evict/pressure"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/test/sim/containerd"
)

// What is left of the node's memory and disk, and when that is a cause to evict or reject a pod.

const (
	// A node at rest has so much to spare that the evictor samples at its slowest.
	nodeCapacity  = 128 * gibibyte
	slowestSample = 10 * time.Second
	transition    = 20 * time.Second

	scratchVolume = "scratch"
	scratchLimit  = gibibyte
	deadInstance  = gibibyte / 8 // what one takes of the disk
)

var thresholds = []pressure.Threshold{
	{Signal: pressure.MemoryAvailable, Below: pressure.Amount{Number: 8 * gibibyte}, Hard: true, MinReclaim: pressure.Amount{Number: 4 * gibibyte}},
	{Signal: pressure.NodeFSAvailable, Below: pressure.Amount{Number: 8 * gibibyte}, Hard: true},
	{Signal: pressure.MemoryAvailable, Below: pressure.Amount{Number: 32 * gibibyte}, Grace: 5 * time.Second},
}

// usage is what takes memory and disk beyond the pods' needs at rest.
type usage struct {
	capacity     int64               // of memory, and of the disk
	memorySurges map[string]surge    // by instance
	writes       map[types.UID]surge // to a pod's scratch volume
	// daemons take memory, otherFiles and unusedImages the disk.
	daemons, otherFiles, unusedImages surge
}

func (w *world) squeezeMemory() string {
	w.daemons = w.newSurge(pick[int64](w, 90, 100, 116, 119, 125) * gibibyte)
	return fmt.Sprint("by ", w.daemons.bytes/gibibyte, "Gi")
}

func (w *world) squeezeDisk() string {
	filler := pick(w, &w.otherFiles, &w.unusedImages)
	*filler = w.newSurge(pick[int64](w, 119*gibibyte, 120*gibibyte-deadInstance/2, 125*gibibyte))
	return fmt.Sprint("by ", filler.bytes>>20, "Mi, of images: ", filler == &w.unusedImages)
}

func (w *world) writeFiles() string {
	c := w.someInstance(true)
	if c == nil {
		return nothing
	}
	bytes := pick[int64](w, 1, 2, 2, 125) * gibibyte
	w.writes[uidOf(c.Sandbox)] = w.newSurge(bytes)
	return fmt.Sprint(uidOf(c.Sandbox), " ", bytes/gibibyte, "Gi")
}

func (w *world) filesOf(uid types.UID) int64 {
	if held := w.holdings[uid]; held == nil || !held.folder || held.cgroup == nil {
		return 0
	}
	return w.level(w.writes[uid])
}

func (w *world) available(signal pressure.Signal) int64 {
	if signal == pressure.MemoryAvailable {
		left := w.capacity - w.level(w.daemons)
		for _, c := range w.runtime.Containers {
			left -= w.memoryOf(c)
		}
		return max(left, 0)
	}
	left := w.capacity - w.level(w.otherFiles) - w.level(w.unusedImages)
	for uid := range w.writes {
		left -= w.filesOf(uid)
	}
	for _, c := range w.runtime.Containers {
		if c.Exited() {
			left -= deadInstance
		}
	}
	return max(left, 0)
}

// shortage is a time during which every reading of a signal was below a threshold.
type shortage struct {
	lasts bool
	began time.Duration // by world.age
	// latest is the last such reading, by world.leastAge.
	latest time.Duration
	// imagesTried means that the agent has tried to remove unused images since it began.
	imagesTried bool
}

// meter shows the model to the evictor, and keeps what it has shown.
type meter struct {
	*agent
	shortages map[pressure.Threshold]shortage
	overLimit map[types.UID]bool // at the latest scan
}

func (a *agent) startEvictor() {
	a.meter = &meter{agent: a, shortages: map[pressure.Threshold]shortage{}, overLimit: map[types.UID]bool{}}
	evict.Start(a.Context, evict.Options{
		Thresholds: thresholds, TransitionPeriod: transition, MaxPodGrace: 5, StorageLimits: true,
		Scheduler: a.Process, Meter: a.meter, Pods: a.index, Recorder: nodePorts{a}, Evict: a.ledger.Evict, RemoveImages: a.meter.removeImages,
		SetPressure: func(now pressure.Pressure) {
			conditions := now.Conditions
			a.diskIsShort = now.DiskIsShort
			a.w.note("agent", "has pressure %v", conditions)
			a.pressure = conditions
			a.w.nodeChanged()
		},
	})
}

func (m *meter) FindImages(ctx context.Context) error {
	return m.send(ctx, call{}, func() error {
		if m.w.runtime.Down {
			return containerd.ErrDown
		}
		return nil
	})
}

func (*meter) HoldsImages(pressure.Signal) bool { return true }

func (m *meter) removeImages(ctx context.Context) error {
	for threshold, short := range m.shortages {
		short.imagesTried = true
		m.shortages[threshold] = short
	}
	return m.send(ctx, call{changes: true}, func() error {
		m.w.unusedImages = surge{}
		return nil
	})
}

func (m *meter) Level(signal pressure.Signal) (pressure.Level, error) {
	w, available := m.w, m.w.available(signal)
	for _, threshold := range thresholds {
		short, seen := m.shortages[threshold]
		enough := threshold.Below.Number
		if short.lasts {
			enough += threshold.MinReclaim.Number
		}
		switch {
		case threshold.Signal != signal, available >= enough && !seen:
			continue
		case available >= enough:
			short.lasts = false
		case short.lasts:
			short.latest = w.leastAge()
		default:
			short = shortage{lasts: true, began: w.age(), latest: w.leastAge()}
		}
		m.shortages[threshold] = short
	}
	return pressure.Level{Available: available, Capacity: w.capacity}, nil
}

func (m *meter) Use(ctx context.Context, pod *podview.Pod, signal pressure.Signal) pressure.Use {
	if signal == pressure.MemoryAvailable {
		return pressure.Use{Total: m.w.memoryOfPod(pod.Pod.UID)}
	}
	return pressure.Use{Total: m.Storage(ctx, pod).Charged().Bytes}
}

func (m *meter) Storage(ctx context.Context, pod *podview.Pod) pressure.Storage {
	uid := pod.Pod.UID
	if m.pause(ctx, m.w.delay()) != nil {
		return pressure.Storage{}
	}
	bytes := m.w.filesOf(uid)
	m.overLimit[uid] = bytes > scratchLimit && slices.ContainsFunc(pod.Pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == scratchVolume })
	return pressure.Storage{Volumes: map[string]pressure.Size{scratchVolume: {Bytes: bytes}}}
}

// mayEvict reports whether a shortage that lasts to this moment calls for such a verdict.
func (m *meter) mayEvict(verdict *podspec.Verdict) bool {
	atOnce := verdict.Grace != nil && *verdict.Grace == 0
	return slices.ContainsFunc(thresholds, func(threshold pressure.Threshold) bool {
		short := m.shortages[threshold]
		isShort := short.lasts && m.w.available(threshold.Signal) < threshold.Below.Number+threshold.MinReclaim.Number
		graceIsOver := m.w.age()-short.began >= threshold.Grace
		reclaimed := short.imagesTried || threshold.Signal == pressure.MemoryAvailable
		return isShort && graceIsOver && reclaimed && atOnce == threshold.Hard
	})
}

// mayTurnAway reports whether a recent shortage keeps the pod out. One of memory keeps out only those that request nothing.
func (m *meter) mayTurnAway(story *story) bool {
	for threshold, short := range m.shortages {
		recent := m.w.leastAge()-short.latest < transition+slowestSample+reaction
		if recent && (threshold.Signal != pressure.MemoryAvailable || story.largest[v1.ResourceMemory] == 0) {
			return !story.protected
		}
	}
	return false
}
