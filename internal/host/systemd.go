package host

import (
	"context"
	"log/slog"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// Ready tells systemd that the agent has started. Outside a unit it does nothing.
func Ready() { notify(daemon.SdNotifyReady) }

// AnswerWatchdog keeps telling systemd that the agent is healthy, if its unit has a watchdog.
// Once the check has failed for the watchdog's period, systemd restarts the agent.
func AnswerWatchdog(ctx context.Context, check func() error) {
	period, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		slog.Warn("Could not read systemd's watchdog settings", "error", err)
	}
	const answersPerPeriod = 3
	for period > 0 {
		if err := check(); err == nil {
			notify(daemon.SdNotifyWatchdog)
		} else {
			slog.Error("Not answering systemd's watchdog", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(period / answersPerPeriod):
		}
	}
}

func notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		slog.Warn("Could not notify systemd", "state", state, "error", err)
	}
}
