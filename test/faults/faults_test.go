// Package faults breaks a real node in real ways. Each pod must reach the state that its spec asks for once the
// fault heals, and nothing untrue may be reported on the way.
package faults

import (
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

const stateDir = "/var/lib/kubelet/cleat"

func TestFaults(t *testing.T) {
	c := Start(t, Options{NoAgent: true})
	// The records get a small disk of their own, so that it can fill up without setting off eviction.
	Must(t, os.MkdirAll(c.Path(stateDir), 0o700))
	c.Exec(t, "mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", stateDir)
	c.StartAgent(t)
	c.Nodes.Wait(t, c.Name, "is Ready", NodeReady)
	bystander := c.Run(t, Pod("bystander", Idle))

	// Noticing a silent connection takes long, so another node does that meanwhile.
	linked := make(chan bool)
	go func() { linked <- t.Run("broken API connections", func(t *testing.T) { brokenLinks(t, c) }) }()
	defer func() { <-linked }()

	for _, fault := range []struct {
		name string
		test func(*testing.T, *Cluster)
	}{
		{"agent killed under churn", func(t *testing.T, c *Cluster) { killUnderChurn(t, c, Agent, 6) }},
		{"one pod's runtime calls hang", hungPod},
		{"full state disk", fullDisk},
		{"truncated state files", truncatedState},
		{"containerd killed under churn", func(t *testing.T, c *Cluster) { killUnderChurn(t, c, Containerd, 2) }},
	} {
		if !t.Run(fault.name, func(t *testing.T) {
			if fault.test(t, c); t.Failed() {
				return
			}
			awaitTidy(t, c, bystander)
			undisturbed(t, c, c.Node, bystander)
		}) {
			return // the next would only find this one's mess
		}
	}
}

func undisturbed(t *testing.T, c *Cluster, n *Node, pod *v1.Pod) {
	t.Helper()
	if live := n.Live(t, pod.Name); !slices.Equal(live, []string{ID(pod)}) {
		t.Errorf("%s runs %v, not %s", pod.Name, live, ID(pod))
	}
	c.Pods.AlwaysSince(t, pod, "runs the same container", func(p *v1.Pod) bool {
		return p.Status.Phase == v1.PodRunning && Main(p).State.Running != nil && ID(p) == ID(pod) && p.Status.PodIP == pod.Status.PodIP
	})
}

func killUnderChurn(t *testing.T, c *Cluster, program string, times int) {
	churn(t, c, func(t *testing.T) {
		for range times {
			made := serial.Load()
			Eventually(t, "pods come and go", func() bool { return serial.Load() > made })
			time.Sleep(rand.N(time.Second)) // the moment of the kill is what varies
			c.Kill(t, program)
			c.Start(t, program)
		}
	})
}

func remove(t *testing.T, c *Cluster, names ...string) {
	t.Helper()
	for _, name := range names {
		c.Delete(t, name)
	}
	for _, name := range names {
		c.Pods.WaitGone(t, name)
	}
}

// hungPod freezes the shim through which containerd does everything for one pod.
func hungPod(t *testing.T, c *Cluster) {
	c.Run(t, Pod("hung", Idle, Grace(1)))
	shim := c.Exec(t, "pgrep", "-f", "shim-runc-v2 .*-id "+c.LiveSandboxes(t, "hung")[0])
	c.Exec(t, "kill", "-STOP", shim)
	c.Delete(t, "hung")
	deleted := c.Pods.Wait(t, "hung", "is being deleted", func(p *v1.Pod) bool { return p.DeletionTimestamp != nil })
	for range 3 {
		cycle(t, c)
	}
	c.Pods.AlwaysSince(t, deleted, "is not said to have stopped", func(p *v1.Pod) bool { return !Ended(p) && Main(p).State.Running != nil })
	if node := c.Nodes.History(c.Name); !NodeReady(node[len(node)-1]) {
		t.Error("one pod made the node NotReady")
	}
	c.Exec(t, "kill", "-CONT", shim)
	c.Pods.WaitGone(t, "hung")
}

func fullDisk(t *testing.T, c *Cluster) {
	c.Run(t, Pod("leaving", Idle, HostNetwork))
	c.Run(t, Pod("finishing", Gate("finish")+"; echo ran >>/m/finishing", Never, HostNetwork))
	ballast := c.Path(stateDir, "ballast")
	if err := os.WriteFile(ballast, make([]byte, 8<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("the disk did not fill up: %v", err)
	}
	// What cannot be written down is not done: a crash could have it done twice.
	c.Create(t, Pod("arriving", "echo ran >>/m/arriving", Never, HostNetwork))
	Eventually(t, "the agent says that the disk is full", func() bool { return strings.Contains(c.Log(Agent), "no space left on device") })
	if c.Marks("arriving") != "" {
		t.Error("a run-once pod ran with no record of it")
	}
	// What has happened is still reported, and pods can still leave, which is how a disk gets room again.
	c.Mark(t, "finish")
	c.Pods.Wait(t, "finishing", "has succeeded", Succeeded)
	remove(t, c, "leaving")

	Must(t, os.Remove(ballast))
	c.Pods.Wait(t, "arriving", "has succeeded", Succeeded)
	remove(t, c, "arriving", "finishing")
	if ran := c.Marks("arriving") + " " + c.Marks("finishing"); ran != "ran ran" {
		t.Errorf("the two run-once pods wrote %q", ran)
	}
}

func truncatedState(t *testing.T, c *Cluster) {
	static := c.Static(t, Pod("static", Idle, HostNetwork))
	c.Create(t, Pod("done", "echo ran >>/m/done", Never, HostNetwork))
	once := c.Run(t, Pod("once", "echo ran >>/m/once; "+Gate("once-go"), Never, HostNetwork))
	mirror := c.Pods.Wait(t, static, "is Ready", Ready)
	c.Pods.Wait(t, "done", "has succeeded", Succeeded)

	c.Kill(t, Agent)
	cut := 0
	Must(t, filepath.WalkDir(c.Path(stateDir), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		cut++
		return os.Truncate(path, int64(cut%2*20)) // some to nothing, some mid-record
	}))
	if cut < 4 {
		t.Fatalf("only %d records were there to damage", cut)
	}
	c.Start(t, Agent)
	cycle(t, c)
	undisturbed(t, c, c.Node, once)
	undisturbed(t, c, c.Node, mirror)
	c.Mark(t, "once-go")
	c.Pods.Wait(t, "once", "has succeeded", Succeeded)
	c.RemoveStatic(t, "static")
	remove(t, c, "once", "done")
	if ran := c.Marks("once") + " " + c.Marks("done"); ran != "ran ran" {
		t.Errorf("the two run-once pods wrote %q", ran)
	}
}
