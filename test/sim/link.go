package sim

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// callTimeout is how long the agent waits for a call that hangs.
const callTimeout = 2 * time.Minute

var (
	errInjected = errors.New("injected failure")
	errTimeout  = grpcstatus.Error(codes.DeadlineExceeded, "deadline exceeded")
	errCrashed  = errors.New("the agent has crashed")
)

// call describes one call out of the agent.
type call struct {
	step plan.Kind // empty if it is no step's own
	uid  types.UID
	// changes means that it has a side effect.
	changes bool
}

// send puts a call through the faults.
func (a *agent) send(ctx context.Context, c call, serve func() error) error {
	w := a.w
	w.bug("task", c.uid)
	if c.step != "" && !a.Dead() {
		w.Steps[c.step]++
	}
	if err := a.pause(ctx, w.Between(0, 5*time.Millisecond)); err != nil {
		return err
	}
	switch {
	case c.uid != "" && c.uid == w.stuck, w.strikes(callHangs):
		return errors.Join(errTimeout, a.pause(ctx, callTimeout))
	case w.strikes(callFails):
		return errInjected
	}
	err := serve()
	if c.changes && !a.Dead() {
		if w.strikes(actAfterEffect) {
			w.After(w.Between(0, 10*time.Millisecond), w.act)
		}
		if w.strikes(crashAfterEffect) {
			w.crash(w.Between(0, 5*time.Second))
		}
		if err == nil && w.strikes(replyLost) {
			return errors.Join(errTimeout, a.pause(ctx, w.Between(0, 5*time.Second)))
		}
	}
	if a.pause(context.Background(), w.Between(0, 5*time.Millisecond)) != nil {
		return errCrashed
	}
	return err
}

// pause is time spent inside the agent's own process.
func (a *agent) pause(ctx context.Context, d time.Duration) error {
	if !a.Dead() {
		if err := a.w.Sleep(ctx, d); err != nil || !a.Dead() {
			return err
		}
	}
	return errCrashed
}

// runtimeLink is the agent's connection to the runtime.
type runtimeLink struct {
	runtimeapi.RuntimeServiceClient
	*agent
}

// request is a call's context as the runtime sees it. When the agent dies, the runtime may or may not notice.
type request struct {
	context.Context
	agent   *agent
	noticed bool
}

func (r request) Err() error {
	if !r.agent.Dead() {
		return r.Context.Err()
	}
	if r.noticed {
		return context.Canceled
	}
	return nil
}

func invoke[In, Out any](ctx context.Context, l *runtimeLink, step plan.Kind, uid types.UID, in In,
	method func(context.Context, In, ...grpc.CallOption) (*Out, error),
) (*Out, error) {
	w := l.w
	var out *Out
	err := l.send(ctx, call{step, uid, step != ""}, func() (err error) {
		switch {
		case w.runtime.Down:
			return containerd.ErrDown
		case step == "":
		case w.strikes(callAbandoned):
			w.Go(func() {
				if !w.runtime.Down {
					w.nextDelay = w.Between(time.Second, 20*time.Second)
					_, _ = method(context.Background(), in)
					w.nextDelay = 0
				}
			})
			return errors.Join(errTimeout, w.Sleep(context.Background(), time.Millisecond))
		default:
			w.effects++
			ctx = request{ctx, l.agent, w.Chance(0.5)}
		}
		out, err = method(ctx, in)
		return err
	})
	if err != nil {
		return nil, err
	}
	return out, nil
}

// step is invoke for a call that is a whole step.
func step[In, Out any](ctx context.Context, l *runtimeLink, e errand, request string, in In,
	method func(context.Context, In, ...grpc.CallOption) (*Out, error),
) (*Out, error) {
	l.begin(e, request)
	out, err := invoke(ctx, l, e.kind, e.uid, in, method)
	l.end(ctx, e, err)
	return out, err
}

// owner is the pod of an instance or a sandbox.
func (l *runtimeLink) owner(id string) types.UID {
	if c := l.w.runtime.Container(id); c != nil {
		return uidOf(c.Sandbox)
	}
	if s := l.w.runtime.Sandbox(id); s != nil {
		return uidOf(s)
	}
	return ""
}

func (l *runtimeLink) RunPodSandbox(ctx context.Context, in *runtimeapi.RunPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.RunPodSandboxResponse, error) {
	l.checkAdmitted(types.UID(in.Config.Metadata.Uid))
	return step(ctx, l, errand{kind: plan.RunSandbox, uid: types.UID(in.Config.Metadata.Uid)}, "", in, l.w.runtime.RunPodSandbox)
}

func (l *runtimeLink) StopPodSandbox(ctx context.Context, in *runtimeapi.StopPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.StopPodSandboxResponse, error) {
	return step(ctx, l, errand{plan.StopSandbox, l.owner(in.PodSandboxId), in.PodSandboxId}, "", in, l.w.runtime.StopPodSandbox)
}

func (l *runtimeLink) RemovePodSandbox(ctx context.Context, in *runtimeapi.RemovePodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.RemovePodSandboxResponse, error) {
	return step(ctx, l, errand{plan.RemoveSandbox, l.owner(in.PodSandboxId), in.PodSandboxId}, "", in, l.w.runtime.RemovePodSandbox)
}

func (l *runtimeLink) PodSandboxStatus(ctx context.Context, in *runtimeapi.PodSandboxStatusRequest, _ ...grpc.CallOption) (*runtimeapi.PodSandboxStatusResponse, error) {
	return invoke(ctx, l, "", l.owner(in.PodSandboxId), in, l.w.runtime.PodSandboxStatus)
}

func (l *runtimeLink) ListPodSandbox(ctx context.Context, in *runtimeapi.ListPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	return invoke(ctx, l, "", types.UID(in.Filter.LabelSelector[kubelettypes.KubernetesPodUIDLabel]), in, l.w.runtime.ListPodSandbox)
}

func (l *runtimeLink) CreateContainer(ctx context.Context, in *runtimeapi.CreateContainerRequest, _ ...grpc.CallOption) (*runtimeapi.CreateContainerResponse, error) {
	out, err := invoke(ctx, l, plan.CreateContainer, l.owner(in.PodSandboxId), in, l.w.runtime.CreateContainer)
	if story := l.w.storyOf(in.SandboxConfig.Annotations); err != nil {
		story.createFailed = true
	}
	l.end(ctx, errand{plan.CreateContainer, types.UID(in.SandboxConfig.Metadata.Uid), in.Config.Metadata.Name}, err)
	return out, err
}

func (l *runtimeLink) StartContainer(ctx context.Context, in *runtimeapi.StartContainerRequest, _ ...grpc.CallOption) (*runtimeapi.StartContainerResponse, error) {
	c, fate := l.w.instances[in.ContainerId], l.w.fateOf(in.ContainerId)
	if fate.starter == nil || !fate.startGivenUp() {
		fate.starter, fate.startCalled = l.agent, l.w.Elapsed()
	}
	e := errand{plan.StartContainer, uidOf(c.Sandbox), c.Name()}
	begun := l.attempts[e]
	out, err := invoke(ctx, l, plan.StartContainer, l.owner(in.ContainerId), in, l.w.runtime.StartContainer)
	fate.startTimedOut = fate.startTimedOut || errors.Is(err, errTimeout)
	l.endOf(ctx, e, begun, err)
	return out, err
}

func (l *runtimeLink) StopContainer(ctx context.Context, in *runtimeapi.StopContainerRequest, _ ...grpc.CallOption) (*runtimeapi.StopContainerResponse, error) {
	e := errand{plan.StopContainer, l.owner(in.ContainerId), in.ContainerId}
	l.supersede(e, l.hurried[e.uid])
	return step(ctx, l, e, "", in, l.w.runtime.StopContainer)
}

func (l *runtimeLink) RemoveContainer(ctx context.Context, in *runtimeapi.RemoveContainerRequest, _ ...grpc.CallOption) (*runtimeapi.RemoveContainerResponse, error) {
	return step(ctx, l, errand{plan.RemoveContainer, l.owner(in.ContainerId), in.ContainerId}, "", in, l.w.runtime.RemoveContainer)
}

func (l *runtimeLink) UpdateContainerResources(ctx context.Context, in *runtimeapi.UpdateContainerResourcesRequest, _ ...grpc.CallOption) (*runtimeapi.UpdateContainerResourcesResponse, error) {
	if cpus := in.Linux.CpusetCpus; cpus != "" {
		return step(ctx, l, errand{plan.SetCPUs, l.owner(in.ContainerId), in.ContainerId}, cpus, in, l.w.runtime.UpdateContainerResources)
	}
	e := errand{plan.ResizeContainer, l.owner(in.ContainerId), in.ContainerId}
	l.supersede(e, l.w.storyOfInstance(l.w.instances[in.ContainerId]).lastResized())
	return step(ctx, l, e, fmt.Sprint(in.Linux.CpuShares, in.Linux.MemoryLimitInBytes), in, l.w.runtime.UpdateContainerResources)
}

func (l *runtimeLink) UpdatePodSandboxResources(ctx context.Context, in *runtimeapi.UpdatePodSandboxResourcesRequest, _ ...grpc.CallOption) (*runtimeapi.UpdatePodSandboxResourcesResponse, error) {
	uid := l.owner(in.PodSandboxId)
	out, err := invoke(ctx, l, "", uid, in, l.w.runtime.UpdatePodSandboxResources)
	if held := l.w.holdingsOf(uid); err != nil {
		held.cgroupFailed = true // the cgroup waits for the runtime's consent
	}
	return out, err
}

func (l *runtimeLink) ContainerStatus(ctx context.Context, in *runtimeapi.ContainerStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	return invoke(ctx, l, "", l.owner(in.ContainerId), in, l.w.runtime.ContainerStatus)
}

func (l *runtimeLink) ListContainers(ctx context.Context, in *runtimeapi.ListContainersRequest, _ ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	return invoke(ctx, l, "", types.UID(in.Filter.LabelSelector[kubelettypes.KubernetesPodUIDLabel]), in, l.w.runtime.ListContainers)
}

// apiLink is the agent's connection to the API server.
type apiLink struct{ *agent }

func (l apiLink) request(ctx context.Context, changes bool, serve func() (*v1.Pod, error)) (*v1.Pod, error) {
	var pod *v1.Pod
	err := l.send(ctx, call{changes: changes}, func() (err error) {
		if l.w.effects++; l.w.holds(apiOutage) {
			return errTimeout
		}
		if pod, err = serve(); err != nil {
			l.w.note("api", "refuses: %v", err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return pod, nil
}

func (l apiLink) PatchStatus(ctx context.Context, _, name string, patch []byte) (*v1.Pod, error) {
	return l.patch(ctx, name, patch, l.w.api.PatchStatus)
}

func (l apiLink) PatchPhase(ctx context.Context, _, name string, patch []byte) (*v1.Pod, error) {
	return l.patch(ctx, name, patch, l.w.api.PatchPhase)
}

func (l apiLink) patch(ctx context.Context, name string, patch []byte, apply func(string, []byte) (*v1.Pod, error)) (*v1.Pod, error) {
	w := l.w
	return l.request(ctx, true, func() (*v1.Pod, error) {
		if w.holds(busyWriter) || w.strikes(writeConflict) {
			w.api.Update(name, w.scribble)
		}
		before := w.api.Pod(name)
		after, err := apply(name, patch)
		w.patched(before, patch, after, err)
		return after, err
	})
}

func (l apiLink) Get(ctx context.Context, _, name string) (*v1.Pod, error) {
	return l.request(ctx, false, func() (*v1.Pod, error) {
		if pod := l.w.api.Pod(name); pod != nil {
			return pod, nil
		}
		// The node authorizer answers before anyone looks for the pod.
		return nil, apierrors.NewForbidden(v1.Resource("pods"), name, errors.New("no relationship between the node and this object"))
	})
}

func (l apiLink) Create(ctx context.Context, mirror *v1.Pod) (*v1.Pod, error) {
	return l.request(ctx, true, func() (*v1.Pod, error) {
		l.w.note("api", "is asked for a mirror of %s", mirror.Annotations[podspec.HashAnnotation])
		return l.w.api.Create(mirror)
	})
}

func (l apiLink) Delete(ctx context.Context, _, name string, uid types.UID) error {
	_, err := l.request(ctx, true, func() (*v1.Pod, error) {
		l.w.deleting(l.w.api.Pod(name), uid)
		return nil, l.w.api.Delete(name, uid, 0)
	})
	return err
}
