package vm

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"cleat/test/cluster"
)

func needMachine(t *testing.T) {
	t.Helper()
	if os.Getenv("CLEAT_VM") == "" {
		t.Skip("run `make test-vm`")
	}
}

// node is the machine as node1 of a control plane that runs outside it.
type node struct {
	*Machine
	c      *cluster.Cluster
	driver string
}

func TestSystemdDriver(t *testing.T)  { testNode(t, "systemd") }
func TestCgroupfsDriver(t *testing.T) { testNode(t, "cgroupfs") }

// bootNode starts no agent. The files are added to its payload.
func bootNode(t *testing.T, driver string, files map[string]string) node {
	needMachine(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoAgent: true})
	payload := map[string]string{
		"kubelet.conf": c.Path("/etc/kubernetes/kubelet.conf"), "ca.crt": c.Path("/etc/kubernetes/pki/ca.crt"), "bin/kubelet": cluster.Tool("kubelet"),
	}
	maps.Copy(payload, files)
	n := node{c: c, driver: driver, Machine: Boot(t, c.Node, payload)}
	n.Run(t, "bash /payload/install "+driver+" 256M; echo vm.nr_hugepages=8 >/etc/sysctl.d/hugepages.conf; sysctl -q --system")
	return n
}

// runAgent has cleat.service run one of the payload's agents.
func (n node) runAgent(t *testing.T, program string) {
	n.Run(t, "sed -i 's|^ExecStart=[^ ]*|ExecStart=/payload/bin/"+program+"|' /etc/systemd/system/cleat.service; systemctl daemon-reload; systemctl restart cleat")
}

func startNode(t *testing.T, driver string) node {
	n := bootNode(t, driver, nil)
	n.Run(t, "systemctl enable --quiet --now cleat.service") // returns once cleat has told systemd that it is ready
	n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady)
	return n
}

func testNode(t *testing.T, driver string) {
	n := startNode(t, driver)
	t.Run("host", n.testHost)
	t.Run("limits", n.testLimits)
	t.Run("statistics", n.testStatistics)
	t.Run("resize", n.testResize)
	t.Run("watchdog", n.testWatchdog)
	t.Run("removal", n.testRemoval)
	t.Run("OOM", n.testOOM)
	t.Run("eviction", n.testEviction)
	t.Run("reboot", n.testReboot)
}

func sized(requests, limits string) func(*v1.Pod) {
	parse := func(text string) v1.ResourceList {
		list := v1.ResourceList{}
		for pair := range strings.FieldsSeq(text) {
			name, amount, _ := strings.Cut(pair, "=")
			list[v1.ResourceName(name)] = resource.MustParse(amount)
		}
		return list
	}
	return func(p *v1.Pod) {
		p.Spec.Containers[0].Resources = v1.ResourceRequirements{Requests: parse(requests), Limits: parse(limits)}
	}
}

func hold(mebibytes int) string {
	return fmt.Sprintf("dd if=/dev/zero bs=%dM count=1 | sleep 9999", mebibytes)
}

// group is the folder of kubepods, or of the groups below it with these names.
func (n node) group(names ...string) string {
	dir, slice := "/sys/fs/cgroup", ""
	for _, name := range append([]string{"kubepods"}, names...) {
		if n.driver == "systemd" {
			slice = strings.TrimPrefix(slice+"-"+strings.ReplaceAll(name, "-", "_"), "-")
			name = slice + ".slice"
		}
		dir += "/" + name
	}
	return dir
}

// groupsOf finds the folders of a running pod and of its main container.
func (n node) groupsOf(t *testing.T, name string) (pod, container string) {
	t.Helper()
	p := n.c.Pods.Wait(t, name, "is Ready", cluster.Ready)
	pod = n.group("pod" + string(p.UID))
	if p.Status.QOSClass != v1.PodQOSGuaranteed {
		pod = n.group(strings.ToLower(string(p.Status.QOSClass)), "pod"+string(p.UID))
	}
	return pod, pod + "/*" + cluster.ID(p) + "*"
}

// expect checks the output of several commands, which it runs in one go.
func (n node) expect(t *testing.T, outputs map[string]string) {
	t.Helper()
	var commands []string
	var script strings.Builder
	for command := range outputs {
		commands = append(commands, command)
		fmt.Fprintf(&script, "echo =$(%s 2>&1)\n", command)
	}
	for i, got := range strings.Split(n.Run(t, script.String()), "\n") {
		if want := outputs[commands[i]]; got != "="+want {
			t.Errorf("%s prints %q, want %q", commands[i], got[1:], want)
		}
	}
}

func (n node) testHost(t *testing.T) {
	n.expect(t, map[string]string{
		"stat -fc %T /sys/fs/cgroup":                  "cgroup2fs",
		"sysctl -n vm.overcommit_memory kernel.panic": "1 10",
		"cat /proc/$(pidof cleat)/oom_score_adj":      "-999",
		"cat /sys/fs/cgroup/system.slice/cpu.weight":  "20",
		"cat " + n.group() + "/cpu.weight":            "59",
		"cat " + n.group() + "/hugetlb.2MB.max":       "16777216",
	})
	cluster.Eventually(t, "the firewall's chain is there", func() bool { return strings.Contains(n.Run(t, "iptables -S"), "localnet") })
	status := n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady).Status
	if held := status.Capacity.Memory().Value() - status.Allocatable.Memory().Value(); held != (256+1024+16)<<20 || status.NodeInfo.Swap == nil {
		t.Errorf("%d bytes are held back, and swap is %v", held, status.NodeInfo.Swap)
	}
	n.expect(t, map[string]string{"cat " + n.group() + "/memory.max": strconv.FormatInt(status.Capacity.Memory().Value()-256<<20, 10)})
}

func (n node) testLimits(t *testing.T) {
	n.c.Create(t, cluster.Pod("guaranteed", cluster.Idle, cluster.HostNetwork, sized("", "cpu=255m memory=64Mi hugepages-2Mi=4Mi")))
	n.c.Create(t, cluster.Pod("burstable", hold(50)+" & "+cluster.Idle, sized("cpu=500m memory=100Mi", "cpu=1 memory=200Mi")))
	n.c.Create(t, cluster.Pod("besteffort", cluster.Idle, cluster.HostNetwork))
	guaranteed, inGuaranteed := n.groupsOf(t, "guaranteed")
	burstable, inBurstable := n.groupsOf(t, "burstable")
	bestEffort, inBestEffort := n.groupsOf(t, "besteffort")
	score := func(container string) string {
		return "cat /proc/$(head -1 " + container + "/cgroup.procs)/oom_score_adj"
	}
	files := map[string]string{
		"cat " + guaranteed + "/{cpu.weight,memory.max,memory.min,pids.max,hugetlb.2MB.max}": "10 67108864 67108864 500 4194304",
		"cat " + guaranteed + "/cpu.max":                                         map[string]string{"cgroupfs": "25500 100000", "systemd": "26000 100000"}[n.driver],
		"cat " + burstable + "/{cpu.weight,cpu.max,memory.max,memory.low}":       "20 100000 100000 209715200 104857600",
		"cat " + bestEffort + "/{cpu.weight,cpu.max,memory.max,hugetlb.2MB.max}": "1 max 100000 max 0",
		"cat " + n.group("burstable") + "/{cpu.weight,memory.low}":               "20 104857600",
		"cat " + n.group("besteffort") + "/cpu.weight":                           "1",
		"cat " + n.group() + "/{cpu.weight,memory.min}":                          "59 171966464",
		"cat " + inGuaranteed + "/{memory.max,memory.swap.max}":                  "67108864 0",
		"echo $(($(cat " + inBurstable + "/memory.swap.max) / 2 >> 20))":         "6", // half of its share of the swap, in MiB
		score(inGuaranteed): "-997", score(inBestEffort): "1000",
		// The upstream kubelet would kill a pod that lacks one of these.
		"grep -owE 'cpu|cpuset|memory|hugetlb|pids' " + bestEffort + "/cgroup.controllers": "cpuset cpu memory hugetlb pids",
	}
	n.expect(t, files)
	// This one is the runtime's to keep, and Debian 12's runc and systemd lose it in a reload.
	n.expect(t, map[string]string{"cat " + inGuaranteed + "/memory.oom.group": "1"})
	n.Run(t, "systemctl daemon-reload")
	n.expect(t, files)
}

func (n node) testStatistics(t *testing.T) {
	var summary statsapi.Summary
	var pod statsapi.PodStats
	cluster.Eventually(t, "the summary shows the pod's memory", func() bool {
		cluster.Must(t, json.Unmarshal([]byte(n.c.AgentGet(t, "/stats/summary")), &summary))
		i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.Name == "burstable" })
		pod = summary.Pods[max(i, 0)]
		return i >= 0 && *pod.Containers[0].Memory.WorkingSetBytes>>20 >= 50
	})
	main := pod.Containers[0]
	if *main.Memory.WorkingSetBytes>>20 > 55 || *main.CPU.UsageCoreNanoSeconds == 0 || main.CPU.PSI == nil || pod.IO == nil || pod.Network == nil ||
		*summary.Node.Memory.WorkingSetBytes < *pod.Memory.WorkingSetBytes || *summary.Node.CPU.UsageNanoCores == 0 || *summary.Node.Swap.SwapAvailableBytes == 0 {
		t.Errorf("the summary is not what runs: %s", n.c.AgentGet(t, "/stats/summary"))
	}
	for path, wanted := range map[string][]string{
		"/metrics/resource": {"\nnode_cpu_usage_seconds_total ", "\nresource_scrape_error 0", `container_swap_limit_bytes{container="main"`},
		"/metrics/cadvisor": {`container_fs_reads_bytes_total{container="",device="/dev/vda"`, `container_pressure_cpu_waiting_seconds_total{container="main"`},
	} {
		page := n.c.AgentGet(t, path)
		for _, want := range wanted {
			if !strings.Contains(page, want) {
				t.Errorf("%s lacks %s", path, want)
			}
		}
	}
}

func (n node) testResize(t *testing.T) {
	pod, container := n.groupsOf(t, "burstable")
	for _, size := range []struct{ cpu, memory, files string }{{"1500m", "300Mi", "150000 100000 314572800"}, {"600m", "128Mi", "60000 100000 134217728"}} {
		n.c.Kubectl(t, "patch", "pod", "burstable", "--subresource", "resize", "-p",
			fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": %q, "memory": %q}}}]}}`, size.cpu, size.memory))
		n.c.Pods.Wait(t, "burstable", "is resized", func(p *v1.Pod) bool {
			resources := cluster.Main(p).Resources
			return resources != nil && resources.Limits.Memory().String() == size.memory && cluster.Condition(p, v1.PodResizeInProgress).Status == ""
		})
		n.Run(t, "systemctl daemon-reload")
		n.expect(t, map[string]string{"cat " + pod + "/{cpu.max,memory.max}": size.files, "cat " + container + "/{cpu.max,memory.max}": size.files})
	}
}

func (n node) testWatchdog(t *testing.T) {
	const restarts = "systemctl show --value -p NRestarts cleat"
	pod, container := n.groupsOf(t, "burstable")
	processes := n.Run(t, "echo $(cat "+container+"/cgroup.procs)")
	n.expect(t, map[string]string{restarts: "0"})
	n.Run(t, "systemctl kill --kill-who main --signal STOP cleat")
	cluster.Eventually(t, "systemd has restarted the frozen agent", func() bool { return n.Run(t, restarts+"; systemctl is-active cleat || :") == "1\nactive" })
	n.expect(t, map[string]string{"cat " + container + "/cgroup.procs": processes, "cat " + pod + "/memory.max": "134217728"})
}

func (n node) testRemoval(t *testing.T) {
	n.remove(t, "guaranteed", "burstable", "besteffort")
	n.expect(t, map[string]string{
		"find " + n.group() + " -type d | wc -l":                    "3",
		"systemctl list-units --no-legend 'kubepods*-pod*' | wc -l": "0",
		"cat " + n.group("burstable") + "/{cpu.weight,memory.low}":  "1 0",
	})
}

func (n node) testOOM(t *testing.T) {
	// containerd misses a kill that comes before it has begun to watch.
	n.c.Run(t, cluster.Pod("oom", cluster.Gate("hog")+"; "+hold(100), cluster.Never, cluster.HostNetwork, sized("", "cpu=1 memory=32Mi")))
	n.Run(t, "touch /run/marks/hog")
	if ended := cluster.Main(n.c.Pods.Wait(t, "oom", "has failed", cluster.Failed)).State.Terminated; ended.Reason != "OOMKilled" {
		t.Errorf("it ended as %+v", ended)
	}
	// This has the machine's kernel act as if all memory were gone. A BestEffort pod must be its first choice.
	n.c.Run(t, cluster.Pod("victim", "exec sleep 9999", cluster.Never, cluster.HostNetwork))
	n.Run(t, "echo f >/proc/sysrq-trigger")
	if event := n.c.WaitEvent(t, n.c.Name, "SystemOOM"); !strings.Contains(event.Message, "victim process: sleep") {
		t.Errorf("the event says %q", event.Message)
	}
	n.c.Pods.Wait(t, "victim", "has failed", cluster.Failed)
}

func (n node) testEviction(t *testing.T) {
	n.c.Create(t, cluster.Pod("hog", hold(1000), cluster.Never, cluster.HostNetwork))
	if status := n.c.Pods.Wait(t, "hog", "has failed", cluster.Failed).Status; status.Reason != "Evicted" {
		t.Errorf("it ended as %s: %s", status.Reason, status.Message)
	}
	cluster.Eventually(t, "a new pod is admitted again", func() bool {
		probe := n.c.Create(t, cluster.Pod("", "true", cluster.Never, cluster.HostNetwork, func(p *v1.Pod) { p.GenerateName = "after-" }))
		return cluster.Succeeded(n.c.Pods.Wait(t, probe.Name, "has ended", cluster.Ended))
	})
}

func (n node) testReboot(t *testing.T) {
	// The ordinary pod takes longer than logind would wait if cleat had not raised its limit.
	leaves := func(name string, seconds int) string {
		return fmt.Sprintf("trap 'sleep %d; echo %s >>/m/order; exit 0' TERM; sleep 9999 & wait", seconds, name)
	}
	manifest, err := json.Marshal(cluster.Pod("static", leaves("last", 0), cluster.HostNetwork, func(p *v1.Pod) { p.Spec.NodeName = "" }))
	cluster.Must(t, err)
	n.Run(t, "cat >/etc/kubernetes/manifests/static.yaml <<'END'\n"+string(manifest)+"\nEND")
	n.c.Run(t, cluster.Pod("ordinary", leaves("first", 7)))
	n.c.Run(t, cluster.Pod("critical", leaves("last", 0), cluster.HostNetwork, func(p *v1.Pod) {
		p.Namespace, p.Spec.PriorityClassName, p.Spec.AutomountServiceAccountToken = "kube-system", "system-node-critical", new(false)
	}))
	static := n.c.Pods.Wait(t, "static-node1", "is Ready", cluster.Ready)
	boot := n.WaitBoot(t, "")

	n.Run(t, "systemctl reboot")
	n.c.Nodes.Wait(t, n.c.Name, "says that it is shutting down", func(node *v1.Node) bool {
		return strings.Contains(cluster.NodeCondition(node, v1.NodeReady).Message, "shutting down")
	})
	n.c.Create(t, cluster.Pod("late", cluster.Idle))
	for name, reason := range map[string]string{"late": "NodeShutdown", "ordinary": "Terminated", "kube-system/critical": "Terminated"} {
		if status := n.c.Pods.Wait(t, name, "has ended", cluster.Ended).Status; status.Reason != reason {
			t.Errorf("%s ended as %s: %s", name, status.Reason, status.Message)
		}
	}
	n.c.Nodes.Always(t, n.c.Name, "has not rebooted before its pods' ends were reported", func(node *v1.Node) bool { return node.Status.NodeInfo.BootID == boot })

	boot = n.WaitBoot(t, boot)
	n.c.Nodes.Wait(t, n.c.Name, "is Ready after the reboot", func(node *v1.Node) bool { return node.Status.NodeInfo.BootID == boot && cluster.NodeReady(node) })
	n.c.WaitEvent(t, n.c.Name, "Rebooted")
	n.c.Pods.Wait(t, "static-node1", "runs again", func(p *v1.Pod) bool { return cluster.Ready(p) && cluster.ID(p) != cluster.ID(static) })
	n.c.Run(t, cluster.Pod("after", cluster.Idle))
	if page := n.c.AgentGet(t, "/metrics"); !strings.Contains(page, "\nkubelet_graceful_shutdown_end_time_seconds 1") {
		t.Error("the metrics do not tell of the shutdown")
	}
	const lastBoot = "journalctl -b -1 -o short-monotonic | grep -E "
	t.Log(n.Run(t, lastBoot+"'stopping pods|holding off|System is rebooting|Journal stopped'"))
	n.expect(t, map[string]string{
		"cat /run/marks/order": "first last last",
		// Neither cleat nor logind had to wait out its time.
		lastBoot + "'did not stop within|inhibitor timeout'": "",
	})
}
