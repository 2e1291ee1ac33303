package handover

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/dirwatch"
	"cleat/internal/base/paths"
	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/base/store"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// batchDelay keeps the writes for new pods out of the way of their start. Nothing is untrue meanwhile: upstream takes
// a pod without an entry to have what its spec asks for.
const batchDelay = time.Second

// Sizes keeps upstream's checkpoints of pods' resources true, so that either agent can go on from the other at any
// instant. The entries of pods that this agent has not heard of stay as they are.
type Sizes struct {
	root        string
	soon, now   chan struct{} // ask Run for a write
	writingTurn chan struct{}

	mu                  sync.Mutex
	allocated, actuated checkpoint
	resized             map[types.UID]bool // those whose entry has ever been outdated
}

type checkpoint struct {
	path    string
	entries entries
	changed bool        // since the last write began
	written store.Stamp // only for the holder of writingTurn
}

// OpenSizes reads what the previous agent left.
func OpenSizes(layout paths.Layout) *Sizes {
	open := func(name string) checkpoint {
		path := filepath.Join(layout.Root, name)
		found := readCheckpoint(path)
		maps.DeleteFunc(found, func(uid types.UID, _ podResources) bool { // upstream keeps those of pods that have left
			_, err := os.Lstat(layout.Pod(uid))
			return errors.Is(err, fs.ErrNotExist)
		})
		return checkpoint{path: path, entries: found, written: store.StampOf(path)}
	}
	return &Sizes{
		root: layout.Root, allocated: open(allocatedFile), actuated: open(actuatedFile), resized: map[types.UID]bool{},
		soon: make(chan struct{}, 1), now: make(chan struct{}, 1), writingTurn: make(chan struct{}, 1),
	}
}

// Admitted returns the pod with the resources that an agent last granted it, or nil if none has.
func (s *Sizes) Admitted(pod *v1.Pod) *v1.Pod {
	s.mu.Lock()
	entry, known := s.allocated.entries[pod.UID]
	s.mu.Unlock()
	if !known || podspec.IsStatic(pod) { // a manifest that pins its UID may have been edited
		return nil
	}
	granted := plan.Allocation{Containers: resourcesOf(pod).ContainerResources, Pod: entry.PodLevelResources}
	maps.Copy(granted.Containers, entry.ContainerResources)
	if granted.Pod == nil { // an older upstream does not record these
		granted.Pod = pod.Spec.Resources
	}
	return granted.Apply(pod)
}

// Saw takes each new snapshot of a pod. It does no I/O.
func (s *Sizes) Saw(view *podview.Pod) {
	switch pod := view.Pod; {
	case !view.GoneAt.IsZero(), podspec.IsStatic(pod): // static pods are never resized
		s.forget(pod.UID)
	case view.Active && pod.ResourceVersion != "": // without a version it is only a sketch from the runtime's labels
		granted := resourcesOf(pod)
		inForce := granted
		if podspec.HasCondition(pod, v1.PodResizeInProgress) {
			inForce = resourcesOf(plan.AsReported(pod))
		}
		s.set(pod.UID, granted, inForce, podspec.HasCondition(pod, v1.PodResizePending))
	}
}

func (s *Sizes) forget(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.resized, uid)
	for _, c := range []*checkpoint{&s.allocated, &s.actuated} {
		if _, known := c.entries[uid]; known {
			delete(c.entries, uid)
			c.changed = true
			signal(s.soon)
		}
	}
}

// set has a write follow at once if the files would mislead: an entry is outdated, or the spec is not what was granted.
func (s *Sizes) set(uid types.UID, allocated, actuated podResources, resizeWaits bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.put(&s.allocated, uid, allocated)
	s.put(&s.actuated, uid, actuated)
	if resizeWaits && s.allocated.changed {
		signal(s.now)
	}
}

func (s *Sizes) put(c *checkpoint, uid types.UID, entry podResources) {
	old, known := c.entries[uid]
	if known && old.equal(entry) {
		return
	}
	c.entries[uid], c.changed = entry, true
	signal(s.soon)
	if known {
		s.resized[uid] = true
		signal(s.now)
	}
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// Granted returns once a resize is in the checkpoint, so call it before acting on an allocation.
// It does no I/O for a pod that was never resized.
func (s *Sizes) Granted(uid types.UID, allocation *plan.Allocation) {
	s.mu.Lock()
	if old, known := s.allocated.entries[uid]; known && allocation != nil {
		s.put(&s.allocated, uid, old.with(allocation))
	}
	resized := s.resized[uid]
	s.mu.Unlock()
	if resized && s.Flush() != nil {
		signal(s.soon) // Run tells of it and tries on; meanwhile there is no file to mislead
	}
}

// Run writes what changes, and what is lost, until the context ends.
func (s *Sizes) Run(ctx context.Context) {
	var mending sync.WaitGroup
	defer mending.Wait()
	mending.Go(func() { dirwatch.Keep(ctx, s.root, s.Flush) })
	for failures := 0; ; {
		select {
		case <-s.soon:
		case <-ctx.Done():
			return
		}
		select {
		case <-time.After(batchDelay):
		case <-s.now:
		case <-ctx.Done():
			return
		}
		select {
		case <-s.soon: // this write covers it
		default:
		}
		err := s.Flush()
		if err == nil {
			failures = 0
			continue
		}
		if failures++; failures == 1 {
			slog.Warn("Cannot keep the upstream kubelet's record of pods' resources; trying on", "err", err)
		}
		sched.Sleep(ctx, retry.Delay(failures, time.Second, time.Minute))
		signal(s.soon)
	}
}

// Flush returns once the files are up to date.
func (s *Sizes) Flush() error {
	s.writingTurn <- struct{}{}
	defer func() { <-s.writingTurn }()
	return errors.Join(s.flush(&s.allocated), s.flush(&s.actuated))
}

func (s *Sizes) flush(c *checkpoint) error {
	stamp := store.StampOf(c.path)
	s.mu.Lock()
	missing := stamp == store.Stamp{} && len(c.entries) > 0 // it may have gone before its stamp was taken
	lost := missing || stamp != c.written
	due, all := c.changed || lost, maps.Clone(c.entries)
	c.changed = false
	s.mu.Unlock()
	if !due {
		return nil
	}
	err := writeCheckpoint(c.path, all)
	c.written = store.StampOf(c.path)
	s.mu.Lock()
	defer s.mu.Unlock()
	c.changed = c.changed || err != nil
	return err
}
