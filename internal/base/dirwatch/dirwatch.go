// Package dirwatch tells when folders may have changed. Its notices are hints: the caller reads the folders itself,
// and falls back on a timer where the kernel will not watch.
package dirwatch

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
)

// Watcher follows folders, not what is beneath them. The zero value watches nothing.
type Watcher struct {
	kernel *fsnotify.Watcher
}

// Change is a notice about one entry of a watched folder, or about the folder itself.
type Change struct {
	Path    string
	Removed bool
	// Overflow means that notices were lost, so that anything may have changed.
	Overflow bool
}

// New returns a Watcher that can be used even if there is an error, though it then watches nothing.
func New() (Watcher, error) {
	kernel, err := fsnotify.NewWatcher()
	return Watcher{kernel}, err
}

// Close ends the watches.
func (w Watcher) Close() {
	if w.kernel != nil {
		_ = w.kernel.Close() // nothing was written
	}
}

// Add reports whether the folder is now watched. Call it before reading the folder, so that nothing falls between the two.
func (w Watcher) Add(dir string) bool { return w.kernel != nil && w.kernel.Add(dir) == nil }

// MoveTo watches one folder in place of all others: the path or, while that is no folder, the nearest one above it.
func (w Watcher) MoveTo(path string) {
	if w.kernel == nil {
		return
	}
	for !isDir(path) && path != filepath.Dir(path) {
		path = filepath.Dir(path)
	}
	for _, watched := range w.kernel.WatchList() {
		if watched != path {
			_ = w.kernel.Remove(watched) // it may be gone already
		}
	}
	w.Add(path)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// Next waits for a change. It returns false if the context ends or due fires first; due may be nil.
func (w Watcher) Next(ctx context.Context, due <-chan time.Time) (Change, bool) {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	if w.kernel != nil {
		events, overflows = w.kernel.Events, w.kernel.Errors
	}
	select {
	case event := <-events:
		return Change{Path: event.Name, Removed: event.Has(fsnotify.Remove)}, true
	case <-overflows:
		return Change{Overflow: true}, true
	case <-due:
	case <-ctx.Done():
	}
	return Change{}, false
}
