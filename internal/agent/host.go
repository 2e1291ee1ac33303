package agent

import (
	"context"
	"errors"
	"time"

	"cleat/internal/host"
	"cleat/internal/host/shutdown"
)

// watchHost comes before any wait for the runtime, which a restart by the watchdog would not shorten.
func (a *agent) watchHost() error {
	if !a.cfg.Embedded {
		a.background(func(ctx context.Context) { host.AnswerWatchdog(ctx, a.health) })
		a.background(func(ctx context.Context) { host.WatchOOM(ctx, a.events) })
	}
	return nil
}

// health fails if a lock that every pod needs is stuck. That is the one fault which a restart cures:
// a dead runtime or API server is not the agent's, and shows in the Node instead.
func (a *agent) health() error {
	const patience = 10 * time.Second
	passed := make(chan struct{})
	go func() {
		defer close(passed)
		a.pods.Ended()
		a.ledger.Usage()
		a.node.Current()
	}()
	select {
	case <-passed:
		return nil
	case <-time.After(patience):
		return errors.New("the agent's books have been locked for " + patience.String())
	}
}

func (a *agent) watchShutdown() error {
	a.background(func(ctx context.Context) {
		shutdown.Run(ctx, a.cfg, shutdown.Parts{Pods: a.pods, Recorder: a.events, End: a.ledger.Shutdown, ShuttingDown: func(down bool) {
			a.learn(func(f *facts) { f.admission.ShuttingDown = down })
			a.node.SetShutdown(down)
		}})
	})
	return nil
}

func (a *agent) announceReady() error {
	if !a.cfg.Embedded {
		host.Ready()
	}
	return nil
}
