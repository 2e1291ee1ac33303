package devices

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/plugin"
	"cleat/test/cluster"
)

// showing is a script that notes which device the container was given.
func showing(mark string) string { return "ls /tmp | grep ^Dev >>/m/" + mark + "; " + cluster.Idle }

func TestPluginsInACluster(t *testing.T) {
	c := cluster.Start(t, cluster.Options{})
	offers := func(count int64) func(*v1.Node) bool { return offering(Resource, count) }
	health := func(want v1.ResourceHealthStatus) func(*v1.Pod) bool {
		return func(p *v1.Pod) bool {
			status := cluster.Main(p).AllocatedResourcesStatus
			return len(status) == 1 && status[0].Name == Resource && len(status[0].Resources) == 1 && status[0].Resources[0].Health == want
		}
	}

	t.Run("the sample device plugin", func(t *testing.T) {
		c.Run(t, SamplePlugin(func(p *v1.Pod) { p.Spec.Containers[0].Env = []v1.EnvVar{{Name: "CDI_ENABLED", Value: "1"}} }))
		node := c.Nodes.Wait(t, c.Name, "offers the devices", offers(2))
		c.Run(t, cluster.Pod("stays", "echo $CDI_DEVICE >/m/cdi; "+showing("stays"), Asking(1), cluster.HostNetwork))
		c.Run(t, cluster.Pod("leaves", showing("leaves"), Asking(1), cluster.HostNetwork))
		c.WaitMarks(t, "cdi", "CDI-Dev-1")
		c.WaitMarks(t, "leaves", "Dev-2")
		c.Create(t, cluster.Pod("third", cluster.Idle, Asking(1)))
		c.Pods.Wait(t, "third", "is rejected", func(p *v1.Pod) bool { return p.Status.Reason == "OutOf"+string(Resource) })
		if row := c.Kubectl(t, "get", "pod", "third"); !strings.Contains(row, "OutOf"+string(Resource)) {
			t.Errorf("kubectl hides the reason:\n%s", row)
		}
		stays := c.Pods.Wait(t, "stays", "has a healthy device", health(v1.ResourceHealthStatusHealthy))

		// A pod that goes while the agent is down frees its device for one that comes meanwhile.
		c.Kill(t, cluster.Agent)
		c.Kubectl(t, "delete", "pod", "leaves", "--force", "--grace-period=0")
		c.Create(t, cluster.Pod("heir", showing("heir"), Asking(1), cluster.HostNetwork))
		c.StartAgent(t)
		c.WaitMarks(t, "heir", "Dev-2")
		if live := c.Live(t, "leaves"); len(live) > 0 {
			t.Errorf("its device was handed on while %v ran", live)
		}
		c.Nodes.AlwaysSince(t, node, "offered the devices throughout", offers(2))

		c.Delete(t, "sample-plugin")
		c.Nodes.Wait(t, c.Name, "withdraws the devices", offers(0))
		c.Pods.Wait(t, "stays", "no longer knows its device's health", health(v1.ResourceHealthStatusUnknown))
		if live := c.Live(t, "stays"); !slices.Equal(live, []string{cluster.ID(stays)}) {
			t.Errorf("the pod that stayed now runs %v", live)
		}
		c.Kubectl(t, "delete", "pod", "stays", "heir") // a DRA test wants their devices
	})
	t.Run("Kubernetes' DRA tests", func(t *testing.T) { runDRATests(t, c) })
}

// assignments is what the pod resources socket says, as "pod:device:cpus:bytes".
func assignments(t *testing.T, n *cluster.Node) (lines []string, offered int) {
	conn, err := plugin.Dial(n.Path("/var/lib/kubelet/pod-resources/kubelet.sock"))
	cluster.Must(t, err)
	defer conn.Close()
	client := podresources.NewPodResourcesListerClient(conn)
	list, _ := client.List(t.Context(), &podresources.ListPodResourcesRequest{}) // empty until the agent is up
	for _, pod := range list.GetPodResources() {
		for _, c := range pod.GetContainers() {
			var bytes uint64
			for _, block := range c.GetMemory() {
				bytes += block.GetSize()
			}
			for _, device := range c.GetDevices() {
				lines = append(lines, fmt.Sprintf("%s:%s:%d:%d", strings.TrimSuffix(pod.GetName(), "-node1"), device.GetDeviceIds()[0], len(c.GetCpuIds()), bytes))
			}
		}
	}
	slices.Sort(lines)
	all, _ := client.GetAllocatableResources(t.Context(), &podresources.AllocatableResourcesRequest{})
	return lines, len(all.GetDevices())
}

func TestAssignmentsSurviveSwapsWithUpstream(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("an exclusive CPU needs a second for everything else")
	}
	n := cluster.StartNode(t, cluster.Options{Config: `
authentication: {x509: null, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
fileCheckFrequency: 1s
cpuManagerPolicy: static
reservedSystemCPUs: "0"
memoryManagerPolicy: Static
evictionHard: {memory.available: 100Mi}
reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]
topologyManagerPolicy: single-numa-node`})
	// Upstream keeps only those static pods whose manifests give a UID.
	static := func(pod *v1.Pod) string {
		pod.UID = types.UID("uid-" + pod.Name)
		return n.Static(t, pod)
	}
	expect := func(want ...string) {
		t.Helper()
		cluster.Eventually(t, fmt.Sprint("the agent knows the plugin, and lists ", want), func() bool {
			got, offered := assignments(t, n)
			return offered == 2 && slices.Equal(got, want)
		})
	}
	noting := func(mark string) string {
		return "while :; do awk '/Cpus_allowed_list/ {print $2}' /proc/self/status >/m/." + mark + "; mv /m/." + mark + " /m/" + mark + "; sleep 0.3; done"
	}
	online, err := os.ReadFile("/sys/devices/system/cpu/online")
	cluster.Must(t, err)
	everyCPU := strings.TrimSpace(string(online))

	static(SamplePlugin())
	static(cluster.Pod("shared", noting("shared"), cluster.HostNetwork, cluster.Grace(1)))
	n.WaitMarks(t, "shared", everyCPU)
	expect()
	pinned := static(cluster.Pod("pinned", noting("pinned"), Asking(1), Limit("cpu", "1"), Limit("memory", "64Mi"), cluster.HostNetwork, cluster.Grace(1)))
	const first = "pinned:Dev-1:1:67108864"
	expect(first)
	cluster.Eventually(t, "the pinned pod has one CPU, which the other has left", func() bool {
		own, rest := cpus(t, n.Marks("pinned")), cpus(t, n.Marks("shared"))
		return own.Size() == 1 && own.Intersection(rest).IsEmpty() && own.Union(rest).Equals(cpus(t, everyCPU))
	})
	container := n.Live(t, pinned)

	n.SwapAgent(t, cluster.Tool("kubelet"))
	expect(first)
	second := static(cluster.Pod("second", showing("second"), Asking(1), cluster.HostNetwork))
	n.WaitMarks(t, "second", "Dev-2")

	n.StartAgent(t)
	expect(first, "second:Dev-2:0:0")
	n.KillTask(t, n.Live(t, second)[0])
	n.WaitMarks(t, "second", "Dev-2 Dev-2")
	if now := n.Live(t, pinned); !slices.Equal(now, container) {
		t.Errorf("the pinned pod ran %v, and now runs %v", container, now)
	}
	n.RemoveStatic(t, "pinned")
	n.WaitMarks(t, "shared", everyCPU)
}

func cpus(t *testing.T, list string) cpuset.CPUSet {
	set, err := cpuset.Parse(list)
	cluster.Must(t, err)
	return set
}
