package sim

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/probe"
)

// holdings is what a pod has on the node, outside the runtime.
type holdings struct {
	folder       bool
	volumes      map[string]bool // those that are mounted
	cgroup       *podspec.Envelope
	cgroupFailed bool // the latest call to set it
	projections  map[string]projection
	bindings     map[mountKey]binding
	logs         map[logFile]bool
}

type logFile struct {
	container string
	attempt   int32
}

func (h *holdings) mounted() bool { return len(h.volumes) > 0 }

func (h *holdings) empty() bool {
	return !h.folder && !h.mounted() && h.cgroup == nil && len(h.logs) == 0
}

func (w *world) holdingsOf(uid types.UID) *holdings {
	if w.holdings[uid] == nil {
		w.holdings[uid] = &holdings{
			volumes: map[string]bool{}, logs: map[logFile]bool{}, projections: map[string]projection{}, bindings: map[mountKey]binding{},
		}
	}
	return w.holdings[uid]
}

// nodePorts models the worker's other surroundings. Unlike the runtime's, their work dies with the agent.
type nodePorts struct{ *agent }

func (n nodePorts) change(ctx context.Context, step plan.Kind, uid types.UID, apply func(*holdings) error) error {
	return n.send(ctx, call{step, uid, true}, func() error {
		if err := n.pause(ctx, n.w.delay()); err != nil {
			return err
		}
		return apply(n.w.holdingsOf(uid))
	})
}

func (n nodePorts) set(ctx context.Context, step plan.Kind, uid types.UID, apply func(*holdings)) error {
	return n.change(ctx, step, uid, func(held *holdings) error {
		apply(held)
		return nil
	})
}

// undo takes away something that running containers depend on.
func (n nodePorts) undo(ctx context.Context, step plan.Kind, uid types.UID, apply func(*holdings)) error {
	return n.set(ctx, step, uid, func(held *holdings) {
		n.w.mustHaveStopped(TeardownComesLast, uid, string(step))
		apply(held)
	})
}

func (n nodePorts) Put(key string, record plan.Record) error {
	uid := types.UID(key)
	err := n.change(context.Background(), plan.Store, uid, func(*holdings) error {
		if n.w.holds(diskFull) {
			return errors.New("no space left on device")
		}
		n.w.records[key] = record
		n.w.note("disk", "has revision %d of %s", record.Revision, key)
		return nil
	})
	if !n.Dead() {
		n.w.recorded(uid, err == nil)
	}
	return err
}

func (n nodePorts) Delete(key string) error {
	return n.set(context.Background(), "", types.UID(key), func(*holdings) { delete(n.w.records, key) })
}

func (n nodePorts) Acquire(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (usable bool, err error) {
	err = n.change(ctx, plan.AcquireVolumes, pod.UID, func(held *holdings) error {
		usable = held.volumes[volume.Name]
		return n.w.readConfigMap(volume.ConfigMap.Name)
	})
	return usable, err
}

func (n nodePorts) Staging(types.UID) map[string]plan.VolumeState { return nil }

func (n nodePorts) SetUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (time.Time, error) {
	refreshAt := n.Now().Add(48 * time.Minute)
	err := n.change(ctx, plan.MountVolumes, pod.UID, func(held *holdings) (err error) {
		if n.w.recovery.enabled && volume.Name == tokenVolume && !podspec.IsStatic(pod) {
			if refreshAt, err = n.token(pod.UID); err != nil {
				return err
			}
		}
		err = n.w.project(held, volume)
		if held.folder = true; err == nil {
			held.volumes[volume.Name] = true
		}
		return err
	})
	return refreshAt, err
}

func (n nodePorts) OnDisk(uid types.UID) (found []plan.DiskVolume, err error) {
	err = n.send(context.Background(), call{step: plan.ListVolumes, uid: uid}, func() error {
		for _, name := range slices.Sorted(maps.Keys(n.w.holdingsOf(uid).volumes)) {
			found = append(found, plan.DiskVolume{Kind: "projected", Name: name})
		}
		return nil
	})
	return found, err
}

func (n nodePorts) TearDown(ctx context.Context, uid types.UID, volume plan.DiskVolume) error {
	return n.undo(ctx, plan.UnmountVolumes, uid, func(held *holdings) { delete(held.volumes, volume.Name) })
}

// volumesPort has the one method whose name another port has too.
type volumesPort struct{ nodePorts }

func (volumesPort) Release(types.UID) {}

func (n nodePorts) RemovePodDir(uid types.UID) error {
	return n.change(context.Background(), plan.RemoveFiles, uid, func(held *holdings) error {
		if held.mounted() {
			return errors.New("a volume is still mounted")
		}
		held.folder = false
		n.w.lifeEnded(uid)
		return nil
	})
}

func (n nodePorts) SetPod(ctx context.Context, pod *v1.Pod, envelope podspec.Envelope) error {
	err := n.change(ctx, plan.SetCgroup, pod.UID, func(*holdings) error { return n.w.setCgroup(pod.UID, envelope) })
	held := n.w.holdingsOf(pod.UID)
	held.cgroupFailed = err != nil
	return err
}

func (n nodePorts) RemovePod(ctx context.Context, uid types.UID) error {
	return n.undo(ctx, plan.RemoveCgroup, uid, func(held *holdings) { held.cgroup = nil })
}

func (n nodePorts) ContainerMemory(_ *v1.Pod, id string) (int64, error) {
	return n.w.memoryOf(n.w.runtime.Container(id)), nil
}

func (n nodePorts) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, _ *runtimeapi.RunPodSandboxRequest) (crispec.Images, error) {
	id := c.Image
	err := n.change(ctx, plan.PullImage, pod.UID, func(*holdings) (err error) {
		if c.ImagePullPolicy != v1.PullAlways {
			return n.w.pull(c.Image)
		}
		id, err = n.w.pullAlways(c.Image)
		return err
	})
	return crispec.Images{Ref: id}, err
}

func (n nodePorts) PullAhead(ctx context.Context, pod *v1.Pod, c *v1.Container, _ *runtimeapi.RunPodSandboxRequest) bool {
	return n.change(ctx, plan.PullAhead, pod.UID, func(*holdings) error { return n.w.pull(c.Image) }) == nil
}

func (n nodePorts) Present(_ context.Context, pod *v1.Pod, c *v1.Container, _ *runtimeapi.RunPodSandboxRequest) bool {
	return n.w.findImage(pod.UID, c)
}

var requestFacts = crispec.NodeSettings{ClusterDNS: []string{"10.96.0.10"}}

// Sandbox makes the pod's log folder, as the real launcher does.
func (n nodePorts) Sandbox(_ context.Context, pod crispec.Pod, attempt int32) (*runtimeapi.RunPodSandboxRequest, error) {
	if n.Dead() {
		return nil, errCrashed
	}
	n.w.holdingsOf(pod.UID).folder = true
	request, _, err := crispec.Sandbox(&requestFacts, pod, crispec.SandboxFacts{Attempt: attempt})
	return request, err
}

func (n nodePorts) Container(_ context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	for _, source := range instance.Container.EnvFrom {
		if err := n.w.readConfigMap(source.ConfigMapRef.Name); err != nil {
			return nil, podspec.ProblemOf(err, crispec.ReasonContainer)
		}
	}
	if err := n.w.bind(pod.Pod, instance.Container); err != nil {
		return nil, podspec.ProblemOf(err, crispec.ReasonContainer)
	}
	return crispec.Container(&requestFacts, pod, instance, crispec.ContainerFacts{
		Volumes: make([]crispec.VolumeSource, len(instance.Container.VolumeMounts)), Hardware: n.hardware.Container(pod.UID, instance.Container.Name),
	})
}

func (n nodePorts) Mounts(_ context.Context, pod crispec.Pod, c *v1.Container) error {
	return n.w.bind(pod.Pod, c)
}

func (n nodePorts) Resources(pod *v1.Pod, c *v1.Container) *runtimeapi.LinuxContainerResources {
	return crispec.Resources(&requestFacts, pod, c, n.hardware.Container(pod.UID, c.Name))
}

func (n nodePorts) Watch(ctx context.Context, target podspec.Target, kind plan.Kind, args plan.ProbeArgs, _ func(probe.Result)) (bool, error) {
	const period = 5 * time.Second
	w, c := n.w, n.w.runtime.Container(target.ID)
	w.Steps[kind]++
	for wait := cmp.Or(args.EarlyFrom, args.First).Sub(n.Now()); ; wait = period {
		if err := n.pause(ctx, wait); err != nil {
			return false, err
		}
		if healthy := c != nil && c.Alive && w.Elapsed() >= w.sick[ailment{target.ID, kind}]; healthy != args.Passing || kind == plan.ProbeStartup {
			if !healthy && kind != plan.ProbeReadiness && c != nil && c.Alive {
				w.condemn(c.ID)
			}
			w.passed[ailment{target.ID, kind}] = w.passed[ailment{target.ID, kind}] || healthy
			w.note("probe", "%s of %s answers %v", kind, target.ID, healthy)
			return healthy, nil
		}
	}
}

func (n nodePorts) Hook(ctx context.Context, target podspec.Target, handler *v1.LifecycleHandler) error {
	if handler != target.Container.Lifecycle.PostStart {
		n.w.Steps[plan.PreStop]++
		return n.pause(ctx, time.Duration(handler.Sleep.Seconds)*time.Second)
	}
	n.w.Steps[plan.PostStart]++
	err := n.pause(ctx, time.Duration(handler.Sleep.Seconds)*time.Second)
	if err == nil && n.w.strikes(hookFails) {
		n.w.condemn(target.ID)
		return errInjected
	}
	return err
}

func (nodePorts) Pod(*v1.Pod, string, string, string, string) {}
func (nodePorts) Node(string, string, string)                 {}

type logsPort struct{ *agent }

func (l logsPort) Attempts(pod *v1.Pod) map[string]int32 {
	highest := map[string]int32{}
	for file := range l.w.holdingsOf(pod.UID).logs {
		highest[file.container] = max(highest[file.container], file.attempt)
	}
	return highest
}

func (l logsPort) Track(_ *v1.Pod, instance *plan.Instance) { l.tracked[instance.ID] = true }
func (l logsPort) Untrack(id string)                        { delete(l.tracked, id) }

func (l logsPort) RemoveInstance(pod *v1.Pod, instance *plan.Instance) error {
	return nodePorts(l).set(context.Background(), "", pod.UID, func(held *holdings) { delete(held.logs, logFile{instance.Name, instance.Attempt}) })
}

func (l logsPort) RemovePod(_, _ string, uid types.UID) error {
	return nodePorts(l).set(context.Background(), "", uid, func(held *holdings) { clear(held.logs) })
}

func (logsPort) TerminationMessage(*runtimeapi.ContainerStatus, int) string { return "" }

type objectsPort struct{ *agent }

func (o objectsPort) Hold(pod *v1.Pod, changed func(podspec.Dependency)) { o.held[pod.UID] = changed }
func (o objectsPort) Release(uid types.UID)                              { delete(o.held, uid) }
func (objectsPort) KnownSecret(_, _ string) (*v1.Secret, bool)           { return nil, true }

// ledgerPort passes calls on to the real ledger.
type ledgerPort struct{ *agent }

func (l ledgerPort) Grant(uid types.UID) plan.Grant {
	l.w.bug("step", uid)
	return l.ledger.Grant(uid)
}

func (l ledgerPort) SandboxTurn(uid types.UID, needed bool) bool {
	return l.ledger.SandboxTurn(uid, needed)
}

func (l ledgerPort) End(uid types.UID) { l.ledger.End(uid) }

func (l ledgerPort) Release(uid types.UID) {
	l.w.mustHaveStopped(TeardownComesLast, uid, "the release of its room")
	delete(l.booked, uid)
	if story := l.w.byUID[uid]; story != nil {
		story.released = l.w.moment()
	}
	l.ledger.Release(uid)
}

func (n nodePorts) SandboxResources(pod *v1.Pod, envelope podspec.Envelope) *runtimeapi.UpdatePodSandboxResourcesRequest {
	return crispec.SandboxResources(&requestFacts, pod, envelope)
}

func (nodePorts) Annotated(*v1.Pod, map[string]string, string, string, string) {}
