package persistent

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/base/paths"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
	"cleat/internal/plugin"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/safefs"
	"cleat/internal/volume/staging"
)

func TestMain(m *testing.M) {
	mt.Isolate()
	goleak.VerifyTestMain(m)
}

const (
	driverName = "disks.test"
	inUse      = v1.UniqueVolumeName("kubernetes.io/csi/" + driverName + "^disk")
)

// world is all that outlives an agent: the disk, the Node, and a driver that mounts one folder.
// The cluster tests have the real API server; this one only has to provoke what that rarely does.
type world struct {
	csipb.UnimplementedNodeServer
	*Manager
	t      *testing.T
	root   string
	data   string
	client *kube.Client
	crash  func()
	disk   Disk         // of the next agent
	ahead  atomic.Int64 // the agent's clock, in nanoseconds

	mu     sync.Mutex
	listed []v1.UniqueVolumeName
	calls  []string
	hook   func(method string) error // runs before the driver acts
	events chan string
	claim  *v1.PersistentVolumeClaim
	pv     *v1.PersistentVolume
}

func newWorld(t *testing.T) *world {
	dir := mt.Dir(t)
	w := &world{t: t, root: dir + "/root", data: dir + "/data", disk: NodeDisk{}, events: make(chan string, 100)}
	mt.Write(t, w.data+"/file", "precious")

	api := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Content-Type", "application/json")
		meta := metav1.TypeMeta{APIVersion: "storage.k8s.io/v1", Kind: "CSIDriverList"}
		switch {
		case r.URL.Query().Has("watch"):
			<-r.Context().Done()
		case strings.HasSuffix(r.URL.Path, "/csidrivers"):
			_ = json.NewEncoder(out).Encode(storagev1.CSIDriverList{TypeMeta: meta})
		case strings.HasPrefix(r.URL.Path, "/api/"):
			w.serveObject(out, r)
		default:
			meta.Kind = "VolumeAttachment"
			_ = json.NewEncoder(out).Encode(storagev1.VolumeAttachment{TypeMeta: meta, Status: storagev1.VolumeAttachmentStatus{Attached: true}})
		}
	}))
	t.Cleanup(api.Close)
	var err error
	w.client, err = kube.New(&rest.Config{Host: api.URL})
	mt.Must(t, err)
	t.Cleanup(w.client.Reconnect)

	listener, err := net.Listen("unix", "@"+w.root)
	mt.Must(t, err)
	server := grpc.NewServer(grpc.UnaryInterceptor(w.intercept), grpc.WaitForHandlers(true))
	csipb.RegisterNodeServer(server, w)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	w.restart()
	return w
}

// restart replaces the agent.
func (w *world) restart() {
	if w.crash != nil {
		w.crash()
	}
	ctx, cancel := context.WithCancel(w.t.Context())
	scheduler, drivers := sched.NewReal(ctx), csi.NewDrivers(csi.WatchObject(w.client, func(string) *storagev1.CSIDriver { return nil }), w, "node")
	w.crash = func() { cancel(); scheduler.Wait() }
	w.t.Cleanup(w.crash)
	mt.Must(w.t, drivers.Register(ctx, plugin.Info{Name: driverName, Endpoint: "@" + w.root, Versions: []string{"1.0.0"}}))
	for changed := drivers.Changed(); !drivers.Registered()[driverName].Described; changed = drivers.Changed() {
		<-changed
	}
	var err error
	w.Manager, err = New(ctx, Options{
		Layout: paths.Layout{Root: w.root}, NodeName: "node", Scheduler: fastClock{scheduler, &w.ahead}, Disk: w.disk, API: Server{w.client},
		Node: nodeOf{w}, Drivers: drivers, Recorder: recorder(w.events), Pods: noWorkers{},
	})
	mt.Must(w.t, err)
}

type fastClock struct {
	sched.Scheduler
	ahead *atomic.Int64
}

func (c fastClock) Now() time.Time { return c.Scheduler.Now().Add(time.Duration(c.ahead.Load())) }

type noWorkers struct{}

func (noWorkers) Wake(types.UID)                                  {}
func (noWorkers) DependencyChanged(types.UID, podspec.Dependency) {}

type recorder chan string

func (r recorder) Pod(_ *v1.Pod, _, _, reason, message string) { r <- reason + ": " + message }
func (r recorder) Claim(_ *v1.PersistentVolumeClaim, _, reason, _ string) {
	r <- reason + " of the claim"
}
func (recorder) Node(_, _, _ string) {}

// nodeOf is a Node that is written at once, and always has the volume attached.
type nodeOf struct{ *world }

func (n nodeOf) SetVolumesInUse(names []v1.UniqueVolumeName) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listed = names; !slices.Contains(names, inUse) && len(mt.Mounts(n.t, n.root+"/plugins/kubernetes.io/csi")) > 0 {
		n.t.Error("the volume was withdrawn while it is mounted")
	}
}

func (w *world) Volumes() staging.Node {
	w.mu.Lock()
	defer w.mu.Unlock()
	return staging.Node{Known: true, InUse: w.listed, Reported: w.listed, Attached: []v1.UniqueVolumeName{inUse}}
}

func (*world) Changed() <-chan struct{}           { return nil }
func (*world) SetMetadata(_, _ map[string]string) {}

func (*world) Current() *v1.Node { return &v1.Node{ObjectMeta: metav1.ObjectMeta{UID: "node"}} }

func (w *world) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	method := strings.TrimSuffix(strings.TrimPrefix(path.Base(info.FullMethod), "Node"), "Volume")
	if strings.HasPrefix(method, "Get") {
		return handler(ctx, request)
	}
	w.mu.Lock()
	w.calls = append(w.calls, method)
	hook, listed := w.hook, slices.Contains(w.listed, inUse)
	w.mu.Unlock()
	if !listed {
		w.t.Errorf("%s while the volume is not listed as in use", method)
	}
	if hook != nil {
		if err := hook(method); err != nil {
			return nil, err
		}
	}
	return handler(ctx, request)
}

func (w *world) setHook(hook func(method string) error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hook = hook
}

func (w *world) wasCalled(method string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Contains(w.calls, method)
}

// wantCalls checks the calls since the last check, counting repeats once.
func (w *world) wantCalls(want string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if got := strings.Join(slices.Compact(w.calls), " "); got != want {
		w.t.Errorf("the calls were %q, want %q", got, want)
	}
	w.calls = nil
}

// eventually is for what the agent does after a pod has left.
func (w *world) eventually(what string, holds func() bool) {
	w.t.Helper()
	poll, deadline := time.Tick(time.Millisecond), time.After(20*time.Second)
	for !holds() {
		select {
		case <-poll:
		case <-deadline:
			w.t.Fatalf("it never came true that %s; mounted: %v", what, mt.Mounts(w.t, w.root))
		}
	}
}

func (w *world) wantNothingLeft() {
	w.t.Helper()
	w.eventually("nothing is mounted, listed or recorded", func() bool {
		found, err := w.recover()
		return err == nil && len(found.Uses)+len(mt.Mounts(w.t, w.root))+len(w.Volumes().InUse) == 0
	})
	if left, _ := filepath.Glob(w.root + "/pods/*/*/*/*"); len(left) > 0 {
		w.t.Errorf("left: %v", left)
	}
	mt.Holds(w.t, w.data+"/file", "precious")
}

func bind(source, target string) error {
	if mounted, err := safefs.IsMount(target); mounted || err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(target, 0o750), unix.Mount(source, target, "", unix.MS_BIND, ""))
}

func (*world) NodeGetInfo(context.Context, *csipb.NodeGetInfoRequest) (*csipb.NodeGetInfoResponse, error) {
	return &csipb.NodeGetInfoResponse{NodeId: "node"}, nil
}

func (*world) NodeGetCapabilities(context.Context, *csipb.NodeGetCapabilitiesRequest) (*csipb.NodeGetCapabilitiesResponse, error) {
	reply := &csipb.NodeGetCapabilitiesResponse{}
	for _, kind := range []csipb.NodeServiceCapability_RPC_Type{
		csipb.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csipb.NodeServiceCapability_RPC_EXPAND_VOLUME,
	} {
		reply.Capabilities = append(reply.Capabilities, &csipb.NodeServiceCapability{
			Type: &csipb.NodeServiceCapability_Rpc{Rpc: &csipb.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}

func (*world) NodeExpandVolume(context.Context, *csipb.NodeExpandVolumeRequest) (*csipb.NodeExpandVolumeResponse, error) {
	return &csipb.NodeExpandVolumeResponse{}, nil
}

func (w *world) NodeStageVolume(_ context.Context, r *csipb.NodeStageVolumeRequest) (*csipb.NodeStageVolumeResponse, error) {
	return &csipb.NodeStageVolumeResponse{}, bind(w.data, r.StagingTargetPath)
}

func (*world) NodePublishVolume(_ context.Context, r *csipb.NodePublishVolumeRequest) (*csipb.NodePublishVolumeResponse, error) {
	if r.VolumeCapability.GetBlock() != nil {
		return &csipb.NodePublishVolumeResponse{}, safefs.Bind(r.VolumeContext["device"], r.TargetPath)
	}
	return &csipb.NodePublishVolumeResponse{}, bind(r.StagingTargetPath, r.TargetPath)
}

func (*world) NodeUnpublishVolume(_ context.Context, r *csipb.NodeUnpublishVolumeRequest) (*csipb.NodeUnpublishVolumeResponse, error) {
	return &csipb.NodeUnpublishVolumeResponse{}, safefs.Unmount(r.TargetPath)
}

func (w *world) NodeUnstageVolume(_ context.Context, r *csipb.NodeUnstageVolumeRequest) (*csipb.NodeUnstageVolumeResponse, error) {
	if published := mt.Mounts(w.t, w.root+"/pods"); len(published) > 0 {
		w.t.Errorf("unstaged while published at %v", published)
	}
	return &csipb.NodeUnstageVolumeResponse{}, safefs.Unmount(r.StagingTargetPath)
}

// claimed is a resolved claim of a pod, by default of the driver's volume.
func claimed(uid types.UID, edits ...func(*Volume)) *Volume {
	volume := &Volume{Claim: "claim", names: []string{"data"}, pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "space", UID: uid}}, PV: &v1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv"},
		Spec: v1.PersistentVolumeSpec{
			AccessModes:            []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
			PersistentVolumeSource: v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: "disk", FSType: "ext4"}},
		},
	}}
	for _, edit := range edits {
		edit(volume)
	}
	return volume
}

func started(v *Volume) { v.pod.Status.ContainerStatuses = []v1.ContainerStatus{{ContainerID: "id"}} }

func inGroup(gid int64) func(*Volume) {
	return func(v *Volume) { v.pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: &gid} }
}

// setUp takes the steps that a pod's plan would, once each.
func (w *world) setUp(volume *Volume) (*Mounted, error) {
	if _, err := w.acquire(w.t.Context(), volume, "data"); err != nil {
		return nil, err
	}
	usable, _, err := w.SetUp(w.t.Context(), volume.pod, "data")
	return usable, err
}

func (w *world) mount(volume *Volume) string {
	w.t.Helper()
	usable, err := w.setUp(volume)
	mt.Must(w.t, err)
	mt.Holds(w.t, usable.Path+"/file", "precious")
	return usable.Path
}

func (w *world) tearDown(uid types.UID) error {
	entries, _ := fs.Glob(os.DirFS(w.Layout.Pod(uid)), "volume*/*/*")
	for _, entry := range entries {
		if err := w.TearDown(w.t.Context(), uid, entry); err != nil {
			return err
		}
	}
	w.Release(uid)
	return nil
}

func (w *world) release(uid types.UID) {
	w.t.Helper()
	mt.Must(w.t, w.tearDown(uid))
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}
