package volume

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/atomicdir"
	"cleat/internal/volume/projection"
	"cleat/internal/volume/safefs"
)

const (
	// refreshPatience bounds how long a refresh can keep a container's start waiting.
	refreshPatience = 10 * time.Second
	// wrapped begins the marker of a folder that holds API objects.
	wrapped = "wrapped_"
)

func (m *Manager) describeProjected(pod *v1.Pod, volume *v1.Volume) ready {
	kind := KindProjected
	switch {
	case volume.ConfigMap != nil:
		kind = KindConfigMap
	case volume.Secret != nil:
		kind = KindSecret
	case volume.DownwardAPI != nil:
		kind = KindDownwardAPI
	}
	state := ready{folder: volume.Name, readOnly: true, relabel: true, Info: Info{
		Name: volume.Name, Kind: kind, Path: m.options.Layout.Volume(pod.UID, kind, volume.Name), OnDisk: kind == KindConfigMap,
	}}
	if state.verify = folderCheck(state.Info); !state.OnDisk {
		state.Measure = meter(state.Path)
	}
	return state
}

// acquireProjected lets a pod that has its files go on, even if their objects have since gone or are out of reach.
func (m *Manager) acquireProjected(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (usable bool, err error) {
	if state := m.describeProjected(pod, volume); atomicdir.Filled(state.Path) && state.verify() == nil {
		m.remember(pod.UID, state)
		return true, nil
	}
	return false, m.sources.Check(ctx, pod, volume)
}

// setUpProjected leaves a volume the files that it has if it fails.
func (m *Manager) setUpProjected(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (state ready, refreshAt time.Time, err error) {
	state = m.describeProjected(pod, volume)
	medium := &v1.EmptyDirVolumeSource{}
	if !state.OnDisk {
		medium.Medium = v1.StorageMediumMemory
	}
	if err := m.makeFolder(pod, state.Path, wrapped+volume.Name, medium); err != nil {
		return state, time.Time{}, err
	}
	if atomicdir.Filled(state.Path) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, refreshPatience)
		defer cancel()
	}
	files, refreshAt, err := m.sources.Files(ctx, pod, volume)
	if err != nil {
		return state, time.Time{}, err
	}
	if _, known := m.lookup(pod.UID, volume.Name); known {
		m.remember(pod.UID, state) // without its files, which a start must not judge halfway
	}
	if err := makeNestedMountPoints(pod, volume, state.Path); err != nil {
		return state, time.Time{}, err
	}
	state.files = new(slices.Collect(maps.Keys(files)))
	return state, refreshAt, atomicdir.Write(ctx, state.Path, files, projection.FSGroup(pod))
}

// missingFile looks for what was written to a projected volume.
func (state *ready) missingFile() error {
	if state.files == nil {
		return nil
	}
	return atomicdir.Has(state.Path, *state.files)
}

func makeNestedMountPoints(pod *v1.Pod, volume *v1.Volume, dir string) error {
	// The volume is read-only in containers, so the runtime cannot make these itself.
	for _, path := range nestedMountPoints(pod, volume.Name) {
		point, err := safefs.OpenOrMake(dir, path, 0o755)
		if err != nil {
			return fmt.Errorf("making the mount point of a nested volume: %w", err)
		}
		point.Close()
	}
	return nil
}

// nestedMountPoints lists, relative to the volume, where containers mount something directly inside it.
func nestedMountPoints(pod *v1.Pod, volume string) []string {
	var points []string
	for c := range podspec.Containers(pod) {
		for _, outer := range c.VolumeMounts {
			if outer.Name != volume {
				continue
			}
			var inside []string
			for _, inner := range c.VolumeMounts {
				if path, ok := strings.CutPrefix(filepath.Join("/", inner.MountPath), filepath.Join("/", outer.MountPath)+"/"); ok {
					inside = append(inside, path)
				}
			}
			for _, path := range inside {
				if !slices.ContainsFunc(inside, func(other string) bool { return strings.HasPrefix(path, other+"/") }) {
					points = append(points, path)
				}
			}
		}
	}
	return points
}
