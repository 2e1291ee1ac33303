// Package stats measures the node and its pods when someone asks: the evictor, or a client of the statistics routes.
// It reads cgroups and the kernel's counters directly, and samples nothing in the background.
package stats

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
	"cleat/internal/base/sched"
	"cleat/internal/evict/pressure"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podview"
)

// ErrUnknown means that a signal has no value here, or none yet.
var ErrUnknown = errors.New("not measured on this node")

// Options say what there is to measure besides pods.
type Options struct {
	NodeName                      string
	Layout                        paths.Layout
	RuntimeCgroups, SystemCgroups string
	// VolumeStatsAggPeriod is how long a scan of files stays fresh. If it is negative, volumes are not reported.
	VolumeStatsAggPeriod time.Duration
	// Without HugepageAwareEviction huge pages count as available memory, as with kubelets before 1.37.
	HugepageAwareEviction bool
	NoPSI                 bool // leaves out pressure stall information
	Gates                 func() []Gate
}

// Gate is a feature gate. Its stage is ALPHA, BETA or, once it is stable, empty.
type Gate struct {
	Name, Stage string
	On          bool
}

// Meter takes measurements. All its methods may be called at once.
type Meter struct {
	options     Options
	machine     *machine.Info
	cgroups     *cgroup.Manager
	runtime     runtimeapi.RuntimeServiceClient
	images      runtimeapi.ImageServiceClient
	runtimeDirs atomic.Pointer[runtimeDirs]
}

// runtimeDirs is where the runtime keeps images, and containers' writable layers.
type runtimeDirs struct{ images, layers string }

// NewMeter does no I/O.
func NewMeter(options Options, info *machine.Info, cgroups *cgroup.Manager,
	runtime runtimeapi.RuntimeServiceClient, images runtimeapi.ImageServiceClient,
) *Meter {
	return &Meter{options: options, machine: info, cgroups: cgroups, runtime: runtime, images: images}
}

// FindImages asks the runtime where it keeps images. The imagefs signals are unknown until this has succeeded.
func (m *Meter) FindImages(ctx context.Context) error {
	_, err := m.imageInfo(ctx)
	return err
}

func (m *Meter) imageInfo(ctx context.Context) (*runtimeapi.ImageFsInfoResponse, error) {
	info, err := m.images.ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	if err != nil {
		return nil, err
	}
	if len(info.GetImageFilesystems()) == 0 {
		return nil, errors.New("the runtime names no file system for images")
	}
	if len(info.GetContainerFilesystems()) == 0 {
		info.ContainerFilesystems = info.GetImageFilesystems()
	}
	m.runtimeDirs.Store(&runtimeDirs{
		images: info.GetImageFilesystems()[0].GetFsId().GetMountpoint(),
		layers: info.GetContainerFilesystems()[0].GetFsId().GetMountpoint(),
	})
	return info, nil
}

// Level reads a signal from the kernel's counters. It never waits for the runtime.
func (m *Meter) Level(signal pressure.Signal) (pressure.Level, error) {
	switch signal {
	case pressure.MemoryAvailable:
		memory, err := m.cgroups.Group("/").Memory()
		return m.nodeMemory(memory), err
	case pressure.AllocatableMemoryAvailable:
		pods, ok := m.cgroups.AllPods()
		if !ok {
			return pressure.Level{}, ErrUnknown
		}
		memory, err := pods.Memory()
		return m.podsMemory(memory), err
	case pressure.PIDAvailable:
		tasks, err := m.tasks()
		return pressure.Level{Available: max(0, m.machine.MaxPIDs-tasks), Capacity: m.machine.MaxPIDs}, err
	default:
		path := m.diskOf(signal)
		if path == "" {
			return pressure.Level{}, ErrUnknown
		}
		disk, err := machine.StatDisk(path)
		if !countsInodes(signal) {
			return pressure.Level{Available: disk.Available, Capacity: disk.Capacity}, err
		}
		if err == nil && disk.Inodes == 0 {
			err = ErrUnknown
		}
		return pressure.Level{Available: disk.InodesFree, Capacity: disk.Inodes}, err
	}
}

// nodeMemory leaves out huge pages, which no cgroup counts as used and no ordinary allocation can have.
func (m *Meter) nodeMemory(used cgroup.Memory) pressure.Level {
	capacity := m.machine.Capacity.Memory().Value()
	available := capacity - used.WorkingSet
	if m.options.HugepageAwareEviction {
		available -= m.machine.HugePageBytes()
	}
	return pressure.Level{Available: max(0, available), Capacity: capacity}
}

func (m *Meter) podsMemory(used cgroup.Memory) pressure.Level {
	capacity := m.machine.ForPods.Memory().Value()
	return pressure.Level{Available: max(0, capacity-used.WorkingSet), Capacity: capacity}
}

// tasks counts what takes process IDs on the node. Only a node that is a container has the count in its root cgroup.
func (m *Meter) tasks() (int64, error) {
	tasks, err := m.cgroups.Group("/").Tasks()
	if !errors.Is(err, fs.ErrNotExist) {
		return tasks, err
	}
	load, err := os.ReadFile("/proc/loadavg")
	if err != nil {
		return 0, err
	}
	var average float64
	var running int64
	_, err = fmt.Sscanf(string(load), "%f %f %f %d/%d", &average, &average, &average, &running, &tasks)
	return tasks, err
}

func countsInodes(signal pressure.Signal) bool {
	return signal == pressure.NodeFSInodesFree || signal == pressure.ImageFSInodesFree
}

// diskOf is a path on the file system that a signal is about, or empty while that is unknown.
func (m *Meter) diskOf(signal pressure.Signal) string {
	if signal == pressure.NodeFSAvailable || signal == pressure.NodeFSInodesFree {
		return m.options.Layout.Root
	}
	if found := m.runtimeDirs.Load(); found != nil {
		return found.images
	}
	return ""
}

// HoldsImages reports whether removing images would raise a disk signal.
func (m *Meter) HoldsImages(signal pressure.Signal) bool {
	return sameDisk(m.diskOf(signal), m.diskOf(pressure.ImageFSAvailable))
}

// Use measures a pod. For a disk signal that means a scan of its files. What cannot be read counts as nothing.
func (m *Meter) Use(ctx context.Context, pod *podview.Pod, signal pressure.Signal) pressure.Use {
	switch signal {
	case pressure.MemoryAvailable, pressure.AllocatableMemoryAvailable:
		return m.cgroupUse(pod, func(g cgroup.Group) (int64, error) {
			memory, err := g.Memory()
			return memory.WorkingSet, err
		})
	case pressure.PIDAvailable:
		return m.cgroupUse(pod, cgroup.Group.Tasks)
	default:
		return m.diskUse(m.Storage(ctx, pod), signal)
	}
}

func (m *Meter) cgroupUse(pod *podview.Pod, read func(cgroup.Group) (int64, error)) pressure.Use {
	use := pressure.Use{Containers: map[string]int64{}}
	for i := range pod.Runtime.Instances {
		if instance := &pod.Runtime.Instances[i]; instance.Live() {
			if g, ok := m.cgroups.Container(pod.Pod, instance.ID); ok {
				amount, _ := read(g)
				use.Containers[instance.Name] += amount
				use.Total += amount
			}
		}
	}
	// The pod's own group also counts its sandbox, and files in memory that outlived a container.
	if g, ok := m.cgroups.Pod(pod.Pod); ok {
		if amount, err := read(g); err == nil {
			use.Total = amount
		}
	}
	return use
}

// diskUse counts the parts of a pod's storage that lie on the signal's file system.
func (m *Meter) diskUse(storage pressure.Storage, signal pressure.Signal) pressure.Use {
	disk, found := m.diskOf(signal), m.runtimeDirs.Load()
	on := func(path string, size pressure.Size) int64 {
		switch {
		case !sameDisk(path, disk):
			return 0
		case countsInodes(signal):
			return size.Inodes
		}
		return size.Bytes
	}
	use := pressure.Use{Containers: map[string]int64{}, Total: on(m.options.Layout.Root, storage.InPodDir())}
	for name, container := range storage.Containers {
		use.Containers[name] = on(m.options.Layout.PodLogs, container.Logs)
		if found != nil && sameDisk(found.layers, disk) {
			use.Containers[name] += on(found.layers, container.Layer)
			use.AsOf = sched.Earliest(use.AsOf, container.LayerAsOf)
		}
		use.Total += use.Containers[name]
	}
	return use
}

// onDisk reports whether a volume is part of the pod's ephemeral storage, and names its folder's kind if so.
func onDisk(volume *v1.Volume) (kind string, ok bool) {
	if volume.ConfigMap != nil {
		return "configmap", true
	}
	return "empty-dir", volume.EmptyDir != nil && volume.EmptyDir.Medium == v1.StorageMediumDefault
}
