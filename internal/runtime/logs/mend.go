package logs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"cleat/internal/base/dirwatch"
	"cleat/internal/base/store"
)

// KeepLinks makes containers' links again when they are removed, until the context ends.
func (m *Manager) KeepLinks(ctx context.Context) {
	dirwatch.Keep(ctx, m.paths.ContainerLogs, m.mendLinks)
}

func (m *Manager) mendLinks() error {
	err := store.MakeDir(m.paths.ContainerLogs, 0o755)
	for _, link := range m.knownLinks() {
		if _, statErr := os.Lstat(link.path); !errors.Is(statErr, fs.ErrNotExist) {
			continue
		}
		linkErr := os.Symlink(link.target, link.path)
		if linkErr == nil && !slices.Contains(m.linksOf(link.uid), link.path) { // its log was removed meanwhile
			linkErr = unlessMissing(os.Remove(link.path))
		}
		if !errors.Is(linkErr, fs.ErrExist) {
			err = errors.Join(err, linkErr)
		}
	}
	return err
}

func (m *Manager) knownLinks() (links []link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for uid, targets := range m.links {
		for path, target := range targets {
			links = append(links, link{path, target, uid})
		}
	}
	return links
}
