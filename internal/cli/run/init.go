package run

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime"
	"syscall"
)

// runInit is process 1. It joins the run's cgroups, so that they become the root of the node's, and reaps orphans.
func runInit(ctx context.Context, w workspace, cgroups []string) (code int, err error) {
	if os.Getpid() != 1 {
		return 0, errors.New(initStage + " is not for direct use")
	}
	for _, dir := range cgroups {
		if err := joinCgroup(dir, 1); err != nil {
			return 0, err
		}
	}
	runtime.LockOSThread()
	node := stage(nodeStage, syscall.CLONE_NEWNS|syscall.CLONE_NEWUTS|syscall.CLONE_NEWIPC|syscall.CLONE_NEWCGROUP, string(w))
	node.Stdin, node.ExtraFiles = os.Stdin, []*os.File{inheritNetwork().File}
	if err := node.Start(); err != nil {
		return 0, err
	}
	context.AfterFunc(ctx, func() { _ = node.Process.Signal(syscall.SIGTERM) })
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case pid == node.Process.Pid:
			return exitCode(status), nil
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 0, err
		}
	}
}

// pause holds a sandbox's namespaces open, as Kubernetes' pause image does.
func pause(ctx context.Context) {
	signal.Ignore(syscall.SIGCHLD) // so the kernel reaps the orphans of a shared process namespace
	<-ctx.Done()
}
