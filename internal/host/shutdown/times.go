package shutdown

import (
	"encoding/json"
	"log/slog"
	"os"
	"time"

	"cleat/internal/base/metrics"
	"cleat/internal/base/store"
)

// times is upstream's graceful_node_shutdown_state. It lets the next boot's metrics tell of this shutdown.
type times struct {
	Start time.Time `json:"startTime"`
	End   time.Time `json:"endTime"`
}

func showTimes(file string) {
	var last times
	if content, err := os.ReadFile(file); err == nil && json.Unmarshal(content, &last) == nil {
		last.show()
	}
}

func (t times) show() {
	metrics.ShutdownStart.Set(float64(max(0, t.Start.Unix())))
	metrics.ShutdownEnd.Set(float64(max(0, t.End.Unix())))
}

func (t times) keep(file string) {
	t.show()
	content, err := json.Marshal(t)
	if err == nil {
		err = store.WriteFile(file, content, 0o644)
	}
	if err != nil {
		slog.Warn("Cannot record the time of the shutdown", "error", err)
	}
}
