package core

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	. "cleat/test/cluster"
)

func nodeKeepsWhatOthersWrote(t *testing.T, c *Cluster) {
	patch := func(patch string, subresource ...string) {
		_, err := c.Client.CoreV1().Nodes().Patch(t.Context(), c.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
		Must(t, err)
	}
	own := c.Nodes.Wait(t, c.Name, "is Ready", NodeReady).Status.Addresses
	patch(`{"metadata": {"labels": {"example.com/rack": "7"}, "annotations": {"example.com/owner": "storage"}},
		"spec": {"taints": [{"key": "example.com/reserved", "effect": "PreferNoSchedule"}]}}`)
	patch(`{"status": {"capacity": {"example.com/dongle": "2"}, "addresses": [{"type": "ExternalIP", "address": "203.0.113.9"}],
		"conditions": [{"type": "example.com/FanBroken", "status": "False", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}}`, "status")
	written := c.Nodes.Wait(t, c.Name, "has the extended resource, and its own addresses alone", func(n *v1.Node) bool {
		dongles := n.Status.Allocatable["example.com/dongle"]
		return dongles.Value() == 2 && slices.Equal(n.Status.Addresses, own)
	})

	c.RestartAgent(t)
	c.Nodes.AlwaysSince(t, written, "keeps what others wrote", func(n *v1.Node) bool {
		return equality.Semantic.DeepEqual(
			[]any{n.Spec, n.Labels, n.Annotations, n.Status.Capacity, NodeCondition(n, "example.com/FanBroken")},
			[]any{written.Spec, written.Labels, written.Annotations, written.Status.Capacity, NodeCondition(written, "example.com/FanBroken")})
	})
	for _, r := range c.Requests() {
		if r.Object.Resource == "nodes" && r.Verb == "update" {
			t.Errorf("the node was replaced, not patched: %v", r)
		}
	}
}

func nodeNotReady(n *v1.Node) bool { return NodeCondition(n, v1.NodeReady).Status == v1.ConditionFalse }

func missingNetworkStopsOnlyPodsThatNeedIt(t *testing.T, c *Cluster) {
	path := filepath.Join(c.Dir, "net.d/10-box.conflist")
	config, err := os.ReadFile(path)
	Must(t, err)
	Must(t, os.Remove(path))
	c.Nodes.Wait(t, c.Name, "is not Ready", nodeNotReady)
	c.Create(t, Pod("networked", Idle))
	c.Run(t, Pod("hosted", Idle, HostNetwork))
	if sandboxes := c.Sandboxes(t, "networked"); len(sandboxes) > 0 {
		t.Errorf("a sandbox was made without a network: %v", sandboxes)
	}
	Must(t, os.WriteFile(path, config, 0o644))
	c.Nodes.Wait(t, c.Name, "is Ready again", NodeReady)
	c.Pods.Wait(t, "networked", "is Ready", Ready)
}

func deadRuntimeMakesNodeNotReady(t *testing.T, c *Cluster) {
	bystander := c.Run(t, Pod("bystander", Idle, HostNetwork))
	c.Kill(t, Containerd)
	c.Nodes.Wait(t, c.Name, "is not Ready", nodeNotReady)
	c.Start(t, Containerd)
	c.Nodes.Wait(t, c.Name, "is Ready again", NodeReady)
	c.Pods.Wait(t, "bystander", "is Ready", Ready)
	stillRuns(t, c.Node, bystander)
}
