package dra

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	api "k8s.io/kubelet/pkg/apis/dra/v1"

	"cleat/internal/plugin"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// world is the API server and the driver. Every claim is reserved for the pods "a" and "b".
type world struct {
	api.UnimplementedDRAPluginServer
	calls   chan string
	failing atomic.Bool
	remade  string // part of every claim's UID
}

func (w *world) Claim(_ context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	claim := &resourceapi.ResourceClaim{Status: resourceapi.ResourceClaimStatus{
		ReservedFor: []resourceapi.ResourceClaimConsumerReference{{UID: "a"}, {UID: "b"}},
		Allocation:  &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{{Driver: "d"}}}},
	}}
	claim.Namespace, claim.Name, claim.UID = namespace, name, types.UID(name+w.remade)
	return claim, nil
}

func (w *world) SliceDrivers(context.Context) ([]string, error) { return []string{"gone", "d"}, nil }

func (w *world) DeleteSlices(_ context.Context, driver string) error {
	w.calls <- "wipe " + driver
	return nil
}

func (w *world) NodePrepareResources(_ context.Context, request *api.NodePrepareResourcesRequest) (*api.NodePrepareResourcesResponse, error) {
	w.calls <- "prepare"
	if w.failing.Load() {
		return &api.NodePrepareResourcesResponse{}, nil
	}
	return &api.NodePrepareResourcesResponse{Claims: map[string]*api.NodePrepareResourceResponse{request.GetClaims()[0].GetUid(): {Devices: []*api.Device{
		{DeviceName: "x", RequestNames: []string{"one/small"}}, {DeviceName: "y", RequestNames: []string{"two"}},
	}}}}, nil
}

func (w *world) NodeUnprepareResources(_ context.Context, request *api.NodeUnprepareResourcesRequest) (*api.NodeUnprepareResourcesResponse, error) {
	if w.calls <- "unprepare"; w.failing.Load() {
		return nil, errors.New("busy")
	}
	return &api.NodeUnprepareResourcesResponse{Claims: map[string]*api.NodeUnprepareResourceResponse{request.GetClaims()[0].GetUid(): {}}}, nil
}

func (w *world) expect(t *testing.T, want string) {
	t.Helper()
	var got []string
	for len(w.calls) > 0 {
		got = append(got, <-w.calls)
	}
	if strings.Join(got, " ") != want {
		t.Errorf("got calls %q, want %q", got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %q", err, want)
	}
}

func connect(t *testing.T, m *Manager, w *world) {
	var running sync.WaitGroup
	socket := filepath.Join(t.TempDir(), "s")
	t.Cleanup(running.Wait)
	running.Go(func() {
		_ = plugin.Serve(t.Context(), socket, func(server grpc.ServiceRegistrar) { api.RegisterDRAPluginServer(server, w) })
	})
	must(t, m.Register(t.Context(), plugin.Info{Name: "d", Endpoint: socket, Versions: pluginServices}))
	i, _ := m.drivers.instance("d")
	for state := i.conn.GetState(); state != connectivity.Ready; state = i.conn.GetState() {
		i.conn.WaitForStateChange(t.Context(), state)
	}
}

func podOf(uid types.UID) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{
		ResourceClaims: []v1.PodResourceClaim{{Name: "alias", ResourceClaimName: new("claim")}},
		Containers:     []v1.Container{{Name: "c", Resources: v1.ResourceRequirements{Claims: []v1.ResourceClaim{{Name: "alias", Request: "one"}}}}},
	}}
	pod.UID = uid
	return pod
}

func TestASharedClaimAcrossARestart(t *testing.T) {
	ctx, root, w := t.Context(), t.TempDir(), &world{calls: make(chan string, 10)}
	m, err := New(root, w, nil)
	must(t, err)
	fails(t, m.Prepare(ctx, podOf("a"), false), "d is not registered")
	must(t, m.Unprepare(ctx, "a"))
	connect(t, m, w)
	fails(t, m.Prepare(ctx, podOf("stranger"), false), "not reserved")

	var both sync.WaitGroup
	for _, uid := range []types.UID{"a", "b"} {
		both.Go(func() {
			if err := m.Prepare(ctx, podOf(uid), false); err != nil {
				t.Error(err)
			}
		})
	}
	both.Wait()
	w.expect(t, "prepare")

	m, err = New(root, nil, nil) // no server, and no driver yet
	must(t, err)
	must(t, m.Prepare(ctx, podOf("a"), true))
	if got := m.Usages("a")["c"]; len(got) != 1 || got[0].StatusName != "claim:alias/one" || len(got[0].Devices) != 1 || got[0].Devices[0].DeviceName != "x" {
		t.Errorf("got %+v", got)
	}
	must(t, m.Unprepare(ctx, "a"))
	fails(t, m.Unprepare(ctx, "b"), "not registered")
	connect(t, m, w)
	w.failing.Store(true)
	fails(t, m.Unprepare(ctx, "b"), "DRA driver d failed in NodeUnprepareResources")
	w.failing.Store(false)
	must(t, m.Unprepare(ctx, "b"))
	w.expect(t, "unprepare unprepare")
	if holders := m.Holders(); len(holders) > 0 {
		t.Errorf("%v still hold it", holders)
	}
}

func TestAFailedPrepareIsOnRecordAndUndone(t *testing.T) {
	root, w := t.TempDir(), &world{calls: make(chan string, 10)}
	must(t, os.WriteFile(filepath.Join(root, "dra_manager_state"), []byte("damaged"), 0o600))
	m, err := New(root, w, nil)
	must(t, err)
	connect(t, m, w)
	w.failing.Store(true)
	fails(t, m.Prepare(t.Context(), podOf("a"), false), "skipped the claim")

	m, err = New(root, w, nil)
	must(t, err)
	connect(t, m, w)
	w.failing.Store(false)
	must(t, m.Unprepare(t.Context(), m.Holders()[0]))
	w.expect(t, "prepare unprepare")
}

func TestARemadeClaimWaitsForItsForerunner(t *testing.T) {
	w := &world{calls: make(chan string, 10)}
	m, err := New(t.TempDir(), w, nil)
	must(t, err)
	connect(t, m, w)
	must(t, m.Prepare(t.Context(), podOf("a"), false))
	w.remade = "2"
	fails(t, m.Prepare(t.Context(), podOf("b"), false), "still exists")
	must(t, m.Unprepare(t.Context(), "a"))
	must(t, m.Prepare(t.Context(), podOf("b"), false))
	w.expect(t, "prepare unprepare prepare")
}

func TestUpkeep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{calls: make(chan string, 10)}
		m, err := New(t.TempDir(), w, func(uid types.UID) { w.calls <- "wake " + string(uid) })
		must(t, err)
		m.claims["claim"] = &claim{PodUIDs: map[types.UID]struct{}{"a": {}}, DriverState: map[string]driverState{"d": {}}}
		live := &instance{connected: true}
		m.drivers.edit("d", func(d *driver) { d.instances = []*instance{live} })
		go m.Run(t.Context())
		after := func(d time.Duration, want string) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			w.expect(t, want)
		}
		health := func() string {
			got := m.Health(DriverDevice{"d", Device{PoolName: "p", DeviceName: "x"}})
			return fmt.Sprint(got.ResourceID, " ", got.Health)
		}
		after(wipeDelay, "wipe gone")

		for range 2 {
			m.noteHealth("d", []*healthapi.DeviceHealth{{Device: &healthapi.DeviceIdentifier{PoolName: "p", DeviceName: "x"}, Health: healthapi.HealthStatus_UNHEALTHY}})
		}
		if after(time.Second, "wake a"); health() != "d/p/x Unhealthy" {
			t.Error(health())
		}
		if after(defaultHealthTimeout, "wake a"); health() != "d/p/x Unknown" {
			t.Error(health())
		}

		m.drivers.edit("d", func(*driver) { live.connected = false })
		after(wipeDelay-time.Second, "")
		m.drivers.edit("d", func(*driver) { live.connected = true })
		after(time.Hour, "")
		m.drivers.edit("d", func(*driver) { live.connected = false })
		after(time.Hour, "wipe d")
	})
}
