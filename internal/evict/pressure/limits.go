package pressure

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// ScanRest is the pause after a scan of the pods that have limits. However many files there are, it keeps scans to a
// tenth of one core.
func ScanRest(took time.Duration) time.Duration { return max(10*time.Second, 9*took) }

func sizeLimit(volume *v1.Volume) int64 {
	// A volume in memory is a file system of that size, so the kernel enforces its limit.
	if dir := volume.EmptyDir; dir != nil && dir.SizeLimit != nil && dir.Medium == v1.StorageMediumDefault {
		return dir.SizeLimit.Value()
	}
	return 0
}

// HasStorageLimit reports whether the pod's files are worth a scan.
func HasStorageLimit(pod *podview.Pod) bool {
	if !Evictable(pod) || pod.Verdict != nil {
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

// Excess finds a limit that the pod has broken. It returns that limit's name in metrics, and the verdict; or nothing.
func Excess(pod *v1.Pod, storage Storage) (signal string, verdict *podspec.Verdict) {
	podLimit := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})[v1.ResourceEphemeralStorage]
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		limit := sizeLimit(volume)
		if limit > 0 && storage.Volumes[volume.Name].Bytes > limit {
			return "emptydirfs.limit", overLimit("Usage of EmptyDir volume %q exceeds the limit %q. ", volume.Name, volume.EmptyDir.SizeLimit)
		}
		if (limit > 0 || podLimit.Sign() > 0) && slices.Contains(storage.TooDeep, volume.Name) {
			return "emptydirfs.limit", overLimit("Usage of EmptyDir volume %q cannot be held to a limit: its folders are nested more than %d deep. ",
				volume.Name, MaxDepth)
		}
	}
	if podLimit.Sign() > 0 && storage.Charged().Bytes > podLimit.Value() {
		return "ephemeralpodfs.limit", overLimit("Pod ephemeral local storage usage exceeds the total limit of containers %s. ", &podLimit)
	}
	for c, role := range podspec.Containers(pod) {
		limit := c.Resources.Limits[v1.ResourceEphemeralStorage]
		if limit.Sign() > 0 && role != podspec.Init && storage.chargedTo(c.Name) > limit.Value() {
			return "ephemeralcontainerfs.limit", overLimit("Container %s exceeded its local ephemeral storage limit %q. ", c.Name, &limit)
		}
	}
	return "", nil
}

func overLimit(format string, args ...any) *podspec.Verdict {
	return &podspec.Verdict{Reason: podspec.ReasonEvicted, Message: fmt.Sprintf(format, args...), Grace: new(int64(0))}
}
