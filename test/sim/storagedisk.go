package sim

import (
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
)

var layout = paths.Layout{Root: "/root"}

// file is a file, link or folder of the persistent volumes.
type file struct {
	content []byte
	// mount is the handle of the volume that is mounted on it, if any.
	mount string
}

// files is the part of the node's disk that holds persistent volumes, by path.
type files map[string]*file

func (f files) list(dir string) (names []string) {
	for name := range f {
		if rest, below := strings.CutPrefix(name, dir); below && strings.LastIndexByte(rest, '/') == 0 {
			names = append(names, rest[1:])
		}
	}
	slices.Sort(names)
	return names
}

func (f files) mountAt(name string) string {
	if f[name] == nil {
		return ""
	}
	return f[name].mount
}

// mounts lists the paths on which a volume is mounted, or with no handle any volume.
func (f files) mounts(handle string) (names []string) {
	for name, entry := range f {
		if entry.mount != "" && (handle == "" || entry.mount == handle) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (f files) create(name string, content []byte) error {
	switch {
	case f[path.Dir(name)] == nil:
		return fs.ErrNotExist
	case f[name] == nil:
		f[name] = &file{}
	}
	f[name].content = content
	return nil
}

func (f files) removeAll(dir string) {
	maps.DeleteFunc(f, func(name string, _ *file) bool { return name == dir || strings.HasPrefix(name, dir+"/") })
}

// diskPort is the agent's way to the files. The agent may die after any change.
type diskPort struct {
	*agent
	files
}

func (d diskPort) change(apply func() error) error {
	if d.Dead() {
		return errCrashed
	}
	err := apply()
	if d.w.strikes(crashAfterEffect) {
		d.w.crash(d.w.Between(0, longestDowntime))
	}
	return err
}

func (d diskPort) List(dir string) ([]string, error) { return d.list(dir), nil }
func (d diskPort) Exists(name string) (bool, error)  { return d.files[name] != nil, nil }
func (d diskPort) IsMount(name string) (bool, error) { return d.mountAt(name) != "", nil }

func (d diskPort) MountsBelow(dir string) (below []string, err error) {
	for _, name := range d.mounts("") {
		if name, isBelow := strings.CutPrefix(name, dir+"/"); isBelow {
			below = append(below, name)
		}
	}
	return below, nil
}

func (diskPort) OtherMounts(string) ([]string, error) { return nil, nil }

func (d diskPort) ReadFile(name string) ([]byte, error) {
	if d.files[name] == nil {
		return nil, fs.ErrNotExist
	}
	return d.files[name].content, nil
}

func (d diskPort) MkdirAll(dir string) error {
	return d.change(func() error {
		for ; dir != "/" && d.files[dir] == nil; dir = path.Dir(dir) {
			if d.files[dir] = (&file{}); path.Dir(dir) == layout.Pods() {
				d.w.holdingsOf(types.UID(path.Base(dir))).folder = true
			}
		}
		return nil
	})
}

func (d diskPort) WriteFile(name string, content []byte) error {
	if d.w.holds(diskFull) {
		return syscall.ENOSPC
	}
	return d.change(func() error { return d.create(name, content) })
}

func (d diskPort) Link(target, name string) error { return d.WriteFile(name, []byte(target)) }

func (d diskPort) Rename(from, to string) error {
	return d.change(func() error {
		for _, name := range d.list(from) {
			d.files[path.Join(to, name)] = d.files[path.Join(from, name)]
		}
		d.files[to] = d.files[from]
		d.removeAll(from)
		return nil
	})
}

func (d diskPort) Remove(name string) error {
	return d.change(func() error {
		switch {
		case d.mountAt(name) != "":
			return syscall.EBUSY
		case d.list(name) != nil:
			return syscall.ENOTEMPTY
		}
		delete(d.files, name)
		d.w.storage.forgetFailures(stageCall, name) // the volume has left the node
		return nil
	})
}

func (d diskPort) Unmount(name string) error {
	return d.change(func() error {
		if d.files[name] != nil {
			d.files[name].mount = ""
		}
		return nil
	})
}

func (d diskPort) MapDevice(device, name string) error {
	if err := d.MkdirAll(path.Dir(name)); err != nil {
		return err
	}
	return d.change(func() error {
		if d.mountAt(device) == "" {
			return syscall.ENOTBLK
		}
		d.files[name] = &file{mount: d.mountAt(device)}
		return nil
	})
}

func (diskPort) GuardDevice(string) error { return nil }

func (d diskPort) UnmapDevice(name string) error {
	return d.change(func() error {
		delete(d.files, name)
		return nil
	})
}
