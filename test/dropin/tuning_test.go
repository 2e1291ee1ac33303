package dropin

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"cleat/test/cluster"
)

func TestTuningTheRuntimeRestartsNoPodAndKeepsStatistics(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Options{Agent: cluster.Tool("kubelet")})
	pod := c.Run(t, cluster.Pod("busy", "while :; do :; done", func(p *v1.Pod) {
		p.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("200m")}
	}))
	c.Stop(t, cluster.Agent)
	installUnit(t, c.Node, cluster.Tool("kubelet"))
	c.Exec(t, "sh", "-ec", `printf '[Service]\nExecStart=\nExecStart=/run/bin/kubelet --config %s --kubeconfig /etc/kubernetes/kubelet.conf --node-ip %s\n' "$1" "$2" \
			>/etc/systemd/system/kubelet.service.d/10-kubeadm.conf
		systemctl start kubelet.service`, "-", cluster.ConfigFile, c.IP)
	says := func(want string, command ...string) {
		t.Helper()
		cluster.Eventually(t, strings.Join(command, " ")+" says: "+want, func() bool {
			out, _ := c.Command(t.Context(), command...).CombinedOutput()
			return strings.Contains(string(out), want)
		})
	}
	runsAndIsMeasured := func(cleat bool) {
		t.Helper()
		c.Nodes.Wait(t, c.Name, "has that agent", func(n *v1.Node) bool { return cluster.NodeReady(n) && runsCleat(n) == cleat })
		cluster.Eventually(t, "the container is seen to use its 200 millicores", func() bool {
			var summary stats.Summary
			page, _ := c.Try(nil, "kubectl", "get", "--raw", "/api/v1/nodes/node1/proxy/stats/summary")
			if json.Unmarshal([]byte(page), &summary) != nil || len(summary.Pods) == 0 || len(summary.Pods[0].Containers) == 0 {
				return false
			}
			used := summary.Pods[0].Containers[0].CPU
			return used != nil && used.UsageNanoCores != nil && *used.UsageNanoCores > 150e6 && *used.UsageNanoCores < 250e6
		})
		c.Pods.AlwaysSince(t, pod, "kept its container", func(p *v1.Pod) bool { return cluster.ID(p) == cluster.ID(pod) })
	}

	file := filepath.Join(c.Dir, "containerd.toml")
	brief := c.Exec(t, "cat", file)
	// One file lacks the setting's section, and the other spells out every default.
	for _, config := range []string{brief, c.Exec(t, "sh", "-c", `containerd --config "$0" config migrate 2>/dev/null`, file)} {
		cluster.Must(t, os.WriteFile(file, []byte(config+"\n"), 0o644))
		says("millicores for 1 pod", "cleat", "check")
		t.Log(c.Exec(t, "cleat-swap", "in", "--tune-runtime"))
		says("only every 5m", "cleat", "check")
		runsAndIsMeasured(true)
		t.Log(c.Exec(t, "cleat-swap", "back"))
		if after := c.Exec(t, "cat", file); after != config {
			t.Errorf("containerd's config was left as:\n%s", after)
		}
		runsAndIsMeasured(false)
	}
	says("samples every container each second", "cleat", "check")
}
