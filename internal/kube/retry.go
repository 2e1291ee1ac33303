package kube

import (
	"context"
	"math/rand/v2"
	"time"
)

// Jitter returns between half of d and one and a half times d, so that nodes do not act in step.
func Jitter(d time.Duration) time.Duration {
	return d/2 + rand.N(d+1) //nolint:gosec // spreads load, guards nothing
}

// Backoff is how long to wait after so many failures in a row, before jitter: first, doubling up to limit.
func Backoff(failures int, first, limit time.Duration) time.Duration {
	for ; failures > 1 && first < limit; failures-- {
		first *= 2
	}
	return min(first, limit)
}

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
