// Package safefs works on folders whose content a pod controls. It resolves paths by file descriptor, so that a
// link swapped in at the wrong moment leads nowhere, and it never deletes or changes anything across a mount.
// It needs Linux 5.6, for openat2.
package safefs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

var (
	// ErrEscapes means that a path, or a link on it, leads out of its volume.
	ErrEscapes = errors.New("leads outside the volume")
	// ErrMounted means that a mount stands in the way.
	ErrMounted = errors.New("is a mount point")
)

const permissionBits = 0o7777

func openAt(dir int, path string, flags, resolve uint64) (int, error) {
	for attempt := 0; ; attempt++ {
		fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve})
		// EAGAIN: a rename or a mount anywhere on the machine kept the kernel from vouching for a "..".
		if attempt == 100 || !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.EAGAIN) {
			return fd, err
		}
	}
}

// openChild opens one entry of a folder, following no link and entering no mount.
func openChild(dir int, name string, flags uint64) (int, error) {
	fd, err := openAt(dir, name, flags|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS)
	if errors.Is(err, unix.EXDEV) {
		err = ErrMounted
	}
	return fd, err
}

// openTrusted opens a path that no pod controls.
func openTrusted(path string) (int, error) {
	fd, err := openAt(unix.AT_FDCWD, path, unix.O_PATH, 0)
	return fd, pathError("open", path, err)
}

func pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

func closeFD(fd int) { _ = unix.Close(fd) }

// procPath names exactly the file that a descriptor holds, for calls that only take paths.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// Handle is a file or folder that was found beneath a volume. It stays that file whatever happens to its path.
type Handle struct {
	fd   int
	stat unix.Stat_t
}

// Close releases the handle.
func (h *Handle) Close() { closeFD(h.fd) }

func newHandle(fd int) (*Handle, error) {
	h := &Handle{fd: fd}
	if err := unix.Fstat(fd, &h.stat); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (h *Handle) is(fileType uint32) bool { return h.stat.Mode&unix.S_IFMT == fileType }

// Open finds path beneath volume. It follows links as long as they end up in the volume.
func Open(volume, path string) (*Handle, error) {
	root, err := openTrusted(volume)
	if err != nil {
		return nil, err
	}
	defer closeFD(root)
	fd, err := openAt(root, path, unix.O_PATH, unix.RESOLVE_BENEATH|unix.RESOLVE_NO_MAGICLINKS)
	if errors.Is(err, unix.EXDEV) {
		fd, err = openByHostPath(root, volume, path)
	} else if errors.Is(err, unix.EACCES) {
		// With fs.protected_symlinks not even root follows another user's link in a sticky folder, as a tmpfs's root is.
		if found, otherErr := openByHostPath(root, volume, path); otherErr == nil {
			fd, err = found, nil
		}
	}
	if err != nil {
		return nil, pathError("open", path, err)
	}
	return newHandle(fd)
}

// openByHostPath allows the absolute links that are common in the node's own folders. Where they lead is only a
// guess, which the kernel then checks. Every failure looks the same, so that a pod learns nothing about the node.
func openByHostPath(root int, volume, path string) (int, error) {
	base, baseErr := filepath.EvalSymlinks(volume)
	target, targetErr := filepath.EvalSymlinks(filepath.Join(volume, path))
	relative, err := filepath.Rel(base, target)
	if errors.Join(baseErr, targetErr, err) != nil || !filepath.IsLocal(path) {
		return -1, ErrEscapes
	}
	fd, err := openAt(root, relative, unix.O_PATH, unix.RESOLVE_BENEATH|unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return -1, ErrEscapes
	}
	return fd, nil
}

// OpenOrMake is Open, but makes the folders that are missing, with exactly the given mode.
func OpenOrMake(volume, path string, mode uint32) (*Handle, error) {
	path = filepath.Clean(path)
	found, err := Open(volume, path)
	// Behind an absolute link, a missing file looks like an escape. A true escape fails again below.
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ErrEscapes) || path == "." || !filepath.IsLocal(path) {
		return found, err
	}
	parent, err := OpenOrMake(volume, filepath.Dir(path), mode)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	name := filepath.Base(path)
	switch err := unix.Mkdirat(parent.fd, name, mode); {
	case errors.Is(err, unix.EEXIST): // made meanwhile, or a dangling link
		return Open(volume, path)
	case err != nil:
		return nil, pathError("mkdir", path, err)
	}
	fd, err := openChild(parent.fd, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, pathError("open", path, err)
	}
	if err := unix.Fchmod(fd, mode); err != nil {
		closeFD(fd)
		return nil, pathError("chmod", path, err)
	}
	return newHandle(fd)
}

// Mode returns the permission bits of a path that no pod controls, with setgid and the like.
func Mode(path string) (uint32, error) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return stat.Mode & permissionBits, pathError("stat", path, err)
}

// ReadFile reads a regular file beneath volume. A longer file than limit is an error.
func ReadFile(volume, path string, limit int64) ([]byte, error) {
	found, err := Open(volume, path)
	if err != nil {
		return nil, err
	}
	defer found.Close()
	if !found.is(unix.S_IFREG) { // opening a pipe would block, and opening a device can have effects
		return nil, fmt.Errorf("%q is not a regular file", path)
	}
	file, err := os.Open(procPath(found.fd))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(content)) > limit {
		return nil, fmt.Errorf("%q is larger than %d bytes", path, limit)
	}
	return content, err
}

// CheckRelative refuses a path that is absolute or has a ".." in it, even one that would cancel out.
func CheckRelative(path string) error {
	if filepath.IsAbs(path) {
		return fmt.Errorf("%q must not be an absolute path", path)
	}
	for element := range strings.SplitSeq(path, "/") {
		if element == ".." {
			return fmt.Errorf("%q must not contain '..'", path)
		}
	}
	return nil
}
