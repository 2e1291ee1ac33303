package logs

import (
	"context"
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

func TestRotationKeepsTheNewestFiles(t *testing.T) {
	n := newNode(t, 4)
	for range 6 {
		n.writer.write(200)
		must(t, n.check(t.Context(), "abc", n.writer.path))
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
	if n.check(t.Context(), "abc", n.writer.path) == nil {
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
