package dirwatch

import (
	"context"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	// settleTime lets an `rm -r` finish, which would fail on finding its folder filled again.
	settleTime = 250 * time.Millisecond
	// pollPeriod applies only while the kernel will not watch, or mending fails.
	pollPeriod = 10 * time.Second
)

// Keep calls mend at once, and again whenever a file in the folder may have been removed or overwritten, or the folder
// itself lost. Files whose names start with a dot do not count. It returns when the context ends.
func Keep(ctx context.Context, dir string, mend func() error) {
	losses := subscribe()
	defer losses.cancel()
	for failures := 0; ; {
		watched := losses.watch(dir)
		err := mend()
		if !watched && losses.watch(dir) {
			continue // mend has made the folder
		}
		var due <-chan time.Time
		switch {
		case err != nil:
			if failures++; failures == 1 {
				slog.Warn("Cannot make lost files again; trying on", "folder", dir, "err", err)
			}
			due = time.After(retry.Delay(failures, settleTime, pollPeriod))
		case !watched:
			failures, due = 0, time.After(pollPeriod)
		default:
			failures = 0
		}
		select {
		case <-losses.notice:
		case <-due:
		case <-ctx.Done():
		}
		if !sched.Sleep(ctx, settleTime) {
			return
		}
	}
}

// WhileSocket returns a context that ends once there is no socket at the path, so that its server can listen again.
// A socket that another program has put in its place is left to that program.
func WhileSocket(ctx context.Context, path string) (context.Context, context.CancelFunc) {
	ctx, lost := context.WithCancel(ctx)
	go Keep(ctx, filepath.Dir(path), func() error {
		if info, err := os.Stat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
			lost()
		}
		return nil
	})
	return ctx, lost
}
