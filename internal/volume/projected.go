package volume

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/atomicdir"
	"cleat/internal/volume/projection"
	"cleat/internal/volume/safefs"
)

const (
	// refreshPatience bounds how long one volume's refresh can keep the next refresh of the others waiting.
	refreshPatience       = 10 * time.Second
	firstRetry, lastRetry = 2 * time.Second, 2 * time.Minute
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
	return ready{folder: volume.Name, readOnly: true, relabel: true, Info: Info{
		Name: volume.Name, Kind: kind, Path: m.options.Layout.Volume(pod.UID, kind, volume.Name), OnDisk: kind == KindConfigMap,
	}}
}

// checkProjected lets a pod that has its files go on, even if their objects have since gone or are out of reach.
func (m *Manager) checkProjected(ctx context.Context, pod *v1.Pod, volume *v1.Volume) error {
	if atomicdir.Filled(m.describeProjected(pod, volume).Path) {
		return nil
	}
	return m.sources.Check(ctx, pod, volume)
}

func (m *Manager) setUpProjected(ctx context.Context, pod *v1.Pod, volume *v1.Volume, failures int) (ready, time.Time, error) {
	state := m.describeProjected(pod, volume)
	medium := &v1.EmptyDirVolumeSource{}
	if !state.OnDisk {
		medium.Medium, state.Measure = v1.StorageMediumMemory, meter(state.Path)
	}
	if err := m.makeFolder(pod, state.Path, wrapped+volume.Name, medium); err != nil {
		return state, time.Time{}, err
	}
	if !atomicdir.Filled(state.Path) {
		refreshAt, err := m.fill(ctx, pod, volume, state.Path)
		return state, refreshAt, err
	}

	limited, cancel := context.WithTimeout(ctx, refreshPatience)
	defer cancel()
	refreshAt, err := m.fill(limited, pod, volume, state.Path)
	if err == nil || ctx.Err() != nil {
		return state, refreshAt, err
	}
	m.options.Recorder.Pod(pod, "", v1.EventTypeWarning, ReasonFailedMount, failureMessage(volume.Name, err)+"; it keeps the files that it has")
	state.failures = failures + 1
	return state, time.Now().Add(sched.Jitter(retry.Delay(state.failures, firstRetry, lastRetry))), nil
}

func (m *Manager) fill(ctx context.Context, pod *v1.Pod, volume *v1.Volume, dir string) (time.Time, error) {
	// The volume is read-only in containers, so the runtime cannot make these itself.
	for _, path := range nestedMountPoints(pod, volume.Name) {
		point, err := safefs.OpenOrMake(dir, path, 0o755)
		if err != nil {
			return time.Time{}, fmt.Errorf("making the mount point of a nested volume: %w", err)
		}
		point.Close()
	}
	files, refreshAt, err := m.sources.Files(ctx, pod, volume)
	if err != nil {
		return time.Time{}, err
	}
	return refreshAt, atomicdir.Write(ctx, dir, files, projection.FSGroup(pod))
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
