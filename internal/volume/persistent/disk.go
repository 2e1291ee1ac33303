package persistent

import (
	"os"
	"path/filepath"
	"slices"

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

// HasMountsBelow implements Disk.
func (NodeDisk) HasMountsBelow(dir string) (bool, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(dir))
	if err != nil {
		return false, safefs.IgnoreMissing(err)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(parent, filepath.Base(dir))))
	return len(mounts) > 0, err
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
