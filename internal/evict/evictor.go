// Package evict keeps the node alive when pods use up its memory, disks or process IDs, by ending as few of them as it
// must. It also holds pods to their own storage limits, which no cgroup can do. Package pressure makes the decisions.
//
// The evictor is one state machine. It reads the node's counters, more often as headroom shrinks. Scans run beside it,
// and disks have a lane of their own, so that a slow scan never delays an eviction for memory.
package evict

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/metrics"
	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/evict/pressure"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/stats"
)

// Meter is the part of *stats.Meter that eviction uses. Level and HoldsImages do not wait for the runtime.
type Meter interface {
	FindImages(ctx context.Context) error
	HoldsImages(signal pressure.Signal) bool
	Level(signal pressure.Signal) (pressure.Level, error)
	Use(ctx context.Context, pod *podview.Pod, signal pressure.Signal) pressure.Use
	Storage(ctx context.Context, pod *podview.Pod) pressure.Storage
}

// Pods is the part of *fleet.Index that eviction uses.
type Pods interface {
	All() []*podview.Pod
	// AfterChange calls wake once, when any pod next changes.
	AfterChange(wake func())
}

// Options are what an Evictor is made from.
type Options struct {
	Thresholds []pressure.Threshold // most urgent first
	// TransitionPeriod is how long a condition outlasts its cause.
	TransitionPeriod time.Duration
	// MaxPodGrace, in seconds, bounds a pod's grace period under a soft threshold, unless it is negative.
	MaxPodGrace int64
	// StorageLimits turns on the enforcement of pods' own limits.
	StorageLimits bool

	Scheduler sched.Scheduler
	Meter     Meter
	Pods      Pods
	Recorder  podspec.Recorder
	// Evict ends a pod, or hastens its end. It reports whether that changed anything.
	Evict func(uid types.UID, verdict podspec.Verdict) bool
	// SetPressure is called once at the start, then on each change, before any eviction.
	SetPressure func(pressure.Pressure)
	// Crossed, if set, gets the gauges whenever one has gone over its threshold, or has come back.
	Crossed func([]pressure.Gauge)
	// RemoveImages returns when the unused ones are gone.
	RemoveImages func(ctx context.Context) error
}

// Evictor watches the node's signals.
type Evictor struct {
	options Options
	ctx     context.Context
	mailbox *sched.Mailbox
	gauges  atomic.Pointer[[]pressure.Gauge]

	judge               *pressure.Judge
	sampledAt, sampleAt time.Time
	unreadable          map[pressure.Signal]bool
	lanes               [2]lane
	limits              limits
	watchingPods        bool

	findImagesAt time.Time // zero while the runtime is being asked, and once it has answered
	findFailures int
}

// Start returns an evictor that works until the context ends.
func Start(ctx context.Context, options Options) *Evictor {
	now := options.Scheduler.Now()
	e := &Evictor{
		options: options, ctx: ctx, judge: pressure.NewJudge(options.Thresholds, options.TransitionPeriod),
		unreadable: map[pressure.Signal]bool{}, lanes: [...]lane{{disk: false}, {disk: true}}, findImagesAt: now,
	}
	if options.StorageLimits {
		e.limits.scanAt = now.Add(pressure.ScanRest(0))
	}
	e.gauges.Store(new([]pressure.Gauge))
	e.mailbox = sched.NewMailbox(options.Scheduler, e.step)
	e.mailbox.Wake()
	return e
}

// Gauges returns the latest sample, most urgent first. Nothing in it may be changed. Ranking tells who would go first.
func (e *Evictor) Gauges() []pressure.Gauge { return *e.gauges.Load() }

func (e *Evictor) step() (wakeAt time.Time, done bool) {
	e.mailbox.Deliver()
	now := e.options.Scheduler.Now()
	if isDue(e.findImagesAt, now) {
		e.findImages()
	}
	if isDue(e.limits.scanAt, now) {
		e.enforceLimits(now)
	}
	// The pods are listed first, so that a sample shows the gain from each that has ended.
	var pods []*podview.Pod
	relieving := e.lanes[0].relief != nil || e.lanes[1].relief != nil
	if relieving {
		pods = e.options.Pods.All()
	}
	if clockWentBack := now.Before(e.sampledAt); relieving || clockWentBack || !now.Before(e.sampleAt) {
		e.sample(now)
	}
	for i := range e.lanes {
		e.relieve(&e.lanes[i], now, pods)
	}
	return sched.Earliest(e.sampleAt, e.findImagesAt, e.limits.scanAt, e.lanes[0].until(), e.lanes[1].until()), false
}

func isDue(at, now time.Time) bool { return !at.IsZero() && !now.Before(at) }

// watchPods asks for a step when any pod next changes. It reports whether that is new, in which case a change since
// the pods were listed has been missed.
func (e *Evictor) watchPods() (began bool) {
	if e.watchingPods {
		return false
	}
	e.watchingPods = true
	e.options.Pods.AfterChange(func() {
		e.mailbox.Send(func() {
			e.watchingPods = false
			e.limits.podsChanged(e.options.Scheduler.Now())
		})
	})
	return true
}

// sample reads each signal that has a threshold. One that fails is logged once, until it has worked again.
func (e *Evictor) sample(now time.Time) {
	levels := make(map[pressure.Signal]pressure.Level, len(e.options.Thresholds))
	for _, threshold := range e.options.Thresholds {
		signal := threshold.Signal
		if _, done := levels[signal]; done {
			continue
		}
		level, err := e.options.Meter.Level(signal)
		if err == nil {
			levels[signal], e.unreadable[signal] = level, false
		} else if !e.unreadable[signal] && !errors.Is(err, stats.ErrUnknown) {
			slog.Warn("Could not read an eviction signal, so it protects nothing", "signal", signal, "error", err)
			e.unreadable[signal] = true
		}
	}
	first, before := e.sampledAt.IsZero(), e.judge.Pressure()
	e.sampledAt, e.sampleAt = now, now.Add(e.judge.Observe(now, levels))
	gauges := e.judge.Gauges()
	sameSide := func(a, b pressure.Gauge) bool { return a.CrossedAt.IsZero() == b.CrossedAt.IsZero() }
	if earlier := e.gauges.Swap(&gauges); e.options.Crossed != nil && !slices.EqualFunc(*earlier, gauges, sameSide) {
		e.options.Crossed(gauges)
	}
	if after := e.judge.Pressure(); first || !reflect.DeepEqual(before, after) {
		e.options.SetPressure(after)
	}
}

// findImages asks until the runtime answers. The node's conditions already tell of a runtime that does not.
func (e *Evictor) findImages() {
	scheduler := e.options.Scheduler
	e.findImagesAt = time.Time{}
	scheduler.Go(func() {
		err := e.options.Meter.FindImages(e.ctx)
		e.mailbox.Send(func() {
			if err == nil {
				e.sampleAt = scheduler.Now()
				return
			}
			e.findFailures++
			e.findImagesAt = scheduler.Now().Add(retry.Jitter(retry.Delay(e.findFailures, time.Second, 10*time.Second), scheduler.Random()))
		})
	})
}

func (e *Evictor) evict(pod *v1.Pod, signal string, verdict podspec.Verdict) bool {
	if !e.options.Evict(pod.UID, verdict) {
		return false
	}
	slog.Info("Evicting a pod", "pod", podspec.FullName(pod), "signal", signal, "why", verdict.Message)
	metrics.Evictions.WithLabelValues(signal).Inc()
	return true
}
