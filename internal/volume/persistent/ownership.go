package persistent

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/selinux/go-selinux"
	"github.com/opencontainers/selinux/go-selinux/label"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/safefs"
)

// setGroup gives the volume's files to the pod's fsGroup.
func (m *Manager) setGroup(ctx context.Context, t *turn, volume *Volume) error {
	security, path := volume.security(), m.target(volume.place())
	if security.FSGroup == nil || volume.mountReadOnly {
		return nil
	}
	if exists, err := m.Disk.Exists(path); !exists {
		return err
	}
	t.beginAs("VolumePermissionChangeInProgress", "giving the volume's files to fsGroup %d, which fsGroupChangePolicy OnRootMismatch does only once", *security.FSGroup)
	if ptr.Deref(security.FSGroupChangePolicy, "") == v1.FSGroupChangeOnRootMismatch && safefs.HasGroup(path, *security.FSGroup) {
		return nil
	}
	return safefs.SetGroup(ctx, path, *security.FSGroup)
}

// setLocalGroup does not take a local volume's files away from a pod that already has them.
func (m *Manager) setLocalGroup(ctx context.Context, t *turn, volume *Volume) error {
	if !t.Shared {
		return m.setGroup(ctx, t, volume)
	}
	if group := volume.security().FSGroup; group != nil && !safefs.HasGroup(m.target(volume.place()), *group) {
		m.warn(volume, "AlreadyMountedVolume", "Volume %q is not given to fsGroup %d, because another pod uses it", volume.PV.Name, *group)
	}
	return nil
}

// mountLabel is the SELinux label to mount the volume with, which spares the runtime from labelling each file.
// It is empty unless the node and the pod allow that. Whether the driver does is for package staging to say.
func mountLabel(volume *Volume) (string, error) {
	if volume.Block() || volume.Kind() != kindCSI || !selinux.GetEnabled() {
		return "", nil
	}
	options, err := labelOptions(volume)
	if err != nil || options.Level == "" {
		return "", err
	}
	wanted := []string{"level:" + options.Level}
	if options.User != "" {
		wanted = append(wanted, "user:"+options.User)
	}
	process, file, err := label.InitLabels(wanted)
	selinux.ReleaseLabel(process) // the runtime is the one to reserve it
	return file, err
}

// labelOptions is the part of a file's label that the containers which mount the volume ask for.
func labelOptions(volume *Volume) (v1.SELinuxOptions, error) {
	security := volume.security()
	var wanted []v1.SELinuxOptions
	for c := range podspec.Containers(volume.pod) {
		options := cmp.Or(ptr.Deref(c.SecurityContext, v1.SecurityContext{}).SELinuxOptions, security.SELinuxOptions)
		if options != nil && slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return slices.Contains(volume.names, mount.Name) }) {
			wanted = append(wanted, v1.SELinuxOptions{User: options.User, Level: options.Level})
		}
	}
	switch wanted = slices.Compact(wanted); {
	case volume.Claim == "": // an inline volume is the pod's alone, and is labelled file by file
		return v1.SELinuxOptions{}, nil
	case len(wanted) == 0 || ptr.Deref(security.SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive:
		return v1.SELinuxOptions{}, nil
	case len(wanted) > 1:
		return v1.SELinuxOptions{}, errors.New("containers mount it with different SELinux labels; set seLinuxChangePolicy to Recursive")
	case strings.ContainsAny(wanted[0].User+wanted[0].Level, "\"\\ \t\n"): // it goes into a list of mount options
		return v1.SELinuxOptions{}, errors.New("seLinuxOptions has a character that no label may have")
	}
	return wanted[0], nil
}

// needsRelabel reports whether the runtime has to label the files of a volume that was mounted without a label.
func (m *Manager) needsRelabel(volume *Volume) bool {
	hasLabels := !volume.Block() && volume.Kind() != kindNFS
	if !hasLabels || volume.mountReadOnly || !selinux.GetEnabled() {
		return false
	}
	parent, _ := filepath.EvalSymlinks(filepath.Dir(m.target(volume.place())))
	mounts, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(filepath.Join(parent, filepath.Base(m.target(volume.place())))))
	// A folder that is no mount is on the node's own disk, which has labels.
	return len(mounts) == 0 || slices.Contains(strings.Split(mounts[0].VFSOptions, ","), "seclabel")
}
