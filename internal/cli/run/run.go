// Package run is `cleat run`: it runs manifests' pods on a throwaway node, with no cluster and no config.
//
// Three processes share the work. The caller stays on the machine: it checks the input, relays image pulls and
// clears up. Its child is process 1 of a new PID namespace, so the kernel ends everything when that child ends.
// The grandchild is the node: it has the other namespaces too, and runs containerd and the agent.
package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"cleat/internal/staticpod"
)

const nodeName = "local"

// The names under which this program starts itself again.
const (
	initStage  = "cleat-run-init"
	nodeStage  = "cleat-run-node"
	pauseStage = "/cleat-run-pause"
)

// workspace is the folder that holds all of one run. Its name is also that of the run's cgroups.
type workspace string

func (w workspace) path(name string) string { return filepath.Join(string(w), name) }
func (w workspace) manifests() string       { return w.path("manifests") }
func (w workspace) archives() string        { return w.path("archives") }

// Resume does the work of a process that Run started, and exits. In any other process it returns at once.
// The context is one that SIGTERM ends.
func Resume(ctx context.Context, args []string) {
	var code int
	var err error
	switch os.Args[0] {
	case initStage:
		code, err = runInit(ctx, workspace(args[0]), args[1:])
	case nodeStage:
		code, err = runNode(ctx, workspace(args[0]))
	case pauseStage:
		pause(ctx)
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "cleat run:", err)
		code = 1
	}
	os.Exit(code)
}

// Run runs the pods of the manifests until all have ended, or until it is interrupted, and returns their exit code.
// It first loads the image archives, and those in a folder named images beside any manifest.
func Run(ctx context.Context, manifests, archives []string) (code int, err error) {
	if err := checkManifests(manifests); err != nil {
		return 0, err
	}
	if archives, err = findArchives(manifests, archives); err != nil {
		return 0, err
	}
	if err := checkMachine(); err != nil {
		return 0, err
	}
	// From here on there is something to clear up, so no signal may end this process.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	if ctx.Err() != nil {
		return interrupted, nil
	}

	// Images can be too large for a /tmp in memory.
	dir, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "cleat-run-")
	if err != nil {
		return 0, err
	}
	// The node's mounts never show in this namespace, so nothing is deleted through one.
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	w, err := newWorkspace(dir, manifests, archives)
	if err != nil {
		return 0, err
	}
	cgroups, err := makeCgroups(filepath.Base(dir))
	defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
	if err != nil {
		return 0, err
	}
	return supervise(w, cgroups, signals)
}

func checkManifests(paths []string) error {
	definedIn := map[string]string{}
	for _, path := range paths {
		pods, err := staticpod.ReadFile(path, nodeName)
		if err != nil {
			return err
		}
		for _, pod := range pods {
			// The agent would leave the second pod out, and it would be waited for in vain.
			for _, claim := range []string{"metadata.name: pod " + label(pod), "metadata.uid: " + string(pod.UID)} {
				if other, ok := definedIn[claim]; ok {
					return fmt.Errorf("%s: %s is also in %s", path, claim, other)
				}
				definedIn[claim] = path
			}
		}
	}
	if len(definedIn) == 0 {
		return errors.New("the manifests hold no pod")
	}
	return nil
}

func newWorkspace(dir string, manifests, archives []string) (workspace, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	w := workspace(dir)
	// A pod with its own user namespace has to pass through to its volumes.
	if err := errors.Join(os.Chmod(dir, 0o711), os.Mkdir(w.manifests(), 0o700), os.Mkdir(w.archives(), 0o700)); err != nil {
		return "", err
	}
	for i, path := range manifests {
		content, err := os.ReadFile(path)
		if err == nil {
			err = os.WriteFile(filepath.Join(w.manifests(), strconv.Itoa(i)+".yaml"), content, 0o600)
		}
		if err != nil {
			return "", err
		}
	}
	for i, path := range archives {
		if err := os.Symlink(path, filepath.Join(w.archives(), fmt.Sprintf("%06d", i))); err != nil {
			return "", err
		}
	}
	return w, nil
}

// stage prepares another run of this program, which dies with the thread that starts it.
func stage(name string, namespaces uintptr, args ...string) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{name, "run"}, args...), Stdout: os.Stdout, Stderr: os.Stderr,
		// In a session of its own, the terminal's Ctrl-C reaches it only by way of its parent.
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: namespaces, Setsid: true, Pdeathsig: syscall.SIGKILL},
	}
}

// supervise starts process 1 in a new network and waits for it. The first signal stops the pods; a second kills them.
func supervise(w workspace, cgroups []string, signals <-chan os.Signal) (code int, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	child := stage(initStage, syscall.CLONE_NEWPID, append([]string{string(w)}, cgroups...)...)
	started, ended := make(chan struct{}), make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked: the thread leaves the machine's network, and ends with the goroutine
		err := enterNewNetwork(ctx)
		if err == nil {
			err = child.Start()
		}
		if err == nil {
			close(started)
			err = child.Wait()
		}
		ended <- err
	}()
	select {
	case err := <-ended:
		return 0, fmt.Errorf("making private namespaces: %w", err)
	case <-started:
	}
	for next := syscall.SIGTERM; ; next = syscall.SIGKILL {
		select {
		case <-signals:
			_ = child.Process.Signal(next) // it may have just ended
		case err := <-ended:
			if child.ProcessState == nil {
				return 0, err
			}
			return exitCode(child.ProcessState.Sys().(syscall.WaitStatus)), nil
		}
	}
}

// exitCode is a process's end as a shell reports it.
func exitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
