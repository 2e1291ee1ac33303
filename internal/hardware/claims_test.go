package hardware_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/dra/v1"

	"cleat/internal/hardware/dra"
	"cleat/internal/plugin"
)

// unanswerable is a claim for which the server returns neither an object nor an error.
const unanswerable = "unanswerable"

// claimServer has every claim reserved for the pods "a" and "b".
type claimServer struct{ dra.NoServer }

func (claimServer) Claim(_ context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	if name == unanswerable {
		return nil, nil
	}
	claim := &resourceapi.ResourceClaim{Status: resourceapi.ResourceClaimStatus{
		ReservedFor: []resourceapi.ResourceClaimConsumerReference{{UID: "a"}, {UID: "b"}},
		Allocation:  &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{{Driver: "d"}}}},
	}}
	claim.Namespace, claim.Name, claim.UID = namespace, name, types.UID(name)
	return claim, nil
}

type driver struct {
	api.UnimplementedDRAPluginServer
	calls   chan string
	failing atomic.Bool
}

func (w *driver) NodePrepareResources(_ context.Context, request *api.NodePrepareResourcesRequest) (*api.NodePrepareResourcesResponse, error) {
	w.calls <- "prepare"
	if w.failing.Load() {
		return &api.NodePrepareResourcesResponse{}, nil
	}
	return &api.NodePrepareResourcesResponse{Claims: map[string]*api.NodePrepareResourceResponse{request.GetClaims()[0].GetUid(): {Devices: []*api.Device{
		{DeviceName: "x", RequestNames: []string{"one/small"}}, {DeviceName: "y", RequestNames: []string{"two"}},
	}}}}, nil
}

func (w *driver) NodeUnprepareResources(_ context.Context, request *api.NodeUnprepareResourcesRequest) (*api.NodeUnprepareResourcesResponse, error) {
	if w.calls <- "unprepare"; w.failing.Load() {
		return nil, errors.New("busy")
	}
	return &api.NodeUnprepareResourcesResponse{Claims: map[string]*api.NodeUnprepareResourceResponse{request.GetClaims()[0].GetUid(): {}}}, nil
}

func (w *driver) expect(t *testing.T, want string) {
	t.Helper()
	var got []string
	for len(w.calls) > 0 {
		got = append(got, <-w.calls)
	}
	if strings.Join(got, " ") != want {
		t.Errorf("got calls %q, want %q", got, want)
	}
}

func (r *rig) fails(err error, want string) {
	r.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		r.Fatalf("got %v, want %q", err, want)
	}
}

func (r *rig) register(d *driver) *rig {
	socket := r.serve(func(server grpc.ServiceRegistrar) { api.RegisterDRAPluginServer(server, d) })
	conn, err := plugin.Dial(socket)
	r.must(err)
	defer conn.Close()
	_ = conn.Invoke(r.ctx, "/no/Such", &api.Claim{}, &api.Claim{}, grpc.WaitForReady(true)) // returns once it listens
	r.must(dra.Handler{Manager: r.Manager}.Register(r.ctx, plugin.Info{Name: "d", Endpoint: socket, Versions: []string{api.DRAPluginService}}))
	return r
}

func claimant(uid types.UID) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{
		ResourceClaims: []v1.PodResourceClaim{{Name: "alias", ResourceClaimName: new("claim")}},
		Containers:     []v1.Container{{Name: "c", Resources: v1.ResourceRequirements{Claims: []v1.ResourceClaim{{Name: "alias", Request: "one"}}}}},
	}}
	pod.UID = uid
	return pod
}

func TestASharedClaimAcrossARestart(t *testing.T) {
	ctx, d := t.Context(), &driver{calls: make(chan string, 10)}
	r := start(t, t.TempDir()).register(d)
	var both sync.WaitGroup
	for _, uid := range []types.UID{"a", "b"} {
		both.Go(func() {
			if err := r.Assign(ctx, claimant(uid), false); err != nil {
				t.Error(err)
			}
		})
	}
	both.Wait()
	d.expect(t, "prepare")
	r.stop()

	r = start(t, r.dir) // with no driver yet
	r.must(r.Assign(ctx, claimant("a"), true))
	got := r.Inventory().Usages("a")["c"]
	if len(got) != 1 || got[0].StatusName != "claim:alias/one" || len(got[0].Devices) != 1 || got[0].Devices[0].DeviceName != "x" {
		t.Errorf("got %+v", got)
	}
	r.must(r.Release(ctx, "a"))
	r.fails(r.Release(ctx, "b"), "not registered")
	r.register(d)
	d.failing.Store(true)
	r.fails(r.Release(ctx, "b"), "DRA driver d failed in NodeUnprepareResources")
	d.failing.Store(false)
	r.must(r.Release(ctx, "b"))
	d.expect(t, "unprepare unprepare")
	if holders := r.Holders(); len(holders) > 0 {
		t.Errorf("%v still hold it", holders)
	}
}

func TestAFailedPrepareIsOnRecordAndUndone(t *testing.T) {
	dir, d := t.TempDir(), &driver{calls: make(chan string, 10)}
	if err := os.WriteFile(filepath.Join(dir, "dra_manager_state"), []byte(`{"Data":"{}","Checksum":1}`), 0o600); err != nil {
		t.Fatal(err)
	}
	r := start(t, dir).register(d)
	_, err := os.Stat(filepath.Join(dir, "dra_manager_state.damaged"))
	r.must(err)
	d.failing.Store(true)
	r.fails(r.Assign(t.Context(), claimant("a"), false), "skipped the claim")
	r.stop()

	r = start(t, dir).register(d)
	d.failing.Store(false)
	r.must(r.Release(t.Context(), r.Holders()[0]))
	d.expect(t, "prepare unprepare")
}
