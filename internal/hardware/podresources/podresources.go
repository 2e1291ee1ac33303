// Package podresources tells monitoring agents, such as GPU exporters, which container has what.
package podresources

import (
	"context"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/base/metrics"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/plugin"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Pods finds the node's pods.
type Pods interface {
	All() []*podview.Pod
	ByName(namespace, name string) *podview.Pod
}

// Options are what the server answers from.
type Options struct {
	Pods      Pods
	Inventory func() *inventory.Inventory
	// ListFinished has List name the pods that have ended too, as kubelets before 1.34 did.
	ListFinished    bool
	NoGet, NoClaims bool
}

type server struct {
	api.UnimplementedPodResourcesListerServer
	Options
	limit plugin.Limit
}

// Serve answers on the socket in the root folder until the context ends.
func Serve(ctx context.Context, root string, options Options) {
	s := server{Options: options, limit: plugin.NewLimit()}
	plugin.Serve(ctx, filepath.Join(root, "pod-resources", "kubelet.sock"), func(registrar grpc.ServiceRegistrar) {
		api.RegisterPodResourcesListerServer(registrar, s)
		older := api.PodResourcesLister_ServiceDesc // its messages are a subset of v1's
		older.ServiceName = "v1alpha1.PodResourcesLister"
		registrar.RegisterService(&older, s)
	})
}

// admit counts a call that is within the limit.
func (s server) admit(ctx context.Context, calls *prometheus.CounterVec) error {
	if err := s.limit.Admit(); err != nil {
		return err
	}
	method, _ := grpc.Method(ctx) // as in /v1.PodResourcesLister/List
	version, _, _ := strings.Cut(strings.TrimPrefix(method, "/"), ".")
	metrics.PodResourcesCalls.WithLabelValues(version).Inc()
	calls.WithLabelValues(version).Inc()
	return nil
}

// isListed leaves out a pod that is gone from the API, though it is still stopping: clients merge the list by name,
// and its successor may be here already.
func isListed(pod *podview.Pod) bool { return pod.Active && !pod.Withdrawn }

func (s server) List(ctx context.Context, _ *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	if err := s.admit(ctx, metrics.PodResourcesLists); err != nil {
		return nil, err
	}
	reply := &api.ListPodResourcesResponse{}
	for _, pod := range s.Pods.All() {
		if isListed(pod) || s.ListFinished && !pod.Withdrawn {
			reply.PodResources = append(reply.PodResources, s.describe(pod.Pod))
		}
	}
	return reply, nil
}

func (s server) Get(ctx context.Context, request *api.GetPodResourcesRequest) (*api.GetPodResourcesResponse, error) {
	if err := s.admit(ctx, metrics.PodResourcesGets); err != nil {
		return nil, err
	}
	if s.NoGet {
		metrics.PodResourcesGetErrors.WithLabelValues("v1").Inc()
		return nil, status.Error(codes.Unimplemented, "the feature gate KubeletPodResourcesGet is off")
	}
	pod := s.Pods.ByName(request.GetPodNamespace(), request.GetPodName())
	if pod == nil || !isListed(pod) {
		metrics.PodResourcesGetErrors.WithLabelValues("v1").Inc()
		return nil, status.Errorf(codes.NotFound, "pod %s in namespace %s not found", request.GetPodName(), request.GetPodNamespace())
	}
	return &api.GetPodResourcesResponse{PodResources: s.describe(pod.Pod)}, nil
}

func (s server) GetAllocatableResources(ctx context.Context, _ *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	if err := s.admit(ctx, metrics.PodResourcesAllocatables); err != nil {
		return nil, err
	}
	current := s.Inventory()
	machine, installed := current.Machine(), current.Installed()
	reply := &api.AllocatableResourcesResponse{CpuIds: cpuIDs(machine.AllocatableCPUs())}
	for _, name := range slices.Sorted(maps.Keys(installed)) {
		reply.Devices = append(reply.Devices, describeDevices(name, installed[name])...)
	}
	for _, node := range machine.Nodes {
		for _, name := range slices.Sorted(maps.Keys(node.Memory)) {
			if size := machine.AllocatableMemory(cpuset.New(node.ID), name); machine.StaticMemory && size > 0 {
				reply.Memory = append(reply.Memory, describeMemory(placement.Block{Nodes: []int{node.ID}, Type: name, Size: size}))
			}
		}
	}
	return reply, nil
}

func (s server) describe(pod *v1.Pod) *api.PodResources {
	described := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	current := s.Inventory()
	containers, usages := current.Held(pod.UID), current.Usages(pod.UID)
	if s.NoClaims {
		usages = nil
	}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Main && role != podspec.Sidecar {
			continue
		}
		held := containers[c.Name]
		container := &api.ContainerResources{Name: c.Name, CpuIds: cpuIDs(held.CPUs)}
		for _, name := range slices.Sorted(maps.Keys(held.Devices)) {
			container.Devices = append(container.Devices, describeDevices(name, held.Devices[name])...)
		}
		for _, block := range held.Memory {
			container.Memory = append(container.Memory, describeMemory(block))
		}
		for _, usage := range usages[c.Name] {
			container.DynamicResources = append(container.DynamicResources, describeClaim(usage))
		}
		described.Containers = append(described.Containers, container)
	}
	return described
}

func cpuIDs(cpus cpuset.CPUSet) (ids []int64) {
	for _, id := range cpus.List() {
		ids = append(ids, int64(id))
	}
	return ids
}

func describeNodes(ids []int) *api.TopologyInfo {
	if len(ids) == 0 {
		return nil
	}
	topology := &api.TopologyInfo{}
	for _, id := range ids {
		topology.Nodes = append(topology.Nodes, &api.NUMANode{ID: int64(id)})
	}
	return topology
}

func describeDevices(name v1.ResourceName, devices []placement.Device) (described []*api.ContainerDevices) {
	for _, device := range devices {
		described = append(described, &api.ContainerDevices{ResourceName: string(name), DeviceIds: []string{device.ID}, Topology: describeNodes(device.Nodes)})
	}
	return described
}

func describeMemory(block placement.Block) *api.ContainerMemory {
	return &api.ContainerMemory{MemoryType: string(block.Type), Size: uint64(block.Size), Topology: describeNodes(block.Nodes)}
}

func describeClaim(usage inventory.Usage) *api.DynamicResource {
	claim := &api.DynamicResource{ClaimNamespace: usage.Namespace, ClaimName: usage.Name}
	for _, device := range usage.Devices {
		resource := &api.ClaimResource{DriverName: device.Driver, PoolName: device.PoolName, DeviceName: device.DeviceName, ShareId: device.ShareID}
		for _, id := range device.CDIDeviceIDs {
			resource.CdiDevices = append(resource.CdiDevices, &api.CDIDevice{Name: id})
		}
		claim.ClaimResources = append(claim.ClaimResources, resource)
	}
	return claim
}
