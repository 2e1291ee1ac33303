package checkpoint

import (
	"hash/fnv"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/dump"

	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
)

// The file's checksum covers a dump of Go values that spells out their types. So the names of this package, and of
// the next three types and their fields, are part of the format.
type checkpointData struct {
	PodDeviceEntries  []PodDevicesEntry
	RegisteredDevices map[string][]string
}

// PodDevicesEntry is one container's devices of one resource.
type PodDevicesEntry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	DeviceIDs     DevicesPerNUMA
	AllocResp     []byte
}

// DevicesPerNUMA lists a device under each of its nodes, or under noNode.
type DevicesPerNUMA map[int64][]string

const noNode = -1

type deviceFile struct {
	Data     checkpointData
	Checksum uint32
}

// readDevices does not verify the checksum: believing that a device is taken is the safer mistake.
func (f *Files) readDevices(state *inventory.Checkpoint) {
	stored := read[deviceFile](&f.devices)
	state.Offered = stored.Data.RegisteredDevices
	for _, entry := range stored.Data.PodDeviceEntries {
		edit(state, types.UID(entry.PodUID), entry.ContainerName, func(c *inventory.Container) {
			if c.Devices == nil {
				c.Devices, c.Answers = map[v1.ResourceName][]placement.Device{}, map[string][]byte{}
			}
			c.Devices[v1.ResourceName(entry.ResourceName)], c.Answers[entry.ResourceName] = entry.DeviceIDs.list(), entry.AllocResp
		})
	}
}

func (d DevicesPerNUMA) list() (devices []placement.Device) {
	for _, node := range slices.Sorted(maps.Keys(d)) {
		for _, id := range d[node] {
			i := slices.IndexFunc(devices, func(device placement.Device) bool { return device.ID == id })
			if i < 0 {
				i, devices = len(devices), append(devices, placement.Device{ID: id})
			}
			if node != noNode {
				devices[i].Nodes = append(devices[i].Nodes, int(node))
			}
		}
	}
	return devices
}

func perNode(devices []placement.Device) DevicesPerNUMA {
	d := DevicesPerNUMA{}
	for _, device := range devices {
		if len(device.Nodes) == 0 {
			d[noNode] = append(d[noNode], device.ID)
		}
		for _, node := range device.Nodes {
			d[int64(node)] = append(d[int64(node)], device.ID)
		}
	}
	return d
}

func (f *Files) writeDevices(state inventory.Checkpoint) error {
	data := checkpointData{RegisteredDevices: state.Offered}
	for _, uid := range slices.Sorted(maps.Keys(state.Pods)) {
		for _, name := range slices.Sorted(maps.Keys(state.Pods[uid])) {
			c := state.Pods[uid][name]
			for _, resource := range slices.Sorted(maps.Keys(c.Answers)) {
				data.PodDeviceEntries = append(data.PodDeviceEntries,
					PodDevicesEntry{string(uid), name, resource, perNode(c.Devices[v1.ResourceName(resource)]), c.Answers[resource]})
			}
		}
	}
	if f.devices.content == nil && len(data.PodDeviceEntries)+len(data.RegisteredDevices) == 0 {
		return nil
	}
	sum := fnv.New32a()
	_, _ = sum.Write([]byte(dump.ForHash(data)))
	return write(&f.devices, deviceFile{data, sum.Sum32()})
}
