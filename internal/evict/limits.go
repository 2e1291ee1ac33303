package evict

import (
	"context"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/stats"
)

const (
	scanPeriod = 10 * time.Second
	// restFactor keeps scans, however many files there are, to a tenth of one core.
	restFactor = 9
)

func sizeLimit(volume *v1.Volume) int64 {
	// A volume in memory is a file system of that size, so the kernel enforces its limit.
	if dir := volume.EmptyDir; dir != nil && dir.SizeLimit != nil && dir.Medium == v1.StorageMediumDefault {
		return dir.SizeLimit.Value()
	}
	return 0
}

func hasStorageLimit(pod *podview.Pod) bool {
	if !evictable(pod) || pod.Verdict != nil {
		return false
	}
	for c := range podspec.Containers(pod.Pod) {
		if limit := c.Resources.Limits[v1.ResourceEphemeralStorage]; limit.Sign() > 0 {
			return true
		}
	}
	for i := range pod.Pod.Spec.Volumes {
		if sizeLimit(&pod.Pod.Spec.Volumes[i]) > 0 {
			return true
		}
	}
	return false
}

// excess finds a limit that the pod has broken. It returns that limit's name in metrics, and the message; or nothing.
func excess(pod *v1.Pod, storage stats.Storage) (signal, message string) {
	podLimit := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})[v1.ResourceEphemeralStorage]
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		limit := sizeLimit(volume)
		if limit > 0 && storage.Volumes[volume.Name].Bytes > limit {
			return "emptydirfs.limit", fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q. ", volume.Name, volume.EmptyDir.SizeLimit)
		}
		if (limit > 0 || podLimit.Sign() > 0) && slices.Contains(storage.TooDeep, volume.Name) {
			return "emptydirfs.limit", fmt.Sprintf("Usage of EmptyDir volume %q cannot be held to a limit: its folders are nested more than %d deep. ",
				volume.Name, stats.MaxDepth)
		}
	}
	if podLimit.Sign() > 0 && storage.Total().Bytes > podLimit.Value() {
		return "ephemeralpodfs.limit", fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", &podLimit)
	}
	for c := range podspec.Containers(pod) {
		limit, used := c.Resources.Limits[v1.ResourceEphemeralStorage], storage.Containers[c.Name]
		if limit.Sign() > 0 && used.Layer.Bytes+used.Logs.Bytes > limit.Value() {
			return "ephemeralcontainerfs.limit", fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q. ", c.Name, &limit)
		}
	}
	return "", ""
}

// enforceLimits evicts pods that exceed their own storage limits. It sleeps for as long as no pod has any.
func (e *Evictor) enforceLimits(ctx context.Context) {
	for rest := scanPeriod; sched.Sleep(ctx, rest); {
		changed := e.parts.Pods.Changed()
		began, scanned := time.Now(), false
		for _, pod := range e.parts.Pods.All() {
			if !hasStorageLimit(pod) {
				continue
			}
			scanned = true
			if signal, message := excess(pod.Pod, e.parts.Meter.Storage(ctx, pod)); message != "" {
				e.evict(pod.Pod, signal, podspec.Verdict{Reason: podspec.ReasonEvicted, Message: message, Grace: new(int64(0))})
			}
		}
		if rest = max(scanPeriod, restFactor*time.Since(began)); !scanned {
			select {
			case <-ctx.Done():
			case <-changed:
			}
		}
	}
}
