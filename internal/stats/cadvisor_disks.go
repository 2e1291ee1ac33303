package stats

import (
	"context"
	"fmt"
	"slices"

	"github.com/prometheus/procfs"
	"github.com/prometheus/procfs/blockdevice"

	"cleat/internal/host/machine"
)

// The series of /metrics/cadvisor that only the node has: those of its file systems, and of the devices under them.

// fileSystem is one that lies on a block device.
type fileSystem struct {
	number, device, path string
	traffic              *blockdevice.IOStats // nil if the kernel has none for that number, as with btrfs
}

// fileSystems lists each once, however often it is mounted.
func fileSystems(mounts []*procfs.MountInfo, disks []blockdevice.Diskstats) (list []fileSystem) {
	traffic := map[string]*blockdevice.IOStats{}
	for i, disk := range disks {
		traffic[fmt.Sprintf("%d:%d", disk.MajorNumber, disk.MinorNumber)] = &disks[i].IOStats
	}
	seen := map[string]bool{}
	for _, mount := range mounts {
		if number := mount.MajorMinorVer; !seen[number] && !seen[mount.Source] {
			seen[number], seen[mount.Source] = true, true
			list = append(list, fileSystem{number, mount.Source, mount.MountPoint, traffic[number]})
		}
	}
	return list
}

func (r *reporter) addFileSystems(ctx context.Context, node row, counted []string) {
	var disks []blockdevice.Diskstats
	if kernel, err := blockdevice.NewDefaultFS(); err == nil {
		disks, _ = kernel.ProcDiskstats()
	}
	list := fileSystems(r.diskMounts.list(), disks)
	r.addSizesAndTraffic(ctx, node, list)
	for _, one := range list {
		if one.traffic != nil && !slices.Contains(counted, one.number) { // as on cgroup v1, where the root group may count nothing
			node.with("device", one.device).add(diskReads, float64(one.traffic.ReadIOs))
			node.with("device", one.device).add(diskWrites, float64(one.traffic.WriteIOs))
		}
	}
}

func (r *reporter) addSizesAndTraffic(ctx context.Context, node row, list []fileSystem) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	sizes := make([]*measurement[machine.Disk], len(list))
	for i, one := range list {
		sizes[i] = r.mounted.start(one.number, func(context.Context) (machine.Disk, error) { return machine.StatDisk(one.path) })
	}
	for i, one := range list {
		own := node.with("device", one.device)
		if disk, ok := sizes[i].await(ctx); ok {
			own.count(diskUsage, disk.Used)
			own.count(diskLimit, disk.Capacity)
			own.count(gauge("container_fs_inodes_total", "Inodes of the file system."), disk.Inodes)
			own.count(gauge("container_fs_inodes_free", "Free inodes of the file system."), disk.InodesFree)
		}
		if one.traffic != nil {
			addTraffic(own, one.traffic)
		}
	}
}

var (
	diskReads  = counter("container_fs_reads_total", "Reads from a block device.")
	diskWrites = counter("container_fs_writes_total", "Writes to a block device.")
	diskUsage  = gauge("container_fs_usage_bytes", "Size of a container's writable layer, or used space of the node's file system.")
	diskLimit  = gauge("container_fs_limit_bytes", "Size of the file system.")
)

// addTraffic leaves the counts of reads and writes to the root cgroup, which has series of those names.
func addTraffic(to row, io *blockdevice.IOStats) {
	const milliseconds = 1e3
	to.add(counter("container_fs_sector_reads_total", "Sectors read from the device."), float64(io.ReadSectors))
	to.add(counter("container_fs_sector_writes_total", "Sectors written to the device."), float64(io.WriteSectors))
	to.add(counter("container_fs_reads_merged_total", "Reads that were joined to others."), float64(io.ReadMerges))
	to.add(counter("container_fs_writes_merged_total", "Writes that were joined to others."), float64(io.WriteMerges))
	to.add(counter("container_fs_read_seconds_total", "Time taken by all reads."), float64(io.ReadTicks)/milliseconds)
	to.add(counter("container_fs_write_seconds_total", "Time taken by all writes."), float64(io.WriteTicks)/milliseconds)
	to.add(gauge("container_fs_io_current", "Requests under way."), float64(io.IOsInProgress))
	to.add(counter("container_fs_io_time_seconds_total", "Time in which the device was busy."), float64(io.IOsTotalTicks)/milliseconds)
	to.add(counter("container_fs_io_time_weighted_seconds_total", "That time, weighted by the requests under way."), float64(io.WeightedIOTicks)/milliseconds)
}
