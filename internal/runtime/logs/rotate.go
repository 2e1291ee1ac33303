package logs

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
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

	"cleat/internal/base/sched"
)

// A rotated file is named <live log>.<stamp>, and later <live log>.<stamp>.gz.
const (
	stampLayout   = "20060102-150405"
	gzipSuffix    = ".gz"
	partialSuffix = ".tmp"
)

// stamps lists the rotations of a log, oldest first.
func stamps(path string) ([]string, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	var found []string
	for _, entry := range entries {
		if stamp := stampOf(path, entry.Name()); stamp != "" {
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

// keepRotated checks a log at most once an interval, and not at all while nothing writes to it.
func (m *Manager) keepRotated(ctx context.Context, id, path string) {
	for {
		written, release := m.notifier.next(path)
		pause := m.interval
		if err := sched.Isolate(slog.Default(), func() error { return m.check(ctx, id, path) }); err == nil {
			select {
			case <-written:
			case <-ctx.Done():
			}
		} else if ctx.Err() == nil {
			slog.Warn("Cannot rotate a container's log", "path", path, "err", err)
			pause = wait.Jitter(pause, 0.2)
		}
		release()
		if !sched.Sleep(ctx, pause) {
			return
		}
	}
}

func (m *Manager) check(ctx context.Context, id, path string) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return m.reopen(ctx, id) // Somebody removed it, or the agent died in the middle of a rotation.
	}
	if err != nil || info.Size() == 0 || info.Size() < m.maxSize {
		return err
	}
	select {
	case m.turns <- struct{}{}:
		defer func() { <-m.turns }()
		return m.rotate(ctx, id, path)
	case <-ctx.Done():
		return ctx.Err()
	}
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
	// The newest rotated file stays plain, since log shippers may still be reading it.
	for _, stamp := range earlier[excess:] {
		err = errors.Join(err, unlessMissing(compress(path+"."+stamp)))
	}
	return err
}

func (m *Manager) reopen(ctx context.Context, id string) error {
	if _, err := m.runtime.ReopenContainerLog(ctx, &runtimeapi.ReopenContainerLogRequest{ContainerId: id}); err != nil {
		return fmt.Errorf("have the runtime reopen the log: %w", err)
	}
	return nil
}

// compress replaces a file with its gzipped form. At every moment one of the two is there, and whole.
func compress(path string) error {
	plain, err := os.Open(path)
	if err != nil {
		return err
	}
	defer plain.Close()
	partial, err := os.OpenFile(path+partialSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o640)
	if err != nil {
		return err
	}
	packer, _ := gzip.NewWriterLevel(partial, gzip.BestSpeed) // The level is valid.
	_, err = io.Copy(packer, plain)
	if err = errors.Join(err, packer.Close(), partial.Sync(), partial.Close()); err == nil {
		err = os.Rename(partial.Name(), path+gzipSuffix)
	}
	if err != nil {
		return errors.Join(err, os.Remove(partial.Name()))
	}
	return os.Remove(path)
}
