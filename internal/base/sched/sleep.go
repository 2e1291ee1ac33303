package sched

import (
	"context"
	"math/rand/v2"
	"time"

	"cleat/internal/base/retry"
)

// These are for the plain goroutines that keep a connection or an object alive. A state machine uses its Scheduler.

// Jitter is retry.Jitter with a fresh random number.
func Jitter(d time.Duration) time.Duration { return retry.Jitter(d, rand.Float64()) }

// Sleep reports whether the time passed before the context ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return true
	}
}
