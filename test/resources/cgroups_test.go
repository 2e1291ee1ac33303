package resources

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"cleat/test/cluster"
)

// control reads a cgroup file under whichever of its two names this machine has, and checks it against that version's value.
func (s small) control(t *testing.T, group, v1File, v1Value, v2File, v2Value string) {
	t.Helper()
	controller, _, _ := strings.Cut(v1File, ".")
	path, want := s.Path("/sys/fs/cgroup", controller, group, v1File), v1Value
	if _, err := os.Stat(s.Path("/sys/fs/cgroup/cgroup.controllers")); err == nil {
		path, want = s.Path("/sys/fs/cgroup", group, v2File), v2Value
	}
	if got, err := os.ReadFile(path); strings.TrimSpace(string(got)) != want {
		t.Errorf("%s holds %q, %v; want %s", path, got, err, want)
	}
}

func testCgroups(t *testing.T, s small) {
	pod := s.c.Run(t, s.pod("sized", cluster.Idle, cluster.HostNetwork, requests("cpu", "250m", "memory", "32Mi"), limits("cpu", "500m", "memory", "64Mi")))
	node := s.c.Nodes.Wait(t, s.Name, "is Ready", cluster.NodeReady)
	if got := node.Status.Allocatable.Memory().String(); got != "900Mi" {
		t.Errorf("allocatable memory is %s, of %s", got, node.Status.Capacity.Memory())
	}
	group := "kubepods/burstable/pod" + string(pod.UID)
	s.control(t, "kubepods", "memory.limit_in_bytes", "968884224", "memory.max", "968884224") // 924Mi
	s.control(t, "kubepods", "pids.max", "900", "pids.max", "900")
	s.control(t, "kubepods/besteffort", "cpu.shares", "2", "cpu.weight", "1")
	s.control(t, "kubepods/burstable", "cpu.shares", "256", "cpu.weight", "10")
	s.control(t, group, "cpu.cfs_quota_us", "50000", "cpu.max", "50000 100000")
	s.control(t, group, "memory.limit_in_bytes", "67108864", "memory.max", "67108864")
	s.control(t, group, "pids.max", "700", "pids.max", "700")

	s.c.Delete(t, pod.Name)
	s.c.Pods.WaitGone(t, pod.Name)
	s.control(t, "kubepods/burstable", "cpu.shares", "2", "cpu.weight", "1")
	for _, pattern := range []string{group, "*/" + group} {
		if left, _ := filepath.Glob(s.Path("/sys/fs/cgroup", pattern)); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	}
}

func (s small) get(t *testing.T, path string) []byte {
	t.Helper()
	reply, err := s.HTTP().Get("http://" + s.IP + ":10255" + path)
	cluster.Must(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	cluster.Must(t, err)
	return body
}

func testStatistics(t *testing.T, s small) {
	s.c.Run(t, s.pod("measured", "dd if=/dev/zero of=/scratch/a bs=1M count=5; "+hold(100)+" & "+cluster.Idle, scratch,
		cluster.WithVolume("memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})))
	var summary statsapi.Summary
	var pod statsapi.PodStats
	cluster.Eventually(t, "the summary shows the pod's memory and files", func() bool {
		summary = statsapi.Summary{}
		cluster.Must(t, json.Unmarshal(s.get(t, "/stats/summary"), &summary))
		i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.Name == "measured" })
		if i < 0 {
			return false
		}
		pod = summary.Pods[i]
		return len(pod.Containers) == 1 && *pod.Containers[0].Memory.RSSBytes/mebibyte >= 100 && *pod.EphemeralStorage.UsedBytes/mebibyte == 5
	})
	node := summary.Node
	for what, holds := range map[string]bool{
		"the pod's working set is its buffer and its file": *pod.Memory.WorkingSetBytes/mebibyte >= 105 && *pod.Memory.WorkingSetBytes/mebibyte < 115,
		"the pod has both volumes":                         len(pod.VolumeStats) == 2,
		"the pod has a network":                            pod.Network != nil && pod.Network.Name == "eth0",
		"the pod has processes":                            *pod.ProcessStats.ProcessCount >= 4,
		"the container has a rate of CPU use":              pod.Containers[0].CPU.UsageNanoCores != nil,
		"the node's memory adds up":                        *node.Memory.AvailableBytes+*node.Memory.WorkingSetBytes == 1024*mebibyte,
		"the node has its disks":                           *node.Fs.CapacityBytes == 256*mebibyte && *node.Runtime.ImageFs.CapacityBytes == 256*mebibyte,
		"the node has its process IDs":                     *node.Rlimit.MaxPID == 1000,
	} {
		if !holds {
			t.Errorf("not so: %s\n%s", what, s.get(t, "/stats/summary"))
		}
	}
	for path, want := range map[string]string{
		"/metrics/resource": `container_memory_working_set_bytes{container="main",namespace="default",pod="measured"} 1.`,
		"/metrics/cadvisor": `container_cpu_usage_seconds_total{container="main",cpu="total",id="/kubepods/besteffort/pod` + pod.PodRef.UID,
		"/metrics":          `kubelet_runtime_operations_total{operation_type="start_container"}`,
	} {
		if page := string(s.get(t, path)); !strings.Contains(page, want) {
			t.Errorf("%s lacks %s:\n%s", path, want, page)
		}
	}
	s.c.Delete(t, "measured")
	s.c.Pods.WaitGone(t, "measured")
}
