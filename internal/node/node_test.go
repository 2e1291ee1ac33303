package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/kube/kubetest"
	"cleat/internal/runtime/cri"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

// rig runs a Manager against a server in memory. It is also the Manager's recorder.
type rig struct {
	*Manager
	t          *testing.T
	server     *kubetest.Server
	options    Options
	parts      Parts
	reporting  ReporterOptions
	listImages func(context.Context) ([]*runtimeapi.Image, error)
	stop       context.CancelFunc

	mu     sync.Mutex
	events []string
}

func (*rig) Pod(*v1.Pod, string, string, string, string) {}

func (r *rig) Node(_, reason, _ string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, reason)
}

func withRig(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, server: kubetest.New(t)}
		r.options = Options{
			DeclaredFeatures: []string{"Feature"},
			NodeName:         "node", Port: 10250, EnableControllerAttachDetach: true,
			NodeIPs: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")},
		}
		r.parts = Parts{System: v1.NodeSystemInfo{BootID: "first"}, Capacity: amounts("cpu", "2"), Allocatable: amounts("cpu", "1")}
		r.reporting = ReporterOptions{
			RegisterNode: true, NodeLeaseDurationSeconds: 40, NodeStatusMaxImages: 50,
			NodeStatusUpdateFrequency: 10 * time.Second, NodeStatusReportFrequency: 5 * time.Minute,
		}
		r.listImages = func(context.Context) ([]*runtimeapi.Image, error) { return nil, nil }
		test(r)
	})
}

func amounts(name v1.ResourceName, amount string) v1.ResourceList {
	return v1.ResourceList{name: resource.MustParse(amount)}
}

func runtimeStatus(networkReady bool) *runtimeapi.StatusResponse {
	return &runtimeapi.StatusResponse{Status: &runtimeapi.RuntimeStatus{Conditions: []*runtimeapi.RuntimeCondition{
		{Type: runtimeapi.RuntimeReady, Status: true},
		{Type: runtimeapi.NetworkReady, Status: networkReady, Reason: "NetworkPluginNotReady"},
		{Type: "ContainerdHasNoDeprecationWarnings"},
	}}}
}

// launch starts a new agent, whose runtime has not answered yet.
func (r *rig) launch() {
	if r.stop != nil {
		r.stop()
		synctest.Wait()
	}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(r.t.Context())
	r.Manager = New(ctx, r.options, r.parts)
	go r.Run(ctx)
	go NewReporter(r.Manager, r.reporting, ReporterParts{Client: r.server.Client(), Recorder: r, ListImages: r.listImages}).Run(ctx)
	synctest.Wait()
}

func (r *rig) start() {
	r.launch()
	r.SetRuntime(cri.Health{Status: runtimeStatus(true), Version: &runtimeapi.VersionResponse{RuntimeName: "containerd", RuntimeVersion: "v2.4.2"}})
	synctest.Wait()
}

func (r *rig) node() *v1.Node {
	r.t.Helper()
	synctest.Wait()
	all := kubetest.All[v1.Node](r.server, "nodes")
	if len(all) != 1 {
		r.t.Fatalf("%d Nodes", len(all))
	}
	return all[0]
}

// meddle is another writer.
func (r *rig) meddle(change func(*v1.Node)) {
	node := r.node()
	change(node)
	r.server.Put("nodes", node)
	synctest.Wait()
}

func (r *rig) ready() v1.NodeCondition { return *condition(r.node().Status.Conditions, v1.NodeReady) }

func (r *rig) expect(what string, got any, want string) {
	r.t.Helper()
	if text := fmt.Sprint(got); text != want {
		r.t.Errorf("%s: got %s, want %s", what, text, want)
	}
}

func (r *rig) count(verb, resource string) int {
	synctest.Wait()
	return len(slices.DeleteFunc(r.server.Calls(resource), func(c kubetest.Call) bool { return c.Verb != verb }))
}

func TestRegistersThenOnlyBeats(t *testing.T) {
	withRig(t, func(r *rig) {
		r.options.NodeLabels = map[string]string{"rack": "7", "empty": ""}
		r.options.RegisterWithTaints = []v1.Taint{{Key: "reserved", Effect: v1.TaintEffectNoSchedule}}
		r.start()
		node := r.node()
		r.expect("labels", len(node.Labels), "7")
		r.expect("taint", node.Spec.Taints[0].Key, "reserved")
		r.expect("runtime", node.Status.NodeInfo.ContainerRuntimeVersion, "containerd://2.4.2")
		r.expect("ready", r.ready().Status, "True")
		r.expect("host IPs", r.HostIPs(), "[192.0.2.1 2001:db8::1]")
		r.expect("owner of the lease", kubetest.All[coordinationv1.Lease](r.server, "leases")[0].OwnerReferences[0].UID, string(node.UID))

		r.server.Calls()
		time.Sleep(time.Hour)
		counts := map[string]int{}
		for _, call := range r.server.Calls() {
			counts[call.Verb+" "+call.Resource]++
		}
		leases, patches := counts["put leases"], counts["patch nodes"]
		if leases < 355 || leases > 365 || patches < 11 || patches > 12 || counts["get leases"]+counts["get nodes"] > 0 {
			t.Errorf("an idle hour: %v", counts)
		}
	})
}

func TestARestartShowsNowhere(t *testing.T) {
	withRig(t, func(r *rig) {
		r.options.NodeLabels = map[string]string{"rack": "7"}
		r.start()
		r.SetVolumesInUse([]v1.UniqueVolumeName{"disk"})
		r.meddle(func(node *v1.Node) { node.Labels["rack"] = "8" })
		since := r.ready().LastTransitionTime
		time.Sleep(time.Minute)
		r.launch()
		time.Sleep(5 * time.Second)
		r.expect("before the runtime answers", r.ready().Status, "True")
		r.start()
		r.expect("Ready since", r.ready().LastTransitionTime, since.String())
		r.expect("volumes", r.node().Status.VolumesInUse, "[disk]")
		r.expect("the administrator's label", r.node().Labels["rack"], "8")
		r.expect("rebooted", slices.Contains(r.events, "Rebooted"), "false")

		r.parts.System.BootID = "second"
		r.start()
		r.expect("rebooted", slices.Contains(r.events, "Rebooted"), "true")
	})
}

func (r *rig) runtimeAway(since time.Time) {
	r.SetRuntime(cri.Health{Err: errors.New("no answer"), Since: since})
}

func TestNotReadyOnlyOnceTroubleHasLasted(t *testing.T) {
	networkDown := func(r *rig) { r.SetRuntime(cri.Health{Status: runtimeStatus(false)}) }
	for name, test := range map[string]struct {
		cause   func(r *rig)
		after   time.Duration
		message string
	}{
		"away":               {func(r *rig) { r.runtimeAway(time.Now()) }, 30 * time.Second, "runtime is down: no answer"},
		"hung":               {func(r *rig) { r.runtimeAway(time.Now().Add(-30 * time.Second)) }, 0, "runtime is down: no answer"},
		"no network":         {networkDown, 10 * time.Second, "NetworkPluginNotReady"},
		"not ready":          {func(r *rig) { r.SetRuntime(cri.Health{Status: &runtimeapi.StatusResponse{}}) }, 10 * time.Second, "RuntimeReady=false"},
		"shutdown":           {func(r *rig) { r.SetShutdown(true) }, 0, "node is shutting down"},
		"restart, no word":   {func(r *rig) { r.launch() }, 30 * time.Second, "runtime has not answered"},
		"restart, away":      {func(r *rig) { r.launch(); r.runtimeAway(time.Now()) }, 30 * time.Second, "runtime is down"},
		"reboot, no network": {func(r *rig) { r.parts.System.BootID = "second"; r.launch(); networkDown(r) }, 0, "NetworkPluginNotReady"},
		"away, told again": {func(r *rig) {
			r.runtimeAway(time.Now())
			time.Sleep(20 * time.Second)
			r.runtimeAway(time.Now())
		}, 10 * time.Second, "runtime is down"},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				r.start()
				time.Sleep(time.Minute)
				test.cause(r)
				if test.after > 0 {
					time.Sleep(test.after - time.Second)
					r.expect("a second before", r.ready().Status, "True")
					time.Sleep(time.Second)
				}
				if ready := r.ready(); ready.Status != v1.ConditionFalse || !strings.Contains(ready.Message, test.message) {
					t.Errorf("want %q, got %v", test.message, ready)
				}
				r.expect("event", r.events[len(r.events)-1], "NodeNotReady")
				r.SetShutdown(false)
				r.SetRuntime(cri.Health{Status: runtimeStatus(true)})
				r.expect("once it is over", r.ready().Status, "True")
			})
		})
	}
}

func TestBlinksCostNoWrite(t *testing.T) {
	withRig(t, func(r *rig) {
		r.start()
		r.server.Calls()
		for range 5 {
			r.runtimeAway(time.Now())
			time.Sleep(20 * time.Second)
			r.SetRuntime(cri.Health{Status: runtimeStatus(false)})
			time.Sleep(5 * time.Second)
			r.SetRuntime(cri.Health{Status: runtimeStatus(true)})
			time.Sleep(5 * time.Second)
		}
		r.expect("patches", r.count("patch", "nodes"), "0")
	})
}

func TestANewNodeIsNotReadyBeforeItsNetwork(t *testing.T) {
	withRig(t, func(r *rig) {
		r.launch()
		r.SetRuntime(cri.Health{Status: runtimeStatus(false)})
		r.expect("ready", r.ready().Status, "False")
	})
}

func TestHeartbeatsObeyRetryAfter(t *testing.T) {
	for asked, least := range map[int]map[string]time.Duration{
		8:    {"leases": 8 * time.Second, "nodes": 8 * time.Second},
		3600: {"leases": 10 * time.Second, "nodes": time.Minute},
	} {
		withRig(t, func(r *rig) {
			r.start()
			last := map[string]time.Time{}
			r.server.Refuse(func(call kubetest.Call) error {
				r.mu.Lock()
				defer r.mu.Unlock()
				gap, want := time.Since(last[call.Resource]), least[call.Resource]
				if !last[call.Resource].IsZero() && (gap < want || call.Resource == "leases" && gap > 13*time.Second) {
					t.Errorf("asked to wait %d s, %s %s came after %v", asked, call.Verb, call.Resource, gap)
				}
				last[call.Resource] = time.Now()
				return apierrors.NewTooManyRequests("busy", asked)
			})
			r.SetPressure([]v1.NodeConditionType{v1.NodeDiskPressure})
			time.Sleep(5 * time.Minute)
			r.server.Refuse(nil)
			time.Sleep(70 * time.Second)
			r.expect("caught up", condition(r.node().Status.Conditions, v1.NodeDiskPressure).Status, "True")
		})
	}
}

func TestAChangeInAnOutageKeepsItsTime(t *testing.T) {
	withRig(t, func(r *rig) {
		r.start()
		r.server.Stop()
		time.Sleep(time.Minute)
		began := time.Now()
		r.SetShutdown(true)
		time.Sleep(time.Minute)
		r.SetPressure([]v1.NodeConditionType{v1.NodeMemoryPressure})
		r.expect("locally", condition(r.Current().Status.Conditions, v1.NodeReady).LastTransitionTime.Time.Equal(began), "true")
		r.server.Start()
		time.Sleep(time.Minute)
		r.expect("as reported", r.ready().LastTransitionTime.Time.Equal(began), "true")
	})
}

func TestRepairsItsOwnAndKeepsTheRest(t *testing.T) {
	withRig(t, func(r *rig) {
		r.start()
		time.Sleep(time.Minute)
		r.server.Calls()
		r.meddle(func(node *v1.Node) {
			condition(node.Status.Conditions, v1.NodeReady).Status = v1.ConditionUnknown
			node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{Type: "FanBroken"})
			node.Status.Capacity["example.com/dongle"], node.Status.Capacity["hugepages-3Mi"] = resource.MustParse("2"), resource.MustParse("1")
			slices.Reverse(node.Status.Addresses)
			node.Spec.Unschedulable = true
		})
		calls := r.server.Calls("nodes")
		for _, foreign := range []string{"spec", "resourceVersion", "FanBroken", "nodeInfo"} {
			if len(calls) != 1 || strings.Contains(calls[0].Body, foreign) {
				t.Fatalf("want one patch without %s: %v", foreign, calls)
			}
		}
		status := r.node().Status
		r.expect("recovered now", r.ready().Status == v1.ConditionTrue && r.ready().LastTransitionTime.Time.Equal(time.Now()), "true")
		r.expect("addresses", status.Addresses, "[{InternalIP 192.0.2.1} {InternalIP 2001:db8::1} {Hostname node}]")
		r.expect("conditions", len(status.Conditions), "5")
		r.expect("allocatable", status.Allocatable.Name("example.com/dongle", "").String()+status.Allocatable.Cpu().String(), "21")
		r.expect("capacity", len(status.Capacity), "3")

		r.meddle(func(node *v1.Node) { delete(node.Status.Capacity, "example.com/dongle") })
		r.expect("allocatable without it", len(r.node().Status.Allocatable), "2")
		r.start()
		r.expect("after a restart, without huge pages that the machine lacks", len(r.node().Status.Capacity), "1")
	})
}

func TestSettersReachTheNode(t *testing.T) {
	withRig(t, func(r *rig) {
		r.start()
		r.SetDevices(amounts("example.com/gpu", "4"), amounts("example.com/gpu", "3"))
		r.expect("known at once", r.Current().Status.Allocatable.Name("example.com/gpu", ""), "3")
		r.SetPressure([]v1.NodeConditionType{v1.NodeDiskPressure})
		r.SetMetadata(map[string]string{"zone": "a", "rack": ""}, map[string]string{"id": "1"})
		r.expect("pressure", condition(r.node().Status.Conditions, v1.NodeDiskPressure).Reason, "KubeletHasDiskPressure")
		r.expect("metadata", r.node().Labels["zone"]+r.node().Annotations["id"], "a1")
		_, labelled := r.node().Labels["rack"]
		r.expect("a label with an empty value", labelled, "true")
		r.SetDevices(nil, nil)
		r.SetMetadata(nil, map[string]string{"id": ""})
		gone, listed := r.node().Status.Capacity["example.com/gpu"]
		r.expect("a plugin that left", listed && gone.IsZero(), "true")
		r.expect("annotations", len(r.node().Annotations), "1")
	})
}

func TestAVolumeCountsAsReportedOnlyOnceWritten(t *testing.T) {
	withRig(t, func(r *rig) {
		reported := func() []v1.UniqueVolumeName {
			time.Sleep(time.Minute) // on the fake clock
			return r.Volumes().Reported
		}
		r.start()
		r.SetVolumesInUse([]v1.UniqueVolumeName{"disk"})
		r.expect("reported", reported(), "[disk]")

		held := make(chan struct{})
		r.server.Refuse(func(kubetest.Call) error { <-held; return nil })
		r.SetVolumesInUse(nil)
		synctest.Wait()
		r.SetVolumesInUse([]v1.UniqueVolumeName{"disk"})
		r.expect("with a removal on its way", reported(), "[]")
		close(held)
		r.expect("reported", reported(), "[disk]")
		r.expect("volumes", r.node().Status.VolumesInUse, "[disk]")
	})
}

func TestAnOlderServerIsNotPatchedForever(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.Mutate(func(o *unstructured.Unstructured) {
			unstructured.RemoveNestedField(o.Object, "status", "declaredFeatures")
		})
		r.start()
		time.Sleep(4 * time.Minute)
		r.expect("patches", r.count("patch", "nodes"), "1")
	})
}

func TestRegistersAgainAndCatchesUp(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.Stop()
		r.start()
		r.expect("a local Node", r.Current().UID == "" && r.Current().Labels[v1.LabelHostname] == "node", "true")
		time.Sleep(time.Hour)
		r.server.Start()
		time.Sleep(5 * time.Second)
		first := r.node().UID
		r.server.Delete("nodes", "", "node")
		time.Sleep(11 * time.Second)
		r.expect("a new Node", r.node().UID != first && r.Current().UID == r.node().UID, "true")
		r.expect("owner of the lease", kubetest.All[coordinationv1.Lease](r.server, "leases")[0].OwnerReferences[0].UID, string(r.node().UID))

		r.reporting.RegisterNode = false
		r.start()
		r.server.Delete("nodes", "", "node")
		time.Sleep(time.Minute)
		r.expect("Nodes without registerNode", len(kubetest.All[v1.Node](r.server, "nodes")), "0")
	})
}

func TestAnExternalCloudProviderOwnsTheAddresses(t *testing.T) {
	withRig(t, func(r *rig) {
		r.options.ExternalCloud = true
		r.start()
		r.expect("taint", r.node().Spec.Taints[0].Key, cloudTaint)
		r.expect("annotation", r.node().Annotations[providedIPAnnotation], "192.0.2.1,2001:db8::1")
		r.meddle(func(node *v1.Node) {
			node.Spec.Taints = nil
			node.Status.Addresses = []v1.NodeAddress{{Type: v1.NodeExternalIP, Address: "198.51.100.1"}, {Type: v1.NodeInternalIP, Address: "10.0.0.1"}}
		})
		r.start()
		r.expect("taints and addresses", len(r.node().Spec.Taints)+len(r.node().Status.Addresses), "2")
		r.expect("host IPs", r.HostIPs(), "[10.0.0.1]")
	})
}

func TestImagesAndPodRanges(t *testing.T) {
	withRig(t, func(r *rig) {
		lists, told := 0, []string{}
		r.reporting.NodeStatusMaxImages = 2
		r.listImages = func(context.Context) ([]*runtimeapi.Image, error) {
			lists++
			return []*runtimeapi.Image{
				{Size: 1, RepoTags: []string{"small"}}, {Size: 9}, {Size: 2, RepoTags: []string{"b", "a"}, RepoDigests: []string{"d"}}, {Size: 3, RepoTags: []string{"big"}},
			}, nil
		}
		r.parts.SetPodCIDRs = func(_ context.Context, cidrs []string) error {
			if told = append(told, cidrs...); len(told) == 1 {
				return errors.New("not now")
			}
			return nil
		}
		r.start()
		r.meddle(func(node *v1.Node) { node.Spec.PodCIDRs = []string{"10.1.0.0/24"} })
		for range 100 {
			r.ImagesChanged()
			time.Sleep(50 * time.Millisecond)
		}
		time.Sleep(time.Minute)
		r.expect("images", r.node().Status.Images, "[{[big] 3} {[d a b] 2}]")
		r.expect("lists", lists, "2")
		r.expect("ranges", told, "[10.1.0.0/24 10.1.0.0/24]")
	})
}

func TestChoosesAReachableLocalAddress(t *testing.T) {
	var candidates []netip.Addr
	for _, text := range []string{"127.0.1.1", "fe80::1", "198.51.100.9", "2001:db8::1", "::ffff:192.0.2.1"} {
		candidates = append(candidates, netip.MustParseAddr(text))
	}
	local := func(ip netip.Addr) bool { return ip != candidates[2] }
	got := fmt.Sprint(choose(candidates, netip.IPv4Unspecified(), local), choose(candidates, netip.IPv6Unspecified(), local),
		choose(candidates[:4], netip.IPv4Unspecified(), local), choose(candidates[:3], netip.IPv4Unspecified(), local))
	if want := "192.0.2.1 2001:db8::1 2001:db8::1 invalid IP"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
