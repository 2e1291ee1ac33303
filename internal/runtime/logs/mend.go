package logs

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"

	"cleat/internal/base/dirwatch"
	"cleat/internal/base/store"
)

// KeepLinks makes running containers' links again when they are removed, until the context ends.
func (m *Manager) KeepLinks(ctx context.Context) {
	dirwatch.Keep(ctx, m.paths.ContainerLogs, m.mendLinks)
}

func (m *Manager) mendLinks() error {
	m.mu.Lock()
	running := slices.Collect(maps.Values(m.tracked))
	m.mu.Unlock()
	err := store.MakeDir(m.paths.ContainerLogs, 0o755)
	for _, log := range running {
		if _, statErr := os.Lstat(log.link); !errors.Is(statErr, fs.ErrNotExist) {
			continue
		}
		linkErr := os.Symlink(log.path, log.link)
		if linkErr == nil && !m.isTracked(log.path) { // the instance was removed meanwhile
			linkErr = unlessMissing(os.Remove(log.link))
		}
		if !errors.Is(linkErr, fs.ErrExist) {
			err = errors.Join(err, linkErr)
		}
	}
	return err
}
