// Package run is `cleat run`: it runs manifests on a throwaway node, with no cluster and no config.
//
// Three processes share the work. The caller stays on the machine: it checks the input, relays image pulls and
// clears up. Its child is process 1 of a new PID namespace, so the kernel ends everything when that child ends.
// The grandchild is the node: it has the other namespaces too, and runs containerd and the agent.
package run

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"cleat/internal/cli/run/running"
	"cleat/internal/pod/explain"
	"cleat/internal/staticpod/workload"
)

const nodeName = "local"

// The names under which this program starts itself again.
const (
	initStage  = "cleat-run-init"
	nodeStage  = running.NodeStage
	pauseStage = "/cleat-run-pause"
)

// Options are what a person may ask of a run.
type Options struct {
	// Archives are loaded after those in a folder named images beside any manifest.
	Archives []string
	Publish  []workload.Publication
	// Outbound gives pods a route out.
	Outbound bool
	// Timeout is zero for none.
	Timeout time.Duration
}

// workspace is the folder that holds all of one run. Its name is also that of the run's cgroups.
type workspace string

func (w workspace) path(name string) string { return filepath.Join(string(w), name) }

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
		fmt.Fprintln(os.Stderr, "cleat run:", explain.Escape(err.Error()))
		code = 1
	}
	os.Exit(code)
}

// Run runs the manifests in some files, folders or "-" until all pods have ended, the time is up or it is interrupted.
// It returns their exit code.
func Run(ctx context.Context, paths []string, options Options) (code int, err error) {
	o := order{Options: options}
	if o.Sources, err = openSources(ctx, paths); ctx.Err() != nil {
		return interrupted, nil
	} else if err != nil {
		return 0, err
	}
	if _, err := newManifests(o.Sources, "/").first(o.Publish); err != nil {
		return 0, err
	}
	if o.Archives, err = findArchives(o.Sources, o.Archives); err != nil {
		return 0, err
	}
	if err := checkMachine(o.Outbound); err != nil {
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
	parent, err := filepath.Abs(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"))
	if err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp(parent, "cleat-run-")
	if err != nil {
		return 0, err
	}
	// The node's mounts never show in this namespace, so nothing is deleted through one.
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	// A pod with its own user namespace has to pass through to its volumes.
	if err := os.Chmod(dir, 0o711); err != nil {
		return 0, err
	}
	cgroups, err := makeCgroups(filepath.Base(dir))
	defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
	if err != nil {
		return 0, err
	}
	return supervise(workspace(dir), o, cgroups, signals)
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
func supervise(w workspace, o order, cgroups []string, signals <-chan os.Signal) (code int, err error) {
	message, err := o.encode()
	if err != nil {
		return 0, err
	}
	machine, err := os.Open(ownNetwork)
	if err != nil {
		return 0, err
	}
	defer machine.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	child := stage(initStage, syscall.CLONE_NEWPID, append([]string{string(w)}, cgroups...)...)
	child.Stdin, child.ExtraFiles = bytes.NewReader(message), []*os.File{machine}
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
