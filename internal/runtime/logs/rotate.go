package logs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

// A rotated file is named <live log>.<stamp>, and later <live log>.<stamp>.gz.
const (
	stampLayout   = "20060102-150405"
	gzipSuffix    = ".gz"
	partialSuffix = ".tmp"
)

const (
	// checkTick is also the finest step of the stamps.
	checkTick = time.Second
	// A limit below this is a slip, such as 100m for 100Mi. Keeping to it promptly would leave seconds of the log.
	leastPromptSize = 1 << 10
	// The first failure may only mean that the container has just exited.
	warnAfter = 2
)

var errNotRegular = errors.New("it is not a regular file")

// stamps lists the rotations of a log, oldest first.
func stamps(path string) ([]string, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	var found []string
	for _, entry := range entries {
		if stamp := stampOf(path, entry.Name()); stamp != "" && entry.Type().IsRegular() {
			found = append(found, stamp)
		}
	}
	return slices.Compact(found), err
}

// stampOf returns the stamp in a file's name, or nothing if that is not a rotation of the log.
func stampOf(path, name string) string {
	stamp, rotated := strings.CutPrefix(strings.TrimSuffix(name, gzipSuffix), filepath.Base(path)+".")
	if _, err := time.Parse(stampLayout, stamp); !rotated || err != nil || len(stamp) != len(stampLayout) {
		return ""
	}
	return stamp
}

// nextStamp sorts after every earlier stamp, even if the clock or the time zone went back.
func nextStamp(earlier []string, now time.Time) string {
	stamp := now.Format(stampLayout)
	if len(earlier) == 0 || stamp > earlier[len(earlier)-1] {
		return stamp
	}
	last, _ := time.Parse(stampLayout, earlier[len(earlier)-1]) // stampOf has parsed it before.
	return last.Add(time.Second).Format(stampLayout)
}

// keepRotated checks a log at every tick while it grows, and not at all while nothing writes to it.
func (m *Manager) keepRotated(ctx context.Context, id, path string) {
	var toCompress chan struct{} // made at the first rotation, which most logs never reach
	var before int64
	failures := 0
	for ctx.Err() == nil {
		var size int64
		var rotated bool
		err := sched.Isolate(slog.Default(), func() (err error) {
			size, rotated, err = m.check(ctx, id, path)
			return err
		})
		switch {
		case err != nil:
			if failures++; ctx.Err() == nil && failures == warnAfter {
				slog.Warn("Cannot rotate a container's log", "path", path, "err", err)
			}
			sched.Sleep(ctx, wait.Jitter(retry.Delay(failures, m.tick, m.interval), 0.2))
			continue
		case rotated:
			if toCompress == nil {
				toCompress = make(chan struct{}, 1)
				m.rotators.Go(func() { m.keepCompressed(ctx, path, toCompress) })
			}
			select {
			case toCompress <- struct{}{}:
			default:
			}
		case size == before:
			m.awaitWrite(ctx, path, size)
		}
		before, failures = size, 0
		// All logs share their ticks, so that the agent wakes once for them.
		sched.Sleep(ctx, m.tick-time.Since(m.began)%m.tick)
	}
}

func (m *Manager) awaitWrite(ctx context.Context, path string, size int64) {
	written, release := m.notifier.next(path)
	defer release()
	switch info, err := os.Lstat(path); {
	case err != nil:
		sched.Sleep(ctx, m.interval) // This runtime reopens a log without making it.
	case info.Size() == size:
		select {
		case <-written:
		case <-ctx.Done():
		}
	}
}

// check rotates a log that is full. It returns the size of the live file as it leaves it.
func (m *Manager) check(ctx context.Context, id, path string) (size int64, rotated bool, err error) {
	var info fs.FileInfo
	pinned, release, err := pin(path)
	if err == nil {
		defer release()
		info, err = os.Lstat(pinned)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return 0, false, m.reopen(ctx, id) // Somebody removed it, or the agent died in the middle of a rotation.
	case err != nil:
		return 0, false, err
	case !info.Mode().IsRegular():
		return 0, false, errNotRegular // Asked to reopen a link, the runtime would write to whatever that names.
	case info.Size() == 0 || info.Size() < m.maxSize:
		return info.Size(), false, nil
	}
	err = m.rotate(ctx, id, pinned)
	return 0, err == nil, err
}

func (m *Manager) rotate(ctx context.Context, id, path string) error {
	earlier, err := stamps(path)
	if err != nil {
		return err
	}
	rotated := path + "." + nextStamp(earlier, time.Now())
	// Make room first, for the sake of a full disk. The file to rotate and the new one count toward the limit.
	excess := max(0, len(earlier)-max(0, m.maxFiles-2))
	for _, stamp := range earlier[:excess] {
		for _, suffix := range []string{"", gzipSuffix, partialSuffix} {
			if err := unlessMissing(os.Remove(path + "." + stamp + suffix)); err != nil {
				return err
			}
		}
	}
	if err := os.Rename(path, rotated); err != nil {
		return err
	}
	if err := m.reopen(ctx, id); err != nil {
		// A call that timed out may have made the new file all the same, and that must not be replaced.
		return errors.Join(err, unix.Renameat2(unix.AT_FDCWD, rotated, unix.AT_FDCWD, path, unix.RENAME_NOREPLACE))
	}
	return nil
}

func (m *Manager) reopen(ctx context.Context, id string) error {
	if _, err := m.runtime.ReopenContainerLog(ctx, &runtimeapi.ReopenContainerLogRequest{ContainerId: id}); err != nil {
		return fmt.Errorf("have the runtime reopen the log: %w", err)
	}
	return nil
}
