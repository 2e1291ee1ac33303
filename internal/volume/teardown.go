package volume

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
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

// kindSubPaths stands for the subPaths of a volume that has no folder of its own, such as a hostPath.
const kindSubPaths = "subpaths"

// OnDisk lists the volumes that the pod's folder shows.
func (m *Manager) OnDisk(uid types.UID) (volumes []plan.DiskVolume, err error) {
	if err := checkUID(uid); err != nil {
		return nil, err
	}
	found, err := m.leftovers(uid)
	for _, volume := range found {
		volumes = append(volumes, plan.DiskVolume{Kind: volume.kind, Name: volume.name, Persistent: !volume.disposable()})
	}
	names, subPathsErr := safefs.List(m.subPaths(uid))
	for _, name := range names {
		if !slices.ContainsFunc(found, func(volume leftover) bool { return volume.name == name }) {
			volumes = append(volumes, plan.DiskVolume{Kind: kindSubPaths, Name: name})
		}
	}
	return volumes, errors.Join(err, subPathsErr)
}

// TearDown unmounts one volume that OnDisk has listed, and deletes it unless it is persistent.
func (m *Manager) TearDown(ctx context.Context, uid types.UID, volume plan.DiskVolume) error {
	began := time.Now()
	m.forget(uid, volume.Name)
	// While a subPath is mounted its volume is in use.
	err := releaseSubPaths(filepath.Join(m.subPaths(uid), volume.Name), subPathLevels)
	if err == nil {
		err = m.tearDownFolders(ctx, uid, volume)
	}
	if volume.Kind != kindSubPaths {
		observe(volume.Kind, "volume_unmount", began, err)
	}
	if err != nil {
		return fmt.Errorf("unmounting volume %q: %w", volume.Name, err)
	}
	return nil
}

func (m *Manager) tearDownFolders(ctx context.Context, uid types.UID, volume plan.DiskVolume) error {
	if !volume.Persistent && volume.Kind != kindSubPaths {
		return m.tearDown(ctx, uid, leftover{volume.Kind, volume.Name, m.options.Layout.Volume(uid, volume.Kind, volume.Name)})
	}
	found, err := m.leftovers(uid)
	for _, left := range found {
		if left.kind == volume.Kind && left.name == volume.Name {
			err = errors.Join(err, m.tearDown(ctx, uid, left))
		}
	}
	return err
}

func (m *Manager) tearDown(ctx context.Context, uid types.UID, volume leftover) error {
	entry := strings.TrimPrefix(volume.path, m.options.Layout.Pod(uid)+"/")
	if persistent.Owns(entry) && m.options.Persistent != nil {
		return m.options.Persistent.TearDown(ctx, uid, entry)
	}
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

// subPathLevels is how far below a volume's folder in volume-subpaths the mounts are: container, index.
const subPathLevels = 2

func releaseSubPaths(path string, levels int) error {
	if levels > 0 {
		names, err := safefs.List(path)
		for _, name := range names {
			err = errors.Join(err, releaseSubPaths(filepath.Join(path, name), levels-1))
		}
		if err != nil {
			return err
		}
	}
	return safefs.Release(path)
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
	return safefs.RemoveAll(context.Background(), m.options.Layout.Pod(uid))
}

// checkUID guards against a runtime's label that would name some other folder.
func checkUID(uid types.UID) error {
	if name := string(uid); !filepath.IsLocal(name) || name == "." || strings.Contains(name, "/") {
		return fmt.Errorf("%q is not a pod's UID", uid)
	}
	return nil
}
