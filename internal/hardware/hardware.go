// Package hardware is the shell around the inventory, which decides who holds which device, CPU, memory node and
// resource claim. One state machine applies events to it. Each pod's own task makes the calls that its request needs,
// so a plugin that hangs holds up only the pods that need it. With nothing of the kind in use, it sleeps.
package hardware

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
)

// Options are a Manager's links to the outside. No function may block.
type Options struct {
	// Context ends when the agent stops.
	Context   context.Context
	Scheduler sched.Scheduler
	Machine   *placement.Machine
	// Checkpoint is what Store held when the agent started.
	Checkpoint inventory.Checkpoint
	Store      Store
	Claims     ClaimServer
	Workers    Workers
	// These keep devices' health, or only its messages, out of pods' status.
	NoHealth, NoHealthMessages bool

	Node func() inventory.Node
	// Offer passes on what device plugins offer. New calls it first.
	Offer func(capacity, allocatable v1.ResourceList)
}

// Manager is a worker.Hardware. Its methods may be called from any goroutine.
type Manager struct {
	options Options
	mailbox *sched.Mailbox
	// current is never changed: the machine replaces it with a changed clone.
	current atomic.Pointer[inventory.Inventory]

	plugins connections[DevicePlugin]
	drivers connections[Driver]
	parked  []*turn // in order of arrival; only the machine touches it
}

// New carries on from the checkpoint.
func New(options Options) *Manager {
	m := &Manager{options: options}
	m.current.Store(inventory.New(options.Machine, options.Checkpoint, options.Scheduler.Now()))
	m.options.Checkpoint = inventory.Checkpoint{}
	options.Offer(m.Inventory().Totals())
	m.mailbox = sched.NewMailbox(options.Scheduler, m.step)
	m.mailbox.Wake()
	return m
}

// Inventory is the state of this moment, to be read and not changed.
func (m *Manager) Inventory() *inventory.Inventory { return m.current.Load() }

func (m *Manager) step() (wakeAt time.Time, done bool) {
	m.mailbox.Deliver()
	m.resumeParked()
	var checkpoint inventory.Checkpoint
	var due bool
	m.change(func(inv *inventory.Inventory) {
		wakeAt = inv.Advance(m.now())
		checkpoint, due = inv.BeginSave()
	})
	if due {
		m.options.Scheduler.Go(func() { m.save(checkpoint) })
	}
	return wakeAt, false
}

func (m *Manager) now() time.Time { return m.options.Scheduler.Now() }

// change and commit are for the machine alone.
func (m *Manager) change(edit func(*inventory.Inventory)) {
	draft := m.Inventory().Clone()
	edit(draft)
	m.commit(draft)
}

func (m *Manager) commit(draft *inventory.Inventory) {
	news := draft.TakeNews()
	m.current.Store(draft)
	m.tell(news)
}

// send has the machine make a change.
func (m *Manager) send(edit func(*inventory.Inventory)) { m.mailbox.Send(func() { m.change(edit) }) }

func (m *Manager) tell(news inventory.News) {
	workers := m.options.Workers
	if news.Totals {
		m.options.Offer(m.Inventory().Totals())
	}
	if news.SharedCPUs {
		workers.WakeAll()
	}
	for _, change := range news.Changes {
		workers.DependencyChanged(change.Pod, change.Dependency)
	}
	for _, uid := range news.Health {
		workers.Wake(uid)
	}
	for _, driver := range news.StaleSlices {
		m.options.Scheduler.Go(func() { m.deleteSlices(driver) })
	}
	for _, unpinned := range news.Unpinned {
		slog.Warn("A running pod stays on the shared CPUs", "pod", unpinned.Pod, "err", unpinned.Why)
	}
}

func (m *Manager) save(checkpoint inventory.Checkpoint) {
	err := m.options.Store.Save(checkpoint)
	if err != nil {
		slog.Warn("Cannot record the node's devices, claims and CPUs", "err", err)
	}
	m.send(func(inv *inventory.Inventory) { inv.EndSave(err, m.now()) })
}

func (m *Manager) deleteSlices(driver string) {
	ctx := m.options.Context
	if err := m.options.Claims.DeleteSlices(ctx, driver); err != nil && ctx.Err() == nil {
		slog.Warn("Cannot delete the ResourceSlices of a DRA driver that has gone", "driver", driver, "err", err)
		m.SlicesFound(driver)
	}
}

// Holders lists the pods that have something to release, for the sweep of those that left while no agent ran.
func (m *Manager) Holders() []types.UID { return m.Inventory().Holders() }
