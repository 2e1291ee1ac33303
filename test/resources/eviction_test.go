// Package resources tests how the node protects and measures itself, on a node that is small enough to fill.
package resources

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/test/cluster"
)

const mebibyte = 1 << 20

// small is a second node with 1Gi of memory, 1000 process IDs and a disk of 256Mi. Its agent does not run yet.
type small struct {
	*cluster.Node
	c *cluster.Cluster
}

func startSmall(t *testing.T) small {
	t.Helper()
	c := cluster.Start(t, cluster.Options{NoAgent: true})
	return small{c: c, Node: c.AddNode(t, cluster.Options{
		NoAgent: true, Memory: 1024 * mebibyte, PIDs: 1000, Disk: 256 * mebibyte,
		Config: `{evictionPressureTransitionPeriod: 1s, volumeStatsAggPeriod: 1s, readOnlyPort: 10255}`,
	})}
}

// restart gives the agent these settings for eviction and reservation, and no others.
func (s small) restart(t *testing.T, settings string) {
	t.Helper()
	s.Configure(t, `{evictionHard: null, evictionSoft: null, evictionSoftGracePeriod: null, systemReserved: null}`)
	s.Configure(t, settings)
	s.StartAgent(t)
}

func (s small) pod(name, script string, edits ...func(*v1.Pod)) *v1.Pod {
	pod := cluster.Pod(name, script, edits...)
	pod.Spec.NodeName, pod.Spec.AutomountServiceAccountToken = s.Name, new(false)
	return pod
}

func (s small) waitPressure(t *testing.T, condition v1.NodeConditionType, want v1.ConditionStatus) {
	t.Helper()
	s.c.Nodes.Wait(t, s.Name, fmt.Sprint(condition, " is ", want), func(n *v1.Node) bool { return cluster.NodeCondition(n, condition).Status == want })
}

func (s small) waitEvicted(t *testing.T, name, why string) *v1.Pod {
	t.Helper()
	pod := s.c.Pods.Wait(t, name, "has ended", cluster.Ended)
	if !cluster.Failed(pod) || pod.Status.Reason != "Evicted" || !strings.Contains(pod.Status.Message, why) {
		t.Errorf("%s is %s for reason %q: %q; want it evicted with %q", name, pod.Status.Phase, pod.Status.Reason, pod.Status.Message, why)
	}
	if live := s.Live(t, name); len(live) > 0 {
		t.Errorf("%s still runs %v", name, live)
	}
	s.c.WaitEvent(t, name, "Evicted")
	return pod
}

func list(pairs ...string) v1.ResourceList {
	resources := v1.ResourceList{}
	for pair := range slices.Chunk(pairs, 2) {
		resources[v1.ResourceName(pair[0])] = resource.MustParse(pair[1])
	}
	return resources
}

func requests(pairs ...string) func(*v1.Pod) {
	return func(p *v1.Pod) { p.Spec.Containers[0].Resources.Requests = list(pairs...) }
}

func limits(pairs ...string) func(*v1.Pod) {
	return func(p *v1.Pod) { p.Spec.Containers[0].Resources.Limits = list(pairs...) }
}

var scratch = cluster.WithVolume("scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})

// hold keeps memory in use: dd fills its buffer, and then blocks on the pipe.
func hold(mebibytes int) string {
	return fmt.Sprintf("dd if=/dev/zero bs=%dM count=1 | sleep 9999", mebibytes)
}

func TestSmallNode(t *testing.T) {
	s := startSmall(t)
	t.Run("pods", func(t *testing.T) {
		s.restart(t, `{podPidsLimit: 700, systemReserved: {cpu: 500m, memory: 100Mi, pid: "100"}, evictionHard: {memory.available: 24Mi}}`)
		t.Run("cgroups", func(t *testing.T) { t.Parallel(); testCgroups(t, s) })
		t.Run("statistics", func(t *testing.T) { t.Parallel(); testStatistics(t, s) })
		t.Run("storage limits", func(t *testing.T) { t.Parallel(); testStorageLimits(t, s) })
	})
	t.Run("signals", func(t *testing.T) { testSignals(t, s) })
}

func testStorageLimits(t *testing.T, s small) {
	const write = "dd if=/dev/zero bs=1M count=3 >>"
	sized := cluster.WithVolume("scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("2Mi"))}})
	limit := limits("ephemeral-storage", "2Mi")
	within := s.c.Run(t, s.pod("within", "echo a >/scratch/a; "+cluster.Idle, sized, limit, cluster.HostNetwork))
	over := map[*v1.Pod]string{
		s.pod("over-volume", write+"/scratch/a; "+cluster.Idle, sized, cluster.HostNetwork): `EmptyDir volume "scratch" exceeds`,
		s.pod("over-hosts", write+"/etc/hosts; "+cluster.Idle, limit, cluster.HostNetwork):  "total limit of containers 2Mi",
		s.pod("over-layer", write+"/a; "+cluster.Idle, limit, cluster.HostNetwork):          "total limit of containers 2Mi",
	}
	for pod := range over {
		s.c.Create(t, pod)
	}
	for pod, why := range over {
		s.waitEvicted(t, pod.Name, why)
	}
	if live := s.Live(t, "within"); !slices.Equal(live, []string{cluster.ID(within)}) {
		t.Errorf("the pod within its limits runs %v", live)
	}
	s.c.Delete(t, "within")
	s.c.Pods.WaitGone(t, "within")
}

func testSignals(t *testing.T, s small) {
	var disk unix.Statfs_t
	cluster.Must(t, unix.Statfs(s.Path("/var/lib/kubelet"), &disk))
	const files = "seq 3000 | xargs touch; sleep 9999"
	fewerInodes := fmt.Sprintf(`"%d"`, disk.Ffree-2000)
	tests := []struct {
		name, settings, script, resource string
		condition                        v1.NodeConditionType
	}{
		{"memory", `{evictionHard: {memory.available: 400Mi}}`, hold(620), "memory", v1.NodeMemoryPressure},
		{"allocatable", `{evictionHard: {memory.available: 100Mi}, systemReserved: {memory: 700Mi}}`, hold(270), "memory", v1.NodeMemoryPressure},
		{
			"soft", `{evictionSoft: {memory.available: 400Mi}, evictionSoftGracePeriod: {memory.available: 1s}, evictionMaxPodGracePeriod: 20, evictionHard: {memory.available: 1Mi}}`,
			"trap 'echo graceful >/m/soft; exit' TERM; " + hold(620) + " & wait", "memory", v1.NodeMemoryPressure,
		},
		{"pids", `{evictionHard: {pid.available: "500"}}`, "for i in $(seq 550); do sleep 9999 & done; wait", "pids", v1.NodePIDPressure},
		{"nodefs", `{evictionHard: {nodefs.available: 50%}}`, "dd if=/dev/zero of=/scratch/a bs=1M count=150; sleep 9999", "ephemeral-storage", v1.NodeDiskPressure},
		{"imagefs", `{evictionHard: {imagefs.available: 50%}}`, "dd if=/dev/zero of=/scratch/a bs=1M count=150; sleep 9999", "ephemeral-storage", v1.NodeDiskPressure},
		{"nodefs-inodes", `{evictionHard: {nodefs.inodesFree: ` + fewerInodes + `}}`, "cd /scratch; " + files, "inodes", v1.NodeDiskPressure},
		{"imagefs-inodes", `{evictionHard: {imagefs.inodesFree: ` + fewerInodes + `}}`, "cd /scratch; " + files, "inodes", v1.NodeDiskPressure},
	}
	s.c.Nodes.Forget(s.Name)
	bystander := s.c.Run(t, s.pod("bystander", cluster.Idle, cluster.HostNetwork, requests("memory", "20Mi", "ephemeral-storage", "1Mi")))
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			s.restart(t, test.settings)
			s.c.Run(t, s.pod(test.name, cluster.Gate("fill-"+test.name)+"; "+test.script, scratch, cluster.HostNetwork))
			before := len(s.c.Nodes.History(s.Name))
			s.Mark(t, "fill-"+test.name)
			began := time.Now()
			cluster.Eventually(t, "its container has stopped", func() bool { return len(s.Live(t, test.name)) == 0 })
			t.Logf("stopped %v after it was told to fill the node", time.Since(began).Round(10*time.Millisecond))
			pod := s.waitEvicted(t, test.name, "The node was low on resource: "+test.resource)
			if cluster.Condition(pod, v1.DisruptionTarget).Reason != v1.PodReasonTerminationByKubelet {
				t.Errorf("conditions: %v", pod.Status.Conditions)
			}
			cluster.Eventually(t, "the node has reported "+string(test.condition), func() bool {
				return slices.ContainsFunc(s.c.Nodes.History(s.Name)[before:], func(n *v1.Node) bool {
					return cluster.NodeCondition(n, test.condition).Status == v1.ConditionTrue
				})
			})
			s.waitPressure(t, test.condition, v1.ConditionFalse)
			if live := s.Live(t, "bystander"); !slices.Equal(live, []string{cluster.ID(bystander)}) {
				t.Errorf("the bystander runs %v", live)
			}
		})
	}
	s.WaitMarks(t, "soft", "graceful")
	s.c.Nodes.Always(t, s.Name, "is Ready", cluster.NodeReady)
}
