package core

import (
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	. "cleat/test/cluster"
)

func mirrorComesBackAndPodIsUntouched(t *testing.T, c *Cluster) {
	name := c.Static(t, Pod("mirrored", "echo hello; "+Idle))
	first := c.Pods.Wait(t, name, "is Ready", Ready)
	c.Delete(t, name)
	second := c.Pods.Wait(t, name, "has a new Ready mirror", func(p *v1.Pod) bool { return p.UID != first.UID && Ready(p) })
	if ID(second) != ID(first) || second.Status.PodIP != first.Status.PodIP {
		t.Errorf("the new mirror has another status: %v", second.Status)
	}
	stillRuns(t, c.Node, first)
	if log := c.Kubectl(t, "logs", name); log != "hello" {
		t.Errorf("its log is %q", log)
	}
	c.RemoveStatic(t, "mirrored")
	c.Pods.WaitGone(t, name)
	Eventually(t, "the pod stops", func() bool { return len(c.Live(t, name)) == 0 })
}

func brokenManifestLeavesItsPodAlone(t *testing.T, c *Cluster) {
	name := c.Static(t, Pod("broken", "echo v1 >>/m/broken; "+Idle, HostNetwork))
	first := c.Pods.Wait(t, name, "is Ready", Ready)
	Must(t, os.WriteFile(c.Path(ManifestDir, "broken.yaml"), []byte("kind: Pod\napiVersion: v1\nspec: {containers: 7}\n"), 0o644))
	Eventually(t, "the log names the file and the field", func() bool {
		_, after, _ := strings.Cut(c.Log(Agent), "broken.yaml")
		return strings.Contains(after, "spec.containers")
	})
	Throughout(t, time.Second, "the pod runs on", func() bool { return len(c.Live(t, name)) == 1 })
	stillRuns(t, c.Node, first)

	c.Static(t, Pod("broken", "echo v2 >>/m/broken; "+Idle, HostNetwork))
	stillRuns(t, c.Node, c.Pods.Wait(t, name, "is replaced", func(p *v1.Pod) bool { return p.UID != first.UID && Ready(p) }))
	c.WaitMarks(t, "broken", "v1 v2")
}

func class(name string) func(*v1.Pod) { return func(p *v1.Pod) { p.Spec.PriorityClassName = name } }

func staticPodPreemptsOnlyOrdinaryPods(t *testing.T, c *Cluster) {
	node := c.Nodes.Wait(t, c.Name, "is Ready", NodeReady)
	third := func(p *v1.Pod) {
		p.Spec.Containers[0].Resources.Requests = v1.ResourceList{
			v1.ResourceCPU: *resource.NewMilliQuantity(node.Status.Allocatable.Cpu().MilliValue()/3, resource.DecimalSI),
		}
	}
	resident := c.Static(t, Pod("resident", Idle, HostNetwork, third))
	spared := []*v1.Pod{
		c.Run(t, Pod("critical", Idle, HostNetwork, third, class("system-cluster-critical"))),
		c.Pods.Wait(t, resident, "is Ready", Ready),
	}
	c.Run(t, Pod("ordinary", Idle, HostNetwork, third))

	needy := c.Static(t, Pod("needy", Idle, HostNetwork, third))
	c.Pods.Wait(t, needy, "is Ready", Ready)
	if victim := c.Pods.Wait(t, "ordinary", "has ended", Ended); victim.Status.Reason != "Preempting" || len(c.Live(t, "ordinary")) > 0 {
		t.Errorf("the ordinary pod ended as %v", victim.Status)
	}
	for _, pod := range spared {
		stillRuns(t, c.Node, pod)
	}
	c.RemoveStatic(t, "needy")
	c.RemoveStatic(t, "resident")
	remove(t, c, "critical")
}

func pressureEvictsNoProtectedPod(t *testing.T, c *Cluster) {
	n := c.AddNode(t, Options{Disk: 160 << 20}) // pressure begins below 100 MiB free
	there := func(p *v1.Pod) { p.Spec.NodeName = n.Name }
	scratch := WithVolume("scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	hog := n.Static(t, Pod("hog", Gate("fill")+"; dd if=/dev/zero of=/scratch/fill bs=1M count=80; "+Idle,
		HostNetwork, scratch, class("system-node-critical")))
	plain := n.Static(t, Pod("plain", Idle, HostNetwork))
	c.Create(t, Pod("evicted", Idle, HostNetwork, there))
	c.Create(t, Pod("system", Idle, HostNetwork, there, class("system-node-critical")))
	var spared []*v1.Pod
	for _, name := range []string{hog, plain, "system"} {
		spared = append(spared, c.Pods.Wait(t, name, "is Ready", Ready))
	}
	c.Pods.Wait(t, "evicted", "is Ready", Ready)

	n.Mark(t, "fill")
	c.Nodes.Wait(t, n.Name, "is under pressure", func(n *v1.Node) bool { return NodeCondition(n, v1.NodeDiskPressure).Status == v1.ConditionTrue })
	if victim := c.Pods.Wait(t, "evicted", "has failed", Failed); victim.Status.Reason != "Evicted" || len(n.Live(t, "evicted")) > 0 {
		t.Errorf("the ordinary pod ended as %v", victim.Status)
	}
	// The pressure lasts, and only protected pods are left. One more is admitted before it has a mirror.
	late := n.Static(t, Pod("late", Idle, HostNetwork, class("system-node-critical")))
	spared = append(spared, c.Pods.Wait(t, late, "is Ready", Ready))
	Throughout(t, 3*time.Second, "protected pods run on", func() bool {
		for _, pod := range spared {
			stillRuns(t, n, pod)
		}
		return !t.Failed()
	})
}
