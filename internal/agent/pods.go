package agent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
	"cleat/internal/base/store"
	"cleat/internal/host/userns"
	"cleat/internal/pod/fleet"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/image"
	"cleat/internal/runtime/launch"
	"cleat/internal/runtime/logs"
	"cleat/internal/runtime/probe"
)

func (a *agent) openLogs() (err error) {
	if a.logs, err = logs.New(logOptions(a.cfg), a.runtime); err == nil {
		a.recorder.ReadTail = a.logs.End
		a.background(a.logs.Run)
		a.background(a.logs.KeepLinks)
	}
	return err
}

func (a *agent) openImages() (err error) {
	a.images, err = image.New(ImageOptions(a.cfg), a.imageAPI, a.api.objects, a.api.events, a.node.ImagesChanged)
	return err
}

func (a *agent) workerEnv(records worker.Records) *worker.Env {
	env := &worker.Env{
		Context: a.ctx, Scheduler: a.scheduler, Node: func() plan.NodeState { return *a.facts.planning.Load() },
		Runtime: a.runtime,
		Events:  a.api.events, Ledger: a.ledger, Records: records, Objects: a.api.objects,
		Volumes: a.volumes, Hardware: a.hardware, Cgroups: a.cgroups, Images: a.images,
		Prober: a.prober(), Logs: a.logs, API: a.api.pods, Gauge: a.vitals,
		Launcher: launch.New(launch.Options{
			Settings: LaunchSettings(a.cfg), Files: launch.NodeFiles{}, Objects: a.api.objects, Volumes: a.volumes, Recorder: a.api.events,
			Capacity: a.machine.Capacity, SwapBytes: a.machine.SwapBytes,
			Allocatable:   func() v1.ResourceList { return a.node.Current().Status.Allocatable },
			HostIPs:       a.node.HostIPs,
			CgroupParent:  a.cgroups.Parent,
			RuntimeStatus: a.facts.runtimeStatus.Load,
			Hardware:      a.hardware.Container,
		}),
	}
	if recorderOptions(a.cfg).Size > 0 {
		env.Recorder = a.recorder
	}
	env.Launcher = notingUserIDs{env.Launcher, a.cfg.Layout}
	env.Launcher = joiningGroups{env.Launcher, a.volumes}
	return env
}

func (a *agent) prober() *probe.Prober {
	prober := probe.New(a.runtime, a.api.events)
	prober.ExcusesTimeouts = !a.cfg.Gate("ExecProbeTimeout")
	return prober
}

// notingUserIDs leaves a pod's user ID range in its folder, where an upstream kubelet that takes over looks for it.
type notingUserIDs struct {
	worker.Launcher
	paths paths.Layout
}

func (n notingUserIDs) Sandbox(ctx context.Context, pod crispec.Pod, attempt int32) (*runtimeapi.RunPodSandboxRequest, error) {
	if pod.UserIDs != nil {
		if err := userns.Write(n.paths, pod.UID, *pod.UserIDs); err != nil {
			return nil, err
		}
	}
	return n.Launcher.Sandbox(ctx, pod, attempt)
}

// startFleet tells the fleet all that is on the node, so that no source's answer can find it ignorant.
func (a *agent) startFleet() error {
	table, records, problems := store.Open[plan.Record](filepath.Join(a.cfg.Layout.State(), "pods"), plan.RecordVersion)
	for _, problem := range problems {
		slog.Warn("Cannot use a pod's record; the runtime and the API server stand in for it", "error", problem)
	}
	a.background(table.Keep)
	sizes := a.keepSizes()
	a.fleet = fleet.New(a.workerEnv(sharingSizes{table, sizes}), a.pods, a.ledger, fleet.Past{
		Records: records, Spared: a.static.Spared, Admitted: sizes.Admitted,
		UserIDs: func(uid types.UID) *podspec.IDRange { return userns.Read(a.cfg.Layout, uid) },
	})
	traces, err := a.traces()
	if err != nil {
		slog.Warn("Cannot see all that earlier pods have left; the rest stays until the next start", "error", err)
	}
	a.fleet.Found(traces)

	answered := make(chan struct{})
	answer := sync.OnceFunc(func() { close(answered) })
	watcher := cri.Watcher{Client: a.runtime, Hinted: a.fleet.Hinted, Listed: a.fleet.Listed, Health: func(health cri.Health) {
		a.learnRuntime(health)
		if health.Err == nil { // a listing has gone before
			answer()
		}
	}}
	a.background(watcher.Run)
	select {
	case <-answered:
		return nil
	case <-a.ctx.Done():
		return a.ctx.Err()
	}
}

// traces finds the pods that have a folder, logs, a cgroup or hardware.
func (a *agent) traces() (traces []fleet.Trace, err error) {
	makeErr := store.MakeDir(a.cfg.Layout.Pods(), 0o750)
	folders, foldersErr := os.ReadDir(a.cfg.Layout.Pods())
	for _, folder := range folders {
		if folder.IsDir() {
			traces = append(traces, fleet.Trace{UID: types.UID(folder.Name())})
		}
	}
	logged, logsErr := a.logs.Pods()
	for _, folder := range logged {
		traces = append(traces, fleet.Trace{UID: folder.UID, Namespace: folder.Namespace, Name: folder.Name})
	}
	grouped, cgroupsErr := a.cgroups.Pods()
	for _, uid := range append(grouped, a.hardware.Holders()...) {
		traces = append(traces, fleet.Trace{UID: uid})
	}
	if err := a.logs.RemoveDanglingLinks(); err != nil {
		slog.Warn("Cannot remove dangling log links", "error", err)
	}
	return traces, errors.Join(makeErr, foldersErr, logsErr, cgroupsErr)
}
