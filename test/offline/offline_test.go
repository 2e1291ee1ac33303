package offline

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

const objects = `
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {key: old}}
---
{apiVersion: v1, kind: Secret, metadata: {name: password}, stringData: {key: hunter2}}
---
{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {clusterIP: 10.96.0.77, ports: [{port: 5432}]}}
`

// needy writes down, at each start, all that it got from the API server.
func needy() *v1.Pod {
	script := `test -s /var/run/secrets/kubernetes.io/serviceaccount/token && test -n "$KUBERNETES_SERVICE_HOST" &&
		echo $SETTING_key $(cat /settings/key) $(cat /password/key) $DB_SERVICE_HOST >>/m/needy; ` + Idle
	named := func(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }
	return Pod("needy", script,
		WithVolume("settings", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: named("settings")}}),
		WithVolume("password", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "password"}}),
		func(p *v1.Pod) {
			p.Spec.NodeSelector = map[string]string{"rack": "7"} // a label that only the API server knows
			p.Spec.Containers[0].EnvFrom = []v1.EnvFromSource{
				{Prefix: "SETTING_", ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: named("settings")}},
				{SecretRef: &v1.SecretEnvSource{LocalObjectReference: named("absent"), Optional: new(true)}},
			}
		})
}

// powerCut ends every pod's processes and unmounts its volumes. The agent must be down.
func powerCut(t *testing.T, n *Node, pods ...string) {
	t.Helper()
	for _, pod := range pods {
		for _, id := range slices.Concat(n.Live(t, pod), n.LiveSandboxes(t, pod)) {
			n.KillTask(t, id)
		}
		Eventually(t, pod+" is dead", func() bool { return len(n.Live(t, pod))+len(n.LiveSandboxes(t, pod)) == 0 })
	}
	n.Exec(t, "sh", "-c", `findmnt -rn -o TARGET | grep ^/var/lib/kubelet/p | sort -r | xargs umount`)
}

// kept is the content of all files of offline recovery.
func kept(n *Node) (content string) {
	paths, _ := filepath.Glob(n.Path("/var/lib/kubelet/cleat/offline/*/*.json"))
	for _, path := range paths {
		data, _ := os.ReadFile(path)
		content += string(data)
	}
	return content
}

func TestOfflineRecovery(t *testing.T) {
	const round, password = "old old hunter2 10.96.0.77", "aHVudGVyMg=="
	c := Start(t, Options{Flags: []string{"--offline-recovery"}})
	c.Apply(t, objects)
	c.Kubectl(t, "label", "node", c.Name, "rack=7")
	c.Create(t, needy())
	c.Create(t, Pod("forced", "echo ran >>/m/forced; "+Idle))
	c.Create(t, Pod("evicted", "echo ran >>/m/evicted; "+Idle))
	c.Create(t, Pod("once", "echo ran >>/m/once; "+Idle, Never))
	all := []string{"needy", "forced", "evicted", "once"}
	for _, name := range all {
		c.Pods.Wait(t, name, "is Ready", Ready)
	}
	c.WaitMarks(t, "needy", round)
	Eventually(t, "the running pods are on disk", func() bool { return strings.Count(kept(c.Node), `"phase":"Running"`) == len(all) })

	// The node hears of none of these changes until it is back.
	c.Kill(t, Agent)
	c.Kubectl(t, "delete", "pod", "forced", "--force", "--grace-period=0")
	c.Delete(t, "evicted")
	c.Kubectl(t, "patch", "configmap", "settings", "-p", `{"data": {"key": "new"}}`)
	c.Kill(t, APIServer)
	powerCut(t, c.Node, all...)
	c.StartAgent(t)

	c.WaitMarks(t, "needy", round+" "+round)
	c.WaitMarks(t, "forced", "ran ran")
	c.WaitMarks(t, "evicted", "ran ran")
	offline := c.Live(t, "needy")

	c.Start(t, APIServer)
	c.Pods.WaitGone(t, "evicted")
	Eventually(t, "the pods that were deleted meanwhile stop", func() bool { return len(c.Live(t, "forced"))+len(c.Live(t, "evicted")) == 0 })
	c.Pods.Wait(t, "once", "has failed with its sandbox", Failed)
	c.WaitMarks(t, "once", "ran")
	pod := c.Pods.Wait(t, "needy", "reports its restart", func(p *v1.Pod) bool { return Ready(p) && Main(p).RestartCount == 1 })
	Eventually(t, "the volume catches up", func() bool { return c.Kubectl(t, "exec", "needy", "--", "cat", "/settings/key") == "new" })
	if live := c.Live(t, "needy"); !slices.Equal(live, offline) || !slices.Equal(live, []string{ID(pod)}) {
		t.Errorf("the pod ran %v offline, runs %v, and reports %s", offline, live, ID(pod))
	}

	if !strings.Contains(kept(c.Node), password) {
		t.Error("the Secret is not kept")
	}
	c.Kubectl(t, "delete", "pod", "needy", "once")
	Eventually(t, "nothing outlives the pods", func() bool { return kept(c.Node) == "" })

	t.Run("a deleted Node is registered again, and owns the mirrors and the lease", func(t *testing.T) {
		name := c.Static(t, Pod("static", Idle, HostNetwork))
		before := c.Pods.Wait(t, name, "is Ready", Ready)
		c.WaitEvent(t, name, "Started")
		if described := c.Kubectl(t, "describe", "pod", name); !strings.Contains(described, "Normal  Started") {
			t.Errorf("the mirror shows no events:\n%s", described)
		}
		c.Kubectl(t, "delete", "node", c.Name, "--wait=false")
		node := c.Nodes.Wait(t, c.Name, "is back", func(n *v1.Node) bool { return n.UID != before.OwnerReferences[0].UID && NodeReady(n) })
		c.Pods.Wait(t, name, "has the new owner and the same container", func(p *v1.Pod) bool {
			return p.OwnerReferences[0].UID == node.UID && Ready(p) && ID(p) == ID(before)
		})
		Eventually(t, "the lease has the new owner", func() bool {
			return c.Kubectl(t, "get", "leases", "-n", v1.NamespaceNodeLease, "-o", "jsonpath={..ownerReferences[0].uid}") == string(node.UID)
		})
	})
}
