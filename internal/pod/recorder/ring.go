package recorder

import (
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"cleat/internal/base/store"
	"cleat/internal/host/machine"
)

const (
	// block is what the disk spends on a file at the least.
	block = 4 << 10
	// reserve is the room that the recorder leaves on a disk, for the records that pods need.
	reserve = 8 << 20
)

func blocks(size int64) int64 { return max((size+block-1)/block, 1) * block }

// ring owns the folder. It keeps no list of the files: it reads one when something has to go.
type ring struct {
	Options
	statDisk func(path string) (machine.Disk, error)

	known   bool // the folder has been read
	serial  uint64
	used    int64
	starved bool // the disk has no room to spare
	warned  bool
}

// prepare comes before each round of writes.
func (r *ring) prepare(isOpen func(name) bool) {
	if !r.known {
		r.known = true
		r.shrink(r.Size, isOpen)
	}
	if r.Size == 0 {
		return
	}
	r.report(store.MakeDir(string(r.Dir), 0o700))
	// What led up to a full disk is what people will ask about, so some of the ring stays.
	if r.starved = r.lacksRoom(); r.starved && r.used > r.Size/8 {
		r.shrink(r.Size/8, isOpen)
		r.starved = r.lacksRoom()
	}
	if r.starved {
		r.report(unix.ENOSPC)
	}
}

func (r *ring) lacksRoom() bool {
	disk, err := r.statDisk(string(r.Dir))
	return err == nil && disk.Available < reserve
}

// report logs a failure once, until a write has worked again.
func (r *ring) report(err error) bool {
	if err != nil && !r.warned {
		slog.Warn("The recording has a gap until it can be written again", "error", err)
		r.warned = true
	}
	return err == nil
}

var errChanged = errors.New("the file is not as it was left")

func (r *ring) write(n name, flags, size int, content []byte) error {
	file, err := os.OpenFile(r.Dir.path(n), os.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|flags, 0o600)
	if err != nil {
		return err
	}
	if end, _ := file.Seek(0, io.SeekEnd); end != int64(size) {
		err = errChanged
	} else {
		_, err = file.Write(content)
	}
	if err = errors.Join(err, file.Close()); err == nil {
		r.warned = false
	}
	return err
}

// extend reports whether the file was there, and took all of the content.
func (r *ring) extend(n name, size int, content []byte) bool {
	if r.starved {
		return false
	}
	r.used += blocks(int64(size+len(content))) - blocks(int64(size))
	err := r.write(n, 0, size, content)
	return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errChanged) && r.report(err)
}

// begin returns the new file's name, or zero if it could not be written.
func (r *ring) begin(n name, content []byte) name {
	if r.starved {
		return name{}
	}
	r.serial++
	n.serial, r.used = r.serial, r.used+blocks(int64(len(content)))
	if !r.report(r.write(n, os.O_CREATE|os.O_EXCL, 0, content)) {
		return name{}
	}
	return n
}

func (r *ring) markFailed(n name) name {
	failed := n
	if failed.kind = ofFailedPod; os.Rename(r.Dir.path(n), r.Dir.path(failed)) != nil {
		return n // the next write finds out what is wrong
	}
	return failed
}

// trim comes after each round of writes. It makes room for many more, since it has to look at every file.
func (r *ring) trim(isOpen func(name) bool) {
	if r.used > r.Size {
		r.shrink(r.Size-r.Size/10, isOpen)
	}
}

// shrink removes what is over the limits.
func (r *ring) shrink(size int64, isOpen func(name) bool) {
	var files []file
	r.used = 0
	for _, n := range r.Dir.list() {
		if info, err := os.Lstat(r.Dir.path(n)); err == nil {
			files = append(files, file{n, blocks(info.Size()), isOpen(n)})
			r.serial, r.used = max(r.serial, n.serial), r.used+blocks(info.Size())
		}
	}
	if !r.KeepFailedLogs {
		files = slices.DeleteFunc(files, func(f file) bool { return f.kind == ofLog && r.remove(f) })
	}
	for _, f := range surplus(files, size) {
		r.remove(f)
	}
}

func (r *ring) remove(f file) bool {
	err := os.Remove(r.Dir.path(f.name))
	if err == nil {
		r.used -= f.size
	}
	return err == nil
}
