package persistent

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"cleat/internal/base/store"
	"cleat/internal/volume/safefs"
)

// NodeDisk is the Disk of the machine that the agent runs on.
type NodeDisk struct{}

// List implements Disk.
func (NodeDisk) List(dir string) ([]string, error) {
	names, err := safefs.List(dir)
	slices.Sort(names)
	return names, err
}

// Exists implements Disk.
func (NodeDisk) Exists(path string) (bool, error) { return safefs.Exists(path) }

// IsMount implements Disk.
func (NodeDisk) IsMount(path string) (bool, error) { return safefs.IsMount(path) }

// MountsBelow implements Disk.
func (NodeDisk) MountsBelow(dir string) (below []string, err error) {
	if dir, err = asMounted(dir); err != nil {
		return nil, safefs.IgnoreMissing(err)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	for _, mount := range mounts {
		if path, isBelow := strings.CutPrefix(mount.Mountpoint, dir+"/"); isBelow {
			below = append(below, path)
		}
	}
	return below, err
}

// OtherMounts implements Disk. A file system without a disk has none: nothing is lost if it stays mounted.
func (NodeDisk) OtherMounts(path string) (others []string, err error) {
	if path, err = asMounted(path); err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(nil)
	i := slices.IndexFunc(mounts, func(mount *mountinfo.Info) bool { return mount.Mountpoint == path })
	if i < 0 || mounts[i].Major == 0 && !strings.HasPrefix(mounts[i].Source, "/dev/") { // btrfs hides its disk's number
		return nil, err
	}
	for _, mount := range mounts {
		sameDisk := mount.Major == mounts[i].Major && mount.Minor == mounts[i].Minor
		if sameDisk && mount.Root == mounts[i].Root && mount.Mountpoint != path {
			others = append(others, mount.Mountpoint)
		}
	}
	return others, err
}

// asMounted spells a path as the mount table does, without touching what is mounted there.
func asMounted(path string) (string, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}

// ReadFile implements Disk.
func (NodeDisk) ReadFile(path string) ([]byte, error) { return os.ReadFile(path) }

// MkdirAll implements Disk.
func (NodeDisk) MkdirAll(dir string) error { return os.MkdirAll(dir, folderMode) }

// WriteFile implements Disk.
func (NodeDisk) WriteFile(path string, content []byte) error {
	return store.WriteFile(path, content, 0o644)
}

// Link implements Disk.
func (d NodeDisk) Link(target, path string) error {
	if old, err := os.Readlink(path); err == nil && old == target {
		return nil
	}
	if err := d.Remove(path); err != nil {
		return err
	}
	return os.Symlink(target, path)
}

// Rename implements Disk.
func (NodeDisk) Rename(from, to string) error { return os.Rename(from, to) }

// Remove implements Disk.
func (NodeDisk) Remove(path string) error { return safefs.IgnoreMissing(os.Remove(path)) }

// Unmount implements Disk.
func (NodeDisk) Unmount(path string) error { return safefs.Unmount(path) }
