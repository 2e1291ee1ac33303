package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
)

// These are the fields that every upstream release from 1.34 to 1.37 writes and reads. A checksum of zero means none.
type cpuFile struct {
	Policy   string                          `json:"policyName"`
	Shared   string                          `json:"defaultCpuSet"`
	Entries  map[types.UID]map[string]string `json:"entries,omitempty"`
	Checksum uint64                          `json:"checksum"`
}

type memoryFile struct {
	Policy   string                                     `json:"policyName"`
	Nodes    map[int]*memoryNode                        `json:"machineState"`
	Entries  map[types.UID]map[string][]placement.Block `json:"entries,omitempty"`
	Checksum uint64                                     `json:"checksum"`
}

type memoryNode struct {
	Assignments int                              `json:"numberOfAssignments"`
	Tables      map[v1.ResourceName]*memoryTable `json:"memoryMap"`
	Partners    []int                            `json:"cells"`
}

type memoryTable struct {
	Total       int64 `json:"total"`
	System      int64 `json:"systemReserved"`
	Allocatable int64 `json:"allocatable"`
	Taken       int64 `json:"reserved"`
	Free        int64 `json:"free"`
}

const shelvedSuffix = ".off"

// shelve moves away the file of a policy that is off, since upstream would refuse to start on it. It is not deleted:
// the policy may be off only because this agent was started without its configuration, while pinned pods run.
func (f *file) shelve(policy string) error {
	f.content = nil
	if strings.EqualFold(policy, "static") {
		return os.Rename(f.path, f.path+shelvedSuffix)
	}
	return nil
}

// unshelve brings the file back, unless there is a newer one.
func (f *file) unshelve() {
	if _, err := os.Lstat(f.path); errors.Is(err, fs.ErrNotExist) {
		_ = os.Rename(f.path+shelvedSuffix, f.path) // mostly there is none
	}
}

func (f *Files) readCPUs(state *inventory.Checkpoint) error {
	if !f.machine.StaticCPU {
		return f.cpus.shelve(read[cpuFile](&f.cpus).Policy)
	}
	f.cpus.unshelve()
	stored := read[cpuFile](&f.cpus)
	for uid, containers := range stored.Entries {
		held, usable := map[string]cpuset.CPUSet{}, true
		for name, list := range containers {
			cpus, err := cpuset.Parse(list)
			held[name], usable = cpus, usable && err == nil && cpus.IsSubsetOf(f.machine.AllocatableCPUs())
		}
		// A pod that has lost a CPU, to the system or because it went offline, is placed anew.
		for name, cpus := range held {
			if usable {
				edit(state, uid, name, func(c *inventory.Container) { c.CPUs = cpus })
			}
		}
	}
	return nil
}

func (f *Files) writeCPUs(state inventory.Checkpoint) error {
	if !f.machine.StaticCPU {
		return nil
	}
	stored, free := cpuFile{Policy: "static"}, f.machine.AllocatableCPUs()
	stored.Entries = entries(state, func(c inventory.Container) (string, bool) {
		free = free.Difference(c.CPUs)
		return c.CPUs.String(), !c.CPUs.IsEmpty()
	})
	stored.Shared = f.machine.SharedCPUs(free).String()
	return write(&f.cpus, stored)
}

func entries[T any](state inventory.Checkpoint, entry func(inventory.Container) (T, bool)) map[types.UID]map[string]T {
	all := map[types.UID]map[string]T{}
	for uid, pod := range state.Pods {
		for name, container := range pod {
			if value, has := entry(container); has {
				if all[uid] == nil {
					all[uid] = map[string]T{}
				}
				all[uid][name] = value
			}
		}
	}
	return all
}

func (f *Files) readMemory(state *inventory.Checkpoint) error {
	if !f.machine.StaticMemory {
		return f.memory.shelve(read[memoryFile](&f.memory).Policy)
	}
	f.memory.unshelve()
	stored := read[memoryFile](&f.memory)
	nodes := f.emptyMemory()
	isGone := func(block placement.Block) bool {
		return slices.ContainsFunc(block.Nodes, func(id int) bool { return nodes[id] == nil || nodes[id].Tables[block.Type] == nil })
	}
	for uid, containers := range stored.Entries {
		for name, blocks := range containers {
			edit(state, uid, name, func(c *inventory.Container) { c.Memory = slices.DeleteFunc(blocks, isGone) })
		}
	}
	return nil
}

func (f *Files) emptyMemory() map[int]*memoryNode {
	nodes := map[int]*memoryNode{}
	for _, node := range f.machine.Nodes {
		nodes[node.ID] = &memoryNode{Tables: map[v1.ResourceName]*memoryTable{}, Partners: []int{node.ID}}
		for name, total := range node.Memory {
			free := f.machine.AllocatableMemory(cpuset.New(node.ID), name)
			nodes[node.ID].Tables[name] = &memoryTable{Total: total, System: f.machine.ReservedMemory[node.ID][name], Allocatable: free, Free: free}
		}
	}
	return nodes
}

// writeMemory adds the sums by node, which cleat does not need but upstream checks.
func (f *Files) writeMemory(state inventory.Checkpoint) error {
	if !f.machine.StaticMemory {
		return nil
	}
	stored := memoryFile{Policy: "Static", Nodes: f.emptyMemory()}
	stored.Entries = entries(state, func(c inventory.Container) ([]placement.Block, bool) {
		for _, block := range c.Memory {
			for _, id := range block.Nodes {
				node := stored.Nodes[id]
				node.Assignments, node.Partners = node.Assignments+1, block.Nodes
				if table := node.Tables[block.Type]; table != nil {
					part := min(block.Size, table.Free)
					table.Taken, table.Free, block.Size = table.Taken+part, table.Free-part, block.Size-part
				}
			}
		}
		return c.Memory, len(c.Memory) > 0
	})
	return write(&f.memory, stored)
}
