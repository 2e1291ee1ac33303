package hardware

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubelet/config/v1beta1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/config"
	"cleat/internal/plugin"
	"cleat/internal/pod/podspec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const gpu = "example.com/gpu"

// vendor is a device plugin that prefers its last devices.
type vendor struct {
	api.UnimplementedDevicePluginServer
	lists chan string // "a b !c": c is unhealthy
	calls chan string
}

func (*vendor) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true}, nil
}

func (v *vendor) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case list := <-v.lists:
			reply := &api.ListAndWatchResponse{}
			for word := range strings.FieldsSeq(list) {
				id, sick := strings.CutPrefix(word, "!")
				reply.Devices = append(reply.Devices, &api.Device{ID: id, Health: map[bool]string{false: api.Healthy, true: api.Unhealthy}[sick]})
			}
			_ = stream.Send(reply)
		}
	}
}

func (*vendor) GetPreferredAllocation(_ context.Context, request *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	ids, count := request.GetContainerRequests()[0].GetAvailableDeviceIDs(), int(request.GetContainerRequests()[0].GetAllocationSize())
	return &api.PreferredAllocationResponse{ContainerResponses: []*api.ContainerPreferredAllocationResponse{{DeviceIDs: ids[len(ids)-count:]}}}, nil
}

func (v *vendor) Allocate(ctx context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	ids := strings.Join(request.GetContainerRequests()[0].GetDevicesIds(), ",")
	switch v.calls <- "allocate " + ids; ids {
	case "broken":
		return nil, errors.New("it is on fire")
	case "hung":
		<-ctx.Done()
	}
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{Envs: map[string]string{"IDS": ids}}}}, ctx.Err()
}

func (v *vendor) PreStartContainer(_ context.Context, request *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	v.calls <- "prestart " + request.GetDevicesIds()[0]
	return &api.PreStartContainerResponse{}, nil
}

// sandboxes is a runtime in which the pods named live-* run.
type sandboxes struct {
	runtimeapi.RuntimeServiceClient
}

func (sandboxes) ListPodSandbox(_ context.Context, request *runtimeapi.ListPodSandboxRequest, _ ...grpc.CallOption) (*runtimeapi.ListPodSandboxResponse, error) {
	reply := &runtimeapi.ListPodSandboxResponse{}
	if strings.HasPrefix(request.GetFilter().GetLabelSelector()["io.kubernetes.pod.uid"], "live-") {
		reply.Items = []*runtimeapi.PodSandbox{{}}
	}
	return reply, nil
}

type rig struct {
	*testing.T
	*Manager
	dir     string
	vendor  *vendor
	offered chan int64
	stop    func()
}

func start(t *testing.T, dir string) *rig {
	r := &rig{T: t, dir: dir, vendor: &vendor{lists: make(chan string), calls: make(chan string, 100)}, offered: make(chan int64, 100)}
	cfg := &config.Config{}
	cfg.Layout.Root = dir
	var err error
	r.Manager, err = New(Options{Config: cfg, Runtime: sandboxes{}, DeviceDir: dir, Wake: func(types.UID) {},
		Offer: func(_, allocatable v1.ResourceList) { r.offered <- allocatable.Name(gpu, "").Value() }})
	r.must(err)
	return r
}

// connect runs the manager, and has the plugin register and list its devices.
func (r *rig) connect(list string) *rig {
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	r.stop = func() { cancel(); running.Wait() }
	r.Cleanup(r.stop)
	running.Go(func() { r.Manager.Run(ctx) })
	socket := filepath.Join(r.TempDir(), "s")
	running.Go(func() {
		_ = plugin.Serve(ctx, socket, func(server grpc.ServiceRegistrar) { api.RegisterDevicePluginServer(server, r.vendor) })
	})
	<-r.offered
	r.must(r.Handlers()[plugin.Device].Register(ctx, plugin.Info{Name: gpu, Endpoint: socket, Versions: []string{api.Version}}))
	r.list(list)
	return r
}

func (r *rig) list(list string) {
	r.vendor.lists <- list
	<-r.offered
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func podOf(uid types.UID) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "c"}}}}
	pod.UID, pod.Spec.Containers[0].Resources.Limits = uid, v1.ResourceList{gpu: resource.MustParse("1"), "example.com/licence": resource.MustParse("1")}
	return pod
}

// outcome is the pod's device, or how assigning failed.
func (r *rig) outcome(uid types.UID, running bool) string {
	err := r.Assign(r.Context(), podOf(uid), running)
	if problem, ok := errors.AsType[*podspec.Problem](err); ok && problem.Final {
		return "final: " + err.Error()
	} else if err != nil {
		return "later: " + err.Error()
	}
	return r.Container(uid, "c").Env["IDS"]
}

func (r *rig) expect(uid types.UID, running bool, want string) {
	r.Helper()
	if got := r.outcome(uid, running); !strings.HasPrefix(got, want) || want == "" && got != "" {
		r.Fatalf("%s got %q, want %q", uid, got, want)
	}
}

func TestPodsThatArriveTogetherGetDifferentDevices(t *testing.T) {
	r := start(t, t.TempDir()).connect("a b c d e f g h !i")
	got := make([]string, 9)
	var pods sync.WaitGroup
	for i := range got {
		pods.Go(func() { got[i] = r.outcome(types.UID(fmt.Sprint(i)), false)[:1] })
	}
	pods.Wait()
	if slices.Sort(got); strings.Join(got, "") != "abcdeffgh" { // one "f" is "final"
		t.Errorf("got %q", got)
	}
}

func TestAssignmentsOutliveTheAgent(t *testing.T) {
	r := start(t, t.TempDir()).connect("a b c")
	r.expect("live-pod", false, "c")
	r.expect("rebooted", false, "b")
	r.expect("orphan", false, "a")
	r.stop()

	r = start(t, r.dir)
	r.expect("live-pod", true, "c")
	r.expect("rebooted", true, "later: waiting for the device plugin")
	if err := r.BeforeStart(t.Context(), "live-pod", &podOf("").Spec.Containers[0]); err == nil {
		t.Error("a container may start although its plugin, which is due back, may want a say")
	}
	r.connect("a b c")
	r.expect("rebooted", true, "b")
	r.must(r.BeforeStart(t.Context(), "live-pod", &podOf("").Spec.Containers[0]))
	if got := <-r.vendor.calls + ", " + <-r.vendor.calls; got != "allocate b, prestart c" {
		t.Errorf("the plugin heard: %s", got)
	}
	r.expect("new", false, "later: waiting for pods from before")
	if got := fmt.Sprint(r.Holders()); got != "[live-pod orphan rebooted]" {
		t.Errorf("got %s", got)
	}
	r.must(r.Release(t.Context(), "orphan"))
	r.expect("new", false, "a")
	r.expect("one-too-many", false, "final: 1 of example.com/gpu are needed, and 0")
}

func TestADeviceThatFails(t *testing.T) {
	r := start(t, t.TempDir()).connect("a b")
	r.expect("pod", false, "b")
	r.list("a !b")
	if got := r.Health("pod")["c"]; len(got) != 1 || got[0].Resources[0].Health != v1.ResourceHealthStatusUnhealthy {
		t.Errorf("got %v", got)
	}
	r.stop()
	start(t, r.dir).connect("a !b").expect("pod", true, "a") // after a reboot
}

func TestAPluginThatRefusesOrHangs(t *testing.T) {
	r := start(t, t.TempDir()).connect("broken")
	r.expect("pod", false, "final: the device plugin for example.com/gpu failed in Allocate")
	<-r.vendor.calls
	r.list("a hung")
	ctx, cancel := context.WithCancel(t.Context())
	stuck := make(chan error)
	go func() { stuck <- r.Assign(ctx, podOf("stuck"), false) }()
	<-r.vendor.calls
	r.expect("other", false, "a")
	if cancel(); <-stuck == nil || fmt.Sprint(r.Holders()) != "[other]" {
		t.Errorf("held by %v", r.Holders())
	}
}

func TestNoDeviceIsGivenWhileOneIsUnaccountedFor(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "kubelet_internal_checkpoint"), []byte("{damaged"), 0o600); err != nil {
		t.Fatal(err)
	}
	r := start(t, dir)
	r.expect("live-pod", true, "")
	r.connect("a b").expect("new", false, "later: no record says")
	if err := r.BeforeStart(t.Context(), "live-pod", &podOf("").Spec.Containers[0]); err == nil {
		t.Error("its container may restart without a device")
	}
	r.must(r.Release(t.Context(), "live-pod"))
	r.expect("new", false, "b")
}

func TestPinningOnADescribedMachine(t *testing.T) {
	sys := fstest.MapFS{}
	for path, text := range map[string]string{
		"cpu/online": "0-3", "cpu/cpu1/topology/thread_siblings_list": "1,3", "cpu/cpu3/topology/thread_siblings_list": "1,3",
		"node/online": "0-1", "node/node0/cpulist": "0,2", "node/node1/cpulist": "1,3",
		"node/node0/meminfo": "Node 0 MemTotal:  4096 kB\nNode 0 MemFree: 1 kB", "node/node1/meminfo": "Node 1 MemTotal:  4096 kB",
		"node/node1/hugepages/hugepages-2048kB/nr_hugepages": "1",
	} {
		sys["devices/system/"+path] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	cfg := &config.Config{}
	cfg.Layout.Root, cfg.CPUManagerPolicy, cfg.ReservedSystemCPUs, cfg.MemoryManagerPolicy = t.TempDir(), "static", "0", "Static"
	cfg.ReservedMemory = []v1beta1.MemoryReservation{{Limits: v1.ResourceList{"memory": resource.MustParse("1Mi")}}}
	open := func() *Manager {
		m, err := New(Options{Config: cfg, Sys: sys, DeviceDir: cfg.Layout.Root, Offer: func(_, _ v1.ResourceList) {}})
		if err != nil {
			t.Fatal(err)
		}
		return m
	}
	pod := podOf("pod")
	pod.Status.QOSClass = v1.PodQOSGuaranteed
	pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{"cpu": resource.MustParse("2"), "memory": resource.MustParse("2Mi"), "hugepages-2Mi": resource.MustParse("2Mi")}
	if err := open().Assign(t.Context(), pod, false); err != nil {
		t.Fatal(err)
	}
	m := open()
	if own, other := m.Container("pod", "c"), m.Container("other", "c"); own.CPUs != "1,3" || own.Mems != "1" || !own.ExclusiveCPUs || other.CPUs != "0,2" {
		t.Errorf("got %+v and %+v", own, other)
	}

	cfg.CPUManagerPolicy, cfg.MemoryManagerPolicy = "none", "None"
	if len(open().Holders()) > 0 {
		t.Error("the assignments of a policy that is off are kept")
	}
	if left, _ := filepath.Glob(cfg.Layout.Root + "/*_state"); len(left) > 0 {
		t.Errorf("upstream would not start on %v", left)
	}
}
