package agent

import (
	"log/slog"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/handover"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/worker"
)

// takeOver comes before all work: nothing on the node may be touched while another agent runs.
func (a *agent) takeOver() error { return handover.Take(a.ctx, handoverOptions(a.cfg)) }

// keepSizes comes before any pod has a worker.
func (a *agent) keepSizes() *handover.Sizes {
	sizes := handover.OpenSizes(a.cfg.Layout)
	a.pods.Observe(sizes.Saw)
	a.background(sizes.Run)
	a.atExit(func() {
		if err := sizes.Flush(); err != nil {
			slog.Warn("Could not leave the upstream kubelet a record of pods' resources", "err", err)
		}
	})
	return sizes
}

// sharingSizes stores a resize for the upstream kubelet too, before the worker acts on it.
type sharingSizes struct {
	worker.Records
	sizes *handover.Sizes
}

func (s sharingSizes) Put(uid string, record plan.Record) error {
	if err := s.Records.Put(uid, record); err != nil {
		return err
	}
	s.sizes.Granted(types.UID(uid), record.Allocation)
	return nil
}
