package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/amount"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/projection"
	"cleat/internal/volume/safefs"
)

const podFolderMode = 0o750

func (m *Manager) describeEmptyDir(pod *v1.Pod, volume *v1.Volume) ready {
	state := ready{folder: volume.Name, relabel: true, Info: Info{
		Name: volume.Name, Kind: KindEmptyDir, Path: m.options.Layout.Volume(pod.UID, KindEmptyDir, volume.Name),
		OnDisk: volume.EmptyDir.Medium == v1.StorageMediumDefault,
	}}
	if !state.OnDisk {
		state.Measure = meter(state.Path)
	}
	state.verify = folderCheck(state.Info)
	return state
}

func (m *Manager) setUpEmptyDir(pod *v1.Pod, volume *v1.Volume) (ready, error) {
	state := m.describeEmptyDir(pod, volume)
	return state, m.makeFolder(pod, state.Path, volume.Name, volume.EmptyDir)
}

// folderCheck finds a folder that was removed, or whose own file system was unmounted.
func folderCheck(info Info) func() error {
	path, onDisk := info.Path, info.OnDisk
	return func() error {
		if onDisk {
			_, err := os.Lstat(path)
			return err
		}
		if mounted, err := safefs.IsMount(path); mounted || err != nil {
			return err
		}
		return fmt.Errorf("nothing is mounted at %s", path)
	}
}

func meter(path string) func(context.Context) (machine.Disk, error) {
	return func(context.Context) (machine.Disk, error) { return machine.StatDisk(path) }
}

func (m *Manager) markers(uid types.UID) string {
	return filepath.Join(m.options.Layout.Pod(uid), "plugins", "kubernetes.io~"+KindEmptyDir)
}

// makeFolder makes an empty folder on the given medium. A marker says that it is complete, so that the mode
// and group that a pod has since given it are left alone.
func (m *Manager) makeFolder(pod *v1.Pod, dir, markerName string, source *v1.EmptyDirVolumeSource) error {
	marker := filepath.Join(m.markers(pod.UID), markerName, "ready")
	isPresent := safefs.Exists
	if source.Medium != v1.StorageMediumDefault {
		isPresent = safefs.IsMount
	}
	present, err := isPresent(dir)
	if err != nil {
		return err
	}
	if complete, err := safefs.Exists(marker); present && complete || err != nil {
		return err
	}
	if !present {
		if err := errors.Join(safefs.IgnoreMissing(os.Remove(marker)), os.MkdirAll(dir, podFolderMode)); err != nil {
			return err
		}
		if err := m.mountMedium(pod, dir, source); err != nil {
			return err
		}
	}
	mode := os.ModePerm
	if source.Medium == v1.StorageMediumMemory {
		mode |= os.ModeSticky // as every tmpfs is
	}
	if group := projection.FSGroup(pod); group != nil {
		mode |= os.ModeSetgid
		if err := os.Chown(dir, -1, int(*group)); err != nil {
			return err
		}
	}
	if err := errors.Join(os.Chmod(dir, mode), os.MkdirAll(filepath.Dir(marker), podFolderMode)); err != nil {
		return err
	}
	return os.WriteFile(marker, nil, 0o644)
}

func (m *Manager) mountMedium(pod *v1.Pod, dir string, source *v1.EmptyDirVolumeSource) error {
	switch source.Medium {
	case v1.StorageMediumDefault:
		return nil
	case v1.StorageMediumMemory:
		return mountTmpfs(dir, memorySize(pod, source, m.options.Allocatable))
	}
	size, err := hugePageSize(pod, source.Medium)
	if err != nil {
		return err
	}
	return os.NewSyscallError("mounting hugetlbfs", unix.Mount("nodev", dir, "hugetlbfs", 0, fmt.Sprintf("pagesize=%d", size)))
}

// mountTmpfs keeps the content out of swap where the kernel can, which is from Linux 6.4.
func mountTmpfs(dir string, size int64) error {
	options := "mode=1777"
	if size > 0 {
		options += fmt.Sprintf(",size=%d", size)
	}
	err := unix.Mount("tmpfs", dir, "tmpfs", 0, options+",noswap")
	if errors.Is(err, unix.EINVAL) {
		err = unix.Mount("tmpfs", dir, "tmpfs", 0, options)
	}
	return os.NewSyscallError("mounting tmpfs", err)
}

// memorySize is the least of what the node, the pod and the volume allow. Zero means that none sets a bound.
func memorySize(pod *v1.Pod, source *v1.EmptyDirVolumeSource, allocatable v1.ResourceList) int64 {
	limits := podspec.Limits(pod)
	var size int64
	for _, bound := range []*resource.Quantity{allocatable.Memory(), limits.Memory(), source.SizeLimit} {
		if bound != nil && bound.Sign() > 0 && (size == 0 || bound.Value() < size) {
			size = bound.Value()
		}
	}
	return size
}

// hugePageSize is the size that the medium names or, if it names none, the only one that the pod requests.
func hugePageSize(pod *v1.Pod, medium v1.StorageMedium) (int64, error) {
	var named resource.Quantity
	if medium != v1.StorageMediumHugePages {
		suffix, isHuge := strings.CutPrefix(string(medium), string(v1.StorageMediumHugePagesPrefix))
		var err error
		if named, err = amount.Parse(suffix); err != nil || !isHuge || named.Sign() <= 0 {
			return 0, fmt.Errorf("unknown storage medium %q", medium)
		}
	}
	var found int64
	for name := range podspec.Requests(pod) {
		suffix, isHuge := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix)
		size, err := amount.Parse(suffix)
		switch {
		case !isHuge || err != nil || !named.IsZero() && !size.Equal(named):
		case found != 0 && found != size.Value():
			return 0, fmt.Errorf("medium %s is ambiguous, because the pod requests several sizes of huge pages", medium)
		default:
			found = size.Value()
		}
	}
	if found == 0 {
		return 0, fmt.Errorf("medium %s needs a resource request for those huge pages", medium)
	}
	return found, nil
}
