package agent

import (
	"context"
	"path/filepath"

	"cleat/internal/kube/certs"
	"cleat/internal/plugin"
	"cleat/internal/server"
)

func (a *agent) loadServingCertificate() (err error) {
	if *a.cfg.EnableServer {
		if a.serving, err = certs.NewServing(ServingOptions(a.cfg)); err == nil {
			a.background(a.serving.KeepSelfSigned)
		}
	}
	return err
}

func (a *agent) rotateServingCertificate() error {
	if a.serving != nil {
		a.background(func(ctx context.Context) { a.serving.Run(ctx, a.client) })
	}
	return nil
}

func (a *agent) buildServer() error {
	parts := server.Parts{
		Pods: a.pods, Runtime: a.runtime, Logs: a.logs, Reviewer: a.api.reviewer, LogLevel: a.cfg.LogLevel, Routes: a.routes, Health: a.health,
		Restart: a.pods.Restart,
	}
	if a.serving != nil {
		parts.GetCertificate, parts.ClientCAs = a.serving.GetCertificate, a.serving.ClientCAs
	}
	options := ServerOptions(a.cfg)
	options.Configz = new(*options.Configz)
	options.Configz.CgroupDriver = a.cgroupDriver
	built, err := server.New(options, parts)
	a.server.Store(built)
	return err
}

func (a *agent) openPorts() error {
	a.essential(a.server.Load().Run)
	return nil
}

func (a *agent) servePodsAPI() error {
	if !a.cfg.Gate("PodsAPI") {
		return nil
	}
	a.background(func(ctx context.Context) {
		socket := filepath.Join(a.cfg.Layout.Root, "pods-api", "pods-api.sock")
		plugin.Serve(ctx, socket, server.PodsAPI(a.pods, a.pods.Complete))
	})
	return nil
}
