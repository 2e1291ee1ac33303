package host

import (
	"context"
	"log/slog"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// TellSystemd says that the agent has started and then, if its unit has a watchdog, keeps saying that it is healthy.
// Once healthy fails or hangs for the watchdog's period, systemd restarts the agent. Outside a unit this does nothing.
func TellSystemd(ctx context.Context, healthy func(context.Context) error) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			slog.Warn("Could not notify systemd", "state", state, "error", err)
		}
	}
	notify(daemon.SdNotifyReady)
	period, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		slog.Warn("Could not read systemd's watchdog settings", "error", err)
	}
	const answersPerPeriod = 3
	for period > 0 {
		if err := healthy(ctx); err == nil {
			notify(daemon.SdNotifyWatchdog)
		} else if ctx.Err() == nil {
			slog.Error("Not answering systemd's watchdog", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(period / answersPerPeriod):
		}
	}
}
