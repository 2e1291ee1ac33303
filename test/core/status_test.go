package core

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	. "cleat/test/cluster"
)

func phaseIsFinalOnlyOnceAllHaveStopped(t *testing.T, c *Cluster) {
	running := c.Run(t, Pod("pair", Gate("pair-main"), Never, WithContainer("first", Gate("pair-first")+"; exit 3")))
	c.Mark(t, "pair-first")
	c.Pods.Wait(t, "pair", "shows the first exit", func(p *v1.Pod) bool { return Status(p, "first").State.Terminated != nil })
	c.Mark(t, "pair-main")
	c.Pods.Wait(t, "pair", "has failed", Failed)
	c.Pods.Always(t, "pair", "ends only with its containers", func(p *v1.Pod) bool {
		return !Ended(p) || Main(p).State.Terminated != nil && Status(p, "first").State.Terminated.ExitCode == 3 && notReady(p)
	})
	c.Pods.AlwaysSince(t, running, "keeps its address", func(p *v1.Pod) bool { return p.Status.PodIP == running.Status.PodIP })
}

// asked counts the node's requests about a pod.
func asked(c *Cluster, verb, pod string, since time.Time) (count int) {
	for _, r := range c.Requests() {
		if r.Verb == verb && r.Object.Resource == "pods" && r.Object.Name == pod && r.At.After(since) {
			count++
		}
	}
	return count
}

func steadyStatusIsNotWrittenButDriftIsRepaired(t *testing.T, c *Cluster) {
	c.Mark(t, "steady")
	ready := c.Run(t, Pod("steady", Idle, readyWhile("steady")))
	since := time.Now()
	Throughout(t, 4*time.Second, "passing probes cause no write", func() bool { return asked(c, "patch", "steady", since) == 0 })

	// The node controller does this to the pods of a node that it has lost sight of.
	patchStatus(t, c, "steady", `{"conditions": [{"type": "Ready", "status": "False"}]}`)
	c.Pods.Wait(t, "steady", "is Ready again", Ready)
	Eventually(t, "the repair took one request", func() bool { return asked(c, "patch", "steady", since) == 1 })
	if gets := asked(c, "get", "steady", time.Time{}); gets > 0 {
		t.Errorf("the node read the pod %d times", gets)
	}
	stillRuns(t, c.Node, ready)
	remove(t, c, "steady")
}

func deletedPodTellsHowItEnded(t *testing.T, c *Cluster) {
	c.Create(t, Pod("willing", `trap "exit 0" TERM; echo up >/m/willing; sleep 9999 & wait`))
	c.Run(t, Pod("deaf", Deaf, Grace(1)))
	c.WaitMarks(t, "willing", "up")
	remove(t, c, "willing", "deaf")
	for name, code := range map[string]int32{"willing": 0, "deaf": 137} {
		last := c.Pods.WaitGone(t, name)
		if end := Main(last).State.Terminated; !Ended(last) || Succeeded(last) != (code == 0) || end == nil || end.ExitCode != code {
			t.Errorf("%s left as %s, with %v", name, last.Status.Phase, end)
		}
		if live := c.Live(t, name); len(live) > 0 {
			t.Errorf("%s is gone but runs %v", name, live)
		}
	}
}

func agentRestartShowsNowhere(t *testing.T, c *Cluster) {
	c.Mark(t, "well")
	c.Create(t, Pod("unwell", Idle, readyWhile("unwell"), HostNetwork))
	c.Run(t, Pod("well", Idle, readyWhile("well")))
	c.Pods.Wait(t, "unwell", "runs", func(p *v1.Pod) bool { return Main(p).State.Running != nil })
	const foreign = `{"conditions": [{"type": "example.com/Audited", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}`
	before := []*v1.Pod{patchStatus(t, c, "well", foreign), patchStatus(t, c, "unwell", foreign)}

	c.RestartAgent(t)
	for _, pod := range before {
		c.Pods.AlwaysSince(t, pod, "has the same status", func(p *v1.Pod) bool { return equality.Semantic.DeepEqual(p.Status, pod.Status) })
		stillRuns(t, c.Node, pod)
	}
	// The status was kept, not frozen: the probes still decide.
	c.Unmark(t, "well")
	c.Mark(t, "unwell")
	c.Pods.Wait(t, "well", "follows its probe", notReady)
	c.Pods.Wait(t, "unwell", "follows its probe", Ready)
	remove(t, c, "well", "unwell")
}

func apiOutageIsCaughtUp(t *testing.T, c *Cluster) {
	running := c.Run(t, Pod("outage", "echo ran >>/m/outage; "+Gate("outage-go")+"; exit 7", Never))
	c.Kill(t, APIServer)
	c.Mark(t, "outage-go")
	static := c.Static(t, Pod("offline", "echo ran >>/m/offline; "+Idle))
	c.WaitMarks(t, "offline", "ran")
	Eventually(t, "the finished pod's sandbox stops", func() bool { return len(c.LiveSandboxes(t, "outage")) == 0 })
	back := time.Now()
	c.Start(t, APIServer)

	end := Main(c.Pods.Wait(t, "outage", "has failed", Failed)).State.Terminated
	if end.ExitCode != 7 || !end.StartedAt.Equal(&Main(running).State.Running.StartedAt) || end.FinishedAt.After(back) {
		t.Errorf("the exit was reported as %v", end)
	}
	stillRuns(t, c.Node, c.Pods.Wait(t, static, "has a Ready mirror", Ready))
	wantMarks(t, c, "outage", "ran")
	wantMarks(t, c, "offline", "ran")
}
