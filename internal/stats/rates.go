package stats

import (
	"context"
	"sync/atomic"
	"time"

	"cleat/internal/base/sched"
	"cleat/internal/host/cgroup"
)

// The window over which a rate of CPU use is taken.
const (
	shortestWindow = 250 * time.Millisecond
	longestWindow  = time.Minute
)

type cpuReading struct {
	at        time.Time
	used      time.Duration
	nanoCores *uint64
}

// rates turns CPU time into cores in use, without sampling in the background: against the previous request's
// readings if those will do, and else by reading twice.
type rates struct {
	previous atomic.Pointer[map[string]cpuReading]
}

// measure gives a rate to each reading. read may be called again after the wait.
func (r *rates) measure(ctx context.Context, wait time.Duration, read func() map[string]cpuReading) map[string]cpuReading {
	var before map[string]cpuReading
	if previous := r.previous.Load(); previous != nil {
		before = *previous
	}
	readings := read()
	if complete := addRates(readings, before); !complete && sched.Sleep(ctx, wait) {
		before, readings = readings, read()
		addRates(readings, before)
	}
	r.previous.Store(&readings)
	return readings
}

func addRates(readings, before map[string]cpuReading) (complete bool) {
	complete = true
	for name, now := range readings {
		old := before[name]
		if window := now.at.Sub(old.at); window >= shortestWindow && window <= longestWindow && now.used >= old.used {
			now.nanoCores = new(uint64(float64(now.used-old.used) / window.Seconds()))
			readings[name] = now
		} else {
			complete = false
		}
	}
	return complete
}

// readCPU has a reading for each group that could be read, by path.
func readCPU(groups []cgroup.Group) map[string]cpuReading {
	readings := make(map[string]cpuReading, len(groups))
	for _, g := range groups {
		if used, err := g.CPU(); err == nil {
			readings[g.Path()] = cpuReading{at: time.Now(), used: used}
		}
	}
	return readings
}
