package vm

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

const (
	iqn      = "iqn.2001-04.test.example:"
	password = "open-sesame-12"
	// The target "open" has two disks for anyone. "locked" has one, for one initiator with a password, at two portals.
	targets = `printf 'defaults {\n find_multipaths yes\n}\n' >/etc/multipath.conf
		systemctl start tgt iscsid multipathd
		tgt() { tgtadm --lld iscsi "$@"; }
		for disk in 1 2 3; do truncate -s 32M /srv/disk$disk; done
		tgt -o new -m target -t 1 -T ` + iqn + `open
		tgt -o new -m logicalunit -t 1 -l 1 -b /srv/disk1
		tgt -o new -m logicalunit -t 1 -l 2 -b /srv/disk2
		tgt -o bind -m target -t 1 -I ALL
		tgt -o new -m target -t 2 -T ` + iqn + `locked
		tgt -o new -m logicalunit -t 2 -l 1 -b /srv/disk3
		tgt -o bind -m target -t 2 --initiator-name ` + iqn + `us
		tgt -o new -m account -u user -p ` + password + `
		tgt -o bind -m account -t 2 -u user`
	// leftOfISCSI prints sessions, disks, multipath devices and folders.
	leftOfISCSI = `ls /sys/class/iscsi_session; ls /sys/block | grep -E '^(sd|dm-)' || :
		find /var/lib/kubelet/plugins -path '*iface-*'; grep -rl ` + password + ` /etc/iscsi/nodes /var/lib/iscsi/nodes 2>/dev/null || :`
)

func iscsiClaim(name, mode, source string) string {
	return fmt.Sprintf(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s}
spec: {capacity: {storage: 32Mi}, accessModes: [ReadWriteOnce], volumeMode: %[2]s, iscsi: {%[3]s}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %[1]s}
spec: {accessModes: [ReadWriteOnce], volumeMode: %[2]s, volumeName: %[1]s, resources: {requests: {storage: 32Mi}}}
`, name, mode, source)
}

func claimed(name string) v1.VolumeSource {
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

func asDevice(p *v1.Pod) {
	p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "raw", VolumeSource: claimed("raw")})
	p.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "raw", DevicePath: "/dev/raw"}}
}

func (n node) setPassword(t *testing.T, password string) {
	n.c.Apply(t, fmt.Sprintf(`{apiVersion: v1, kind: Secret, metadata: {name: chap}, type: kubernetes.io/iscsi-chap, stringData: {
  node.session.auth.username: user, node.session.auth.password: %[1]s,
  discovery.sendtargets.auth.username: user, discovery.sendtargets.auth.password: %[1]s}}`, password))
}

func (n node) remove(t *testing.T, pods ...string) {
	t.Helper()
	for _, name := range pods {
		n.c.Delete(t, name)
	}
	for _, name := range pods {
		n.c.Pods.WaitGone(t, name)
	}
}

func (n node) awaitNoISCSI(t *testing.T) {
	t.Helper()
	n.c.Nodes.Wait(t, n.c.Name, "has no volume in use", func(node *v1.Node) bool { return len(node.Status.VolumesInUse) == 0 })
	if left := n.Run(t, leftOfISCSI); left != "" {
		t.Errorf("these are left: %s", left)
	}
}

// TestISCSI has the kernel's initiator, open-iscsi and multipathd use a tgt server.
func TestISCSI(t *testing.T) {
	n := startNode(t, "systemd")
	n.Run(t, targets)
	n.c.Apply(t, iscsiClaim("files", "Filesystem", "targetPortal: 127.0.0.1, lun: 1, fsType: ext4, iqn: '"+iqn+"open'"))
	n.c.Apply(t, iscsiClaim("raw", "Block", "targetPortal: '127.0.0.1:3260', lun: 2, iqn: '"+iqn+"open'"))
	writer := cluster.Pod("writer", "echo kept >/data/file; "+cluster.Idle, cluster.HostNetwork, cluster.WithVolume("data", claimed("files")))
	writer.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(7)), FSGroup: new(int64(8))}
	startWriters := func(t *testing.T) {
		n.c.Create(t, cluster.Pod("raw", "echo plain >/dev/raw; sync; "+cluster.Idle, cluster.HostNetwork, asDevice))
		n.c.Run(t, writer)
		n.c.Pods.Wait(t, "raw", "is Ready", cluster.Ready)
	}

	t.Run("two disks of one target", func(t *testing.T) {
		startWriters(t)
		inUse := fmt.Sprint(n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady).Status.VolumesInUse)
		if want := fmt.Sprintf("[%[1]s:3260:%[2]sopen:2 %[1]s:%[2]sopen:1]", "kubernetes.io/iscsi/127.0.0.1", iqn); inUse != want {
			t.Errorf("in use are %s, want %s", inUse, want)
		}
		n.Run(t, "systemctl kill --kill-who main --signal KILL cleat; systemctl restart cleat")
		n.remove(t, "raw")
		n.c.Nodes.Wait(t, n.c.Name, "has one volume in use", func(node *v1.Node) bool { return len(node.Status.VolumesInUse) == 1 })
		n.expect(t, map[string]string{"cd /var/lib/kubelet/pods/*/volumes/*iscsi/files; echo more >>file; sync file; stat -c %u:%g file": "7:8"})
		n.remove(t, "writer")
		n.awaitNoISCSI(t)
		n.expect(t, map[string]string{"debugfs -R 'cat file' /srv/disk1 2>/dev/null | cat": "kept more", "head -n 1 /srv/disk2": "plain"})
	})

	t.Run("read-only and inline", func(t *testing.T) {
		inline := v1.VolumeSource{ISCSI: &v1.ISCSIVolumeSource{TargetPortal: "localhost", IQN: iqn + "open", Lun: 1, ReadOnly: true}}
		n.c.Create(t, cluster.Pod("reader", "grep more /data/file && ! touch /data/new", cluster.Never, cluster.HostNetwork, cluster.WithVolume("data", inline)))
		if !cluster.Succeeded(n.c.Pods.Wait(t, "reader", "has ended", cluster.Ended)) {
			t.Error("it lacks the file, or could write")
		}
		n.awaitNoISCSI(t)
	})

	t.Run("either agent undoes the other's", func(t *testing.T) {
		startWriters(t)
		n.runAgent(t, "kubelet")
		n.remove(t, "raw", "writer")
		n.c.Nodes.Wait(t, n.c.Name, "has no volume in use", func(node *v1.Node) bool { return len(node.Status.VolumesInUse) == 0 })
		n.expect(t, map[string]string{"ls /sys/class/iscsi_session": ""})
		startWriters(t)
		n.runAgent(t, "cleat")
		n.remove(t, "raw", "writer")
		n.awaitNoISCSI(t)
	})

	t.Run("CHAP and multipath", func(t *testing.T) {
		n.Run(t, "tgtadm --lld iscsi -o bind -m account -u user") // discovery needs it too
		n.setPassword(t, "a-wrong-password")
		n.c.Apply(t, iscsiClaim("locked", "Filesystem", `targetPortal: 127.0.0.1, portals: [127.0.0.2], lun: 1, iqn: '`+iqn+`locked',
  initiatorName: '`+iqn+`us', chapAuthDiscovery: true, chapAuthSession: true, secretRef: {name: chap, namespace: default}`))
		n.c.Create(t, cluster.Pod("locked", cluster.Idle, cluster.HostNetwork, cluster.WithVolume("data", claimed("locked"))))
		if event := n.c.WaitEvent(t, "locked", "FailedMount"); !strings.Contains(event.Message, iqn+"locked") || strings.Contains(event.Message, "a-wrong") {
			t.Errorf("the event says %q", event.Message)
		}
		n.setPassword(t, password)
		n.c.Pods.Wait(t, "locked", "is Ready", cluster.Ready)
		n.expect(t, map[string]string{
			"ls /sys/class/iscsi_session | wc -l": "2", "grep -c '^/dev/mapper/.*kubelet/pods' /proc/mounts": "1",
			"journalctl -u cleat | grep -cE 'a-wrong|" + password + "'": "0",
		})
		n.remove(t, "locked")
		n.awaitNoISCSI(t)
		n.expect(t, map[string]string{"iscsiadm -m iface | grep -c locked": "0"})
	})
}
