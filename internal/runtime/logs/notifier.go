package logs

import (
	"context"
	"encoding/binary"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// pollInterval stands in for a notice that the kernel cannot give.
const pollInterval = time.Second

// notifier tells when a file next changes. Its watches fire once, so a busy log costs one notice for each time that
// somebody asks, not one for each write. That is why this is not fsnotify, which has no such watches.
type notifier struct {
	events *os.File // nil if the node has run out of inotify instances

	mu      sync.Mutex // held across inotify calls, which never block, so that no notice precedes its waiter
	fd      int        // -1 without events, and once they are closed
	waiters map[int][]chan struct{}
}

func newNotifier() *notifier {
	n := &notifier{fd: -1, waiters: map[int][]chan struct{}{}}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		slog.Warn("Polling container logs: raise fs.inotify.max_user_instances to avoid that", "err", err)
		return n
	}
	n.fd, n.events = fd, os.NewFile(uintptr(fd), "inotify")
	return n
}

// next returns a channel that is closed when the file may have been written, closed, renamed or removed.
// The caller looks at the file after this call, and calls release when it stops waiting.
func (n *notifier) next(path string) (changed <-chan struct{}, release func()) {
	const changes = unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_MOVE_SELF | unix.IN_ATTRIB
	n.mu.Lock()
	defer n.mu.Unlock()
	waiter := make(chan struct{})
	watch, err := unix.InotifyAddWatch(n.fd, path, changes|unix.IN_ONESHOT)
	if err != nil {
		timer := time.AfterFunc(pollInterval, func() { close(waiter) })
		return waiter, func() { timer.Stop() }
	}
	n.waiters[watch] = append(n.waiters[watch], waiter)
	return waiter, func() { n.release(watch, waiter) }
}

func (n *notifier) release(watch int, waiter chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	waiters, waiting := n.waiters[watch]
	if !waiting {
		return
	}
	n.waiters[watch] = slices.DeleteFunc(waiters, func(other chan struct{}) bool { return other == waiter })
	if len(n.waiters[watch]) == 0 {
		delete(n.waiters, watch)
		_, _ = unix.InotifyRmWatch(n.fd, uint32(watch)) // It may have fired just now.
	}
}

// run delivers notices until the context ends.
func (n *notifier) run(ctx context.Context) {
	if n.events == nil {
		<-ctx.Done()
		return
	}
	stop := context.AfterFunc(ctx, func() { _ = n.events.SetReadDeadline(time.Now()) })
	defer stop()
	buffer := make([]byte, 64*unix.SizeofInotifyEvent)
	for {
		size, err := n.events.Read(buffer)
		if err != nil {
			break
		}
		// Events about a file, unlike those about a folder, carry no name and so have one size.
		for event := range slices.Chunk(buffer[:size], unix.SizeofInotifyEvent) {
			n.wake(int(int32(binary.NativeEndian.Uint32(event))))
		}
	}
	n.mu.Lock()
	n.fd = -1
	n.mu.Unlock()
	_ = n.events.Close()
	n.wake(everyWatch)
	<-ctx.Done()
}

// everyWatch is the watch that the kernel names when it has dropped events.
const everyWatch = -1

func (n *notifier) wake(watch int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fire := func(watch int) {
		for _, waiter := range n.waiters[watch] {
			close(waiter)
		}
		delete(n.waiters, watch)
	}
	fire(watch)
	if watch == everyWatch {
		for each := range n.waiters {
			fire(each)
		}
	}
}
