package plan

import (
	"testing"
	"time"
)

func TestNoKillComesBeforeTheEndOfTheGracePeriod(t *testing.T) {
	for left, want := range map[time.Duration]int64{
		30 * time.Second: 30, 29400 * time.Millisecond: 30, 2100 * time.Millisecond: 3, time.Second: 2, -time.Hour: 2,
	} {
		if got := (StopArgs{KillAt: epoch.Add(left)}).Timeout(epoch); got != want {
			t.Errorf("with %v left the runtime waits %d s, want %d", left, got, want)
		}
	}
}
