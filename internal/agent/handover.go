package agent

import (
	"log/slog"

	"cleat/internal/handover"
)

// takeOver comes first: nothing on the node may be touched while another agent runs.
func (a *agent) takeOver() error {
	if err := handover.Take(a.ctx, handoverOptions(a.cfg)); err != nil {
		return err
	}
	a.atExit(func() {
		if err := handover.Leave(a.cfg.Layout.Root, a.pods); err != nil {
			slog.Warn("Could not leave the upstream kubelet a record of pods' resources", "err", err)
		}
	})
	return nil
}
