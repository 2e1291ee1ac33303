package persistent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"cleat/internal/volume/safefs"
)

func link(target, path string) error {
	if old, err := os.Readlink(path); err == nil && old == target {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), folderMode), safefs.IgnoreMissing(os.Remove(path))); err != nil {
		return err
	}
	return os.Symlink(target, path)
}

// mapDevice records that the pod has the device, and keeps that open. Otherwise a disk that is pulled would free its
// number for the next one, which the container would then write to.
func (m *Manager) mapDevice(u *use, device string) error {
	info, err := os.Stat(device)
	if err != nil {
		return err
	}
	if info.Mode().Type() != os.ModeDevice {
		return fmt.Errorf("%s is not a block device", device)
	}
	if u.device == nil {
		if u.device, err = os.OpenFile(device, os.O_RDONLY|unix.O_NONBLOCK, 0); err != nil {
			return err
		}
	}
	if m.isMounted(u.place) {
		return nil
	}
	return safefs.Bind(device, m.deviceMap(u.place))
}

func (m *Manager) unmapDevice(u *use) error {
	if !u.block {
		return nil
	}
	u.closeDevice()
	if m.isMounted(u.place) {
		if err := detachLoops(m.deviceMap(u.place)); err != nil {
			return err
		}
	}
	return safefs.Release(m.deviceMap(u.place))
}

func (u *use) closeDevice() {
	if u.device != nil {
		_ = u.device.Close()
		u.device = nil
	}
}

// detachLoops removes the loop device with which the upstream kubelet keeps a device open.
func detachLoops(path string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	loops, _ := filepath.Glob("/sys/block/loop*")
	for _, loop := range loops {
		if backing, _ := os.ReadFile(filepath.Join(loop, "loop", "backing_file")); strings.TrimSpace(string(backing)) != path {
			continue
		}
		device, err := os.Open(filepath.Join("/dev", filepath.Base(loop)))
		if err != nil {
			return err
		}
		if err := errors.Join(unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0), device.Close()); err != nil {
			return fmt.Errorf("detaching %s: %w", device.Name(), err)
		}
	}
	return nil
}
