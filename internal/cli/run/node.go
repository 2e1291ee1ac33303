package run

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"cleat/internal/agent"
	"cleat/internal/base/paths"
	"cleat/internal/cli/run/running"
	"cleat/internal/config"
)

// runNode runs containerd, the agent and the pods, and returns the pods' exit code.
func runNode(interrupt context.Context, w workspace) (code int, err error) {
	if os.Getppid() != 1 {
		return 0, errors.New(nodeStage + " is not for direct use")
	}
	machine := inheritNetwork()
	o, err := decodeOrder(os.Stdin)
	if err != nil {
		return 0, err
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})))
	ctx, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	// The pods are to stop when this ends.
	stop, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	context.AfterFunc(interrupt, func() { cancel(errInterrupted) })
	if o.Timeout > 0 {
		var release context.CancelFunc
		stop, release = context.WithTimeoutCause(stop, o.Timeout, errTimedOut)
		defer release()
	}

	out := newPrinter(os.Stdout)
	s := &session{out: out, manifests: newManifests(o.Sources, w), ports: newPublisher(out, machine)}
	if s.set, err = s.manifests.first(o.Publish); err != nil {
		return 0, err
	}
	if err := s.ports.open(o.Publish); err != nil {
		return 0, err
	}
	if err := isolate(); err != nil {
		return 0, fmt.Errorf("making private mounts: %w", err)
	}
	if o.Outbound {
		err = openOutbound(stop, w, machine, fail)
	}
	if err == nil {
		out.say("Starting a private containerd")
		s.images, err = startContainerd(stop, w, o.Outbound, out, fail)
	}
	if err == nil {
		err = s.images.load(stop, o.Archives)
	}
	if err == nil {
		s.images.provide(stop, s.set.Pods)
	}
	switch why := context.Cause(stop); {
	case errors.Is(why, errInterrupted):
		return interrupted, nil
	case errors.Is(why, errTimedOut):
		out.say("The time is up, and no pod has begun.")
		return timedOut, nil
	case why != nil:
		return 0, why
	case err != nil:
		return 0, err
	}

	err = agent.RunPrivate(ctx, nodeConfig(w, o.Outbound), func(ctx context.Context, node *agent.Private) (err error) {
		code, err = s.run(ctx, stop, node)
		return err
	})
	return code, err
}

func nodeConfig(w workspace, outbound bool) *config.Config {
	cfg := config.Default(nodeName, paths.Layout{Root: running.Root(string(w)), PodLogs: w.path("logs"), ContainerLogs: w.path("links")})
	cfg.FailSwapOn = new(false)
	cfg.ContainerRuntimeEndpoint = "unix://" + runtimeSocket
	cfg.NodeIPs = []netip.Addr{nodeIP}
	cfg.ClusterDNS, cfg.ClusterDomain = []string{clusterDNS.String()}, "cluster.local"
	cfg.ResolverConfig = new("") // pods cannot reach the machine's name servers
	if outbound {
		cfg.ResolverConfig = new(w.path(resolverFile))
	}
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
