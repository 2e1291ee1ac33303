package agent

import (
	"context"
	"log/slog"
	"path/filepath"

	"cleat/internal/plugin"
	"cleat/internal/server"
)

func (a *agent) servePodsAPI() error {
	if a.cfg.Embedded || !a.cfg.Gate("PodsAPI") {
		return nil
	}
	a.background(func(ctx context.Context) {
		socket := filepath.Join(a.cfg.Layout.Root, "pods-api", "pods-api.sock")
		if err := plugin.Serve(ctx, socket, server.PodsAPI(a.pods, a.pods.Complete)); err != nil {
			slog.Error("Cannot open a local socket", "service", "pods", "err", err)
		}
	})
	return nil
}
