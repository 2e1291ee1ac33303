package agent

import (
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/host/cgroup"
	"cleat/internal/runtime/cri"
)

func (a *agent) connectRuntime() error {
	dial := func(endpoint string) (*grpc.ClientConn, error) {
		conn, err := cri.Dial(endpoint, a.cfg.RuntimeRequestTimeout.Duration)
		if err != nil {
			return nil, fmt.Errorf("container runtime endpoint %q: %w", endpoint, err)
		}
		a.atExit(func() { _ = conn.Close() })
		return conn, nil
	}
	conn, err := dial(a.cfg.ContainerRuntimeEndpoint)
	if err != nil {
		return err
	}
	a.runtime = runtimeapi.NewRuntimeServiceClient(conn)
	if endpoint := a.cfg.ImageServiceEndpoint; endpoint != "" && endpoint != a.cfg.ContainerRuntimeEndpoint {
		if conn, err = dial(endpoint); err != nil {
			return err
		}
	}
	a.imageAPI = runtimeapi.NewImageServiceClient(conn)
	return nil
}

func (a *agent) prepareCgroups() (err error) {
	if a.cgroupDriver, err = a.awaitCgroupDriver(); err != nil {
		return err
	}
	if a.cgroups, err = cgroup.New(a.ctx, CgroupOptions(a.cfg), a.machine, a.cgroupDriver); err != nil {
		return err
	}
	a.atExit(a.cgroups.Close)
	return nil
}

// awaitCgroupDriver waits for the runtime. The node turns NotReady if that takes long.
func (a *agent) awaitCgroupDriver() (string, error) {
	for attempt := 1; ; attempt++ {
		asked := time.Now()
		driver, err := cri.CgroupDriver(a.ctx, a.runtime, a.cfg.CgroupDriver)
		if err == nil {
			return driver, nil
		}
		if attempt == 1 {
			slog.Warn("Waiting for the container runtime", "endpoint", a.cfg.ContainerRuntimeEndpoint, "error", cri.Describe(err))
		}
		a.node.SetRuntime(cri.Health{Err: err, Since: asked})
		if !sched.Sleep(a.ctx, sched.Jitter(retry.Delay(attempt, 50*time.Millisecond, time.Second))) {
			return "", a.ctx.Err()
		}
	}
}
