package faults

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "cleat/test/cluster"
)

// Each part is held to all the cases, also those that another runtime's ways gave rise to.
func TestPlayedRuntimes(t *testing.T) {
	for _, part := range Parts {
		t.Run(part, func(t *testing.T) {
			t.Parallel()
			testRuntime(t, part)
		})
	}
}

func TestRuntime(t *testing.T) {
	t.Parallel()
	testRuntime(t, "")
}

func testRuntime(t *testing.T, runtime string) {
	c := Start(t, Options{Runtime: runtime})
	for name, check := range map[string]func(*testing.T, *Cluster){
		"a start that fails backs off": startThatFails, "a removed container is replaced": removedContainer,
		"exec and statistics work": execAndStatistics,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); check(t, c) })
	}
}

func startThatFails(t *testing.T, c *Cluster) {
	missing := func(p *v1.Pod) { p.Spec.Containers[0].Command = []string{"/no-such-program"} }
	c.Create(t, Pod("loops", "", HostNetwork, missing))
	c.Create(t, Pod("once", "", HostNetwork, Never, missing))
	c.Pods.Wait(t, "loops", "backs off", func(p *v1.Pod) bool {
		return Main(p).State.Waiting != nil && Main(p).State.Waiting.Reason == "CrashLoopBackOff"
	})
	ended := Main(c.Pods.Wait(t, "once", "has failed", Failed)).State.Terminated
	if ended.Reason != "StartError" || !strings.Contains(ended.Message, "no-such-program") {
		t.Errorf("got %+v", ended)
	}
}

func removedContainer(t *testing.T, c *Cluster) {
	first := ID(c.Run(t, Pod("removed", Idle, HostNetwork)))
	_, err := c.Runtime.RemoveContainer(t.Context(), &runtimeapi.RemoveContainerRequest{ContainerId: first})
	Must(t, err)
	c.Pods.Wait(t, "removed", "runs again", func(p *v1.Pod) bool { return Ready(p) && ID(p) != first })
	c.Delete(t, "removed")
	c.Pods.WaitGone(t, "removed")
}

func execAndStatistics(t *testing.T, c *Cluster) {
	c.Run(t, Pod("measured", Idle, HostNetwork))
	checkExecAndStatistics(t, c)
}

func checkExecAndStatistics(t *testing.T, c *Cluster) {
	if got := c.Kubectl(t, "exec", "measured", "--", "echo", "heard"); got != "heard" {
		t.Errorf("exec prints %q", got)
	}
	for route, want := range map[string]string{
		"metrics/resource":                       `container_memory_working_set_bytes{container="main",namespace="default",pod="measured"}`,
		"stats/summary?only_cpu_and_memory=true": `"containers":[{"name":"main"`,
	} {
		Eventually(t, route+" has the container", func() bool {
			page, err := c.Client.CoreV1().RESTClient().Get().RequestURI("/api/v1/nodes/node1/proxy/" + route).DoRaw(t.Context())
			return err == nil && strings.Contains(string(page), want)
		})
	}
}

// gVisor has a kernel of its own, so the host sees neither a container's processes nor its cgroup.
func TestGVisor(t *testing.T) {
	if os.Getenv("RUNTIME") != "gvisor" {
		t.Skip("run `make test-matrix ONLY=gvisor`")
	}
	c := Start(t, Options{})
	c.Apply(t, "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: sandboxed}, handler: gvisor}")
	sandboxed := func(p *v1.Pod) { p.Spec.RuntimeClassName = new("sandboxed") }
	probed := func(p *v1.Pod) {
		p.Spec.Containers[0].ReadinessProbe = &v1.Probe{TimeoutSeconds: 10, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}}
	}
	c.Run(t, Pod("measured", "dmesg | head -n 1; "+Gate("exit"), sandboxed, probed, WithInit("first", "true")))
	if log := c.Kubectl(t, "logs", "measured", "-c", "main"); !strings.Contains(log, "gVisor") {
		t.Errorf("its kernel says %q", log)
	}
	checkExecAndStatistics(t, c)
	c.Mark(t, "exit")
	c.Pods.Wait(t, "measured", "has run again", func(p *v1.Pod) bool { return Main(p).RestartCount > 0 })
	c.Create(t, Pod("job", "exit 3", sandboxed, Never))
	if ended := Main(c.Pods.Wait(t, "job", "has failed", Failed)).State.Terminated; ended.ExitCode != 3 {
		t.Errorf("it ended as %+v", ended)
	}
	c.Delete(t, "measured")
	c.Pods.WaitGone(t, "measured")
}
