package cgroup

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// Glance returns the group for one look at many of its figures, which ends with done. Meanwhile no file is read twice,
// and the kernel walks the long path to a folder only once. It is for one goroutine.
func (g Group) Glance() (still Group, done func()) {
	if g.glance != nil {
		return g, func() {}
	}
	g.glance = &glance{folders: make([]folder, 0, 5), files: make([]content, 0, 20)}
	return g, g.glance.end
}

type glance struct {
	folders []folder
	files   []content
}

type folder struct {
	controller string
	fd         int
}

type content struct{ name, text string }

func (l *glance) read(g Group, name string) (string, error) {
	for _, file := range l.files {
		if file.name == name {
			return file.text, nil
		}
	}
	fd, err := l.open(g, g.pick(controllerOf(name), ""))
	if err != nil {
		return "", err
	}
	text, err := readAt(fd, name)
	if err == nil {
		l.files = append(l.files, content{name, text})
	}
	return text, err
}

func (l *glance) open(g Group, controller string) (int, error) {
	for _, f := range l.folders {
		if f.controller == controller {
			return f.fd, nil
		}
	}
	fd, err := unix.Open(g.dir(controller), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: g.dir(controller), Err: err}
	}
	l.folders = append(l.folders, folder{controller, fd})
	return fd, nil
}

func (l *glance) end() {
	for _, f := range l.folders {
		_ = unix.Close(f.fd) // only read
	}
	*l = glance{}
}
