package node

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
)

const (
	maxImageNames = 5
	// Images that others pull or remove, as with crictl, are noticed this often.
	imagePeriod = 5 * time.Minute
)

// keepImages runs apart from the status, so that a hung runtime cannot hold that up.
func (r *Reporter) keepImages(ctx context.Context) {
	timer := time.NewTimer(imagePeriod)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.imageWake:
		case <-timer.C:
		}
		if listed, err := r.ListImages(ctx); err == nil {
			images := largest(listed, int(r.reporting.NodeStatusMaxImages))
			r.edit(func() { r.facts.images, r.facts.imagesKnown = images, true })
		} else if ctx.Err() == nil {
			slog.Debug("Cannot list images for the Node", "error", err)
		}
		timer.Reset(imagePeriod)
		// Every watcher of Nodes pays for each write, so a burst of pulls is told in few.
		sched.Sleep(ctx, r.reporting.NodeStatusUpdateFrequency)
	}
}

// largest describes the biggest images, or all if limit is negative, in an order that does not vary.
func largest(listed []*runtimeapi.Image, limit int) []v1.ContainerImage {
	listed = slices.SortedFunc(slices.Values(listed), func(a, b *runtimeapi.Image) int {
		return cmp.Or(cmp.Compare(b.GetSize(), a.GetSize()), cmp.Compare(a.GetId(), b.GetId()))
	})
	var images []v1.ContainerImage
	for _, image := range listed {
		if len(images) == limit {
			break
		}
		names := append(slices.Sorted(slices.Values(image.GetRepoDigests())), slices.Sorted(slices.Values(image.GetRepoTags()))...)
		if len(names) > 0 {
			size := int64(min(image.GetSize(), math.MaxInt64)) //nolint:gosec // bounded
			images = append(images, v1.ContainerImage{Names: names[:min(len(names), maxImageNames)], SizeBytes: size})
		}
	}
	return images
}
