package logs

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (n *node) rotateAndCompress(t *testing.T) error {
	_, _, err := n.check(t.Context(), "abc", n.writer.path)
	return errors.Join(err, compressOlder(t.Context(), n.writer.path))
}

func TestRotationKeepsTheNewestFiles(t *testing.T) {
	n := newNode(t, 4)
	for range 6 {
		n.writer.write(200)
		must(t, n.rotateAndCompress(t))
		n.writer.flushing.Wait()
	}
	var kinds []string
	for _, name := range names(filepath.Dir(n.writer.path)) {
		kinds = append(kinds, strings.Replace(name, stampOf(n.writer.path, name), "STAMP", len(stampOf(n.writer.path, name))))
	}
	if want := []string{"0.log", "0.log.STAMP.gz", "0.log.STAMP.gz", "0.log.STAMP"}; !slices.Equal(kinds, want) {
		t.Errorf("got %v", kinds)
	}
	if got := n.text(t, ReadOptions{}); got != sequence(3*201+1, 6*201) {
		t.Errorf("the log begins %.20q", got)
	}
}

func TestAFailedRotationIsUndone(t *testing.T) {
	n := newNode(t, 4)
	n.writer.write(200)
	n.writer.exit()
	if n.rotateAndCompress(t) == nil {
		t.Error("no error")
	}
	if got := names(filepath.Dir(n.writer.path)); !slices.Equal(got, []string{"0.log"}) || n.text(t, ReadOptions{}) != sequence(1, 200) {
		t.Errorf("left %v", got)
	}
}

func TestARotationThatACrashCutShortIsFinished(t *testing.T) {
	n := newNode(t, 4)
	must(t, os.Rename(n.writer.path, n.writer.path+".20260101-000000"))
	n.Track(n.pod, n.instance)
	eventually(t, "the live file is back", func() bool { _, err := os.Stat(n.writer.path); return err == nil })
}

func TestStampsOnlyMoveForward(t *testing.T) {
	if got := nextStamp([]string{"20300101-235959"}, time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)); got != "20300102-000000" {
		t.Errorf("got %s", got)
	}
}

func TestAWatchFiresOnAWriteAndNotBefore(t *testing.T) {
	n := newNode(t, 4)
	quiet, releaseQuiet := n.notifier.next(n.writer.path)
	put(t, n.paths.Root+"/busy", "")
	busy, release := n.notifier.next(n.paths.Root + "/busy")
	put(t, n.paths.Root+"/busy", "x")
	<-busy
	release()
	select {
	case <-quiet:
		t.Error("fired for another file")
	default:
	}
	releaseQuiet()
	n.notifier.mu.Lock()
	defer n.notifier.mu.Unlock()
	if len(n.notifier.waiters) != 0 {
		t.Errorf("left %v", n.notifier.waiters)
	}
}

// buggyOnce panics the first time that it is asked to reopen a log.
type buggyOnce struct {
	*writer
	failed atomic.Bool
}

func (b *buggyOnce) ReopenContainerLog(ctx context.Context, r *runtimeapi.ReopenContainerLogRequest, _ ...grpc.CallOption) (*runtimeapi.ReopenContainerLogResponse, error) {
	if !b.failed.Swap(true) {
		panic("a bug")
	}
	return b.writer.ReopenContainerLog(ctx, r)
}

func TestRotationGoesOnAfterAPanic(t *testing.T) {
	n := newNode(t, 4)
	n.runtime = &buggyOnce{writer: n.writer}
	n.writer.write(200)
	n.Track(n.pod, n.instance)
	eventually(t, "the log is reopened", func() bool { return n.writer.reopened() == 2 })
	n.writer.write(200)
	eventually(t, "the next rotation", func() bool { return n.writer.reopened() == 3 })
}

func TestAFullLogWaitsForNeitherTheIntervalNorCompression(t *testing.T) {
	n := newNode(t, 4)
	n.options.ContainerLogMonitorInterval = time.Hour
	n.restart(t)
	n.turns <- struct{}{} // another log is being compressed
	n.Track(n.pod, n.instance)
	for reopens := 2; reopens <= 3; reopens++ {
		n.writer.write(200)
		eventually(t, "the log is rotated", func() bool { return n.writer.reopened() >= reopens })
	}
	<-n.turns
	eventually(t, "the older file is compressed", func() bool {
		return slices.ContainsFunc(names(filepath.Dir(n.writer.path)), func(name string) bool { return strings.HasSuffix(name, gzipSuffix) })
	})
}

func TestAQuietLogIsLeftToTheKernelUntilItIsWritten(t *testing.T) {
	n := newNode(t, 4)
	n.writer.write(1)
	n.Track(n.pod, n.instance)
	eventually(t, "a watch is set", func() bool {
		n.notifier.mu.Lock()
		defer n.notifier.mu.Unlock()
		return len(n.notifier.waiters) == 1
	})
	n.writer.write(200)
	eventually(t, "the log is rotated", func() bool { return n.writer.reopened() > 1 })
}

func TestNoLinkAmongTheLogsIsFollowed(t *testing.T) {
	private := strings.Repeat("2026-01-01T00:00:00Z stdout F private\n", 200)
	for _, c := range []struct{ link, target string }{
		{"main/0.log.20200101-000000", "main/0.log"},
		{"main/0.log.20200101-000000.gz", "main/0.log"},
		{"main/0.log.20210101-000000.tmp", "main/0.log"},
		{"main/0.log", "main/0.log"},
		{"main/0.log", "main/absent"},
		{"main", "main"},
		{".", "."},
	} {
		t.Run(c.link+" to "+c.target, func(t *testing.T) {
			n, elsewhere := newNode(t, 5), t.TempDir()
			put(t, elsewhere+"/main/0.log", private)
			put(t, n.writer.path+".20210101-000000", "")
			n.writer.write(200)
			link := filepath.Join(n.writer.path, "../..", c.link)
			must(t, os.RemoveAll(link))
			must(t, os.Symlink(filepath.Join(elsewhere, c.target), link))

			_ = n.rotateAndCompress(t) // It may refuse, and so may Read.
			var read strings.Builder
			_ = n.Read(t.Context(), &read, n.writer.path, ReadOptions{})
			if strings.Contains(read.String(), "private") {
				t.Error("the log shows another file")
			}
			if isRotated := strings.Contains(c.link, ".log."); isRotated && read.String() != sequence(1, 201) {
				t.Errorf("the log begins %.20q", read.String())
			}
			must(t, n.RemoveInstance(n.pod, n.instance))
			if content, _ := os.ReadFile(elsewhere + "/main/0.log"); string(content) != private || len(names(elsewhere+"/main")) != 1 {
				t.Errorf("the other folder now holds %v", names(elsewhere+"/main"))
			}
		})
	}
}
