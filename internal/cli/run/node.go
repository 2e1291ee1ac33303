package run

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/agent"
	"cleat/internal/base/paths"
	"cleat/internal/config"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
	"cleat/internal/staticpod"
)

// interrupted is the exit code for a stop before any pod began.
const interrupted = 128 + int(syscall.SIGINT)

// runNode runs containerd, the agent and the pods, and returns the pods' exit code.
func runNode(stopping context.Context, w workspace) (code int, err error) {
	if os.Getppid() != 1 {
		return 0, errors.New(nodeStage + " is not for direct use")
	}
	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	starting, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(stopping, cancel)
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})))

	pods, err := readPods(w)
	if err != nil {
		return 0, err
	}
	if err := isolate(); err != nil {
		return 0, fmt.Errorf("making private mounts: %w", err)
	}
	fmt.Println("Starting a private containerd")
	switch err := startContainerd(starting, w, fail); {
	case ctx.Err() != nil:
		return 0, context.Cause(ctx)
	case stopping.Err() != nil:
		return interrupted, nil
	case err != nil:
		return 0, err
	}

	err = agent.RunPrivate(ctx, nodeConfig(w), func(ctx context.Context, lister podview.Lister, reader *logs.Manager) {
		show := newShow(os.Stdout, reader)
		code = show.follow(ctx, lister, pods, stopping.Done(), func() error { return removeManifests(w) })
	})
	return code, err
}

func readPods(w workspace) (pods []*v1.Pod, err error) {
	entries, err := os.ReadDir(w.manifests())
	for _, entry := range entries {
		more, err := staticpod.ReadFile(filepath.Join(w.manifests(), entry.Name()), nodeName)
		if err != nil {
			return nil, err
		}
		pods = append(pods, more...)
	}
	return pods, err
}

// removeManifests has the agent stop the pods as it would any others: with their hooks, order and grace.
func removeManifests(w workspace) error {
	entries, err := os.ReadDir(w.manifests())
	for _, entry := range entries {
		err = errors.Join(err, os.Remove(filepath.Join(w.manifests(), entry.Name())))
	}
	return err
}

func nodeConfig(w workspace) *config.Config {
	cfg := config.Default(nodeName, paths.Layout{Root: w.path("node"), PodLogs: w.path("logs"), ContainerLogs: w.path("links")})
	cfg.FailSwapOn = new(false)
	cfg.StaticPodPath = w.manifests()
	cfg.ContainerRuntimeEndpoint = "unix://" + runtimeSocket
	cfg.NodeIPs = []netip.Addr{nodeIP}
	cfg.ResolverConfig = new("") // pods cannot reach the machine's name servers
	// A loaded image cannot be pulled again, however full the disk is.
	cfg.ImageGCHighThresholdPercent = new(int32(100))
	cfg.EvictionHard = map[string]string{}
	return cfg
}

// isolate gives the node its own view of what containerd, runc and the CNI plugins keep at fixed paths.
func isolate() error {
	// As a slave, the namespace hears of the machine's mounts but tells it nothing. Pods then need it shared.
	for _, propagation := range []uintptr{unix.MS_SLAVE, unix.MS_SHARED} {
		if err := mount("", "/", unix.MS_REC|propagation, ""); err != nil {
			return err
		}
	}
	if err := mount("proc", "/proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	for _, dir := range []string{runtimeDir, "/var/lib/cni"} {
		if err := mount("tmpfs", dir, 0, "mode=711"); err != nil {
			return err
		}
	}
	return errors.Join(mountCgroups(), unix.Sethostname([]byte(nodeName)))
}

func mount(kind, dir string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return err
	}
	if err := unix.Mount(kind, dir, kind, flags, options); err != nil {
		return fmt.Errorf("mounting %s: %w", dir, err)
	}
	return nil
}
