package stats

import (
	"context"
	"sync/atomic"
	"time"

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

// measure returns a reading for each group that could be read, by path.
func (r *rates) measure(ctx context.Context, groups []cgroup.Group) map[string]cpuReading {
	var before map[string]cpuReading
	if previous := r.previous.Load(); previous != nil {
		before = *previous
	}
	readings, complete := readCPU(groups, before)
	if !complete {
		select {
		case <-ctx.Done():
		case <-time.After(shortestWindow):
			readings, _ = readCPU(groups, readings)
		}
	}
	r.previous.Store(&readings)
	return readings
}

func readCPU(groups []cgroup.Group, before map[string]cpuReading) (readings map[string]cpuReading, complete bool) {
	readings, complete = make(map[string]cpuReading, len(groups)), true
	for _, g := range groups {
		used, err := g.CPU()
		if err != nil {
			continue
		}
		now, old := cpuReading{at: time.Now(), used: used}, before[g.Path()]
		if window := now.at.Sub(old.at); window >= shortestWindow && window <= longestWindow && used >= old.used {
			now.nanoCores = new(uint64(float64(used-old.used) / window.Seconds()))
		} else {
			complete = false
		}
		readings[g.Path()] = now
	}
	return readings, complete
}
