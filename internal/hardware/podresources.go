package hardware

import (
	"context"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/hardware/dra"
	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

// podResources tells monitoring agents, such as GPU exporters, which container has what.
type podResources struct {
	api.UnimplementedPodResourcesListerServer
	m *Manager
}

func (m *Manager) registerPodResources(server grpc.ServiceRegistrar) {
	api.RegisterPodResourcesListerServer(server, podResources{m: m})
	older := api.PodResourcesLister_ServiceDesc // its messages are a subset of v1's
	older.ServiceName = "v1alpha1.PodResourcesLister"
	server.RegisterService(&older, podResources{m: m})
}

func (s podResources) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	reply := &api.ListPodResourcesResponse{}
	for _, pod := range s.m.Pods.All() {
		if pod.Active {
			reply.PodResources = append(reply.PodResources, s.describe(pod.Pod))
		}
	}
	return reply, nil
}

func (s podResources) Get(_ context.Context, request *api.GetPodResourcesRequest) (*api.GetPodResourcesResponse, error) {
	pod := s.m.Pods.ByName(request.GetPodNamespace(), request.GetPodName())
	if pod == nil || !pod.Active {
		return nil, status.Errorf(codes.NotFound, "pod %s in namespace %s not found", request.GetPodName(), request.GetPodNamespace())
	}
	return &api.GetPodResourcesResponse{PodResources: s.describe(pod.Pod)}, nil
}

func (s podResources) GetAllocatableResources(context.Context, *api.AllocatableResourcesRequest) (*api.AllocatableResourcesResponse, error) {
	machine, offers := s.m.machine, s.m.devices.Offers()
	reply := &api.AllocatableResourcesResponse{CpuIds: cpuIDs(machine.AllocatableCPUs())}
	for _, name := range slices.Sorted(maps.Keys(offers)) {
		reply.Devices = append(reply.Devices, describeDevices(name, offers[name].Healthy)...)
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

func (s podResources) describe(pod *v1.Pod) *api.PodResources {
	described := &api.PodResources{Namespace: pod.Namespace, Name: pod.Name}
	holding, usages := s.m.holding(pod.UID), s.m.claims.Usages(pod.UID)
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Main && role != podspec.Sidecar {
			continue
		}
		held := holding.Pod[c.Name]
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

func describeClaim(usage dra.Usage) *api.DynamicResource {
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
