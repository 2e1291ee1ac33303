// Package evict keeps the node alive when pods use up its memory, disks or process IDs, by ending as few of them as it
// must. It also holds pods to their own storage limits, which no cgroup can do.
//
// One sampler reads the node's counters, more often as headroom shrinks, and a pure judge turns them into pressure.
// Relief runs beside the sampler in two lanes, so that a slow scan of a disk never delays an eviction for memory.
package evict

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/config"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/stats"
)

// Meter is the part of *stats.Meter that eviction uses.
type Meter interface {
	FindImages(ctx context.Context) error
	HoldsImages(signal machine.Signal) bool
	Level(signal machine.Signal) (stats.Level, error)
	Use(ctx context.Context, pod *podview.Pod, signal machine.Signal) stats.Use
	Storage(ctx context.Context, pod *podview.Pod) stats.Storage
}

// Parts is what the evictor works with.
type Parts struct {
	Meter    Meter
	Pods     podview.Lister
	Recorder podspec.Recorder
	// Evict ends a pod, or hastens its end. It reports whether that changed anything.
	Evict func(uid types.UID, verdict podspec.Verdict) bool
	// Pressure gets the node conditions that are true: once at the start, then on each change, before any eviction.
	Pressure func(conditions []v1.NodeConditionType)
	// ReclaimContainers removes dead containers, and ReclaimImages unused images. Each returns when it is done.
	ReclaimContainers, ReclaimImages func(ctx context.Context) error
}

// Evictor watches the node's signals.
type Evictor struct {
	cfg        *config.Config
	thresholds []machine.Threshold
	parts      Parts
	wake       chan struct{}
	latest     atomic.Pointer[Snapshot]
}

// New does no I/O.
func New(cfg *config.Config, info *machine.Info, parts Parts) *Evictor {
	e := &Evictor{cfg: cfg, thresholds: info.Thresholds, parts: parts, wake: make(chan struct{}, 1)}
	e.latest.Store(&Snapshot{})
	return e
}

// lane runs one relief at a time. Only the sampler touches it.
type lane struct {
	disk   bool
	hard   bool
	cancel context.CancelFunc
	done   chan struct{} // nil before the first relief
}

func (l *lane) busy() bool {
	select {
	case <-l.done:
		return false
	default:
		return l.done != nil
	}
}

// Run samples and evicts until the context ends.
func (e *Evictor) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { e.findImages(ctx) })
	if ptr.Deref(e.cfg.LocalStorageCapacityIsolation, true) {
		tasks.Go(func() { e.enforceLimits(ctx) })
	}
	judge, failing := newJudge(e.thresholds, e.cfg.EvictionPressureTransitionPeriod.Duration), map[machine.Signal]bool{}
	lanes := []*lane{{disk: false}, {disk: true}}
	for first := true; ctx.Err() == nil; first = false {
		// A lane that ends after this point must not be started again on a sample from before its eviction.
		busy := []bool{lanes[0].busy(), lanes[1].busy()}
		pause := judge.observe(time.Now(), e.sample(failing))
		e.publish(judge, first)
		for i, l := range lanes {
			switch gauge, ok := judge.urgent(l.disk); {
			case ok && !busy[i]:
				e.start(ctx, &tasks, l, gauge)
			case ok && gauge.Hard && !l.hard:
				l.cancel() // a hard threshold does not wait out a soft one's grace
			}
		}
		select {
		case <-ctx.Done():
		case <-e.wake:
		case <-time.After(pause):
		}
	}
}

func (e *Evictor) start(ctx context.Context, tasks *sync.WaitGroup, l *lane, gauge Gauge) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	l.hard, l.cancel, l.done = gauge.Hard, cancel, done
	tasks.Go(func() {
		defer cancel()
		e.relieve(ctx, gauge)
		close(done)
		e.resample()
	})
}

func (e *Evictor) resample() {
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

// sample reads each signal that has a threshold. One that fails is logged once, until it has worked again.
func (e *Evictor) sample(failing map[machine.Signal]bool) map[machine.Signal]stats.Level {
	levels := make(map[machine.Signal]stats.Level, len(e.thresholds))
	for _, threshold := range e.thresholds {
		signal := threshold.Signal
		if _, done := levels[signal]; done {
			continue
		}
		level, err := e.parts.Meter.Level(signal)
		if err == nil {
			levels[signal], failing[signal] = level, false
		} else if !failing[signal] && !errors.Is(err, stats.ErrUnknown) {
			slog.Warn("Could not read an eviction signal, so it protects nothing", "signal", signal, "error", err)
			failing[signal] = true
		}
	}
	return levels
}

func (e *Evictor) publish(j *judge, first bool) {
	now := &Snapshot{Gauges: slices.Clone(j.gauges), Pressure: j.pressure()}
	if before := e.latest.Swap(now); first || !slices.Equal(before.Pressure, now.Pressure) {
		e.parts.Pressure(now.Pressure)
	}
}

// findImages asks until the runtime answers. The node's conditions already tell of a runtime that does not.
func (e *Evictor) findImages(ctx context.Context) {
	for failures := 1; e.parts.Meter.FindImages(ctx) != nil; failures++ {
		if !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, slowestSample))) {
			return
		}
	}
	e.resample()
}
