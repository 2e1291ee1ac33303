package node

import (
	"maps"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

const (
	attachAnnotation     = "volumes.kubernetes.io/controller-managed-attach-detach"
	providedIPAnnotation = "alpha.kubernetes.io/provided-node-ip"
	cloudTaint           = "node.cloudprovider.kubernetes.io/uninitialized"
)

// machineLabels describe the machine, so each start of the agent sets them. Other labels from the configuration
// are set only at registration, and are the administrator's from then on.
var machineLabels = []string{
	v1.LabelHostname, v1.LabelTopologyZone, v1.LabelTopologyRegion, v1.LabelInstanceTypeStable,
	v1.LabelFailureDomainBetaZone, v1.LabelFailureDomainBetaRegion, v1.LabelInstanceType,
	"beta.kubernetes.io/os", "beta.kubernetes.io/arch",
}

// initialNode is the Node to register, before its status.
func (m *Manager) initialNode() *v1.Node {
	options := m.options
	node := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: options.NodeName, Labels: map[string]string{
			v1.LabelHostname: options.NodeName, "beta.kubernetes.io/os": runtime.GOOS, "beta.kubernetes.io/arch": runtime.GOARCH,
		}},
		Spec: v1.NodeSpec{ProviderID: options.ProviderID, Taints: slices.Clone(options.RegisterWithTaints)},
	}
	maps.Copy(node.Labels, options.NodeLabels)
	if options.ExternalCloud && !slices.ContainsFunc(node.Spec.Taints, func(t v1.Taint) bool { return t.Key == cloudTaint }) {
		node.Spec.Taints = append(node.Spec.Taints, v1.Taint{Key: cloudTaint, Value: "true", Effect: v1.TaintEffectNoSchedule})
	}
	return node
}

// desiredNode returns the stored Node as it should be, sharing what stays the same. The caller holds the lock.
func (m *Manager) desiredNode(stored *v1.Node, now time.Time) *v1.Node {
	if stored == nil {
		stored = m.initialNode()
	}
	node, f := *stored, &m.facts
	m.setMetadata(&node)

	status := &node.Status
	status.Capacity, status.Allocatable = m.resources(&stored.Status)
	var shown []v1.NodeCondition
	if current := m.Current(); current != nil {
		shown = current.Status.Conditions
	}
	status.Conditions = f.conditions(stored.Status.Conditions, shown, m.excusesRuntime(&stored.Status, now), metav1.NewTime(now.Truncate(time.Second)))
	status.DaemonEndpoints.KubeletEndpoint.Port = m.options.Port
	status.DeclaredFeatures = m.options.DeclaredFeatures
	status.NodeInfo = m.System
	if status.NodeInfo.ContainerRuntimeVersion = f.runtimeVersion; f.runtimeVersion == "" {
		status.NodeInfo.ContainerRuntimeVersion = stored.Status.NodeInfo.ContainerRuntimeVersion
	}
	// With an external cloud provider the addresses are its own, once it has written any.
	if len(status.Addresses) == 0 || !m.options.ExternalCloud && len(f.ips) > 0 {
		status.Addresses = nil
		for _, ip := range f.ips {
			status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip.String()})
		}
		status.Addresses = append(status.Addresses, v1.NodeAddress{Type: v1.NodeHostName, Address: m.options.NodeName})
	}
	if f.runtimeStatus != nil {
		f.describeRuntime(status)
	}
	if f.imagesKnown {
		status.Images = f.images
	}
	if f.volumesKnown {
		status.VolumesInUse = f.volumesInUse
	}
	return &node
}

func (m *Manager) setMetadata(node *v1.Node) {
	labels := map[string]string{v1.LabelOSStable: runtime.GOOS, v1.LabelArchStable: runtime.GOARCH}
	if m.facts.starting {
		for key, value := range m.initialNode().Labels {
			if slices.Contains(machineLabels, key) {
				labels[key] = value
			}
		}
	}
	annotations := map[string]string{attachAnnotation: "", providedIPAnnotation: ""}
	if m.options.EnableControllerAttachDetach {
		annotations[attachAnnotation] = "true"
	}
	if m.options.ExternalCloud {
		var given []string
		for _, ip := range givenAddresses(m.options) {
			given = append(given, ip.String())
		}
		annotations[providedIPAnnotation] = strings.Join(given, ",")
	}
	node.Labels = overlay(node.Labels, labels)
	maps.Copy(node.Labels, m.facts.labels)
	node.Annotations = overlay(node.Annotations, annotations, m.facts.annotations)
}

// overlay returns a changed copy of base. An empty value in a layer removes the key.
func overlay(base map[string]string, layers ...map[string]string) map[string]string {
	result := make(map[string]string, len(base))
	maps.Copy(result, base)
	for _, layer := range layers {
		for key, value := range layer {
			if result[key] = value; value == "" {
				delete(result, key)
			}
		}
	}
	return result
}

// resources keeps the capacity that others have added, and makes all of it allocatable.
func (m *Manager) resources(stored *v1.NodeStatus) (capacity, allocatable v1.ResourceList) {
	capacity = v1.ResourceList{}
	stale := m.facts.remade && m.facts.starting
	for name, amount := range stored.Capacity {
		if stale && podspec.IsExtended(name) {
			amount = resource.Quantity{Format: resource.DecimalSI}
		}
		// A size of huge page can be lost only by a reboot, so one that comes later is another writer's.
		lost := m.facts.starting && strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
		if name != v1.ResourceEphemeralStorage && !lost {
			capacity[name] = amount
		}
	}
	allocatable = maps.Clone(capacity)
	maps.Copy(capacity, m.Capacity)
	maps.Copy(allocatable, m.Allocatable)
	for name, amount := range m.facts.deviceCapacity {
		capacity[name], allocatable[name] = amount, m.facts.deviceAllocatable[name]
	}
	return capacity, allocatable
}

func (f *facts) describeRuntime(status *v1.NodeStatus) {
	status.RuntimeHandlers, status.Features = nil, nil
	for _, handler := range f.runtimeStatus.GetRuntimeHandlers() {
		status.RuntimeHandlers = append(status.RuntimeHandlers, v1.NodeRuntimeHandler{
			Name: handler.GetName(),
			Features: &v1.NodeRuntimeHandlerFeatures{
				RecursiveReadOnlyMounts: new(handler.GetFeatures().GetRecursiveReadOnlyMounts()),
				UserNamespaces:          new(handler.GetFeatures().GetUserNamespaces()),
			},
		})
	}
	slices.SortFunc(status.RuntimeHandlers, func(a, b v1.NodeRuntimeHandler) int { return strings.Compare(a.Name, b.Name) })
	if features := f.runtimeStatus.GetFeatures(); features != nil {
		status.Features = &v1.NodeFeatures{SupplementalGroupsPolicy: new(features.GetSupplementalGroupsPolicy())}
	}
}
