package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// WatchOOM records an event whenever the kernel kills because the whole machine is out of memory, until the context ends.
// A kill within a cgroup's limit is left out: it shows in the container's status.
func WatchOOM(ctx context.Context, recorder podspec.Recorder) {
	if err := followKernelLog(ctx, func(record string) {
		if message, ok := systemOOM(record); ok {
			recorder.Node(v1.EventTypeWarning, "SystemOOM", message)
		}
	}); ctx.Err() == nil {
		slog.Warn("Could not follow the kernel's log, so there will be no SystemOOM events", "error", err)
	}
}

func followKernelLog(ctx context.Context, each func(record string)) error {
	log, err := os.Open("/dev/kmsg")
	if err != nil {
		return err
	}
	defer log.Close()
	defer context.AfterFunc(ctx, func() { _ = log.Close() })()
	if _, err := log.Seek(0, io.SeekEnd); err != nil {
		return err
	}
	record := make([]byte, 8<<10) // each read gives one whole record, of at most this size
	for {
		n, err := log.Read(record)
		if err != nil && !errors.Is(err, syscall.EPIPE) { // EPIPE: some were overwritten before they were read
			return err
		}
		each(string(record[:n]))
	}
}

// systemOOM reads a record such as "6,812,5127,-;oom-kill:constraint=CONSTRAINT_NONE,...,task=name,pid=7,uid=0".
func systemOOM(record string) (message string, ok bool) {
	header, text, _ := strings.Cut(record, ";")
	priority, _, _ := strings.Cut(header, ",")
	fromKernel := len(priority) == 1 && priority < "8" // what a process writes has a facility, and so a higher number
	if !fromKernel || !strings.HasPrefix(text, "oom-kill:constraint=") || strings.HasPrefix(text, "oom-kill:constraint=CONSTRAINT_MEMCG") {
		return "", false
	}
	text, _, _ = strings.Cut(text, "\n")
	_, victim, _ := strings.Cut(text, ",task=")
	end := strings.LastIndex(victim, ",pid=") // a process chooses its own name, commas and all
	if end < 0 {
		return "System OOM encountered", true
	}
	number, _, _ := strings.Cut(victim[end+len(",pid="):], ",")
	pid, _ := strconv.Atoi(number)
	return fmt.Sprintf("System OOM encountered, victim process: %s, pid: %d", victim[:end], pid), true
}
