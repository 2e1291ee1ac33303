package stats

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
	"cleat/internal/evict/pressure"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// runtimeTimeout keeps a hung runtime from holding up an eviction or a scrape.
const runtimeTimeout = 5 * time.Second

// Storage scans a pod's files, and asks the runtime about its writable layers. What cannot be read counts as nothing.
func (m *Meter) Storage(ctx context.Context, view *podview.Pod) (storage pressure.Storage) {
	// The evictor scans all pods in turn, and must not end with one of them. Isolate logs the only error.
	_ = sched.Isolate(slog.With("pod", podspec.FullName(view.Pod)), func() error {
		storage = m.scanPod(ctx, view)
		return nil
	})
	return storage
}

func (m *Meter) scanPod(ctx context.Context, view *podview.Pod) pressure.Storage {
	pod, paths := view.Pod, m.options.Layout
	storage := pressure.Storage{Containers: map[string]pressure.ContainerStorage{}, Volumes: map[string]pressure.Size{}}
	measure := func(path string) (size pressure.Size, tooDeep bool) {
		size, err := scan(ctx, path)
		if err != nil && ctx.Err() == nil {
			slog.Debug("Could not measure all of a pod's files", "pod", podspec.FullName(pod), "path", path, "error", err)
		}
		return size, errors.Is(err, errTooDeep)
	}
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		if kind, ok := onDisk(volume); ok {
			timer := prometheus.NewTimer(metrics.VolumeMeasures.WithLabelValues("du"))
			size, tooDeep := measure(paths.Volume(pod.UID, kind, volume.Name))
			timer.ObserveDuration()
			if storage.Volumes[volume.Name] = size; tooDeep {
				storage.TooDeep = append(storage.TooDeep, volume.Name)
			}
		}
	}
	storage.Other, _ = measure(paths.HostsFile(pod.UID))
	if found := m.runtimeDirs.Load(); found != nil {
		storage.LayersApart = !sameDisk(found.images, paths.Root)
	}
	layers := m.layers(ctx, view)
	for c := range podspec.Containers(pod) {
		logs, _ := measure(filepath.Join(paths.PodLog(pod.Namespace, pod.Name, pod.UID), c.Name))
		messages, _ := measure(paths.Container(pod.UID, c.Name))
		container := layers[c.Name]
		newest := view.Runtime.Newest(c.Name)
		container.Logs, container.Ended = logs, newest != nil && newest.State == plan.Exited
		storage.Containers[c.Name], storage.Other = container, storage.Other.Plus(messages)
	}
	return storage
}

// layers gives the size of each container's newest writable layer. The runtime measures these on its own schedule.
func (m *Meter) layers(ctx context.Context, pod *podview.Pod) map[string]pressure.ContainerStorage {
	if len(pod.Runtime.Instances) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := m.runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{Filter: &runtimeapi.ContainerStatsFilter{
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(pod.Pod.UID)},
	}})
	if err != nil {
		slog.Debug("Could not measure a pod's writable layers", "pod", podspec.FullName(pod.Pod), "error", err)
	}
	layers := map[string]pressure.ContainerStorage{}
	for i := range pod.Runtime.Instances {
		if instance := &pod.Runtime.Instances[i]; instance.Live() {
			layers[instance.Name] = pressure.ContainerStorage{LayerAsOf: instance.CreatedAt} // it was empty then
		}
	}
	for _, container := range reply.GetStats() {
		name, measured := container.GetAttributes().GetMetadata().GetName(), container.GetWritableLayer()
		newest := pod.Runtime.Newest(name)
		if newest == nil || newest.ID != container.GetAttributes().GetId() {
			continue
		}
		layer := pressure.ContainerStorage{LayerAsOf: newest.CreatedAt, Layer: pressure.Size{
			Bytes: int64(measured.GetUsedBytes().GetValue()), Inodes: int64(measured.GetInodesUsed().GetValue()),
		}}
		if measured.GetTimestamp() > 0 {
			layer.LayerAsOf = time.Unix(0, measured.GetTimestamp())
		}
		if newest.State == plan.Exited && layer.LayerAsOf.After(newest.FinishedAt) {
			layer.LayerAsOf = time.Time{}
		}
		layers[name] = layer
	}
	return layers
}
