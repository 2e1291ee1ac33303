package logs

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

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
	if err := os.Symlink(target, path); err != nil {
		slog.Warn("Cannot link a log for log shippers", "pod", podspec.FullName(pod), "container", instance.Name, "err", err)
		return
	}
	m.rememberLink(pod.UID, path)
}

func (m *Manager) unlink(uid types.UID, path string) error {
	if err := unlessMissing(os.Remove(path)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.links[uid].Delete(path).Len() == 0 {
		delete(m.links, uid)
	}
	return nil
}

func (m *Manager) rememberLink(uid types.UID, path string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.links[uid] == nil {
		m.links[uid] = sets.New[string]()
	}
	m.links[uid].Insert(path)
}

func (m *Manager) linksOf(uid types.UID) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.links[uid].UnsortedList()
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
