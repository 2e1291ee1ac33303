package explain_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/test/cluster"
)

func TestWhatStatusDoesNotShow(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Config: "{singleProcessOOMKill: true}"})
	limited := func(name v1.ResourceName, amount string) func(*v1.Pod, *v1.Container) {
		return func(_ *v1.Pod, c *v1.Container) {
			c.Resources.Limits = v1.ResourceList{name: resource.MustParse(amount)}
		}
	}
	probe := func(words ...string) *v1.Probe {
		return &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: words}}, PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1}
	}
	in := func(pod, script string) { prints(t, c.Node, "exec "+pod+" -- "+script, 0) }
	c.Create(t, pod("leaky", "tail /dev/zero; "+cluster.Idle, limited(v1.ResourceMemory, "32Mi")))
	c.Create(t, pod("starved", "while :; do :; done", limited(v1.ResourceCPU, "100m")))
	c.Create(t, pod("blind", cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.LivenessProbe = probe("/tmp/true") }))
	c.Run(t, pod("flaky", cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.ReadinessProbe = probe("test", "!", "-e", "/tmp/down") }))

	answers(t, c.Node, "blind", 1, "liveness probe of container main checks nothing", "/tmp/true", "no such file")
	in("blind", "ln -s /bin/true /tmp/true")
	answers(t, c.Node, "blind", 0, "running and Ready")

	in("flaky", "touch /tmp/down")
	answers(t, c.Node, "flaky", 1, "fails its readiness probe")
	in("flaky", "rm /tmp/down")
	if out := answers(t, c.Node, "flaky", 0, "running and Ready", "was not ready for"); strings.Count(out, "NotReady main") != 1 {
		t.Errorf("want one outage in the timeline:\n%s", out)
	}

	answers(t, c.Node, "leaky", 1, "OOM killer", "limit is 32Mi")
	answers(t, c.Node, "starved", 1, "heavily throttled", "100m")
	answers(t, c.Node, "--node", 0, "under no pressure")

	cluster.Must(t, os.WriteFile(c.Dir+"/net.d/10-box.conflist", []byte(`{"cniVersion": "1.0.0", "name": "box", "plugins": [{"type": "absent"}]}`), 0o644))
	c.Run(t, pod("after", cluster.Idle, nil))
	for i := range 3 {
		c.Create(t, cluster.Pod(fmt.Sprint("networked-", i), cluster.Idle))
	}
	answers(t, c.Node, "--node", 1, "3 pods are held up", "network plugin (CNI)", "absent")

	c.WaitEvent(t, "leaky", "ProcessOOMKilled")
	c.WaitEvent(t, "starved", "CPUThrottled")

	c.Delete(t, "after")
	cluster.Eventually(t, "the agent logs an exit", func() bool { return strings.Contains(c.Log(cluster.Agent), "Container exited") })
}
