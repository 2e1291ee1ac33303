package dropin

import (
	"encoding/json"
	"errors"
	"net/http"
	"os/exec"
	"regexp"
	"testing"

	"github.com/google/go-cmp/cmp"

	"cleat/internal/config"
	"cleat/test/cluster"
)

func TestEveryFlagOfTheKubeletIsKnown(t *testing.T) {
	help, err := exec.Command(cluster.Tool("kubelet"), "--help").Output()
	cluster.Must(t, err)
	flags := regexp.MustCompile(`(?m)^ {2,6}(?:-\w, )?(--[a-z0-9-]+)`).FindAllSubmatch(help, -1)
	if len(flags) < 100 {
		t.Fatalf("found only %d flags", len(flags))
	}
	for _, flag := range flags {
		if _, _, err := config.Load([]string{string(flag[1]) + "=x", "--version"}); !errors.Is(err, config.ErrVersion) && !errors.Is(err, config.ErrHelp) {
			t.Errorf("%s: %v", flag[1], err)
		}
	}
}

func TestBothAgentsReadOneConfigurationAlike(t *testing.T) {
	n := cluster.StartNode(t, cluster.Options{NoAgent: true, Config: withoutAPI})
	n.Exec(t, "mkdir", "/run/conf.d")
	write(t, n, "/run/conf.d/1.conf", `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
		"maxPods": 7, "evictionHard": {"pid.available": "10"}, "clusterDNS": ["192.0.2.1"], "featureGates": {"MemoryQoS": true}}`)
	configz := func(agent string) (fields map[string]any) {
		n.SwapAgent(t, agent, "--anonymous-auth", "--config-dir=/run/conf.d", "--kube-reserved=cpu=10m", "--kube-reserved=pid=5",
			"--eviction-soft=memory.available<1Mi", "--eviction-soft-grace-period=memory.available=1m", "--register-with-taints=a=b:NoSchedule",
			"--feature-gates=ContainerCheckpoint=false", "--healthz-port=0", "--serialize-image-pulls=false",
			"--cgroup-driver=systemd") // the runtime names the other one
		cluster.Eventually(t, "/configz answers", func() bool {
			reply, err := n.HTTP().Get("https://" + n.IP + ":10250/configz")
			if err != nil {
				return false
			}
			defer reply.Body.Close()
			var body struct{ KubeletConfig map[string]any }
			ok := reply.StatusCode == http.StatusOK && json.NewDecoder(reply.Body).Decode(&body) == nil
			fields = body.KubeletConfig
			return ok
		})
		// Upstream shows here what it worked out for itself.
		for _, field := range []string{"tlsCertFile", "tlsPrivateKeyFile"} {
			delete(fields, field)
		}
		return fields
	}
	if diff := cmp.Diff(configz(cluster.Tool("kubelet")), configz(cluster.Cleat())); diff != "" {
		t.Errorf("-upstream +cleat:\n%s", diff)
	}
}
