package hardware

import (
	"context"
	"log/slog"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/hardware/inventory"
)

// move is one call of the inventory on behalf of a pod's request.
type move func(*inventory.Inventory) (inventory.Call, error)

// errand is a call to the outside, for the pod's own task to make.
type errand func(context.Context) inventory.Answer

// turn is a task's wait for the machine.
type turn struct {
	uid  types.UID
	done chan struct{}
	wait inventory.Wait // while it is parked

	errand errand // nil if the request is over
	err    error
}

// serve carries a request through, in the pod's task.
func (m *Manager) serve(ctx context.Context, uid types.UID, next move) error {
	defer m.mailbox.Send(func() { m.abandon(uid) }) // also if the task is cancelled, or panics
	for {
		t, this := &turn{uid: uid, done: make(chan struct{})}, next
		m.mailbox.Send(func() { m.take(t, this) })
		if err := m.options.Scheduler.Await(ctx, t.done); err != nil {
			return err
		}
		if t.errand == nil {
			return t.err
		}
		next = answering(uid, t.errand(ctx))
	}
}

func answering(uid types.UID, answer inventory.Answer) move {
	return func(inv *inventory.Inventory) (inventory.Call, error) { return inv.Next(uid, answer) }
}

// The rest runs in the machine.

func (m *Manager) take(t *turn, next move) {
	var call inventory.Call
	// A bug that one pod meets costs only that pod: its half-changed draft is thrown away.
	draft := m.Inventory().Clone()
	if bug := sched.Isolate(slog.With("uid", t.uid), func() error { call, t.err = next(draft); return nil }); bug != nil {
		t.err = bug
	} else {
		m.commit(draft)
	}
	if wait, waits := call.(inventory.Wait); waits {
		t.wait, m.parked = wait, append(m.parked, t)
		return
	}
	t.errand = m.errandFor(call)
	close(t.done)
}

// resumeParked looks from the front each time, since a request that goes on may end the wait of an earlier one.
func (m *Manager) resumeParked() {
	for {
		i := slices.IndexFunc(m.parked, func(t *turn) bool { return m.Inventory().IsOver(t.wait) })
		if i < 0 {
			return
		}
		t := m.parked[i]
		m.parked = slices.Delete(m.parked, i, i+1)
		m.take(t, answering(t.uid, inventory.Answer{}))
	}
}

func (m *Manager) abandon(uid types.UID) {
	m.parked = slices.DeleteFunc(m.parked, func(t *turn) bool { return t.uid == uid })
	m.change(func(inv *inventory.Inventory) { inv.Close(uid) })
}

func (m *Manager) errandFor(call inventory.Call) errand {
	switch call := call.(type) {
	case inventory.Prefer:
		plugin, _ := m.plugins.get(call.Plugin)
		return func(ctx context.Context) inventory.Answer {
			ids, err := plugin.Prefer(ctx, call.Question)
			return inventory.Answer{Preferred: ids, Err: err}
		}
	case inventory.Allocate:
		plugin, _ := m.plugins.get(call.Plugin)
		return func(ctx context.Context) inventory.Answer {
			allocation, err := plugin.Allocate(ctx, call.IDs)
			return inventory.Answer{Allocation: allocation, Err: err}
		}
	case inventory.FetchClaim:
		return func(ctx context.Context) inventory.Answer {
			claim, err := m.options.Claims.Claim(ctx, call.Namespace, call.Name)
			return inventory.Answer{Claim: claim, Err: err}
		}
	case inventory.Prepare:
		driver, _ := m.drivers.get(call.Instance)
		return m.timed("PrepareResources", func(ctx context.Context) inventory.Answer {
			devices, err := driver.Prepare(ctx, call.Claim)
			return inventory.Answer{Devices: devices, Err: err}
		})
	case inventory.Unprepare:
		driver, _ := m.drivers.get(call.Instance)
		return m.timed("UnprepareResources", func(ctx context.Context) inventory.Answer {
			return inventory.Answer{Err: driver.Unprepare(ctx, call.Claim)}
		})
	default:
		return nil
	}
}
