package safefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"
)

const (
	groupFileBits   = 0o660
	groupFolderBits = 0o770 | unix.S_ISGID
	// groupDepth is more than a path can name, and bounds the descriptors that a walk holds.
	groupDepth = 2048
)

// HasGroup reports whether the volume's root looks as SetGroup leaves it.
func HasGroup(volume string, gid int64) bool {
	var stat unix.Stat_t
	return unix.Stat(volume, &stat) == nil && int64(stat.Gid) == gid && stat.Mode&groupFolderBits == groupFolderBits
}

// SetGroup gives everything in a volume to a group, to read and write. The root comes last, so that HasGroup is
// false after an interrupted run. Links are not followed and mounts not entered. Files that refuse the change are
// logged and left, since many file systems have no owners.
func SetGroup(ctx context.Context, volume string, gid int64) error {
	fd, err := openTrusted(volume)
	if err != nil {
		return err
	}
	walk := groupWalk{gid: gid}
	err = walk.visit(ctx, fd, 0)
	if walk.refused > 0 {
		slog.Warn("Some files could not be given to the pod's fsGroup", "volume", volume, "files", walk.refused, "last", walk.refusal)
	}
	return err
}

type groupWalk struct {
	gid     int64
	refused int
	refusal error
}

func (w *groupWalk) note(err error) {
	if err != nil && !errors.Is(err, ErrMounted) && !errors.Is(err, unix.ENOENT) {
		w.refused++
		w.refusal = err
	}
}

// visit closes fd.
func (w *groupWalk) visit(ctx context.Context, fd, depth int) error {
	file, err := newHandle(fd)
	if err != nil {
		return err
	}
	defer file.Close()
	bits := uint32(groupFileBits)
	if file.is(unix.S_IFDIR) {
		bits = groupFolderBits
		if err := w.visitChildren(ctx, fd, depth); err != nil {
			return err
		}
	}
	foreign := int64(file.stat.Gid) != w.gid
	if foreign {
		w.note(unix.Fchownat(fd, "", -1, int(w.gid), unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW))
	}
	// A change of group clears setuid, which this puts back.
	if mode := file.stat.Mode & permissionBits; !file.is(unix.S_IFLNK) && (foreign || mode&bits != bits) {
		w.note(unix.Chmod(procPath(fd), mode|bits))
	}
	return nil
}

func (w *groupWalk) visitChildren(ctx context.Context, fd, depth int) error {
	if depth == groupDepth {
		return fmt.Errorf("folders are nested more than %d deep", groupDepth)
	}
	dir, err := os.Open(procPath(fd))
	if err != nil {
		w.note(err)
		return nil
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return IgnoreMissing(err)
		}
		for _, name := range names {
			child, err := openChild(fd, name, unix.O_PATH)
			if err != nil {
				w.note(err)
			} else if err := w.visit(ctx, child, depth+1); err != nil {
				return err
			}
		}
	}
}
