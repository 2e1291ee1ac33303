package stats

import (
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// diskMounts reads the table of mounts only when it has changed. It has several lines for each pod.
type diskMounts struct {
	mu sync.Mutex
	// table is open only to be polled. Go's own poller would take its notices, so it does not come from os.Open.
	table  *os.File
	mounts []*procfs.MountInfo // nil if unknown
}

// list has the mounts of block devices. What cannot be read has no series.
func (d *diskMounts) list() []*procfs.MountInfo {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.mayHaveChanged() || d.mounts == nil {
		all, _ := procfs.GetMounts()
		d.mounts = slices.DeleteFunc(all, func(mount *procfs.MountInfo) bool { return !strings.HasPrefix(mount.Source, "/dev/") })
	}
	return d.mounts
}

func (d *diskMounts) mayHaveChanged() bool {
	if d.table == nil {
		if fd, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			d.table = os.NewFile(uintptr(fd), "mountinfo")
		}
		return true
	}
	notices, err := unix.Poll([]unix.PollFd{{Fd: int32(d.table.Fd()), Events: unix.POLLPRI}}, 0)
	return notices > 0 || err != nil
}
