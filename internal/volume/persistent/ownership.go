package persistent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/selinux/go-selinux"
	"github.com/opencontainers/selinux/go-selinux/label"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/safefs"
)

// setGroup gives a newly mounted volume to the pod's fsGroup. One that was adopted has been through that.
func (m *Manager) setGroup(ctx context.Context, u *use, volume *Volume) error {
	m.mu.Lock()
	adopted := u.ready
	m.mu.Unlock()
	if adopted {
		return nil
	}
	return m.changeGroup(ctx, u, volume)
}

func (m *Manager) changeGroup(ctx context.Context, u *use, volume *Volume) error {
	security, path := volume.security(), m.target(u.place)
	if security.FSGroup == nil || volume.mountReadOnly || !exists(path) {
		return nil
	}
	m.begin(u, "giving the volume's files to fsGroup %d, which fsGroupChangePolicy OnRootMismatch does only once", *security.FSGroup)
	if ptr.Deref(security.FSGroupChangePolicy, "") == v1.FSGroupChangeOnRootMismatch && safefs.HasGroup(path, *security.FSGroup) {
		return nil
	}
	return safefs.SetGroup(ctx, path, *security.FSGroup)
}

// setLocalGroup does not take a local volume's files away from a pod that already has them.
func (m *Manager) setLocalGroup(ctx context.Context, u *use, volume *Volume) error {
	if len(u.shared.holders) == 1 {
		return m.setGroup(ctx, u, volume)
	}
	if group := volume.security().FSGroup; group != nil && !safefs.HasGroup(m.target(u.place), *group) {
		m.warn(u, "AlreadyMountedVolume", fmt.Sprintf("Volume %q is not given to fsGroup %d, because another pod uses it", u.name, *group))
	}
	return nil
}

// mountLabel is the SELinux label to mount the volume with, which spares the runtime from labelling each file.
// It is empty unless the node, the driver and the pod all allow that.
func mountLabel(volume *Volume, driver *csi.Driver) (string, error) {
	if volume.Block() || !ptr.Deref(driver.Spec.SELinuxMount, false) || !selinux.GetEnabled() {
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
	case len(wanted) == 0 || ptr.Deref(security.SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive:
		return v1.SELinuxOptions{}, nil
	case len(wanted) > 1:
		return v1.SELinuxOptions{}, errors.New("containers mount it with different SELinux labels; set seLinuxChangePolicy to Recursive")
	case strings.ContainsAny(wanted[0].User+wanted[0].Level, "\"\\ \t\n"): // it goes into a list of mount options
		return v1.SELinuxOptions{}, errors.New("seLinuxOptions has a character that no label may have")
	}
	return wanted[0], nil
}

// needsRelabel reports whether the runtime has to label the volume's files.
func (m *Manager) needsRelabel(u *use, volume *Volume) bool {
	m.mu.Lock()
	labelled := u.label != ""
	m.mu.Unlock()
	if labelled || volume.mountReadOnly || u.block || u.kind == kindNFS || !selinux.GetEnabled() {
		return false
	}
	parent, _ := filepath.EvalSymlinks(filepath.Dir(m.target(u.place)))
	mounts, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(filepath.Join(parent, filepath.Base(m.target(u.place)))))
	// A folder that is no mount is on the node's own disk, which has labels.
	return len(mounts) == 0 || slices.Contains(strings.Split(mounts[0].VFSOptions, ","), "seclabel")
}
