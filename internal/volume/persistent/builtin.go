package persistent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/safefs"
	"cleat/internal/volume/staging"
)

// mounter runs the node's mount(8), which knows how to read mountOptions, and its tools for file systems.
func mounter() *mountutils.SafeFormatAndMount {
	return mountutils.NewSafeFormatAndMount(mountutils.NewWithoutSystemd(""), exec.New())
}

// setUpBuiltIn sets up a local, NFS or iSCSI volume. It reports whether its claim can grow.
func (m *Manager) setUpBuiltIn(ctx context.Context, t *turn, volume *Volume, phase mountPhase) (repeats bool, err error) {
	at := volume.place()
	if phase != complete {
		if err := m.mountBuiltIn(ctx, t, volume); err != nil {
			return false, err
		}
		t.Published = staging.Done
	}
	if at.kind == kindNFS {
		return false, nil
	}
	if phase == notSetUp && !at.block {
		setGroup := m.setGroup
		if at.kind == kindLocal {
			setGroup = m.setLocalGroup
		}
		if err := setGroup(ctx, t, volume); err != nil {
			return false, err
		}
	}
	if at.kind == kindISCSI || !volume.canGrow() {
		return false, nil
	}
	m.expandLocal(ctx, t, volume)
	return true, nil
}

// rawDevice is the node's path of a local or iSCSI device.
func (m *Manager) rawDevice(ctx context.Context, t *turn, volume *Volume) (string, error) {
	if local := volume.PV.Spec.Local; local != nil {
		return local.Path, nil
	}
	device, err := m.readLUN(t.Volume.Path).Device(ctx)
	if err != nil {
		return "", m.unstaged(volume, err.Error())
	}
	return device, nil
}

// unstaged is the problem of a volume whose staging has gone, and has that repeated.
func (m *Manager) unstaged(volume *Volume, message string) error {
	m.vanished(volume)
	return &podspec.Problem{Cause: podspec.VolumeVanished, Message: message}
}

func (m *Manager) mountBuiltIn(ctx context.Context, t *turn, volume *Volume) error {
	at := volume.place()
	if at.block {
		device, err := m.rawDevice(ctx, t, volume)
		if err != nil {
			return err
		}
		if err := m.link(device, m.trace(at)); err != nil {
			return err
		}
		return m.mapDevice(volume, device)
	}
	target := m.target(at)
	if isMount, err := m.Disk.IsMount(target); isMount || err != nil {
		return err
	}
	if err := m.Disk.MkdirAll(target); err != nil {
		return err
	}
	mount := m.mountLocal
	switch at.kind {
	case kindNFS:
		mount = mountNFS
	case kindISCSI:
		mount = m.mountStaged
	}
	if err := mount(t, volume, target); err != nil {
		return errors.Join(err, m.removeEmpty(target))
	}
	return nil
}

// mountOptions lets the annotation that came before the field win over it.
func mountOptions(pv *v1.PersistentVolume, readOnly bool) []string {
	options := slices.Clone(pv.Spec.MountOptions)
	if list, annotated := pv.Annotations[v1.MountOptionAnnotation]; annotated {
		options = strings.Split(list, ",")
	}
	if options = slices.DeleteFunc(options, func(option string) bool { return option == "" }); readOnly {
		options = append(options, "ro")
	}
	return options
}

func mountNFS(t *turn, volume *Volume, target string) error {
	server, export := volume.PV.Spec.NFS.Server, volume.PV.Spec.NFS.Path
	if strings.HasPrefix(server, "-") { // mount(8) would take it for an option
		return fmt.Errorf("%q is not the name of an NFS server", server)
	}
	if address, err := netip.ParseAddr(server); err == nil && address.Is6() {
		server = "[" + server + "]"
	}
	t.begin("waiting for NFS server %s", server)
	return mounter().Mount(server+":"+export, target, "nfs", mountOptions(volume.PV, volume.mountReadOnly))
}

// localSource is a local volume's folder or device.
func localSource(pv *v1.PersistentVolume) (path string, isDevice bool, err error) {
	if path = pv.Spec.Local.Path; !strings.HasPrefix(path, "/") {
		path = "/" + path
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", false, err
	}
	if isDevice = info.Mode().Type() == os.ModeDevice; !isDevice && !info.IsDir() {
		return "", false, fmt.Errorf("%s is neither a folder nor a block device", path)
	}
	return path, isDevice, nil
}

func (m *Manager) mountLocal(t *turn, volume *Volume, target string) error {
	t.begin("mounting %s", volume.PV.Spec.Local.Path)
	source, isDevice, err := localSource(volume.PV)
	if err != nil {
		return err
	}
	if isDevice {
		return m.mountStaged(t, volume, target)
	}
	return bindMount(source, target, mountOptions(volume.PV, volume.mountReadOnly))
}

func (m *Manager) mountStaged(t *turn, volume *Volume, target string) error {
	if staged, err := m.Disk.IsMount(t.Volume.Path); err != nil {
		return err
	} else if !staged {
		return m.unstaged(volume, "its device is no longer mounted at "+t.Volume.Path)
	}
	// The device's own mount has taken the options, some of which mean nothing to a bind mount.
	var options []string
	if volume.mountReadOnly {
		options = []string{"ro"}
	}
	return bindMount(t.Volume.Path, target, options)
}

func bindMount(source, target string, options []string) error {
	if len(options) == 0 {
		return os.NewSyscallError("mounting "+source, unix.Mount(source, target, "", unix.MS_BIND, ""))
	}
	if err := mounter().MountSensitiveWithoutSystemd(source, target, "", append(options, "bind"), nil); err != nil {
		_ = safefs.Unmount(target) // it takes two steps, and the first alone must not pass for both
		return err
	}
	return nil
}

// stageLocal mounts a device once for all its pods. It formats only a device on which blkid finds nothing at all.
// The mount point is the record.
func (m *Manager) stageLocal(call staging.Call) error {
	pv, path := call.Spec.PV, call.Volume.Path
	if isMount, err := m.Disk.IsMount(path); isMount || err != nil || isBlock(pv) {
		return err
	}
	device, isDevice, err := localSource(pv)
	if !isDevice {
		return err
	}
	if err := m.Disk.MkdirAll(path); err != nil {
		return err
	}
	return mounter().FormatAndMount(device, path, ptr.Deref(pv.Spec.Local.FSType, "ext4"), mountOptions(pv, call.Spec.ReadOnly))
}

func (m *Manager) unstageLocal(volume staging.Volume) error {
	if err := m.Disk.Unmount(volume.Path); err != nil {
		return err
	}
	return m.removeEmpty(volume.Path, m.deviceMaps(kindLocal, filepath.Base(volume.Path)))
}
