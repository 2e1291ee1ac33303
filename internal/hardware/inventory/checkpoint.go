package inventory

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/retry"
	"cleat/internal/hardware/placement"
)

// Checkpoint is what outlives the agent. Nothing in it may be changed once the inventory has seen it.
type Checkpoint struct {
	Pods map[types.UID]Pod
	// Offered lists each plugin's healthy devices, by resource.
	Offered map[string][]string
	Claims  []Claim // in order of UID
}

// Pod holds a pod's share, by container.
type Pod map[string]Container

// Container is what a container holds.
type Container struct {
	placement.Grant
	// Answers holds each plugin's ContainerAllocateResponse, encoded, by resource.
	// Devices without an answer are only reserved, and need not be stored.
	Answers map[string][]byte
}

// disk counts the revisions of the checkpoint.
type disk struct {
	latest  int
	writing int // 0 while nothing is being written
	tried   int
	saved   int

	failure  error // of the one last tried
	failures int   // in a row
	retryAt  time.Time
}

// BeginSave returns the checkpoint if it is due to be written. EndSave must follow.
func (inv *Inventory) BeginSave() (checkpoint Checkpoint, due bool) {
	if inv.disk.writing != 0 || inv.disk.tried == inv.disk.latest {
		return checkpoint, false
	}
	inv.disk.writing = inv.disk.latest
	checkpoint = Checkpoint{Pods: map[types.UID]Pod{}, Offered: map[string][]string{}}
	for uid, h := range inv.holders {
		if len(h.containers) > 0 {
			checkpoint.Pods[uid] = h.containers
		}
	}
	for name, offer := range inv.offers {
		checkpoint.Offered[string(name)] = placement.IDs(offer.healthy)
	}
	for _, uid := range slices.Sorted(maps.Keys(inv.claims)) {
		checkpoint.Claims = append(checkpoint.Claims, inv.claims[uid])
	}
	return checkpoint, true
}

// EndSave takes the outcome of the write.
func (inv *Inventory) EndSave(err error, now time.Time) {
	d := &inv.disk
	if d.tried, d.writing, d.failure = d.writing, 0, err; err == nil {
		d.saved, d.failures = d.tried, 0
		return
	}
	d.failures++
	d.retryAt = now.Add(retry.Delay(d.failures, time.Second, 5*time.Minute))
}

func (d *disk) isBehind() bool { return d.failure != nil && d.tried == d.latest }

// age has a failed write repeated even if no pod waits for it, since the next agent must know what is on offer.
func (d *disk) age(clock *deadlines) {
	if d.isBehind() && clock.passed(d.retryAt) {
		d.latest++
	}
}

// record holds a request back until all that was decided before it first came here is on disk.
func (inv *Inventory) record(revision *int) (Call, error) {
	d := &inv.disk
	if *revision == 0 {
		if d.isBehind() {
			d.latest++
		}
		*revision = d.latest
	}
	switch {
	case d.saved >= *revision:
		return nil, nil
	case d.tried >= *revision:
		return nil, fmt.Errorf("recording the pod's devices, claims and CPUs: %w", d.failure)
	}
	return Wait{revision: *revision}, nil
}
