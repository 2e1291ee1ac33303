package placement

import (
	"cmp"
	"iter"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/cpuset"
)

// searchLimit bounds the sets of NUMA nodes that one search tries. It covers every set of twelve nodes.
const searchLimit = 1 << 12

// align picks the NUMA nodes for a demand, or all if it may lie anywhere.
func (p *placer) align(demand Demand) (cpuset.CPUSet, error) {
	if !p.Aligns() {
		return p.allNodes(), nil
	}
	nodes, found := p.narrowest(p.free, demand)
	allowed := 1
	if p.Alignment == v1beta1.RestrictedTopologyManagerPolicy {
		ideal, _ := p.narrowest(Stock{CPUs: p.AllocatableCPUs(), Devices: p.installed}, demand)
		allowed = ideal.Size()
	}
	switch {
	case p.Alignment != v1beta1.BestEffortTopologyManagerPolicy && (!found || nodes.Size() > allowed):
		return nodes, refusal(ReasonTopology, "Resources cannot be allocated with Topology locality (topologyManagerPolicy %s)", p.Alignment)
	case !found:
		return p.allNodes(), nil
	}
	return nodes, nil
}

// narrowest finds the fewest nodes that hold the whole demand.
func (m *Machine) narrowest(stock Stock, demand Demand) (best cpuset.CPUSet, found bool) {
	tried := 0
	for size := 1; size <= len(m.Nodes) && !found; size++ {
		for ids := range subsets(m.allNodes().List(), size) {
			if tried++; tried > searchLimit {
				return best, found
			}
			if nodes := cpuset.New(ids...); m.holds(stock, nodes, demand) && (!found || m.spread(nodes) < m.spread(best)) {
				if best, found = nodes, true; !m.Closest {
					break
				}
			}
		}
	}
	return best, found
}

// subsets yields, in lexical order, slices that it then reuses.
func subsets(ids []int, size int) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		var extend func(chosen, rest []int) bool
		extend = func(chosen, rest []int) bool {
			if len(chosen) == size {
				return yield(chosen)
			}
			for i := 0; len(chosen)+len(rest)-i >= size; i++ {
				if !extend(append(chosen, rest[i]), rest[i+1:]) {
					return false
				}
			}
			return true
		}
		extend(nil, ids)
	}
}

// spread sums the distances between the nodes.
func (m *Machine) spread(nodes cpuset.CPUSet) (sum int) {
	for _, from := range m.Nodes {
		for i, distance := range from.Distances[:min(len(from.Distances), len(m.Nodes))] {
			if nodes.Contains(from.ID) && nodes.Contains(m.Nodes[i].ID) {
				sum += distance
			}
		}
	}
	return sum
}

func (m *Machine) holds(stock Stock, nodes cpuset.CPUSet, demand Demand) bool {
	for name, count := range demand.Devices {
		if len(m.devicesOn(nodes, stock.Devices[name])) < count {
			return false
		}
	}
	for name, bytes := range demand.Memory {
		if m.freeMemory(stock, nodes, name) < bytes {
			return false
		}
	}
	return demand.CPUs == 0 || m.usableCPUs(stock, nodes).Size() >= demand.CPUs
}

func (m *Machine) usableCPUs(stock Stock, nodes cpuset.CPUSet) cpuset.CPUSet {
	free := stock.CPUs.Intersection(m.cpusOn(nodes))
	if m.WholeCores {
		return m.wholeCores(free)
	}
	return free
}

// devicesOn keeps the devices that are on one of the nodes, and after them those that name no node.
func (m *Machine) devicesOn(nodes cpuset.CPUSet, devices []Device) []Device {
	if !m.Aligns() {
		return devices
	}
	devices = slices.DeleteFunc(slices.Clone(devices), func(d Device) bool {
		return len(d.Nodes) > 0 && !slices.ContainsFunc(d.Nodes, nodes.Contains)
	})
	slices.SortStableFunc(devices, func(a, b Device) int { return cmp.Compare(min(len(b.Nodes), 1), min(len(a.Nodes), 1)) })
	return devices
}

// freeMemory is zero if one of the nodes is in use with other partners. The kernel spreads a container's pages over
// its nodes as it likes, so a promise holds only among containers with the very same nodes.
func (m *Machine) freeMemory(stock Stock, nodes cpuset.CPUSet, name v1.ResourceName) int64 {
	free := m.AllocatableMemory(nodes, name)
	for _, block := range stock.Taken {
		switch used := cpuset.New(block.Nodes...); {
		case used.Equals(nodes) && block.Type == name:
			free -= block.Size
		case !used.Equals(nodes) && !used.Intersection(nodes).IsEmpty():
			return 0
		}
	}
	return free
}
