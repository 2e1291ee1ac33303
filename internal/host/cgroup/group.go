// Package cgroup keeps the tree of cgroups above containers, which are the runtime's, and reads any cgroup's counters.
// It hides the two versions of the kernel's interface, and whether systemd must be told.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// hierarchy is how the kernel shows cgroups: on v2 as one tree, on v1 as one for each controller.
type hierarchy struct {
	root string
	v2   bool
	// controllers is what the root has. On v1 each is a folder, or a link to a folder that it shares with others.
	controllers []string
	// trees names the folders that are trees of their own. On v2 that is the root alone.
	trees []string
}

// Unified reports whether the machine runs cgroup v2.
func Unified() bool {
	var stat unix.Statfs_t
	return unix.Statfs(mountPoint, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

func discover(root string, v2 bool) (*hierarchy, error) {
	h := &hierarchy{root: root, v2: v2}
	if v2 {
		list, err := os.ReadFile(filepath.Join(root, "cgroup.controllers"))
		h.controllers, h.trees = strings.Fields(string(list)), []string{""}
		return h, err
	}
	entries, err := os.ReadDir(root)
	for _, entry := range entries {
		if _, err := os.Stat(filepath.Join(root, entry.Name(), "cgroup.procs")); err != nil {
			continue
		}
		h.controllers = append(h.controllers, entry.Name())
		if entry.IsDir() {
			h.trees = append(h.trees, entry.Name())
		}
	}
	return h, err
}

func (h *hierarchy) has(controller string) bool { return slices.Contains(h.controllers, controller) }

// Group is a cgroup, which need not exist.
type Group struct {
	h      *hierarchy
	path   string
	glance *glance // nil, unless from Glance
}

// Path is the group's place in the tree, such as /kubepods/burstable.
func (g Group) Path() string { return g.path }

func (g Group) child(name string) Group { return Group{h: g.h, path: path.Join(g.path, name)} }

func (g Group) parent() Group { return Group{h: g.h, path: path.Dir(g.path)} }

func (g Group) dir(controller string) string {
	if g.h.v2 {
		return g.h.root + g.path
	}
	return g.h.root + "/" + controller + g.path
}

func (g Group) file(name string) string { return g.dir(controllerOf(name)) + "/" + name }

func controllerOf(file string) string {
	controller, _, _ := strings.Cut(file, ".")
	return controller
}

// pick chooses between the two versions' names for one thing.
func (g Group) pick(v1, v2 string) string {
	if g.h.v2 {
		return v2
	}
	return v1
}

// Exists reports whether the group is there now.
func (g Group) Exists() bool { return unix.Access(g.dir("memory"), unix.F_OK) == nil }

func (g Group) read(name string) (string, error) {
	if g.glance != nil {
		return g.glance.read(g, name)
	}
	return readFile(g.file(name))
}

func (g Group) write(name, value string) error { return writeFile(g.file(name), value) }

// number reads a file of one number. The word max reads as zero.
func (g Group) number(name string) (int64, error) {
	text, err := g.read(name)
	if text = strings.TrimSpace(text); err != nil || text == "max" {
		return 0, err
	}
	return strconv.ParseInt(text, 10, 64)
}

func readFile(name string) (string, error) { return readAt(unix.AT_FDCWD, name) }

// readAt takes three system calls where os.ReadFile takes ten, because Go would poll these files. A scrape reads thousands.
func readAt(folder int, name string) (string, error) {
	fd, err := unix.Openat(folder, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd) //nolint:errcheck // only read
	var buffer [4096]byte
	var text strings.Builder
	for {
		switch n, err := unix.Read(fd, buffer[:]); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return "", &fs.PathError{Op: "read", Path: name, Err: err}
		case n == 0:
			return text.String(), nil
		case n < len(buffer)/2 && text.Len() == 0: // the kernel gives as many lines as fit in a page
			return string(buffer[:n]), nil
		default:
			text.Write(buffer[:n])
		}
	}
}

func writeFile(name, value string) error {
	fd, err := unix.Open(name, unix.O_WRONLY|unix.O_TRUNC|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd) //nolint:errcheck // the write itself reports the kernel's answer
	for {
		switch _, err := unix.Write(fd, []byte(value)); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EINTR):
			return fmt.Errorf("writing %q to %s: %w", value, name, err)
		}
	}
}
