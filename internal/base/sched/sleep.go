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

// Poll is for what takes a moment and gives no notice. It asks done at once, then after a millisecond and ever
// less often, and reports whether the answer was yes before the patience ran out or the context ended.
func Poll(ctx context.Context, patience time.Duration, done func() bool) bool {
	for attempt := 1; !done(); attempt++ {
		pause := retry.Delay(attempt, time.Millisecond, patience)
		if pause <= 0 || !Sleep(ctx, pause) {
			return false
		}
		patience -= pause
	}
	return true
}
