package dra

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

// wipeDelay lets a driver restart without its ResourceSlices going and coming.
const wipeDelay = 30 * time.Second

// Run expires health reports, and deletes the ResourceSlices of drivers that have gone, so that the scheduler
// sends no pods for them. It sleeps while there is neither.
func (m *Manager) Run(ctx context.Context) {
	var calls sync.WaitGroup
	defer calls.Wait()
	if m.server != nil {
		calls.Go(func() { m.findPublishers(ctx) })
	}
	for {
		stale, gone, next := m.drivers.expire(time.Now())
		for _, name := range stale {
			m.wakeUsers(name)
		}
		for _, name := range gone {
			calls.Go(func() { m.wipe(ctx, name) })
		}
		var due <-chan time.Time
		if !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
			return
		case <-due:
		case <-m.drivers.changed:
		}
	}
}

// findPublishers starts the clock for drivers that left while the agent was down.
func (m *Manager) findPublishers(ctx context.Context) {
	for failures := 1; ; failures++ {
		names, err := m.server.SliceDrivers(ctx)
		for _, name := range names {
			m.drivers.edit(name, func(*driver) {})
		}
		if err == nil || !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, 5*time.Second, 5*time.Minute))) {
			return
		}
	}
}

func (m *Manager) wipe(ctx context.Context, name string) {
	if m.server == nil {
		return
	}
	if err := m.server.DeleteSlices(ctx, name); err != nil && ctx.Err() == nil {
		slog.Warn("Cannot delete the ResourceSlices of a DRA driver that has gone", "driver", name, "err", err)
		m.drivers.edit(name, func(d *driver) { d.wiped, d.wipeAt = false, time.Time{} })
	}
}

// expire returns the drivers that have lost health reports, those whose slices are due, and when to look again.
func (d *drivers) expire(now time.Time) (stale, gone []string, next time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	passed := func(at time.Time) bool {
		if at.After(now) && (next.IsZero() || at.Before(next)) {
			next = at
		}
		return !at.After(now)
	}
	for name, entry := range d.byName {
		reports := len(entry.health)
		if maps.DeleteFunc(entry.health, func(_ deviceID, r report) bool { return passed(r.until) }); len(entry.health) < reports {
			stale = append(stale, name)
		}
		if !entry.wipeAt.IsZero() && !entry.wiped && passed(entry.wipeAt) {
			gone, entry.wiped = append(gone, name), true
		}
		if entry.wiped && len(entry.instances) == 0 && len(entry.health) == 0 {
			delete(d.byName, name)
		}
	}
	return stale, gone, next
}
