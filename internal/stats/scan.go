package stats

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"cleat/internal/evict/pressure"
)

var errTooDeep = fmt.Errorf("folders are nested more than %d deep", pressure.MaxDepth)

// scanner walks by descriptor and follows no link, since the pod that owns the tree may be changing it.
type scanner struct {
	device uint64
	linked map[uint64]bool // the inodes with several names that have been counted
	size   pressure.Size
	err    error // the first, or errTooDeep
}

// scan measures a file or a tree, without what is mounted in it. A missing one is empty.
// After an error the size is that of all that could be read.
func scan(ctx context.Context, path string) (pressure.Size, error) {
	s := scanner{linked: map[uint64]bool{}}
	s.visit(ctx, unix.AT_FDCWD, path, 0)
	return s.size, errors.Join(s.err, ctx.Err())
}

// failed notes an error, unless it only means that a file was removed or replaced meanwhile.
func (s *scanner) failed(err error) bool {
	changed := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
	if s.err == nil && !changed && !errors.Is(err, io.EOF) {
		s.err = err
	}
	return err != nil
}

func (s *scanner) visit(ctx context.Context, parent int, name string, depth int) {
	var stat unix.Stat_t
	if s.failed(unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW)) {
		return
	}
	if depth == 0 {
		s.device = stat.Dev
	}
	isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR
	if stat.Dev != s.device || s.linked[stat.Ino] {
		return
	}
	if stat.Nlink > 1 && !isDir {
		s.linked[stat.Ino] = true
	}
	const blockSize = 512
	s.size = s.size.Plus(pressure.Size{Bytes: stat.Blocks * blockSize, Inodes: 1})
	if isDir && depth == pressure.MaxDepth {
		s.err = errTooDeep
	} else if isDir {
		s.descend(ctx, parent, name, depth)
	}
}

func (s *scanner) descend(ctx context.Context, parent int, name string, depth int) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if s.failed(err) {
		return
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	const batch = 256
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(batch)
		for _, name := range names {
			s.visit(ctx, fd, name, depth+1)
		}
		if s.failed(err) {
			return
		}
	}
}

func sameDisk(a, b string) bool {
	var first, second unix.Stat_t
	return unix.Stat(a, &first) == nil && unix.Stat(b, &second) == nil && first.Dev == second.Dev
}
