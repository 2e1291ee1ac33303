package logs

import (
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// pin returns a path to the same log that leads through no link at the pod's or the container's folder, now or later.
// Log shippers mount these folders, and must not be able to point the agent at the node's other files.
// The folder of all pods is the administrator's, and may be a link.
func pin(path string) (pinned string, release func(), err error) {
	const folder = unix.O_PATH | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	dir := filepath.Dir(path)
	pod, err := unix.Open(filepath.Dir(dir), folder, 0)
	if err != nil {
		return "", nil, &fs.PathError{Op: "open", Path: filepath.Dir(dir), Err: err}
	}
	defer func() { _ = unix.Close(pod) }()
	container, err := unix.Openat(pod, filepath.Base(dir), folder, 0)
	if err != nil {
		return "", nil, &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	return fmt.Sprintf("/proc/self/fd/%d/%s", container, filepath.Base(path)), func() { _ = unix.Close(container) }, nil
}
