package evict

import (
	"context"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/evict/pressure"
	"cleat/internal/pod/podview"
)

// lane runs one relief at a time, for the signals about disks or for the others.
type lane struct {
	disk   bool
	relief *pressure.Relief
	cancel context.CancelFunc // of its latest task, if any
}

func (l *lane) until() time.Time {
	if l.relief == nil {
		return time.Time{}
	}
	return l.relief.Until
}

func (l *lane) cancelTask() {
	if l.cancel != nil {
		l.cancel()
	}
}

// relieve carries out a lane's orders until it has to wait. A relief that it begins has its first turn in the next step.
func (e *Evictor) relieve(l *lane, now time.Time, pods []*podview.Pod) {
	if l.relief != nil && (e.judge.Overtakes(l.relief.Threshold) || e.advance(l, now, pods)) {
		l.cancelTask()
		l.relief = nil
	}
	if gauge, urgent := e.judge.Urgent(l.disk); urgent && l.relief == nil {
		e.options.Recorder.Node(v1.EventTypeWarning, "EvictionThresholdMet", "Attempting to reclaim "+string(gauge.Signal.Resource()))
		l.relief = pressure.NewRelief(now, gauge.Threshold, l.disk && e.options.Meter.HoldsImages(gauge.Signal))
		e.mailbox.Wake()
	}
}

func (e *Evictor) advance(l *lane, now time.Time, pods []*podview.Pod) (finished bool) {
	relief := l.relief
	gauge := e.judge.Gauge(relief.Threshold)
	for {
		switch relief.Next(now, gauge, pods) {
		case pressure.Finish:
			return true
		case pressure.Wait:
			if relief.WatchesPods() && e.watchPods() {
				e.mailbox.Wake()
			}
			return false
		case pressure.RemoveImages:
			e.begin(l, func(ctx context.Context) func() {
				if err := e.options.RemoveImages(ctx); err != nil {
					slog.Warn("Could not reclaim disk space", "signal", gauge.Signal, "error", err)
				}
				return relief.ImagesRemoved
			})
		case pressure.RankPods:
			e.begin(l, func(ctx context.Context) func() {
				ranking := e.Ranking(ctx, gauge.Signal)
				if len(ranking) == 0 {
					slog.Debug("No pod can be evicted", "signal", gauge.Signal, "available", gauge.Available, "threshold", gauge.Limit())
				}
				return func() { relief.Ranked(ranking) }
			})
		case pressure.Evict:
			victim := relief.Victim()
			verdict := victim.Verdict(gauge, e.options.MaxPodGrace)
			metrics.EvictionStatsAge.WithLabelValues(string(gauge.Signal)).Observe(now.Sub(e.sampledAt).Seconds())
			relief.Evicted(now, verdict, e.evict(victim.Pod, string(gauge.Signal), verdict))
		}
	}
}

// begin runs a lane's task in the place of its last. The task's answer runs inside a later step.
func (e *Evictor) begin(l *lane, task func(context.Context) (answer func())) {
	l.cancelTask()
	ctx, cancel := context.WithCancel(e.ctx)
	l.cancel = cancel
	e.options.Scheduler.Go(func() { e.mailbox.Send(task(ctx)) })
}

// Ranking lists the pods that a signal could evict, the first to go first. For a disk signal it scans their files.
// Any goroutine may call it.
func (e *Evictor) Ranking(ctx context.Context, signal pressure.Signal) []pressure.Candidate {
	var candidates []pressure.Candidate
	for _, pod := range e.options.Pods.All() {
		if pressure.Evictable(pod) {
			candidates = append(candidates, pressure.NewCandidate(pod.Pod, e.options.Meter.Use(ctx, pod, signal), signal))
		}
	}
	pressure.Rank(candidates, signal)
	return candidates
}
