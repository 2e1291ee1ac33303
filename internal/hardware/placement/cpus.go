package placement

import (
	"cmp"
	"slices"

	"k8s.io/utils/cpuset"
)

// groups splits the CPUs of a set by core, node or socket, in order of their lowest IDs.
func (m *Machine) groups(set cpuset.CPUSet, key func(CPU) int) (groups [][]int) {
	index := map[int]int{}
	for _, cpu := range m.CPUs {
		if !set.Contains(cpu.ID) {
			continue
		}
		if _, seen := index[key(cpu)]; !seen {
			index[key(cpu)], groups = len(groups), append(groups, nil)
		}
		groups[index[key(cpu)]] = append(groups[index[key(cpu)]], cpu.ID)
	}
	return groups
}

func byCore(cpu CPU) int   { return cpu.Core }
func byNode(cpu CPU) int   { return cpu.Node }
func bySocket(cpu CPU) int { return cpu.Socket }

// wholeCores keeps the CPUs whose every sibling is in the set too.
func (m *Machine) wholeCores(set cpuset.CPUSet) cpuset.CPUSet {
	broken := map[int]bool{}
	for _, cpu := range m.CPUs {
		broken[cpu.Core] = broken[cpu.Core] || !set.Contains(cpu.ID)
	}
	var ids []int
	for _, cpu := range m.CPUs {
		if !broken[cpu.Core] {
			ids = append(ids, cpu.ID)
		}
	}
	return cpuset.New(ids...)
}

// pickCPUs takes n of the free CPUs, from as few sockets, nodes and cores as it can. There must be that many.
func (m *Machine) pickCPUs(free cpuset.CPUSet, n int) cpuset.CPUSet {
	return m.pack(free, n, bySocket, byNode)
}

// pack takes from the fullest group that has enough, which leaves the emptier ones for larger requests.
// If none has, it takes all of the emptiest and goes on.
func (m *Machine) pack(free cpuset.CPUSet, n int, levels ...func(CPU) int) cpuset.CPUSet {
	if n == 0 || len(levels) == 0 {
		return m.pickThreads(free, n)
	}
	groups := m.groups(free, levels[0])
	bySize := func(a, b []int) int { return cmp.Compare(len(a), len(b)) }
	if largest := cpuset.New(slices.MaxFunc(groups, bySize)...); largest.Size() < n {
		return largest.Union(m.pack(free.Difference(largest), n-largest.Size(), levels...))
	}
	groups = slices.DeleteFunc(groups, func(group []int) bool { return len(group) < n })
	return m.pack(cpuset.New(slices.MinFunc(groups, bySize)...), n, levels[1:]...)
}

// pickThreads takes whole cores while they fit, then threads of cores that are in use, and only then breaks a core.
func (m *Machine) pickThreads(free cpuset.CPUSet, n int) cpuset.CPUSet {
	whole := m.wholeCores(free)
	cores := m.groups(whole, byCore)
	slices.SortStableFunc(cores, func(a, b []int) int { return cmp.Compare(len(b), len(a)) })
	var taken []int
	rest := free.Difference(whole).List()
	for _, core := range cores {
		if len(taken)+len(core) <= n {
			taken = append(taken, core...)
		} else {
			rest = append(rest, core...)
		}
	}
	return cpuset.New(append(taken, rest[:n-len(taken)]...)...)
}
