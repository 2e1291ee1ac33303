package stats

import (
	"compress/gzip"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/cpuset"

	"cleat/internal/base/paths"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podview/podtest"
)

func get(handler http.Handler, target string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, httptest.NewRequestWithContext(context.Background(), http.MethodGet, target, nil))
	return reply
}

// Without cgroupsPerQOS nothing is written, so this reads the machine's own root cgroup. Pods' series need the cluster tests.
func TestRoutes(t *testing.T) {
	options := Options{NodeName: "node1", Layout: paths.Layout{Root: t.TempDir()}, VolumeStatsAggPeriod: time.Minute}
	options.Gates = func() []Gate { return []Gate{{"MemoryQoS", "BETA", true}} }
	info, err := machine.Read(machine.Options{Root: options.Layout.Root})
	must(t, err)
	cgroups, err := cgroup.New(t.Context(), cgroup.Options{}, info, "cgroupfs")
	must(t, err)
	var node podtest.Pods
	node.Put(podtest.Active("a", 0), podtest.Active("b", 0))
	prepared := map[string]inventory.DriverState{"gpus": {Devices: []inventory.ClaimDevice{{DeviceName: "0"}}}, "nics": {}}
	held := inventory.New(&placement.Machine{}, inventory.Checkpoint{Claims: []inventory.Claim{
		{ClaimUID: "prepared", DriverState: prepared}, {ClaimUID: "asked for", DriverState: map[string]inventory.DriverState{"gpus": {}}},
	}}, time.Now())
	routes := NewMeter(options, info, cgroups, nil, nil).Routes(Sources{
		Certificates: func() map[[2]string]int64 { return nil },
		Pods:         &node, Health: func() error { return errors.New("stuck") },
		Inventory: func() *inventory.Inventory { return held },
		Volumes: func(types.UID) []Volume {
			measure := func(context.Context) (machine.Disk, error) { return machine.Disk{Used: 7}, nil }
			return []Volume{{Name: "data", Plugin: "kubernetes.io/csi", Claim: "shared", Measure: measure}}
		},
	})
	for _, test := range []struct{ target, once string }{
		{"/metrics", `kubelet_node_name{node="node1"} 1`},
		{"/metrics", `kubelet_volume_stats_used_bytes{namespace="default",persistentvolumeclaim="shared"} 7`},
		{"/metrics", `volume_manager_total_volumes{plugin_name="kubernetes.io/csi",state="actual_state_of_world"} 2`},
		{"/metrics", `kubernetes_feature_enabled{name="MemoryQoS",stage="BETA"} 1`},
		{"/metrics", `kubelet_active_pods{static=""} 2`},
		{"/metrics", `kubelet_working_pods{config="desired",lifecycle="sync",static=""} 2`},
		{"/metrics", `kubelet_working_pods{config="orphan",lifecycle="terminating",static="true"} 0`},
		{"/metrics", `dra_resource_claims_in_use{driver_name="<any>"} 1`},
		{"/metrics", `dra_resource_claims_in_use{driver_name="gpus"} 1`},
		{"/metrics", "\nkubelet_memory_manager_pinning_errors_total 0"},
		{"/metrics/cadvisor", `container_cpu_user_seconds_total{container="",id="/",`},
		{"/metrics", "\ngo_goroutines "},
		{"/metrics", "\nkubelet_memory_qos_node_memory_low_bytes 0"},
		{"/metrics/resource", "\nresource_scrape_error 0"},
		{"/metrics/cadvisor", `container_memory_rss{container="",id="/",`},
		{"/metrics/slis", `kubernetes_healthcheck{name="syncloop",type="healthz"} 0`},
		{"/stats/summary?only_cpu_and_memory=true", `"nodeName":"node1"`},
		{"/stats/summary?only_cpu_and_memory=perhaps", "must be true or false"},
	} {
		path, _, _ := strings.Cut(test.target, "?")
		if body := get(routes["GET "+path], test.target).Body.String(); strings.Count(body, test.once) != 1 {
			t.Errorf("%s does not have %q once:\n%s", test.target, test.once, body)
		}
	}
}

func TestHugePagesAreAvailableOnlyWithTheGateOff(t *testing.T) {
	info := &machine.Info{Capacity: v1.ResourceList{v1.ResourceMemory: resource.MustParse("100")}, HugePages: map[int64]int64{10: 30}}
	for aware, want := range map[bool]int64{true: 50, false: 80} {
		meter := Meter{options: Options{HugepageAwareEviction: aware}, machine: info}
		if got := meter.nodeMemory(cgroup.Memory{WorkingSet: 20}).Available; got != want {
			t.Errorf("with the gate at %t: got %d, want %d", aware, got, want)
		}
	}
}

func TestALabelStaysText(t *testing.T) {
	handler := scrape(func(_ context.Context, page *samples) {
		page.row("interface", "a\"} 1\n\xff").count(gauge("g", "help"), 2)
	})
	if body := get(handler, "/").Body.String(); !strings.HasSuffix(body, `g{interface="a\"} 1\n`+"\uFFFD\"} 2\n") {
		t.Errorf("got %q", body)
	}
}

func TestTooManyScrapesAreRefused(t *testing.T) {
	entered, leave := make(chan struct{}), make(chan struct{})
	handler := bounded(func(http.ResponseWriter, *http.Request) { entered <- struct{}{}; <-leave })
	var requests sync.WaitGroup
	for range mostScrapes {
		requests.Go(func() { get(handler, "/") })
		<-entered
	}
	if code := get(handler, "/").Code; code != http.StatusTooManyRequests {
		t.Errorf("got %d", code)
	}
	close(leave)
	requests.Wait()
}

func TestPressureThatIsNotMeasuredIsZero(t *testing.T) {
	cgroups, err := cgroup.New(t.Context(), cgroup.Options{}, &machine.Info{Capacity: v1.ResourceList{}}, "cgroupfs")
	must(t, err)
	if got := (summarizer{reporter: &reporter{Meter: &Meter{}}}).stalls(cgroups.Group("/"), "no such resource"); got == nil || *got != (statsapi.PSIStats{}) {
		t.Errorf("got %v", got)
	}
}

func TestOwnCPUsAreCountedByNUMANode(t *testing.T) {
	held := inventory.New(&placement.Machine{
		Topology: placement.Topology{CPUs: []placement.CPU{{ID: 0}, {ID: 1, Node: 1}, {ID: 2, Node: 1}}, Nodes: []placement.NUMANode{{ID: 0}, {ID: 1}}},
		Policy:   placement.Policy{StaticCPU: true}, ReservedCPUs: cpuset.New(0),
	}, inventory.Checkpoint{Pods: map[types.UID]inventory.Pod{"a": {"c": {Grant: placement.Grant{CPUs: cpuset.New(2)}}}}}, time.Now())
	body := get(scrape(func(_ context.Context, page *samples) { addHardware(page, held) }), "/").Body.String()
	for _, want := range []string{`per_numa{numa_node="0"} 0`, `per_numa{numa_node="1"} 1`, "allocation_count 1", "millicores 1000"} {
		if !strings.Contains(body, want+"\n") {
			t.Errorf("%s is not in:\n%s", want, body)
		}
	}
}

func TestAPageIsCompressedOnlyForAClientThatTakesIt(t *testing.T) {
	handler := scrape(func(_ context.Context, page *samples) { page.row().count(gauge("answer", "Any."), 42) })
	for offer, want := range map[string]bool{
		"": false, "identity": false, "zstd": false, "gzip;q=0": false, "br, gzip; q=0.0": false,
		"gzip": true, "GZIP": true, "deflate, gzip;q=0.5": true,
	} {
		request, reply := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil), httptest.NewRecorder()
		request.Header.Set("Accept-Encoding", offer)
		handler.ServeHTTP(reply, request)
		body := io.Reader(reply.Body)
		if got := reply.Header().Get("Content-Encoding") == "gzip"; got != want {
			t.Fatalf("%q: compressed is %t", offer, got)
		} else if got {
			unpacked, err := gzip.NewReader(body)
			must(t, err)
			body = unpacked
		}
		if page, err := io.ReadAll(body); err != nil || !strings.HasSuffix(string(page), "\nanswer 42\n") {
			t.Errorf("%q: got %q, %v", offer, page, err)
		}
	}
}
