package containerd_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/test/cluster"
	"cleat/test/sim/containerd"
	"cleat/test/sim/loop"
)

// subject is the model or the real runtime.
type subject struct {
	*testing.T
	runtimeapi.RuntimeServiceClient
	sleep       func(time.Duration)
	killSandbox func(id string)

	mu     sync.Mutex
	events map[string][]string // by ID
}

func (s *subject) record(event *runtimeapi.ContainerEventResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := strings.TrimSuffix(strings.TrimPrefix(event.ContainerEventType.String(), "CONTAINER_"), "_EVENT")
	s.events[event.ContainerId] = append(s.events[event.ContainerId], name)
}

func TestContractHoldsForTheModel(t *testing.T) {
	l, s, done := loop.New(1), &subject{T: t, events: map[string][]string{}}, false
	defer l.Close()
	ignore := func(*containerd.Container) {}
	model := containerd.New(l, containerd.Hooks{
		Delay: func() time.Duration { return time.Millisecond }, Mishap: func(containerd.Mishap) bool { return false }, Event: s.record,
		SandboxListed: func(*containerd.Sandbox) {}, SandboxStopping: func(*containerd.Sandbox) {},
		Created: ignore, Resized: ignore, Started: ignore, Stopping: ignore, Exited: ignore,
	})
	s.RuntimeServiceClient = model
	s.sleep = func(d time.Duration) { _ = l.Sleep(context.Background(), d) }
	s.killSandbox = func(id string) { model.KillSandbox(model.Sandbox(id)) }
	l.Go(func() {
		s.contract()
		done = true
	})
	if l.Run(time.Hour, func() bool { return done }); !done {
		t.Error("the model hangs")
	}
}

func TestContractHoldsForContainerd(t *testing.T) {
	node := cluster.StartNode(t, cluster.Options{NoAgent: true})
	s := &subject{
		T: t, RuntimeServiceClient: node.Runtime, events: map[string][]string{},
		sleep: time.Sleep, killSandbox: func(id string) { node.KillTask(t, id) },
	}
	_, err := node.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: cluster.Busybox}})
	cluster.Must(t, err)
	stream, err := node.Runtime.GetContainerEvents(t.Context(), &runtimeapi.GetEventsRequest{})
	cluster.Must(t, err)
	go func() {
		for event, err := stream.Recv(); err == nil; event, err = stream.Recv() {
			s.record(event)
		}
	}()
	s.contract()
}

// contract is what the agent, and so the simulator, relies on.
func (s *subject) contract() {
	ctx, forever := s.Context(), containerd.Program{Seconds: containerd.Forever}
	sandbox := s.runSandbox(0)
	s.wantSandbox("a new sandbox", sandbox, true, true)
	_, err := s.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: sandboxConfig(0)})
	s.wantReserved(err, sandbox)

	quick := s.create(sandbox, "quick", containerd.Program{ExitCode: 3}.Command())
	s.wantState("a new container", quick, "CREATED", 0, "")
	_, err = s.CreateContainer(ctx, createRequest(sandbox, "quick", nil))
	s.wantReserved(err, quick)
	cluster.Must(s, s.start(quick))
	s.wantState("a container that exits", quick, "EXITED", 3, "Error")
	s.wantError("starting an instance again", s.start(quick))
	s.remove(quick)
	s.wantEvents(quick, "CREATED", "DELETED", "STARTED", "STOPPED")
	s.wantGone(quick)
	s.create(sandbox, "quick", forever.Command()) // its name is free again

	broken := s.create(sandbox, "broken", []string{"no-such-program"})
	s.wantError("starting a missing program", s.start(broken))
	s.wantState("a failed start", broken, "EXITED", 128, "StartError")
	s.remove(broken)
	s.wantEvents(broken, "CREATED", "DELETED")

	s.stopping(sandbox)

	survivor := s.run(sandbox, "survivor", forever)
	unstarted := s.create(sandbox, "unstarted", forever.Command())
	s.killSandbox(sandbox)
	s.wantSandbox("a sandbox that died", sandbox, false, true)
	s.wantState("a container of a dead sandbox", survivor, "RUNNING", 0, "")
	_, err = s.CreateContainer(ctx, createRequest(sandbox, "late", forever.Command()))
	s.wantError("creating in a dead sandbox", err)
	s.wantError("starting in a dead sandbox", s.start(unstarted))
	s.wantState("a start in a dead sandbox", unstarted, "EXITED", 128, "StartError")
	_, err = s.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox})
	cluster.Must(s, err)
	s.wantSandbox("a stopped sandbox", sandbox, false, false)
	s.wantState("a container of a stopped sandbox", survivor, "EXITED", 137, "Error")

	next := s.runSandbox(1)
	running := s.run(next, "running", forever)
	for _, id := range []string{sandbox, next, next} {
		_, err = s.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id})
		cluster.Must(s, err)
	}
	s.wantGone(survivor)
	s.wantGone(running)
	s.wantEvents(next, "CREATED", "DELETED", "STARTED", "STOPPED")
	if _, err := s.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: next}); status.Code(err) != codes.NotFound {
		s.Errorf("the status of a removed sandbox: %v", err)
	}
}

func (s *subject) stopping(sandbox string) {
	ctx := s.Context()
	obedient := s.run(sandbox, "obedient", containerd.Program{Seconds: containerd.Forever})
	deaf := s.run(sandbox, "deaf", containerd.Program{Seconds: containerd.Forever, Deaf: true})
	removed := s.run(sandbox, "removed", containerd.Program{Seconds: containerd.Forever})

	_, err := s.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{
		ContainerId: deaf, Linux: &runtimeapi.LinuxContainerResources{CpuShares: 300},
	})
	cluster.Must(s, err)
	if shares := s.status(deaf).GetResources().GetLinux().GetCpuShares(); shares != 300 {
		s.Errorf("a resized container has %d shares", shares)
	}
	cluster.Must(s, s.stop(ctx, deaf, 1))
	s.wantState("a container that ignores the signal", deaf, "EXITED", 137, "Error")
	cluster.Must(s, s.stop(ctx, obedient, 60))
	s.wantState("a container that obeys the signal", obedient, "EXITED", 0, "Completed")
	s.remove(removed) // while it runs
	s.wantGone(removed)
	s.remove(removed)
	cluster.Must(s, s.stop(ctx, removed, 1))
}

func sandboxConfig(attempt uint32) *runtimeapi.PodSandboxConfig {
	return &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "pod", Namespace: "default", Uid: "uid", Attempt: attempt},
		Hostname: "pod",
		Linux:    &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: ownProcesses()}},
	}
}

func ownProcesses() *runtimeapi.NamespaceOption {
	return &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
}

func createRequest(sandbox, name string, command []string) *runtimeapi.CreateContainerRequest {
	return &runtimeapi.CreateContainerRequest{PodSandboxId: sandbox, SandboxConfig: sandboxConfig(0), Config: &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: name}, Image: &runtimeapi.ImageSpec{Image: cluster.Busybox}, Command: command,
		Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: ownProcesses()}},
	}}
}

func (s *subject) runSandbox(attempt uint32) string {
	s.Helper()
	reply, err := s.RunPodSandbox(s.Context(), &runtimeapi.RunPodSandboxRequest{Config: sandboxConfig(attempt)})
	cluster.Must(s, err)
	return reply.PodSandboxId
}

func (s *subject) create(sandbox, name string, command []string) string {
	s.Helper()
	reply, err := s.CreateContainer(s.Context(), createRequest(sandbox, name, command))
	cluster.Must(s, err)
	return reply.ContainerId
}

func (s *subject) start(id string) error {
	_, err := s.StartContainer(s.Context(), &runtimeapi.StartContainerRequest{ContainerId: id})
	return err
}

func (s *subject) run(sandbox, name string, program containerd.Program) string {
	s.Helper()
	id := s.create(sandbox, name, program.Command())
	cluster.Must(s, s.start(id))
	return id
}

func (s *subject) stop(ctx context.Context, id string, seconds int64) error {
	_, err := s.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: seconds})
	return err
}

func (s *subject) remove(id string) {
	s.Helper()
	_, err := s.RemoveContainer(s.Context(), &runtimeapi.RemoveContainerRequest{ContainerId: id})
	cluster.Must(s, err)
}

func (s *subject) status(id string) *runtimeapi.ContainerStatus {
	s.Helper()
	reply, err := s.ContainerStatus(s.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: id})
	cluster.Must(s, err)
	return reply.Status
}

func (s *subject) soon(holds func() bool) bool {
	const period = 50 * time.Millisecond
	for waited := time.Duration(0); waited < cluster.Patience && !holds(); waited += period {
		s.sleep(period)
	}
	return holds()
}

func (s *subject) wantState(what, id, state string, exitCode int32, reason string) {
	s.Helper()
	s.soon(func() bool { return s.status(id).State.String() == "CONTAINER_"+state })
	got := s.status(id)
	neverRan := state == "CREATED" || reason == "StartError"
	if got.State.String() != "CONTAINER_"+state || got.ExitCode != exitCode || got.Reason != reason || (got.StartedAt == 0) != neverRan {
		s.Errorf("%s is %s, with code %d, reason %q and start time %d", what, got.State, got.ExitCode, got.Reason, got.StartedAt)
	}
}

func (s *subject) wantSandbox(what, id string, ready, hasAddress bool) {
	s.Helper()
	var got *runtimeapi.PodSandboxStatus
	if !s.soon(func() bool {
		reply, err := s.PodSandboxStatus(s.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id})
		cluster.Must(s, err)
		got = reply.Status
		return (got.State == runtimeapi.PodSandboxState_SANDBOX_READY) == ready
	}) || (got.GetNetwork().GetIp() != "") != hasAddress {
		s.Errorf("%s is %s, at %q", what, got.State, got.GetNetwork().GetIp())
	}
}

// wantEvents ignores their order, which the runtime does not promise.
func (s *subject) wantEvents(id string, want ...string) {
	s.Helper()
	got := func() []string {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.Sorted(slices.Values(s.events[id]))
	}
	if !s.soon(func() bool { return slices.Equal(got(), want) }) {
		s.Errorf("the events are %v, want %v", got(), want)
	}
}

func (s *subject) wantGone(id string) {
	s.Helper()
	if _, err := s.ContainerStatus(s.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: id}); status.Code(err) != codes.NotFound {
		s.Errorf("the status of a removed container: %v", err)
	}
}

func (s *subject) wantReserved(err error, holder string) {
	s.Helper()
	if err == nil || !strings.HasSuffix(err.Error(), `is reserved for "`+holder+`"`) {
		s.Errorf("using a name twice: %v", err)
	}
}

func (s *subject) wantError(what string, err error) {
	s.Helper()
	if err == nil {
		s.Errorf("%s succeeds", what)
	}
}
