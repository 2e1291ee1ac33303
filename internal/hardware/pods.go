package hardware

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/pod/plan"
	"cleat/internal/runtime/crispec"
)

// What workers ask of the manager.

// Needed reports whether the pod has anything to assign.
func (m *Manager) Needed(pod *v1.Pod) bool { return m.Inventory().Needed(pod) }

// Assign gives the pod what it lacks, and returns once that is on disk.
func (m *Manager) Assign(ctx context.Context, pod *v1.Pod, inUse bool) error {
	assignment := inventory.Assignment{Pod: pod, InUse: inUse, Node: m.options.Node()}
	isNew := len(m.Inventory().Held(pod.UID)) == 0 && !inUse
	began := m.now()
	err := m.serve(ctx, pod.UID, func(inv *inventory.Inventory) (inventory.Call, error) { return inv.Assign(assignment) })
	if isNew {
		m.count(pod, began, err)
	}
	return err
}

// BeforeStart must succeed before each instance of a container is made.
func (m *Manager) BeforeStart(ctx context.Context, uid types.UID, c *v1.Container) error {
	calls, err := m.Inventory().BeforeStart(uid, c, m.options.Node())
	for _, call := range calls {
		plugin, connected := m.plugins.get(call.Plugin)
		if !connected {
			continue // it has just left, which does not keep a container from restarting
		}
		if err := plugin.PreStart(ctx, call.IDs); err != nil {
			return inventory.PluginFailure(call.Resource, err)
		}
	}
	return err
}

// End notes that the pod is being stopped.
func (m *Manager) End(uid types.UID) { m.send(func(inv *inventory.Inventory) { inv.End(uid) }) }

// Release frees what the pod holds, and has its claims unprepared.
func (m *Manager) Release(ctx context.Context, uid types.UID) error {
	return m.serve(ctx, uid, func(inv *inventory.Inventory) (inventory.Call, error) { return inv.Release(uid) })
}

// Container is what devices, claims and pinning add to one of a pod's containers.
func (m *Manager) Container(uid types.UID, name string) crispec.Hardware {
	return m.Inventory().Container(uid, name)
}

// HasOwnCPUs reports whether any of the pod's containers is due CPUs of its own.
func (m *Manager) HasOwnCPUs(pod *v1.Pod) bool {
	machine := m.options.Machine
	return machine.StaticCPU && slices.ContainsFunc(machine.Demands(pod), func(d placement.Demand) bool { return d.CPUs > 0 })
}

// Observe is what the pod's planner has to know.
func (m *Manager) Observe(uid types.UID) plan.Hardware {
	inv := m.Inventory()
	return plan.Hardware{Health: m.health(inv, uid), SharedCPUs: inv.SharedCPUs(), OwnCPUs: inv.OwnCPUs(uid), Unserved: string(inv.Unserved(uid))}
}

func (m *Manager) health(inv *inventory.Inventory, uid types.UID) map[string][]v1.ResourceStatus {
	if m.options.NoHealth {
		return nil
	}
	health := inv.Health(uid)
	if m.options.NoHealthMessages {
		for _, status := range slices.Concat(slices.Collect(maps.Values(health))...) {
			for i := range status.Resources {
				status.Resources[i].Message = nil
			}
		}
	}
	return health
}
