package node

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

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
	runtimeReturns int // counts its comebacks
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

// SetRuntime takes the outcome of asking the runtime for its status and version. An error makes the node NotReady.
func (m *Manager) SetRuntime(status *runtimeapi.StatusResponse, version *runtimeapi.VersionResponse, err error) {
	trouble := runtimeTrouble(status, err)
	m.edit(func() {
		f := &m.facts
		if err == nil && (f.runtimeDown || !f.runtimeKnown) {
			f.runtimeReturns++
			m.imageWake.raise()
			m.netWake.raise()
		}
		f.runtimeKnown, f.runtimeDown, f.runtimeTrouble = true, err != nil, trouble
		if err == nil && status != nil {
			f.runtimeStatus = &runtimeapi.StatusResponse{RuntimeHandlers: status.GetRuntimeHandlers(), Features: status.GetFeatures()}
		}
		if version != nil {
			f.runtimeVersion = version.GetRuntimeName() + "://" + strings.TrimPrefix(version.GetRuntimeVersion(), "v")
		}
	})
}

func runtimeTrouble(status *runtimeapi.StatusResponse, err error) string {
	if err != nil {
		return "container runtime is down: " + err.Error()
	}
	// Other conditions, such as containerd's on deprecations, may be false on a healthy node.
	for _, required := range []struct{ kind, failure string }{
		{runtimeapi.RuntimeReady, "container runtime not ready"},
		{runtimeapi.NetworkReady, "container runtime network not ready"},
	} {
		var found *runtimeapi.RuntimeCondition
		for _, c := range status.GetStatus().GetConditions() {
			if c.GetType() == required.kind {
				found = c
			}
		}
		if !found.GetStatus() {
			return fmt.Sprintf("%s: %s=false reason:%s message:%s", required.failure, required.kind, found.GetReason(), found.GetMessage())
		}
	}
	return ""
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
