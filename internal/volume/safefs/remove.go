package safefs

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// removeDepth bounds the descriptors that a removal holds, however deep a pod has nested its folders.
const removeDepth = 64

// RemoveAll removes path and what is in it. It follows no link, and stops with ErrMounted at the first mount.
func RemoveAll(ctx context.Context, path string) error {
	parent, err := openTrusted(filepath.Dir(path))
	if err != nil {
		return IgnoreMissing(err)
	}
	defer closeFD(parent)
	return remove(ctx, parent, path, -1, 0)
}

// remove removes the entry of parent that path ends in. Top is the outermost folder being removed.
func remove(ctx context.Context, parent int, path string, top, depth int) error {
	name := filepath.Base(path)
	switch err := unix.Unlinkat(parent, name, 0); {
	case errors.Is(err, unix.EBUSY):
		return pathError("remove", path, ErrMounted)
	case !errors.Is(err, unix.EISDIR):
		return IgnoreMissing(pathError("remove", path, err))
	}
	fd, err := openChild(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return IgnoreMissing(pathError("remove", path, err))
	}
	dir := os.NewFile(uintptr(fd), path)
	defer dir.Close()
	switch depth {
	case 0:
		top = fd
	case removeDepth: // move the rest up, where the outermost loop will find it
		return pathError("remove", path, unix.Renameat(parent, name, top, rand.Text()))
	}
	for {
		// Removing entries may reorder a folder, so each batch is read from the start.
		if _, err := dir.Seek(0, io.SeekStart); err != nil {
			return err
		}
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return IgnoreMissing(pathError("remove", path, unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)))
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return IgnoreMissing(err)
		}
		for _, child := range names {
			if err := remove(ctx, fd, filepath.Join(path, child), top, depth+1); err != nil {
				return err
			}
		}
	}
}
