package dropin

import (
	"os"
	"strings"
	"testing"

	"cleat/test/cluster"
)

// withoutAPI turns off the checks of clients that need a cluster.
const withoutAPI = "{authentication: {x509: null, webhook: {enabled: false}}, authorization: {mode: AlwaysAllow}}"

func TestCheckForetellsATakeover(t *testing.T) {
	n := cluster.StartNode(t, cluster.Options{Agent: cluster.Tool("kubelet"), Config: withoutAPI})
	ids := map[string]string{}
	for _, name := range []string{"kept", "edited"} {
		n.Static(t, cluster.Pod(name, cluster.Idle))
	}
	for _, name := range []string{"kept", "edited"} {
		cluster.Eventually(t, name+" runs", func() bool { ids[name] = strings.Join(n.Live(t, name+"-node1"), ""); return ids[name] != "" })
	}
	flags := []string{"--config", cluster.ConfigFile, "--node-ip", n.IP}
	check := func(safe bool, want string, args ...string) {
		t.Helper()
		out, err := n.Try(nil, append([]string{cluster.Cleat(), "check"}, args...)...)
		if (err == nil) != safe || !strings.Contains(out, want) {
			t.Errorf("check %q: want %q, got %v:\n%s", args, want, err, out)
		}
	}
	check(true, "2 static pods would keep running")
	if _, err := n.Try(nil, append([]string{cluster.Cleat()}, flags...)...); err == nil {
		t.Error("cleat ran beside the kubelet")
	}
	n.Stop(t, cluster.Agent)

	const listing = "find /var/lib/kubelet /etc/kubernetes /var/log /sys/fs/cgroup -type d -o -path '/sys/*' -o -printf '%p %T@\n' | sort"
	before := n.Exec(t, "sh", "-c", listing)
	check(false, "would stop 2 running pods", append(flags, "--pod-manifest-path=")...)
	check(false, "correct --root-dir", append(flags, "--root-dir=/var/lib/kubelet/elsewhere")...)
	check(false, "is not in the cgroup", append(flags, "--cgroup-root=/elsewhere")...)
	check(false, "does not answer", append(flags, "--container-runtime-endpoint=unix:///run/nothing.sock")...)
	check(false, "--runonce is not supported", append(flags, "--runonce")...)
	check(true, "kept.yaml: 1 pod", cluster.ManifestDir+"/kept.yaml")
	check(false, "config.yaml", cluster.ConfigFile)
	if after := n.Exec(t, "sh", "-c", listing); after != before || exists(n, "/var/lib/kubelet/cleat") || exists(n, "/var/lib/kubelet/elsewhere") {
		t.Error("a check, or the agent that could not start, changed the node's files")
	}

	write(t, n, cluster.ManifestDir+"/broken.yaml", "kind: [")
	check(false, "broken.yaml: line 1", flags...)
	cluster.Must(t, os.Remove(n.Path(cluster.ManifestDir, "broken.yaml")))
	n.Static(t, cluster.Pod("edited", "echo ran >/m/edited; "+cluster.Idle))
	check(false, "static pod default/edited-node1 would restart", flags...)

	n.SwapAgent(t, cluster.Cleat())
	n.WaitMarks(t, "edited", "ran")
	if live := n.Live(t, "kept-node1"); len(live) != 1 || live[0] != ids["kept"] {
		t.Errorf("the unedited pod has the containers %q, and had %s", live, ids["kept"])
	}
}
