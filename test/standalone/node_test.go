package standalone

import (
	"io"
	"os"
	"strings"
	"testing"

	. "cleat/test/cluster"
)

// Without a kubeconfig the agent is made of other parts, which no test with a cluster reaches.
func TestNodeWithoutAPIServer(t *testing.T) {
	t.Parallel()
	n := StartNode(t, Options{})
	name := n.Static(t, Pod("alone", "echo started >>/m/alone; echo hello; "+Idle))
	n.WaitMarks(t, "alone", "started")
	Eventually(t, "cleat pods shows it running", func() bool {
		out, _ := n.Try(nil, Cleat(), "pods")
		return strings.Contains(out, name) && strings.Contains(out, "Running")
	})
	if log := n.Exec(t, Cleat(), "logs", name); log != "hello" {
		t.Errorf("its log is %q", log)
	}
	if !strings.Contains(n.Log(Agent), "reason=Started") {
		t.Error("events, which have nowhere else to go, are not in the log")
	}
	response, err := n.HTTP().Get("http://127.0.0.1:10248/healthz")
	Must(t, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); string(body) != "ok" {
		t.Errorf("/healthz says %q", body)
	}

	n.StartAgent(t)
	n.Static(t, Pod("later", "echo started >>/m/later; "+Idle, HostNetwork))
	n.WaitMarks(t, "later", "started")
	if marks := n.Marks("alone"); marks != "started" {
		t.Errorf("after a restart of the agent, the pod has written %q", marks)
	}

	// Nobody will ever confirm a pod's end, so it must leave without that.
	n.RemoveStatic(t, "alone")
	Eventually(t, "the pod leaves", func() bool {
		out, err := n.Try(nil, Cleat(), "pods")
		folders, _ := os.ReadDir(n.Path("/var/lib/kubelet/pods"))
		return err == nil && !strings.Contains(out, name) && len(folders) == 1 && len(n.Sandboxes(t, name)) == 0
	})
}
