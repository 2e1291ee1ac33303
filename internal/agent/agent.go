// Package agent builds the parts of the node agent and joins them. It is the only package that knows them all.
package agent

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/base/version"
	"cleat/internal/config"
	"cleat/internal/evict"
	"cleat/internal/hardware"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/kube"
	"cleat/internal/kube/certs"
	"cleat/internal/node"
	"cleat/internal/pod/fleet"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/recorder"
	"cleat/internal/runtime/image"
	"cleat/internal/runtime/logs"
	"cleat/internal/server"
	"cleat/internal/staticpod"
	"cleat/internal/stats"
	"cleat/internal/volume"
	"cleat/internal/volume/csi"
)

// agent holds the parts, in the order in which they are built.
type agent struct {
	cfg *config.Config
	// ctx ends when the agent is told to stop, or fail is called.
	ctx       context.Context
	fail      context.CancelCauseFunc
	running   sync.WaitGroup
	closers   []func()
	lockCheck singleflight.Group
	routes    map[string]http.Handler // for the kubelet API

	machine      *machine.Info
	recorder     *recorder.Recorder
	api          api
	identity     *certs.Client // nil outside a cluster, like client
	client       *kube.Client
	offline      *recovery // nil without offline recovery
	recallAt     atomic.Pointer[time.Time]
	runtime      runtimeapi.RuntimeServiceClient
	imageAPI     runtimeapi.ImageServiceClient
	pods         *fleet.Index
	ledger       *ledger.Ledger
	facts        facts
	node         *node.Manager
	reporter     *node.Reporter // nil outside a cluster
	hardware     *hardware.Manager
	cgroups      *cgroup.Manager
	cgroupDriver string // the runtime's, which wins over the setting
	drivers      *csi.Drivers
	volumes      *volume.Manager
	logs         *logs.Manager
	images       *image.Manager
	static       *staticpod.Static
	scheduler    *sched.Real
	fleet        *fleet.Fleet
	meter        *stats.Meter
	vitals       *stats.Vitals
	evictor      *evict.Evictor
	serving      *certs.Serving // nil unless the kubelet API has a secure port
	server       atomic.Pointer[server.Server]
}

func newAgent(ctx context.Context, cfg *config.Config) *agent {
	a := &agent{cfg: cfg, pods: fleet.NewIndex(), routes: map[string]http.Handler{}}
	a.ctx, a.fail = context.WithCancelCause(ctx)
	a.scheduler = sched.NewReal(a.ctx)
	return a
}

// stopPatience is how long a stopping agent waits for calls that must not be cut off, such as a container's start.
const stopPatience = 5 * time.Second

func (a *agent) run(stages []stage) error {
	slog.Info("Starting cleat", "version", version.Kubernetes, "node", a.cfg.NodeName)
	for _, start := range stages {
		if err := start(); err != nil {
			a.fail(err)
			break
		}
	}
	<-a.ctx.Done()

	stopped := make(chan struct{})
	go func() {
		a.running.Wait()
		a.scheduler.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(stopPatience):
		slog.Warn("Stopping with calls still under way")
	}
	for _, closer := range slices.Backward(a.closers) {
		closer()
	}
	return a.failure()
}

// failure is why the agent stops, unless it was told to.
func (a *agent) failure() error {
	if err := context.Cause(a.ctx); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

// background runs a part until the agent stops.
func (a *agent) background(run func(context.Context)) { a.running.Go(func() { run(a.ctx) }) }

// essential is background for a part whose failure stops the agent.
func (a *agent) essential(run func(context.Context) error) {
	a.background(func(ctx context.Context) {
		if err := run(ctx); err != nil {
			a.fail(err)
		}
	})
}

// atExit runs after every part has stopped.
func (a *agent) atExit(closer func()) { a.closers = append(a.closers, closer) }
