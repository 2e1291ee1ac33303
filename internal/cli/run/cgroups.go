package run

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"cleat/internal/base/sched"
	"cleat/internal/host/cgroup"
)

const cgroupRoot = "/sys/fs/cgroup"

// hierarchy is a cgroup tree that is mounted where it usually is.
type hierarchy struct {
	controllers string // as mount options, such as "cpu,cpuacct" or "name=systemd"; empty on v2
	own         string // this process's cgroup
}

func (h hierarchy) mountPoint() string {
	return filepath.Join(cgroupRoot, strings.TrimPrefix(h.controllers, "name="))
}

func ownHierarchies() (found []hierarchy, err error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(text)) {
		_, line, _ = strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		var h hierarchy
		h.controllers, h.own, _ = strings.Cut(line, ":")
		if _, err := os.Stat(h.mountPoint()); err == nil && cgroup.Unified() == (h.controllers == "") {
			found = append(found, h)
		}
	}
	return found, err
}

// makeCgroups makes the run's cgroup in each hierarchy, as near to the caller's own as the kernel allows.
// It returns what it made, even on failure.
func makeCgroups(name string) (dirs []string, err error) {
	hierarchies, err := ownHierarchies()
	if err != nil {
		return nil, err
	}
	for _, h := range hierarchies {
		parent := filepath.Join(h.mountPoint(), h.own)
		if cgroup.Unified() {
			if parent, err = delegatingAncestor(cgroupRoot, h.own); err != nil && borrowControllers() == nil {
				parent, err = delegatingAncestor(cgroupRoot, h.own)
			}
			if err != nil {
				return dirs, err
			}
		}
		dir := filepath.Join(parent, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return dirs, err
		}
		dirs = append(dirs, dir)
		if !slices.Contains(strings.Split(h.controllers, ","), "cpuset") {
			continue
		}
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} { // a v1 cpuset starts empty and admits nobody
			value, err := os.ReadFile(filepath.Join(parent, file))
			if err = errors.Join(err, os.WriteFile(filepath.Join(dir, file), value, 0)); err != nil {
				return dirs, err
			}
		}
	}
	return dirs, nil
}

// delegatingAncestor finds the nearest v2 cgroup whose children get the controllers that pods need. The caller's
// own cannot be made to: it holds processes.
func delegatingAncestor(root, own string) (string, error) {
	for ; ; own = filepath.Dir(own) {
		dir := filepath.Join(root, own)
		text, err := os.ReadFile(filepath.Join(dir, "cgroup.subtree_control"))
		if err != nil {
			return "", err
		}
		if enabled := strings.Fields(string(text)); slices.Contains(enabled, "cpu") && slices.Contains(enabled, "memory") {
			return dir, nil
		}
		if own == "/" {
			return "", fmt.Errorf("no cgroup hands down the cpu and memory controllers; "+
				"enable them with: echo +cpu +memory >%s/cgroup.subtree_control", root)
		}
	}
}

// borrowControllers has systemd hand down every controller for as long as this process lives. It enables only those
// that some unit asks for, so this starts one that does.
func borrowControllers() error {
	holder := exec.Command("systemd-run", "--quiet", "--collect", "--scope", "--property=Delegate=yes",
		"sh", "-c", `echo; exec tail --pid="$PPID" -f /dev/null`)
	holder.SysProcAttr = &unix.SysProcAttr{Setpgid: true} // Ctrl-C must not end it before the pods
	started, err := holder.StdoutPipe()
	if err != nil {
		return err
	}
	if err := holder.Start(); err != nil {
		return err
	}
	_, err = started.Read(make([]byte, 1))
	return err
}

func joinCgroup(dir string, pid int) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
}

// mountCgroups replaces the machine's cgroup trees with the run's, in the node's mount namespace.
func mountCgroups() error {
	hierarchies, err := ownHierarchies()
	if err != nil {
		return err
	}
	unified := cgroup.Unified()
	// Merely covered, the old mounts would still be listed, and runc would pick them.
	if err := unix.Unmount(cgroupRoot, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmounting %s: %w", cgroupRoot, err)
	}
	if unified {
		return mountUnified()
	}
	if err := mount("tmpfs", cgroupRoot, 0, "mode=755"); err != nil {
		return err
	}
	for _, h := range hierarchies {
		options := strings.Replace(h.controllers, "name=", "none,name=", 1)
		if err := mount("cgroup", h.mountPoint(), 0, options); err != nil {
			return err
		}
		if controllers := strings.Split(h.controllers, ","); len(controllers) > 1 {
			for _, controller := range controllers {
				if err := os.Symlink(h.controllers, filepath.Join(cgroupRoot, controller)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// mountUnified also empties the root of processes, so that the agent can hand its controllers down.
func mountUnified() error {
	if err := mount("cgroup2", cgroupRoot, 0, ""); err != nil {
		return err
	}
	leaf := filepath.Join(cgroupRoot, "init")
	return errors.Join(os.Mkdir(leaf, 0o755), joinCgroup(leaf, 1), joinCgroup(leaf, os.Getpid()))
}

func removeCgroups(dirs []string) (err error) {
	for _, dir := range dirs {
		var failure error
		sched.Poll(context.Background(), 8*time.Second, func() bool { // killed processes take a moment to leave
			failure = removeCgroup(dir)
			return failure == nil
		})
		err = errors.Join(err, failure)
	}
	return err
}

func removeCgroup(dir string) error {
	entries, _ := os.ReadDir(dir) // a failure shows below
	for _, entry := range entries {
		if entry.IsDir() {
			_ = removeCgroup(filepath.Join(dir, entry.Name()))
		}
	}
	if err := os.Remove(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
