package vm

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

const nfsClaim = `
apiVersion: v1
kind: PersistentVolume
metadata: {name: export}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteMany]
  mountOptions: [nfsvers=4.1]
  nfs: {server: 127.0.0.1, path: /srv/export}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: export}
spec: {accessModes: [ReadWriteMany], volumeName: export, resources: {requests: {storage: 1Gi}}}
`

// TestNFS needs the machine for its kernel, which has both a client and a server.
func TestNFS(t *testing.T) {
	n := startNode(t, "systemd")
	const mounts = "grep -c 'kubelet/pods/.* nfs4 ' /proc/mounts"
	n.Run(t, `mkdir -p /srv/export
		echo '/srv/export 127.0.0.1(rw,no_root_squash,no_subtree_check)' >/etc/exports
		nfsconf --set nfsd grace-time 10 && nfsconf --set nfsd lease-time 10
		systemctl start nfs-server`)
	n.c.Apply(t, nfsClaim)
	using := func(source v1.VolumeSource, subPath string) func(*v1.Pod) {
		return func(p *v1.Pod) {
			p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "data", VolumeSource: source})
			main := &p.Spec.Containers[0]
			main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/data", SubPath: subPath})
		}
	}
	claim := v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "export"}}
	readOnly := v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: "127.0.0.1", Path: "/srv/export", ReadOnly: true}}

	writer := n.c.Run(t, cluster.Pod("writer", "echo kept >/data/file; "+cluster.Idle, cluster.HostNetwork, using(claim, "db")))
	n.c.Create(t, cluster.Pod("reader", "until grep -q kept /data/db/file; do sleep 1; done; ! touch /data/more",
		cluster.Never, cluster.HostNetwork, using(readOnly, "")))
	if reader := n.c.Pods.Wait(t, "reader", "has ended", cluster.Ended); !cluster.Succeeded(reader) {
		t.Error("a read-only volume took a write")
	}
	cluster.Eventually(t, "only the writer's volume and subPath are mounted", func() bool { return n.Run(t, mounts) == "2" })
	n.expect(t, map[string]string{"grep -c 'kubelet/pods/.*vers=4.1' /proc/mounts": "2"})

	// A hard mount waits for its server for ever. The agent has to start, and serve other pods, all the same.
	n.Run(t, "iptables -I INPUT -p tcp --dport 2049 -j DROP; systemctl kill --kill-who main --signal KILL cleat; systemctl restart cleat")
	n.c.Create(t, cluster.Pod("latecomer", cluster.Idle, cluster.HostNetwork, using(claim, "")))
	n.c.Run(t, cluster.Pod("bystander", cluster.Idle, cluster.HostNetwork))
	if summary := n.c.AgentGet(t, "/stats/summary"); !strings.Contains(summary, "bystander") {
		t.Errorf("the summary lacks the bystander: %s", summary)
	}
	n.c.Delete(t, "bystander")
	n.c.Pods.WaitGone(t, "bystander")
	if event := n.c.WaitEvent(t, "latecomer", "FailedMount"); !strings.Contains(event.Message, "NFS server 127.0.0.1") {
		t.Errorf("the event does not name the server: %s", event.Message)
	}
	n.c.Pods.AlwaysSince(t, writer, "kept its container", func(p *v1.Pod) bool { return cluster.Ready(p) && cluster.ID(p) == cluster.ID(writer) })

	n.c.Delete(t, "writer")
	n.Run(t, "iptables -D INPUT -p tcp --dport 2049 -j DROP")
	n.c.Pods.Wait(t, "latecomer", "is Ready", cluster.Ready)
	n.c.Delete(t, "latecomer")
	n.c.Pods.WaitGone(t, "writer")
	n.c.Pods.WaitGone(t, "latecomer")
	n.expect(t, map[string]string{mounts: "0", "cat /srv/export/db/file": "kept"})
}
