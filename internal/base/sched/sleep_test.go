package sched

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestPollEndsWithTheAnswerThePatienceOrTheContext(t *testing.T) {
	const never = time.Hour
	for name, c := range map[string]struct {
		doneAfter, cancelAfter, took time.Duration
		want                         bool
	}{
		"at once":            {0, never, 0, true},
		"soon":               {5 * time.Millisecond, never, 7 * time.Millisecond, true},
		"at the last moment": {time.Second, never, time.Second, true},
		"too late":           {never, never, time.Second, false},
		"cancelled":          {never, 20 * time.Millisecond, 20 * time.Millisecond, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.cancelAfter)
			defer cancel()
			began := time.Now()
			got := Poll(ctx, time.Second, func() bool { return time.Since(began) >= c.doneAfter })
			if took := time.Since(began); got != c.want || took != c.took {
				t.Errorf("%s: %v after %v, want %v after %v", name, got, took, c.want, c.took)
			}
		})
	}
}
