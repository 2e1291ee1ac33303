package agent

import (
	"context"
	"slices"
	"time"

	"cleat/internal/evict"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/image"
	"cleat/internal/stats"
)

func (a *agent) protectNode() error {
	collector := image.NewCollector(collectorOptions(a.cfg), a.images, a.runtime, a.pods)
	a.background(collector.Run)
	a.meter = stats.NewMeter(statsOptions(a.cfg), a.machine, a.cgroups, a.runtime, a.imageAPI)
	a.evictor = evict.New(a.cfg, a.machine, evict.Parts{
		Meter: a.meter, Pods: a.pods, Recorder: a.api.events, Evict: a.ledger.Evict, Pressure: a.learnPressure,
		ReclaimContainers: a.awaitDeadContainers, ReclaimImages: collector.Reclaim,
	})
	a.background(a.evictor.Run)
	return nil
}

// awaitDeadContainers waits for what workers do by themselves under disk pressure: remove their spent instances.
func (a *agent) awaitDeadContainers(ctx context.Context) error {
	const quiet = 250 * time.Millisecond // long enough for a worker that was just woken to begin
	removing := func(pod *podview.Pod) bool {
		return slices.ContainsFunc(pod.Doing, func(step podview.Entry) bool {
			return step.Kind == plan.RemoveContainer || step.Kind == plan.RemoveSandbox
		})
	}
	for range 40 {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(quiet):
		}
		if !slices.ContainsFunc(a.pods.All(), removing) {
			break
		}
	}
	return nil
}
