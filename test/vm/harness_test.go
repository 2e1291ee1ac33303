package vm

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"cleat/test/cluster"
)

// TestHarness runs this test binary inside the machine, to show that the project's boxes work on cgroup v2.
func TestHarness(t *testing.T) {
	needMachine(t)
	t.Parallel()
	self, err := os.Executable()
	cluster.Must(t, err)
	m := Boot(t, cluster.StartNode(t, cluster.Options{NoAgent: true}), map[string]string{
		"vm.test": self, "harness": filepath.Join(cluster.Repository(), "test/harness"), "images": filepath.Join(cluster.Tool(""), "../images"),
	})
	t.Log(m.Run(t, fmt.Sprintf(`mkdir -p %[1]q/test /var/cache/cleat
		cp -r /payload/harness %[1]q/test
		ln -s /payload/{bin,images} /var/cache/cleat
		CLEAT_INSIDE_VM=1 CLEAT_AGENT=/payload/bin/cleat /payload/vm.test -test.v -test.run '^TestBoxOnV2$' 2>&1
		test -z "$(find /sys/fs/cgroup -name 'box-*')"`, cluster.Repository())))
}

func TestBoxOnV2(t *testing.T) {
	if os.Getenv("CLEAT_INSIDE_VM") == "" {
		t.Skip("TestHarness runs this")
	}
	n := cluster.StartNode(t, cluster.Options{Memory: 1 << 30, Config: "authentication: null"})
	n.Static(t, cluster.Pod("limited", "cat /sys/fs/cgroup/memory.max >/m/limit; "+cluster.Idle, sized("", "cpu=1 memory=64Mi")))
	n.WaitMarks(t, "limit", "67108864")
	if got := n.Exec(t, "cat", "/sys/fs/cgroup/kubepods/memory.max"); got != "1073741824" {
		t.Errorf("all pods may have %s bytes, in a box of 1Gi", got)
	}
	n.RemoveStatic(t, "limited")
	cluster.Eventually(t, "the pod's cgroup is gone", func() bool {
		return !strings.Contains(n.Exec(t, "ls", "-R", "/sys/fs/cgroup/kubepods"), "/kubepods/pod")
	})
}
