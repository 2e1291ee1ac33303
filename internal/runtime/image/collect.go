package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/cri"
)

const (
	collectPeriod = 5 * time.Minute
	// startGrace covers the time from handing out an image to creating its container.
	startGrace = 30 * time.Second
)

// CollectorOptions say when unused images are removed.
type CollectorOptions struct {
	ImageGCHighThresholdPercent, ImageGCLowThresholdPercent int32
	ImageMinimumGCAge, ImageMaximumGCAge                    time.Duration
}

// Collector removes unused images: when their disk fills, when they grow old, and when eviction asks.
type Collector struct {
	*Manager
	// MayBegin, if set, holds every pass back until it is true. It is asked again when a pod changes.
	MayBegin func() bool

	options   CollectorOptions
	runtime   runtimeapi.RuntimeServiceClient
	pods      podview.Lister
	diskUsage func(path string) (capacity, available uint64, err error)
	// While knowsAllPods is false an image may only seem unused, so none goes for its age alone.
	knowsAllPods func() bool

	began time.Time

	turn      chan struct{}        // one pass at a time; its holder owns the rest
	firstSeen map[string]time.Time // by image ID; zero for those that predate the first pass
}

// NewCollector makes a Collector for the Manager's images.
func NewCollector(options CollectorOptions, m *Manager, runtime runtimeapi.RuntimeServiceClient, pods podview.Lister, knowsAllPods func() bool) *Collector {
	return &Collector{
		Manager: m, options: options, runtime: runtime, pods: pods, knowsAllPods: knowsAllPods,
		diskUsage: statDisk, began: time.Now(), turn: make(chan struct{}, 1),
	}
}

// Run collects until the context ends. The first pass waits too, so that the node knows its pods by then.
func (c *Collector) Run(ctx context.Context) {
	failedBefore := false // One failure may be no more than a restart of the runtime.
	for sched.Sleep(ctx, collectPeriod) {
		err := c.collect(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("Image garbage collection failed", "err", err)
			if failedBefore {
				c.events.Node(v1.EventTypeWarning, "ImageGCFailed", err.Error())
			}
		}
		failedBefore = err != nil
	}
}

// Reclaim removes every unused image that is old enough.
func (c *Collector) Reclaim(ctx context.Context) error {
	_, err := c.pass(ctx, math.MaxUint64)
	return err
}

func (c *Collector) collect(ctx context.Context) error {
	excess, measureErr := c.excess(ctx)
	freed, err := c.pass(ctx, excess)
	if err == nil && freed < excess {
		c.events.Node(v1.EventTypeWarning, "FreeDiskSpaceFailed", fmt.Sprintf(
			"Failed to garbage collect required amount of images. Attempted to free %d bytes, but only found %d bytes eligible to free.", excess, freed))
	}
	return errors.Join(measureErr, err)
}

// excess is how much to free: nothing below the high threshold, and from there on enough to reach the low one.
func (c *Collector) excess(ctx context.Context) (uint64, error) {
	if c.options.ImageGCHighThresholdPercent == 100 {
		return 0, nil
	}
	info, err := c.images.ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	if err != nil || len(info.GetImageFilesystems()) == 0 {
		return 0, err
	}
	capacity, available, err := c.diskUsage(info.GetImageFilesystems()[0].GetFsId().GetMountpoint())
	if err != nil {
		return 0, fmt.Errorf("measuring the image file system: %w", err)
	}
	share := func(percent int32) uint64 { return uint64(float64(capacity) * float64(percent) / 100) }
	used := capacity - min(available, capacity)
	if used < share(c.options.ImageGCHighThresholdPercent) {
		return 0, nil
	}
	return used - share(c.options.ImageGCLowThresholdPercent), nil
}

func statDisk(path string) (capacity, available uint64, err error) {
	var stat unix.Statfs_t
	err = unix.Statfs(path, &stat)
	block := uint64(stat.Bsize) // never negative
	return stat.Blocks * block, stat.Bavail * block, err
}

// pass removes the images past their maximum age, and the least recently used until it has freed enough.
func (c *Collector) pass(ctx context.Context, wanted uint64) (freed uint64, err error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if err := c.awaitPods(ctx); err != nil {
		return 0, err
	}
	unused, err := c.survey(ctx)
	if err != nil {
		return 0, err
	}
	var failures []error
	for _, image := range unused {
		id, reason := image.GetId(), "space"
		idle := time.Since(latest(c.usedAt(id), c.firstSeen[id], c.began))
		switch maxAge := c.options.ImageMaximumGCAge; {
		case time.Since(c.usedAt(id)) < startGrace || time.Since(c.firstSeen[id]) < c.options.ImageMinimumGCAge:
			continue
		case maxAge > 0 && idle > maxAge && c.knowsAllPods():
			reason = "age"
		case freed >= wanted:
			continue
		}
		if _, err := c.images.RemoveImage(ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: id}}); err != nil {
			failures = append(failures, fmt.Errorf("removing image %s: %s", id, cri.Describe(err)))
			continue
		}
		slog.Info("Removed an unused image", "id", id, "tags", image.GetRepoTags(), "bytes", image.GetSize(), "reason", reason)
		metrics.ImagesCollected.WithLabelValues(reason).Inc()
		freed += image.GetSize()
		c.changed()
	}
	return freed, errors.Join(failures...)
}

func (c *Collector) awaitPods(ctx context.Context) error {
	for c.MayBegin != nil {
		changed := c.pods.Changed()
		if c.MayBegin() {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// survey brings the records up to date, and returns the unused images, least recently used first.
func (c *Collector) survey(ctx context.Context) (unused []*runtimeapi.Image, err error) {
	began := time.Now()
	reply, err := c.images.ListImages(ctx, &runtimeapi.ListImagesRequest{})
	if err != nil {
		return nil, err
	}
	needed, err := c.needed(ctx)
	if err != nil {
		return nil, err
	}
	seen := map[string]time.Time{}
	for _, image := range reply.GetImages() {
		id := image.GetId()
		first, known := c.firstSeen[id]
		if !known && (c.firstSeen != nil || !c.usedAt(id).IsZero()) {
			first = cmp.Or(c.usedAt(id), began)
		}
		seen[id] = first
		if image.GetPinned() || slices.ContainsFunc(slices.Concat([]string{id}, image.GetRepoTags(), image.GetRepoDigests()), needed.Has) {
			c.use(id, began)
		} else {
			unused = append(unused, image)
		}
	}
	if !maps.Equal(seen, c.firstSeen) {
		c.changed()
	}
	c.firstSeen = seen
	slices.SortStableFunc(unused, func(a, b *runtimeapi.Image) int {
		return cmp.Or(c.usedAt(a.GetId()).Compare(c.usedAt(b.GetId())), seen[a.GetId()].Compare(seen[b.GetId()]))
	})
	if err := c.tidyRecords(ctx, began); err != nil {
		slog.Warn("Could not tidy the records of image pulls", "err", err) // a full disk must not stop collection
	}
	return unused, nil
}

// tidyRecords forgets the images that were gone at the given time, and settles the pulls that ended unrecorded.
func (c *Collector) tidyRecords(ctx context.Context, listed time.Time) error {
	var failures []error
	present := map[string]bool{}
	for id := range c.firstSeen {
		present[recordKey(id)] = true
	}
	c.mu.Lock()
	maps.DeleteFunc(c.lastUsed, func(id string, used time.Time) bool {
		_, exists := c.firstSeen[id]
		return !exists && used.Before(listed)
	})
	c.mu.Unlock()
	for _, key := range c.access.keys() {
		if !present[key] {
			failures = append(failures, c.access.forget(key, func() bool { return !c.recalls(key) }))
		}
	}
	for _, tagged := range c.access.unsettled() {
		err := c.restrictLeftover(ctx, tagged, nil)
		if err == nil {
			c.access.settle(tagged)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

func (m *Manager) usedAt(id string) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lastUsed[id]
}

func (m *Manager) recalls(key string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id := range m.lastUsed {
		if recordKey(id) == key {
			return true
		}
	}
	return false
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
