package pressure

import "time"

// Use is how much a pod takes of what a signal measures, in all and by container.
type Use struct {
	Total      int64
	Containers map[string]int64
	// AsOf is the time of the oldest figure in it, if any is not of this moment.
	AsOf time.Time
}

// Size is what files take of a file system.
type Size struct{ Bytes, Inodes int64 }

// Plus adds two sizes.
func (s Size) Plus(other Size) Size { return Size{s.Bytes + other.Bytes, s.Inodes + other.Inodes} }

// MaxDepth is how far a scan follows nested folders. Each level holds a file open, and no path can name a deeper one.
const MaxDepth = 2048

// Storage is a pod's ephemeral storage: every file on the node's disks that the pod can cause to grow.
type Storage struct {
	Containers map[string]ContainerStorage
	Volumes    map[string]Size
	// Other is the hosts file and the termination logs.
	Other Size
	// TooDeep names the volumes whose folders are nested beyond MaxDepth. Their sizes are too low.
	TooDeep []string
	// LayersApart means that the runtime keeps its images on another file system than the pods' folders.
	LayersApart bool
}

// ContainerStorage is a container's part of Storage.
type ContainerStorage struct {
	Layer, Logs Size
	// LayerAsOf is when the runtime measured the layer. It is zero for one that no longer changes.
	LayerAsOf time.Time
	// Ended means that the container has run, and does not now. It can no longer delete its files.
	Ended bool
}

// Charged is what counts against the pod's limit.
func (s Storage) Charged() Size {
	total := s.InPodDir()
	for _, container := range s.Containers {
		if !container.Ended {
			total = total.Plus(container.Layer).Plus(container.Logs)
		}
	}
	return total
}

// chargedTo is the bytes that count against a container's own limit.
func (s Storage) chargedTo(name string) int64 {
	switch container := s.Containers[name]; {
	case container.Ended:
		return 0
	case s.LayersApart:
		return container.Logs.Bytes
	default:
		return container.Layer.Bytes + container.Logs.Bytes
	}
}

// InPodDir sums the parts that lie in the pod's folder.
func (s Storage) InPodDir() Size {
	total := s.Other
	for _, volume := range s.Volumes {
		total = total.Plus(volume)
	}
	return total
}
