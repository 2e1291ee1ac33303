package logs

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// maxLinkStem leaves room for ".log" in a file name of 255 bytes.
const maxLinkStem = 251

// linkPath is the name from which log shippers parse the pod and the container.
func (m *Manager) linkPath(pod *v1.Pod, instance *plan.Instance) string {
	stem := fmt.Sprintf("%s_%s_%s-%s", pod.Name, pod.Namespace, instance.Name, instance.ID)
	return filepath.Join(m.paths.ContainerLogs, filepath.Base(stem[:min(len(stem), maxLinkStem)]+".log"))
}

// link only warns when it fails: a container must not depend on its log being shipped.
func (m *Manager) link(pod *v1.Pod, instance *plan.Instance) {
	path, target := m.linkPath(pod, instance), m.Path(pod, instance)
	switch current, err := os.Readlink(path); {
	case err == nil && current == target:
		return
	case err == nil && instance.State == plan.Exited:
		return // A long name loses its ID, so instances share it. It belongs to the one that runs.
	case err == nil:
		_ = os.Remove(path) // If this fails, so does Symlink.
	}
	m.rememberLink(link{path, target, pod.UID}) // even if it cannot be made now
	if err := os.Symlink(target, path); err != nil && !errors.Is(err, fs.ErrExist) {
		slog.Warn("Cannot link a log for log shippers", "pod", podspec.FullName(pod), "container", instance.Name, "err", err)
	}
}

// unlink forgets the link first, so that it is not taken for lost.
func (m *Manager) unlink(uid types.UID, path string) error {
	m.mu.Lock()
	target := m.links[uid][path]
	if delete(m.links[uid], path); len(m.links[uid]) == 0 {
		delete(m.links, uid)
	}
	m.mu.Unlock()
	err := unlessMissing(os.Remove(path))
	if err != nil {
		m.rememberLink(link{path, target, uid})
	}
	return err
}

func (m *Manager) rememberLink(l link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.links[l.uid] == nil {
		m.links[l.uid] = map[string]string{}
	}
	m.links[l.uid][l.path] = l.target
}

func (m *Manager) linksOf(uid types.UID) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.links[uid]))
}

type link struct {
	path, target string
	uid          types.UID
}

// readLinks lists the links that lead into a pod's log folder. Anything else is not the agent's.
func (m *Manager) readLinks() ([]link, error) {
	entries, err := os.ReadDir(m.paths.ContainerLogs)
	var links []link
	for _, entry := range entries {
		path := filepath.Join(m.paths.ContainerLogs, entry.Name())
		target, err := os.Readlink(path)
		if err != nil {
			continue
		}
		if folder, ok := parseFolder(filepath.Base(filepath.Dir(filepath.Dir(target)))); ok {
			links = append(links, link{path, target, folder.UID})
		}
	}
	return links, unlessMissing(err)
}

// RemoveDanglingLinks removes links whose log is gone, except those of running containers, which may be mid-rotation.
func (m *Manager) RemoveDanglingLinks() error {
	links, err := m.readLinks()
	for _, link := range links {
		if _, statErr := os.Stat(link.path); errors.Is(statErr, fs.ErrNotExist) && !m.isTracked(link.target) {
			err = errors.Join(err, m.unlink(link.uid, link.path))
		}
	}
	return err
}

func (m *Manager) isTracked(path string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, log := range m.tracked {
		if log.path == path {
			return true
		}
	}
	return false
}
