package agent

import (
	"context"
	"fmt"
	"path/filepath"

	"cleat/internal/host"
	"cleat/internal/host/machine"
	"cleat/internal/host/shutdown"
)

// takeLock waits for its turn on the node. Giving way is a clean exit.
func (a *agent) takeLock() error {
	if a.cfg.LockFile == "" {
		return nil
	}
	lock, err := host.TakeLock(a.ctx, a.cfg.LockFile)
	if err != nil {
		return fmt.Errorf("--lock-file: %w", err)
	}
	a.atExit(lock.Release)
	if !a.cfg.ExitOnLockContention {
		return nil
	}
	contended, err := lock.Contended(a.ctx)
	if err == nil {
		context.AfterFunc(contended, func() { a.fail(context.Canceled) })
	}
	return err
}

func (a *agent) readMachine() (err error) {
	a.machine, err = machine.Read(MachineOptions(a.cfg))
	return err
}

func (a *agent) prepareHost() error {
	if err := host.Prepare(hostOptions(a.cfg)); err != nil {
		return err
	}
	if *a.cfg.MakeIPTablesUtilChains {
		a.background(host.KeepFirewall)
	}
	return nil
}

// watchHost comes before any wait for the runtime, which a restart by the watchdog would not shorten.
func (a *agent) watchHost() error {
	if a.cfg.Gate("SystemdWatchdog") {
		a.background(func(ctx context.Context) { host.AnswerWatchdog(ctx, a.health) })
	}
	a.background(func(ctx context.Context) { host.WatchOOM(ctx, a.api.events) })
	return nil
}

func (a *agent) watchShutdown() error {
	a.background(func(ctx context.Context) {
		shutdown.Run(ctx, shutdownOptions(a.cfg), shutdown.Parts{
			Pods: a.pods, Recorder: a.api.events, End: a.ledger.Shutdown, TimesFile: filepath.Join(a.cfg.Layout.Root, "graceful_node_shutdown_state"),
			ShuttingDown: func(down bool) {
				a.learn(func(f *facts) { f.admission.ShuttingDown = down })
				a.node.SetShutdown(down)
			},
		})
	})
	return nil
}

func (a *agent) announceReady() error {
	host.Ready()
	return nil
}
