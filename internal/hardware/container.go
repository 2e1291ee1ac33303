package hardware

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/cpuset"

	"cleat/internal/hardware/placement"
	"cleat/internal/runtime/crispec"
)

// Container is what devices, claims and pinning add to one of a pod's containers.
func (m *Manager) Container(uid types.UID, name string) crispec.Hardware {
	m.mu.Lock()
	held, hardware := m.holdings[uid].Pod[name], crispec.Hardware{CPUs: m.sharedCPUs}
	m.mu.Unlock()
	if !held.CPUs.IsEmpty() {
		hardware.CPUs, hardware.ExclusiveCPUs = held.CPUs.String(), true
	}
	if len(held.Memory) > 0 {
		hardware.Mems = cpuset.New(held.Memory[0].Nodes...).String()
	}
	for _, resource := range slices.Sorted(maps.Keys(held.Answers)) {
		var answer deviceapi.ContainerAllocateResponse
		_ = proto.Unmarshal(held.Answers[resource], &answer) // BeforeStart reports one that is damaged
		addAnswer(&hardware, &answer)
	}
	for _, usage := range m.claims.Usages(uid)[name] {
		for _, device := range usage.Devices {
			for _, id := range device.CDIDeviceIDs {
				addCDI(&hardware, id)
			}
		}
	}
	return hardware
}

// addAnswer lets the earlier plugin win where two set the same thing.
func addAnswer(hardware *crispec.Hardware, answer *deviceapi.ContainerAllocateResponse) {
	hardware.Env = merged(answer.GetEnvs(), hardware.Env)
	hardware.Annotations = merged(answer.GetAnnotations(), hardware.Annotations)
	for _, mount := range answer.GetMounts() {
		if !slices.ContainsFunc(hardware.Mounts, func(m crispec.HostMount) bool { return m.ContainerPath == mount.GetContainerPath() }) {
			hardware.Mounts = append(hardware.Mounts,
				crispec.HostMount{HostPath: mount.GetHostPath(), ContainerPath: mount.GetContainerPath(), ReadOnly: mount.GetReadOnly()})
		}
	}
	for _, node := range answer.GetDevices() {
		if !slices.ContainsFunc(hardware.Devices, func(d crispec.HostDevice) bool { return d.ContainerPath == node.GetContainerPath() }) {
			hardware.Devices = append(hardware.Devices,
				crispec.HostDevice{HostPath: node.GetHostPath(), ContainerPath: node.GetContainerPath(), Permissions: node.GetPermissions()})
		}
	}
	for _, device := range answer.GetCdiDevices() {
		addCDI(hardware, device.GetName())
	}
}

func merged(base, over map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, base)
	maps.Copy(all, over)
	return all
}

func addCDI(hardware *crispec.Hardware, name string) {
	if !slices.Contains(hardware.CDIDevices, name) {
		hardware.CDIDevices = append(hardware.CDIDevices, name)
	}
}

// BeforeStart must succeed before each instance of a container is made, so that none starts without its devices.
func (m *Manager) BeforeStart(ctx context.Context, uid types.UID, c *v1.Container) error {
	h, offers := m.holding(uid), m.devices.Offers()
	for _, name := range h.untraced {
		if _, asks := c.Resources.Limits[name]; asks && offers[name] != nil {
			return fmt.Errorf("no record says which %s the container had; delete the pod", name)
		}
	}
	held := h.Pod[c.Name]
	for _, name := range slices.Sorted(maps.Keys(held.Devices)) {
		var answer deviceapi.ContainerAllocateResponse
		if err := proto.Unmarshal(held.Answers[string(name)], &answer); err != nil {
			return fmt.Errorf("the record of the container's %s is damaged; delete the pod: %w", name, err)
		}
		if len(answer.GetCdiDevices()) > 0 && len(answer.GetDevices())+len(answer.GetEnvs())+len(answer.GetAnnotations()) == 0 {
			if err := m.checkCDI(ctx, name); err != nil {
				return err
			}
		}
		// A plugin that is gone does not keep a container from restarting. One that is about to be back is waited for.
		switch offer := offers[name]; {
		case offer == nil:
		case offer.Expected:
			return fmt.Errorf("waiting for the device plugin for %s", name)
		case offer.Plugin != nil:
			if err := offer.Plugin.PreStart(ctx, placement.IDs(held.Devices[name])); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkCDI is for a plugin that names its devices in no other way.
func (m *Manager) checkCDI(ctx context.Context, resource v1.ResourceName) error {
	runtime, err := m.Runtime.Version(ctx, &runtimeapi.VersionRequest{})
	if runtime.GetRuntimeName() == "containerd" && strings.HasPrefix(strings.TrimPrefix(runtime.GetRuntimeVersion(), "v"), "1.6.") {
		return fmt.Errorf("the device plugin for %s uses CDI, which needs containerd 1.7 or later", resource)
	}
	return err
}

// HasOwnCPUs reports whether any of the pod's containers is due CPUs of its own. Such a pod gets no CPU quota.
func (m *Manager) HasOwnCPUs(pod *v1.Pod) bool {
	return m.machine.StaticCPU && slices.ContainsFunc(m.machine.Demands(pod), func(d placement.Demand) bool { return d.CPUs > 0 })
}

// Health is what container status shows of the pod's devices, by container name.
func (m *Manager) Health(uid types.UID) map[string][]v1.ResourceStatus {
	all, offers := map[string][]v1.ResourceStatus{}, m.devices.Offers()
	add := func(container string, name v1.ResourceName, devices []v1.ResourceHealth) {
		slices.SortStableFunc(devices, func(a, b v1.ResourceHealth) int { return cmp.Compare(a.ResourceID, b.ResourceID) })
		devices = slices.CompactFunc(devices, func(a, b v1.ResourceHealth) bool { return a.ResourceID == b.ResourceID })
		if name != "" && len(devices) > 0 {
			all[container] = append(all[container], v1.ResourceStatus{Name: name, Resources: devices})
		}
	}
	for container, held := range m.holding(uid).Pod {
		for _, name := range slices.Sorted(maps.Keys(held.Devices)) {
			var devices []v1.ResourceHealth
			for _, device := range held.Devices[name] {
				devices = append(devices, v1.ResourceHealth{ResourceID: v1.ResourceID(device.ID), Health: offers[name].Health(device.ID)})
			}
			add(container, name, devices)
		}
	}
	for container, usages := range m.claims.Usages(uid) {
		for _, usage := range usages {
			var devices []v1.ResourceHealth
			for _, device := range usage.Devices {
				devices = append(devices, m.claims.Health(device))
			}
			add(container, usage.StatusName, devices)
		}
	}
	return all
}
