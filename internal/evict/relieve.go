package evict

import (
	"context"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
)

const (
	// teardownTimeout is how long, after its grace, a pod that will not end may hold up the next eviction.
	teardownTimeout = 30 * time.Second
	// leavingTimeout is the same for a pod that was evicted before. It is short, since a stuck one costs it each time.
	leavingTimeout = 3 * time.Second
	reclaimTimeout = 2 * time.Minute
	// idleSamples is the pause, in a signal's fastest samples, after finding nothing to evict.
	idleSamples = 10
)

// relieve takes one step towards bringing a signal back: it frees what nothing needs or, failing that, evicts one pod
// and waits for its end. Whether to take another is for the next sample to say.
func (e *Evictor) relieve(ctx context.Context, g Gauge) {
	e.parts.Recorder.Node(v1.EventTypeWarning, "EvictionThresholdMet", "Attempting to reclaim "+string(kinds[g.Signal].resource))
	if onDisk(g.Signal) && !e.reclaim(ctx, &g) {
		return
	}
	for _, victim := range e.Ranking(ctx, g.Signal) {
		// A scan or a wait takes time, in which the cause may have gone away.
		if ctx.Err() != nil || !e.stillLow(&g) {
			return
		}
		verdict := victim.verdict(g, int64(e.cfg.EvictionMaxPodGracePeriod))
		if e.evict(victim.Pod, string(g.Signal), verdict) {
			e.awaitEnd(ctx, victim.Pod.UID, graceOf(victim.Pod, verdict)+teardownTimeout)
			return
		}
		// It is on its way out already, perhaps for another signal, and the next pod should not pay for it.
		if e.awaitEnd(ctx, victim.Pod.UID, graceOf(victim.Pod, verdict)+leavingTimeout) {
			return
		}
	}
	slog.Debug("No pod can be evicted", "signal", g.Signal, "available", g.Available, "threshold", g.Limit())
	sched.Sleep(ctx, idleSamples*kinds[g.Signal].fastestSample)
}

// reclaim frees disk space that no pod needs, and reports whether the signal is still low.
func (e *Evictor) reclaim(ctx context.Context, g *Gauge) bool {
	steps := []func(context.Context) error{e.parts.ReclaimContainers}
	if e.parts.Meter.HoldsImages(g.Signal) {
		steps = append(steps, e.parts.ReclaimImages)
	}
	ctx, cancel := context.WithTimeout(ctx, reclaimTimeout)
	defer cancel()
	for _, step := range steps {
		if err := step(ctx); err != nil {
			slog.Warn("Could not reclaim disk space", "signal", g.Signal, "error", err)
		}
		if !e.stillLow(g) {
			return false
		}
	}
	return true
}

// stillLow reads the gauge's signal again.
func (e *Evictor) stillLow(g *Gauge) bool {
	level, err := e.parts.Meter.Level(g.Signal)
	g.Level = level
	return err == nil && g.Headroom() < 0
}

// Ranking lists the pods that a signal could evict, the first to go first. For a disk signal it scans their files.
func (e *Evictor) Ranking(ctx context.Context, signal machine.Signal) []Candidate {
	var candidates []Candidate
	for _, pod := range e.parts.Pods.All() {
		if evictable(pod) {
			candidates = append(candidates, candidate(pod.Pod, e.parts.Meter.Use(ctx, pod, signal), signal))
		}
	}
	rank(candidates, signal)
	return candidates
}

func (e *Evictor) evict(pod *v1.Pod, signal string, verdict podspec.Verdict) bool {
	if !e.parts.Evict(pod.UID, verdict) {
		return false
	}
	slog.Info("Evicting a pod", "pod", podspec.FullName(pod), "signal", signal, "why", verdict.Message)
	metrics.Evictions.WithLabelValues(signal).Inc()
	return true
}

func graceOf(pod *v1.Pod, verdict podspec.Verdict) time.Duration {
	const longest = 24 * 60 * 60
	own := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds)
	return time.Duration(min(own, ptr.Deref(verdict.Grace, own), longest)) * time.Second
}

// awaitEnd reports whether the pod stopped and lost its volumes in time. Only then do the signals show the gain.
func (e *Evictor) awaitEnd(ctx context.Context, uid types.UID, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		changed := e.parts.Pods.Changed()
		if pod := e.parts.Pods.ByUID(uid); pod == nil || (!pod.Active && len(pod.Doing) == 0) {
			return true
		}
		select {
		case <-ctx.Done():
			return false
		case <-changed:
		}
	}
}
