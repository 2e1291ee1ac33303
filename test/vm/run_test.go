package vm

import (
	"path/filepath"
	"strings"
	"testing"

	"cleat/test/cluster"
)

// TestRunOnV2 runs the demo's example where a box cannot: on cgroup v2, from a cgroup that systemd owns.
func TestRunOnV2(t *testing.T) {
	needMachine(t)
	t.Parallel()
	m := Boot(t, cluster.StartNode(t, cluster.Options{NoAgent: true}), map[string]string{"examples": filepath.Join(cluster.Repository(), "examples")})
	out := m.Run(t, `cp -r /payload/examples /root
		/root/examples/make-image /root/examples/images/busybox.tar
		cat /sys/fs/cgroup/cgroup.subtree_control
		PATH=$PATH:/payload/bin cleat run /root/examples/hello.yaml 2>&1
		test -z "$(find /sys/fs/cgroup /var/tmp -name 'cleat-run-*')"`)
	t.Log(out)
	if !strings.Contains(out, "hello/client | Hello from the pod") {
		t.Error("the client got no page")
	}
}
