package core

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

func killSandbox(t *testing.T, c *Cluster, pod string) {
	t.Helper()
	live := c.LiveSandboxes(t, pod)
	if len(live) != 1 {
		t.Fatalf("%s has the live sandboxes %v", pod, live)
	}
	c.KillTask(t, live[0])
}

// noSecondSandbox waits for the sandbox to stop. It then has the worker plan again, and looks for another.
func noSecondSandbox(t *testing.T, c *Cluster, pod string) {
	t.Helper()
	Eventually(t, "the sandbox of "+pod+" stops", func() bool { return len(c.LiveSandboxes(t, pod)) == 0 })
	patchStatus(t, c, pod, `{"conditions": [{"type": "Ready", "status": "True"}]}`)
	c.Pods.Wait(t, pod, "is put right", notReady)
	for _, sandbox := range c.Sandboxes(t, pod) {
		if sandbox.Metadata.Attempt > 0 {
			t.Errorf("%s got another sandbox: %v", pod, sandbox)
		}
	}
}

func lostSandboxRerunsInitFirst(t *testing.T, c *Cluster) {
	c.Run(t, Pod("lost", "echo main >>/m/lost; "+Idle, WithInit("init", "echo init >>/m/lost")))
	c.WaitMarks(t, "lost", "init main")
	killSandbox(t, c, "lost")
	pod := c.Pods.Wait(t, "lost", "is restarted", func(p *v1.Pod) bool { return Ready(p) && Main(p).RestartCount == 1 })
	c.WaitMarks(t, "lost", "init main init main")
	stillRuns(t, c.Node, pod)
}

func finishedPodGetsNoNewSandbox(t *testing.T, c *Cluster) {
	c.Create(t, Pod("finished", "echo ran >>/m/finished", OnFailure))
	c.Pods.Wait(t, "finished", "has succeeded", Succeeded)
	noSecondSandbox(t, c, "finished")
	wantMarks(t, c, "finished", "ran")
}

func neverPodFailsWithItsSandbox(t *testing.T, c *Cluster) {
	c.Run(t, Pod("never", "echo ran >>/m/never; "+Deaf, Never, Grace(1)))
	c.WaitMarks(t, "never", "ran")
	killSandbox(t, c, "never")
	c.Pods.Wait(t, "never", "has failed", Failed)
	noSecondSandbox(t, c, "never")
	wantMarks(t, c, "never", "ran")
}

func onFailureRerunsOnlyTheUnfinished(t *testing.T, c *Cluster) {
	c.Create(t, Pod("half", "echo ran >>/m/half-main; "+Deaf, OnFailure, Grace(1), WithContainer("done", "echo ran >>/m/half-done")))
	c.Pods.Wait(t, "half", "is half done", func(p *v1.Pod) bool { return Main(p).Ready && Status(p, "done").State.Terminated != nil })
	c.WaitMarks(t, "half-main", "ran")
	killSandbox(t, c, "half")
	pod := c.Pods.Wait(t, "half", "is restarted", func(p *v1.Pod) bool { return Main(p).Ready && Main(p).RestartCount == 1 })
	c.WaitMarks(t, "half-main", "ran ran")
	wantMarks(t, c, "half-done", "ran")
	stillRuns(t, c.Node, pod)
	remove(t, c, "half")
}
