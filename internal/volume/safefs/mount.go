package safefs

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// IsMount reports whether something is mounted at path, which need not exist. It sees bind mounts within one
// file system, and it never asks the mounted file system, so a dead server cannot make it hang.
func IsMount(path string) (bool, error) {
	parent, err := openTrusted(filepath.Dir(path))
	if err != nil {
		return false, ignoreAbsent(err)
	}
	defer closeFD(parent)
	fd, err := openChild(parent, filepath.Base(path), unix.O_PATH)
	if err == nil {
		closeFD(fd)
	} else if errors.Is(err, ErrMounted) {
		return true, nil
	}
	return false, ignoreAbsent(pathError("open", path, err))
}

// Exists reports whether there is anything at path. An error is not absence. Like IsMount, it cannot hang.
func Exists(path string) (bool, error) {
	if mounted, err := IsMount(path); mounted || err != nil {
		return mounted, err
	}
	_, err := os.Lstat(path)
	return err == nil, ignoreAbsent(err)
}

// ignoreAbsent also takes a path that leads through a file for one where there is nothing.
func ignoreAbsent(err error) error {
	if errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return IgnoreMissing(err)
}

// List returns the names in a folder, or none if there is no folder. It does not touch what is mounted on them.
func List(path string) ([]string, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, ignoreAbsent(err)
	}
	defer dir.Close()
	return dir.Readdirnames(0)
}

// IgnoreMissing returns nil for an error that says that a file does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Bind mounts the handle's file at target, unless it is there already. It makes or replaces the target.
func (h *Handle) Bind(target string) error {
	var current unix.Stat_t
	if unix.Lstat(target, &current) == nil && current.Dev == h.stat.Dev && current.Ino == h.stat.Ino {
		return nil
	}
	if err := releaseStale(target); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o750); err != nil {
		return err
	}
	var err error
	if h.is(unix.S_IFDIR) {
		err = os.Mkdir(target, 0o750)
	} else {
		err = os.WriteFile(target, nil, 0o640)
	}
	if err != nil {
		return err
	}
	return pathError("bind", target, unix.Mount(procPath(h.fd), target, "", unix.MS_BIND, ""))
}

// releaseStale lets a process that still has the old mount open keep it, rather than keep a container from starting.
func releaseStale(target string) error {
	err := Release(target)
	if errors.Is(err, unix.EBUSY) && unix.Unmount(target, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
		return Release(target)
	}
	return err
}

// Bind is Handle.Bind for a source that no pod controls.
func Bind(source, target string) error {
	fd, err := openTrusted(source)
	if err != nil {
		return err
	}
	found, err := newHandle(fd)
	if err != nil {
		return pathError("stat", source, err)
	}
	defer found.Close()
	return found.Bind(target)
}

// Release unmounts path and removes the mount point. It fails on a folder that still has something in it.
func Release(path string) error {
	if err := Unmount(path); err != nil {
		return err
	}
	return IgnoreMissing(os.Remove(path))
}

// Unmount removes every mount at path, with those on top of it. It is never lazy: when it returns nil,
// the mounts no longer hold their file systems.
func Unmount(path string) error {
	for {
		if mounted, err := IsMount(path); !mounted {
			return err
		}
		err := unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
		if errors.Is(err, unix.EBUSY) {
			return UnmountTree(path)
		}
		if err != nil {
			return pathError("unmount", path, err)
		}
	}
}

// UnmountTree removes the mounts at and below path. It reads the whole mount table, so it is for rare cases.
func UnmountTree(path string) error {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(parent, filepath.Base(path))))
	if err != nil {
		return err
	}
	slices.SortFunc(mounts, func(a, b *mountinfo.Info) int { return cmp.Compare(len(a.Mountpoint), len(b.Mountpoint)) })
	// A bind mount is a peer of its source: unmounting below it would unmount below the source too.
	// A mount that another one hides cannot be reached, and makes its parent fail below.
	for _, mount := range mounts {
		if mounted, _ := IsMount(mount.Mountpoint); !mounted {
			continue
		}
		if err := unix.Mount("", mount.Mountpoint, "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
			return pathError("make private", mount.Mountpoint, err)
		}
	}
	var failures []error
	for _, mount := range slices.Backward(mounts) {
		if mounted, _ := IsMount(mount.Mountpoint); mounted {
			err := unix.Unmount(mount.Mountpoint, unix.UMOUNT_NOFOLLOW)
			failures = append(failures, pathError("unmount", mount.Mountpoint, err))
		}
	}
	return errors.Join(failures...)
}
