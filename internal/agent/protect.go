package agent

import (
	"cleat/internal/evict"
	"cleat/internal/runtime/image"
	"cleat/internal/stats"
)

func (a *agent) openMeters() error {
	a.meter = stats.NewMeter(statsOptions(a.cfg), a.machine, a.cgroups, a.runtime, a.imageAPI)
	a.vitals = stats.NewVitals(a.pods, a.meter, a.api.events, a.pods.Noticed)
	return nil
}

func (a *agent) protectNode() error {
	collector := image.NewCollector(collectorOptions(a.cfg), a.images, a.runtime, a.pods, a.pods.KnowsAll)
	if a.offline != nil { // an image that is removed may not be had again
		collector.MayBegin = a.pods.ShowsAPIPods
	}
	a.background(collector.Run)
	a.background(a.vitals.Run)
	a.evictor = evict.Start(a.ctx, evict.Options{
		Thresholds: a.machine.Thresholds, TransitionPeriod: a.cfg.EvictionPressureTransitionPeriod.Duration,
		MaxPodGrace: int64(a.cfg.EvictionMaxPodGracePeriod), StorageLimits: *a.cfg.LocalStorageCapacityIsolation,
		Scheduler: a.scheduler, Meter: a.meter, Pods: a.pods, Recorder: a.api.events,
		Evict: a.ledger.Evict, SetPressure: a.learnPressure, RemoveImages: collector.Reclaim, Crossed: a.noteGauges,
	})
	return nil
}
