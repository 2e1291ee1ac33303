package persistent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"cleat/internal/host/machine"
	"cleat/internal/volume/safefs"
)

// loopAttempts allows for others who take the free loop device first.
const loopAttempts = 16

// MapDevice implements Disk.
func (NodeDisk) MapDevice(device, path string) error {
	info, err := os.Stat(device)
	if err != nil {
		return err
	}
	if info.Mode().Type() != os.ModeDevice {
		return fmt.Errorf("%s is not a block device", device)
	}
	if isMount, err := safefs.IsMount(path); isMount || err != nil {
		return err
	}
	return safefs.Bind(device, path)
}

// GuardDevice implements Disk with a read-only loop device on the map, where the upstream kubelet looks for one.
func (NodeDisk) GuardDevice(path string) error {
	if loops, err := loopsOn(path); len(loops) > 0 || err != nil {
		return err
	}
	backing, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer backing.Close()
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		return err
	}
	defer control.Close()
	for attempt := 1; ; attempt++ {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return os.NewSyscallError("finding a free loop device", err)
		}
		err = controlLoop(fmt.Sprint("/dev/loop", number), unix.LOOP_SET_FD, int(backing.Fd()))
		if !errors.Is(err, unix.EBUSY) || attempt == loopAttempts {
			return err
		}
	}
}

// UnmapDevice implements Disk.
func (NodeDisk) UnmapDevice(path string) error {
	loops, err := loopsOn(path)
	if err != nil {
		return safefs.IgnoreMissing(err)
	}
	for _, loop := range loops {
		if err := controlLoop(loop, unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
			return err
		}
	}
	return safefs.Release(path)
}

// statDevice can tell only a raw device's size.
func statDevice(path string) (machine.Disk, error) {
	device, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return machine.Disk{}, err
	}
	defer device.Close()
	size, err := device.Seek(0, io.SeekEnd)
	return machine.Disk{Capacity: size}, err
}

func controlLoop(path string, request uint, argument int) error {
	loop, err := os.Open(path)
	if err != nil {
		return err
	}
	defer loop.Close()
	return os.NewSyscallError("ioctl on "+path, unix.IoctlSetInt(int(loop.Fd()), request, argument))
}

// loopsOn lists the loop devices that the file backs.
func loopsOn(path string) (loops []string, err error) {
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return nil, err
	}
	all, _ := filepath.Glob("/sys/block/loop*")
	for _, loop := range all {
		if backing, _ := os.ReadFile(filepath.Join(loop, "loop", "backing_file")); strings.TrimSpace(string(backing)) == path {
			loops = append(loops, filepath.Join("/dev", filepath.Base(loop)))
		}
	}
	return loops, nil
}

// sameDevice follows links.
func sameDevice(a, b string) bool {
	var one, other unix.Stat_t
	return unix.Stat(a, &one) == nil && unix.Stat(b, &other) == nil && one.Mode&unix.S_IFMT == unix.S_IFBLK && one.Rdev == other.Rdev
}
