package launch

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/runtime/crispec"
)

const (
	logDirMode = 0o755 // log shippers need not be root
	podDirMode = 0o750

	// maxNodeFile bounds resolv.conf and the hosts file. Some nodes keep a block list in the latter.
	maxNodeFile = 10 << 20
	// keptTerminationLogs is more than the two instances of a container that its status shows.
	keptTerminationLogs = 4
)

// Files is all that a Launcher changes.
type Files interface {
	MakeDir(path string, mode fs.FileMode) error
	Overwrite(path string, content []byte, mode fs.FileMode) error
	Remove(path string) error
}

// NodeFiles are the real ones.
type NodeFiles struct{}

// MakeDir makes the parents too.
func (NodeFiles) MakeDir(path string, mode fs.FileMode) error { return os.MkdirAll(path, mode) }

// Remove removes one file.
func (NodeFiles) Remove(path string) error { return os.Remove(path) }

func (l *Launcher) makeLogDir(pod *v1.Pod, c *v1.Container) error {
	return l.options.Files.MakeDir(filepath.Join(l.options.Settings.Layout.PodLog(pod.Namespace, pod.Name, pod.UID), c.Name), logDirMode)
}

// writeHostsFile returns the file's path, or nothing if the container does not get it.
func (l *Launcher) writeHostsFile(node *crispec.NodeSettings, pod crispec.Pod, c *v1.Container) (string, error) {
	if !crispec.WantsHostsFile(pod, c) {
		return "", nil
	}
	var nodeFile []byte
	if pod.Spec.HostNetwork {
		var err error
		if nodeFile, err = readNodeFile(l.nodeHosts); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	path := l.options.Settings.Layout.HostsFile(pod.UID)
	return path, l.options.Files.Overwrite(path, crispec.HostsFile(node, pod, nodeFile), 0o644)
}

// makeTerminationLog names the file for its attempt, so that neither retries nor a crash loop pile files up.
func (l *Launcher) makeTerminationLog(pod *v1.Pod, instance crispec.Instance) (string, error) {
	if instance.Container.TerminationMessagePath == "" {
		return "", nil
	}
	path := func(attempt int32) string {
		return filepath.Join(l.options.Settings.Layout.Container(pod.UID, instance.Container.Name), fmt.Sprintf("%08x", attempt))
	}
	if old := instance.Attempt - keptTerminationLogs; old >= 0 {
		_ = l.options.Files.Remove(path(old)) // at worst it goes with the pod's folder
	}
	return path(instance.Attempt), l.options.Files.Overwrite(path(instance.Attempt), nil, 0o666)
}

// Overwrite changes a file in place, since running containers have it mounted, and never lets them see it empty.
func (NodeFiles) Overwrite(path string, content []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), podDirMode); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|syscall.O_NOFOLLOW, mode)
	if err != nil {
		return err
	}
	if _, err := file.Write(content); err != nil {
		return errors.Join(err, file.Close())
	}
	return errors.Join(file.Truncate(int64(len(content))), file.Chmod(mode), file.Close())
}

func readNodeFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxNodeFile+1))
	if err == nil && len(content) > maxNodeFile {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxNodeFile>>20)
	}
	return content, err
}
