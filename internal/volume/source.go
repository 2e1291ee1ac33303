package volume

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
	"cleat/internal/volume/safefs"
)

// Source says where a container's mount comes from. SubPath is already expanded.
//
// The runtime would follow a subPath's links wherever the pod has pointed them. So it is resolved here, once,
// and the file that was found is mounted at a place that the pod cannot reach.
func (m *Manager) Source(_ context.Context, pod *v1.Pod, container string, mountIndex int, mount *v1.VolumeMount, subPath string) (crispec.VolumeSource, error) {
	state, err := m.usable(pod, mount.Name)
	if err != nil {
		return crispec.VolumeSource{}, err
	}
	if state.block {
		return crispec.VolumeSource{}, fmt.Errorf("volume %q is a block device", mount.Name)
	}
	source := m.sourceOf(pod, state, container, mountIndex, subPath)
	if subPath == "" {
		return source, nil
	}
	if err := bindSubPath(state.Path, subPath, source.HostPath); err != nil {
		return crispec.VolumeSource{}, fmt.Errorf("failed to prepare subPath for volumeMount %q of container %q: %w", mount.Name, container, err)
	}
	return source, nil
}

func (m *Manager) sourceOf(pod *v1.Pod, state ready, container string, mountIndex int, subPath string) crispec.VolumeSource {
	source := crispec.VolumeSource{HostPath: state.Path, ReadOnly: state.readOnly, Relabel: state.relabel}
	if subPath != "" {
		source.HostPath = filepath.Join(m.subPaths(pod.UID), state.folder, container, strconv.Itoa(mountIndex))
	}
	return source
}

// PreviewSource is Source with no I/O. It is false for a persistent volume, which only its claim can place.
func PreviewSource(layout paths.Layout, pod *v1.Pod, volume *v1.Volume, container string, mountIndex int, subPath string) (crispec.VolumeSource, bool) {
	m := &Manager{options: Options{Layout: layout}}
	var state ready
	switch podspec.ClassOf(volume) {
	case podspec.EmptyVolume:
		state = m.describeEmptyDir(pod, volume)
	case podspec.ProjectedVolume:
		state = m.describeProjected(pod, volume)
	case podspec.HostVolume:
		state = describeHostPath(volume)
	case podspec.PersistentVolume:
	}
	return m.sourceOf(pod, state, container, mountIndex, subPath), state.Path != ""
}

func (m *Manager) subPaths(uid types.UID) string {
	return filepath.Join(m.options.Layout.Pod(uid), "volume-subpaths")
}

func bindSubPath(volume, subPath, target string) error {
	if err := safefs.CheckRelative(subPath); err != nil {
		return err
	}
	mode, err := safefs.Mode(volume) // a new folder must be as writable to the pod as the volume is
	if err != nil {
		return err
	}
	found, err := safefs.OpenOrMake(volume, subPath, mode)
	if err != nil {
		return err
	}
	defer found.Close()
	return found.Bind(target)
}

// Device returns the node's path of a raw block volume.
func (m *Manager) Device(pod *v1.Pod, volumeName string) (hostPath string, err error) {
	state, err := m.usable(pod, volumeName)
	if err == nil && !state.block {
		return "", fmt.Errorf("volume %q is not a block device", volumeName)
	}
	return state.Path, err
}

// ReadFile reads a regular file of at most limit bytes beneath a volume. A missing one is fs.ErrNotExist.
func (m *Manager) ReadFile(pod *v1.Pod, volumeName, path string, limit int64) ([]byte, error) {
	state, err := m.usable(pod, volumeName)
	if err != nil {
		return nil, err
	}
	return safefs.ReadFile(state.Path, path, limit)
}

// usable finds a volume for a container's start, and makes sure that it is whole at this moment.
func (m *Manager) usable(pod *v1.Pod, name string) (ready, error) {
	state, known := m.lookup(pod.UID, name)
	var err error
	if !known {
		err = errors.New("it is not set up")
	} else if state.verify != nil {
		err = state.verify()
	}
	if err == nil {
		err = state.missingFile()
		if now, _ := m.lookup(pod.UID, name); now.files != state.files {
			err = nil // a refresh is making it whole
		}
	}
	if err != nil {
		awaited := podspec.Dependency{Kind: podspec.OnVolume, Name: name}
		return state, podspec.Awaiting(awaited, podspec.VolumeVanished, "volume %q has to be set up again: %v", name, err)
	}
	return state, nil
}
