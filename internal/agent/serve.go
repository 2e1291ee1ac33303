package agent

import (
	"context"

	"cleat/internal/kube/certs"
	"cleat/internal/server"
)

func (a *agent) serve() error {
	parts := server.Parts{Pods: a.pods, Runtime: a.runtime, Logs: a.logs, Kube: a.client, LogLevel: a.cfg.LogLevel, Routes: a.routes, Health: a.health}
	if *a.cfg.EnableServer && !a.cfg.Embedded {
		serving, err := certs.NewServing(a.cfg)
		if err != nil {
			return err
		}
		a.background(func(ctx context.Context) { serving.Run(ctx, a.client) })
		parts.GetCertificate, parts.ClientCAs = serving.GetCertificate, serving.ClientCAs
	}
	api, err := server.New(a.cfg, parts)
	if err != nil {
		return err
	}
	a.server.Store(api)
	a.essential(api.Run)
	return nil
}
