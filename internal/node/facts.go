package node

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/runtime/cri"
	"cleat/internal/volume/staging"
)

// facts are what the rest of the agent has said. Until a fact is known, the Node keeps what it has, so that a
// restart of the agent shows nowhere.
type facts struct {
	starting bool // the first write has not been made
	ips      []netip.Addr

	runtimeKnown   bool
	runtimeTrouble string // empty if the runtime and its network are ready
	runtimeDown    bool
	runtimeWasWell bool
	excusedUntil   time.Time // when the present trouble, or the lack of a first answer, has lasted too long
	runtimeReturns int       // counts its comebacks
	runtimeVersion string
	runtimeStatus  *runtimeapi.StatusResponse // the last that it gave

	pressure     []v1.NodeConditionType
	shuttingDown bool

	deviceCapacity, deviceAllocatable v1.ResourceList
	remade                            bool
	labels, annotations               map[string]string // an empty annotation must be absent

	images                    []v1.ContainerImage
	volumesInUse              []v1.UniqueVolumeName
	imagesKnown, volumesKnown bool
}

// A NotReady node is tainted, and loses the pods that do not tolerate that. So the runtime's trouble shows only once
// it has lasted: as long as upstream waits for a runtime that is away, or one period of its status updates.
const (
	absenceExcused     = 30 * time.Second
	unreadinessExcused = 10 * time.Second
)

// SetRuntime takes the outcome of asking the runtime for its status and version.
func (m *Manager) SetRuntime(health cri.Health) {
	trouble, down := health.Trouble(), health.Err != nil
	showsAt := time.Now().Add(unreadinessExcused)
	if down {
		showsAt = health.Since.Add(absenceExcused)
	}
	m.edit(func() {
		f := &m.facts
		if !down && (f.runtimeDown || !f.runtimeKnown) {
			f.runtimeReturns++
			m.imageWake.raise()
			m.netWake.raise()
		}
		f.runtimeKnown, f.runtimeDown, f.runtimeTrouble = true, down, trouble
		if trouble == "" {
			f.runtimeWasWell, f.excusedUntil = true, time.Time{}
			m.excuseEnds.Stop()
		} else if f.excusedUntil.IsZero() || showsAt.Before(f.excusedUntil) {
			f.excusedUntil = showsAt
			m.excuseEnds.Reset(time.Until(showsAt))
		}
		if status := health.Status; status != nil {
			f.runtimeStatus = &runtimeapi.StatusResponse{RuntimeHandlers: status.GetRuntimeHandlers(), Features: status.GetFeatures()}
		}
		if version := health.Version; version != nil {
			f.runtimeVersion = version.GetRuntimeName() + "://" + strings.TrimPrefix(version.GetRuntimeVersion(), "v")
		}
	})
}

// excusesRuntime reports whether the node stays Ready for now, whatever the runtime says. Only a node that was Ready
// does: in this run of the agent, or in an earlier one since the machine started.
func (m *Manager) excusesRuntime(stored *v1.NodeStatus, now time.Time) bool {
	ready := condition(stored.Conditions, v1.NodeReady)
	leftReady := ready != nil && ready.Status == v1.ConditionTrue && stored.NodeInfo.BootID == m.System.BootID
	return now.Before(m.facts.excusedUntil) && (m.facts.runtimeWasWell || leftReady)
}

// SetPressure replaces the conditions that say which resources the node is short of.
func (m *Manager) SetPressure(conditions []v1.NodeConditionType) {
	m.edit(func() { m.facts.pressure = conditions })
}

// Pressure returns what SetPressure was last given. Nothing in it may be changed.
func (m *Manager) Pressure() []v1.NodeConditionType {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.facts.pressure
}

// SetShutdown makes the node NotReady while the machine shuts down.
func (m *Manager) SetShutdown(shuttingDown bool) {
	m.edit(func() { m.facts.shuttingDown = shuttingDown })
}

// SetDevices replaces what device plugins offer. A resource that is no longer named stays on the Node as zero.
// Name the resources of an earlier run before Run, or they pass for another writer's and stay allocatable.
func (m *Manager) SetDevices(capacity, allocatable v1.ResourceList) {
	m.edit(func() {
		f := &m.facts
		all := v1.ResourceList{}
		for name := range f.deviceCapacity {
			all[name] = resource.Quantity{Format: resource.DecimalSI}
		}
		maps.Copy(all, capacity)
		f.deviceCapacity, f.deviceAllocatable = all, maps.Clone(allocatable)
	})
}

// SetRemade says that the Node may be older than the machine. The first write then sets its extended resources to
// zero, since their plugins have yet to come. Call it before that write.
func (m *Manager) SetRemade() { m.edit(func() { m.facts.remade = true }) }

// SetMetadata keeps labels and annotations on the Node, such as a CSI driver's topology, beside those of earlier
// calls. An empty value removes an annotation. A label keeps it: some drivers name the lack of a zone that way.
func (m *Manager) SetMetadata(labels, annotations map[string]string) {
	m.edit(func() {
		maps.Copy(m.facts.labels, labels)
		maps.Copy(m.facts.annotations, annotations)
	})
}

// ImagesChanged has the list of images read again soon.
func (m *Manager) ImagesChanged() { m.imageWake.raise() }

// SetVolumesInUse replaces the volumes that must not be detached. Until the first call the Node keeps its list.
func (m *Manager) SetVolumesInUse(names []v1.UniqueVolumeName) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	m.edit(func() { m.facts.volumesInUse, m.facts.volumesKnown = names, true })
}

// Volumes is what the API server's copy of the Node says of volumes.
func (m *Manager) Volumes() (volumes staging.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stored == nil {
		return volumes
	}
	volumes.Known, volumes.InUse = true, m.stored.Status.VolumesInUse
	for _, name := range volumes.InUse {
		// The stored copy alone will not do: a write that removes the volume may be on its way.
		if slices.Contains(m.reported, name) {
			volumes.Reported = append(volumes.Reported, name)
		}
	}
	for _, attached := range m.stored.Status.VolumesAttached {
		volumes.Attached = append(volumes.Attached, attached.Name)
	}
	return volumes
}
