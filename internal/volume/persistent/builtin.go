package persistent

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"
	"k8s.io/utils/ptr"

	"cleat/internal/volume/safefs"
)

// mounter runs the node's mount(8), which knows how to read mountOptions, and its tools for file systems.
func mounter() *mountutils.SafeFormatAndMount {
	return mountutils.NewSafeFormatAndMount(mountutils.NewWithoutSystemd(""), exec.New())
}

// setUpBuiltIn sets up a local or NFS volume.
func (m *Manager) setUpBuiltIn(ctx context.Context, u *use, volume *Volume) error {
	return m.inTurn(ctx, u, func() error {
		if err := admit(u, volume, ""); err != nil {
			return err
		}
		u.shared.holders[u.place] = ""
		switch {
		case u.kind == kindNFS:
			return m.mountNFS(u, volume)
		case u.block:
			device := volume.PV.Spec.Local.Path
			if err := link(device, m.trace(u.place)); err != nil {
				return err
			}
			return m.mapDevice(u, device)
		}
		if err := m.mountLocal(u, volume); err != nil {
			return err
		}
		if err := m.setLocalGroup(ctx, u, volume); err != nil {
			return err
		}
		m.expandLocal(ctx, u, volume)
		return nil
	})
}

func mountOptions(volume *Volume) []string {
	options := slices.Clone(volume.PV.Spec.MountOptions)
	if volume.mountReadOnly {
		options = append(options, "ro")
	}
	return options
}

func (m *Manager) mountNFS(u *use, volume *Volume) error {
	server, export := volume.PV.Spec.NFS.Server, volume.PV.Spec.NFS.Path
	if strings.HasPrefix(server, "-") { // mount(8) would take it for an option
		return fmt.Errorf("%q is not the name of an NFS server", server)
	}
	if address, err := netip.ParseAddr(server); err == nil && address.Is6() {
		server = "[" + server + "]"
	}
	if m.isMounted(u.place) {
		return nil
	}
	if err := os.MkdirAll(m.trace(u.place), folderMode); err != nil {
		return err
	}
	m.begin(u, "waiting for NFS server %s", server)
	return mounter().Mount(server+":"+export, m.trace(u.place), "nfs", mountOptions(volume))
}

func (m *Manager) mountLocal(u *use, volume *Volume) error {
	if m.isMounted(u.place) {
		return nil
	}
	source, target := volume.PV.Spec.Local.Path, m.trace(u.place)
	m.begin(u, "mounting %s", source)
	if !strings.HasPrefix(source, "/") {
		source = "/" + source
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(target, folderMode); err != nil {
		return err
	}
	options := mountOptions(volume)
	switch info.Mode().Type() {
	case os.ModeDir:
	case os.ModeDevice:
		if err := m.stageDevice(u, volume, source); err != nil {
			return err
		}
		// The device's own mount has taken the options, some of which mean nothing to a bind mount.
		source, options = m.staging(u.place, u.identity), nil
		if volume.mountReadOnly {
			options = []string{"ro"}
		}
	default:
		return fmt.Errorf("%s is neither a folder nor a block device", source)
	}
	if len(options) == 0 {
		return os.NewSyscallError("mounting "+source, unix.Mount(source, target, "", unix.MS_BIND, ""))
	}
	if err := mounter().MountSensitiveWithoutSystemd(source, target, "", append(options, "bind"), nil); err != nil {
		_ = safefs.Unmount(target) // it takes two steps, and the first alone must not pass for both
		return err
	}
	return nil
}

// stageDevice mounts a device once for all its pods. It formats only a device on which blkid finds nothing at all.
func (m *Manager) stageDevice(u *use, volume *Volume, device string) error {
	path := m.staging(u.place, u.identity)
	if mounted, err := safefs.IsMount(path); mounted || err != nil {
		return err
	}
	if err := os.MkdirAll(path, folderMode); err != nil {
		return err
	}
	return mounter().FormatAndMount(device, path, ptr.Deref(volume.PV.Spec.Local.FSType, "ext4"), mountOptions(volume))
}

// isFormatted reports whether the use is of a local device with a file system, which can grow.
func (m *Manager) isFormatted(u *use) bool {
	mounted, _ := safefs.IsMount(m.staging(u.place, u.identity))
	return u.kind == kindLocal && mounted
}

func (m *Manager) tearDownBuiltIn(_ context.Context, u *use) error {
	m.begin(u, "unmounting %s", m.trace(u.place))
	if err := m.unmapDevice(u); err != nil {
		return err
	}
	if err := safefs.Unmount(m.trace(u.place)); err != nil {
		return err
	}
	if u.kind == kindLocal && m.isLast(u) {
		if err := safefs.Release(m.staging(u.place, u.identity)); err != nil {
			return err
		}
		if err := removeEmpty(filepath.Dir(m.deviceMap(u.place))); err != nil {
			return err
		}
	}
	return removeEmpty(m.trace(u.place))
}
