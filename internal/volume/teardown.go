package volume

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/persistent"
	"cleat/internal/volume/safefs"
)

// leftover is a volume that the disk shows.
type leftover struct {
	kind, name, path string
}

// disposable reports whether the content ends with the pod. All other content is never deleted.
func (l leftover) disposable() bool {
	switch l.kind {
	case KindEmptyDir, KindConfigMap, KindSecret, KindDownwardAPI, KindProjected, "git-repo":
		return true
	}
	return false
}

// Unmount removes every volume and subPath mount that the disk shows for the pod, going on past failures.
func (m *Manager) Unmount(ctx context.Context, uid types.UID) error {
	if err := checkUID(uid); err != nil {
		return err
	}
	m.forget(uid)
	// While a subPath is mounted its volume is in use, so nothing else may go.
	if err := m.releaseSubPaths(uid); err != nil {
		return err
	}
	// Secrets leave the node even while a driver hangs.
	err := m.tearDownEach(ctx, uid, true)
	if m.options.Persistent != nil {
		if releaseErr := m.options.Persistent.Release(ctx, uid, persistent.Patience); releaseErr != nil {
			return errors.Join(err, releaseErr)
		}
	}
	return errors.Join(err, m.tearDownEach(ctx, uid, false))
}

func (m *Manager) tearDownEach(ctx context.Context, uid types.UID, disposable bool) error {
	volumes, err := m.leftovers(uid)
	failures := []error{err}
	for _, volume := range volumes {
		if volume.disposable() != disposable {
			continue
		}
		began := time.Now()
		err := m.tearDown(ctx, uid, volume)
		if observe(volume.kind, "volume_unmount", began, err); err != nil {
			failures = append(failures, fmt.Errorf("unmounting volume %q: %w", volume.name, err))
		}
	}
	return errors.Join(failures...)
}

func (m *Manager) tearDown(ctx context.Context, uid types.UID, volume leftover) error {
	if !volume.disposable() { // of a kind that only the upstream kubelet sets up
		return safefs.Release(volume.path)
	}
	marker := volume.name
	if volume.kind != KindEmptyDir {
		marker = wrapped + marker
	}
	if err := errors.Join(safefs.RemoveAll(ctx, filepath.Join(m.markers(uid), marker)), safefs.Unmount(volume.path)); err != nil {
		return err
	}
	err := safefs.RemoveAll(ctx, volume.path)
	if !errors.Is(err, safefs.ErrMounted) {
		return err
	}
	// A container with bidirectional propagation has left a mount. What that shows is not ours to delete.
	if err := safefs.UnmountTree(volume.path); err != nil {
		return err
	}
	return safefs.RemoveAll(ctx, volume.path)
}

func (m *Manager) releaseSubPaths(uid types.UID) error {
	const levels = 3 // volume, container, index
	var release func(path string, level int) error
	release = func(path string, level int) error {
		if level < levels {
			names, err := safefs.List(path)
			for _, name := range names {
				err = errors.Join(err, release(filepath.Join(path, name), level+1))
			}
			if err != nil {
				return err
			}
		}
		return safefs.Release(path)
	}
	if !exists(m.subPaths(uid)) {
		return nil
	}
	return release(m.subPaths(uid), 0)
}

func (m *Manager) leftovers(uid types.UID) (found []leftover, err error) {
	for _, folder := range []string{"volumes", "volumeDevices"} {
		dir := filepath.Join(m.options.Layout.Pod(uid), folder)
		kinds, kindsErr := safefs.List(dir)
		err = errors.Join(err, kindsErr)
		for _, kind := range kinds {
			names, namesErr := safefs.List(filepath.Join(dir, kind))
			err = errors.Join(err, namesErr)
			for _, name := range names {
				found = append(found, leftover{strings.TrimPrefix(kind, "kubernetes.io~"), name, filepath.Join(dir, kind, name)})
			}
		}
	}
	return found, err
}

// RemovePodDir removes the pod's folder. It fails rather than delete through a mount, or delete anything of a
// persistent volume, whose folder also holds what is needed to unmount it.
func (m *Manager) RemovePodDir(uid types.UID) error {
	if err := checkUID(uid); err != nil {
		return err
	}
	volumes, err := m.leftovers(uid)
	if err != nil {
		return err
	}
	for _, volume := range volumes {
		if !volume.disposable() {
			return fmt.Errorf("volume %q is not yet unmounted from %s", volume.name, volume.path)
		}
	}
	m.forget(uid)
	return safefs.RemoveAll(context.Background(), m.options.Layout.Pod(uid))
}

// checkUID guards against a runtime's label that would name some other folder.
func checkUID(uid types.UID) error {
	if name := string(uid); !filepath.IsLocal(name) || name == "." || strings.Contains(name, "/") {
		return fmt.Errorf("%q is not a pod's UID", uid)
	}
	return nil
}
