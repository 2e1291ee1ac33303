package evict

import (
	"slices"
	"time"

	"cleat/internal/evict/pressure"
	"cleat/internal/pod/podview"
)

// limits is when pods are next held to their own storage limits. Nothing ticks for as long as no pod has any.
type limits struct {
	scanAt time.Time // zero during a scan, and while idle
	idle   bool
}

func (l *limits) podsChanged(now time.Time) {
	if l.idle {
		l.idle, l.scanAt = false, now.Add(pressure.ScanRest(0))
	}
}

func (e *Evictor) enforceLimits(began time.Time) {
	e.watchPods()
	pods := slices.DeleteFunc(e.options.Pods.All(), func(pod *podview.Pod) bool { return !pressure.HasStorageLimit(pod) })
	if e.limits = (limits{idle: len(pods) == 0}); e.limits.idle {
		return
	}
	e.options.Scheduler.Go(func() {
		for _, pod := range pods {
			if limit, verdict := pressure.Excess(pod.Pod, e.options.Meter.Storage(e.ctx, pod)); verdict != nil {
				e.mailbox.Send(func() { e.evict(pod.Pod, limit, *verdict) })
			}
		}
		e.mailbox.Send(func() {
			now := e.options.Scheduler.Now()
			e.limits.scanAt = now.Add(pressure.ScanRest(now.Sub(began)))
		})
	})
}
