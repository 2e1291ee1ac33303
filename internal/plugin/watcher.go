package plugin

import (
	"context"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
)

// pollPeriod applies only while the kernel will not watch for us.
const pollPeriod = 5 * time.Second

// Watcher follows the sockets in a folder and beneath it. Each has a goroutine, so a hung plugin delays no other.
type Watcher struct {
	dir      string
	handlers map[string]Handler
}

// NewWatcher watches plugins_registry in the agent's root folder. The handlers are by type, such as CSI.
func NewWatcher(root string, handlers map[string]Handler) *Watcher {
	return &Watcher{filepath.Join(root, "plugins_registry"), handlers}
}

// attendant is the goroutine of one socket.
type attendant struct {
	socket fs.FileInfo // nil once it is gone
	leave  context.CancelFunc
	done   chan struct{}
}

func (a *attendant) dismiss() {
	a.socket = nil
	a.leave()
}

// Run returns when the context has ended and no handler is being called.
func (w *Watcher) Run(ctx context.Context) {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	watch := func(string) error { return fsnotify.ErrClosed }
	if notifier, err := fsnotify.NewWatcher(); err == nil {
		defer notifier.Close()
		events, overflows, watch = notifier.Events, notifier.Errors, notifier.Add
	} else {
		slog.Warn("Cannot watch for plugins; they will be noticed late", "every", pollPeriod, "err", err)
	}
	var running sync.WaitGroup
	defer running.Wait()
	attendants := map[string]*attendant{}
	for {
		sockets, watched := w.scan(watch)
		w.reconcile(ctx, &running, attendants, sockets)
		var poll <-chan time.Time
		if !watched {
			poll = time.After(pollPeriod)
		}
		select {
		case <-ctx.Done():
			return
		case <-poll:
		case <-overflows:
		case event := <-events:
			// A new socket can get the old one's inode and, within a tick of the kernel's clock, its time.
			if a := attendants[event.Name]; a != nil && event.Has(fsnotify.Remove) {
				a.dismiss()
			}
		}
	}
}

// scan watches each folder before it reads it, so that nothing falls between the two.
func (w *Watcher) scan(watch func(string) error) (sockets map[string]fs.FileInfo, watched bool) {
	sockets, watched = map[string]fs.FileInfo{}, os.MkdirAll(w.dir, 0o750) == nil
	_ = filepath.WalkDir(w.dir+"/", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			watched = false
		case strings.HasPrefix(entry.Name(), "."):
			if entry.IsDir() {
				return filepath.SkipDir
			}
		case entry.IsDir():
			watched = watch(path) == nil && watched
		default:
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				sockets[path] = info
			}
		}
		return nil
	})
	return sockets, watched
}

func (w *Watcher) reconcile(ctx context.Context, running *sync.WaitGroup, attendants map[string]*attendant, sockets map[string]fs.FileInfo) {
	for path, a := range attendants {
		if now := sockets[path]; !os.SameFile(a.socket, now) || !a.socket.ModTime().Equal(now.ModTime()) {
			a.dismiss()
		}
		select {
		case <-a.done:
			delete(attendants, path)
		default:
		}
	}
	for path, socket := range sockets {
		before := attendants[path]
		if before != nil && before.socket != nil {
			continue
		}
		present, leave := context.WithCancel(ctx)
		a := &attendant{socket, leave, make(chan struct{})}
		attendants[path] = a
		running.Go(func() {
			defer close(a.done)
			if before != nil {
				<-before.done
			}
			w.attend(ctx, present, path)
		})
	}
}
