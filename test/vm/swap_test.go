package vm

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"cleat/test/cluster"
)

// kubeletUnit is laid out as kubeadm's is: a drop-in replaces the command, and takes its flags from the environment.
const kubeletUnit = `cp /payload/bin/kubelet /usr/bin; cp /payload/config.yaml /etc
mkdir /etc/systemd/system/kubelet.service.d
printf '[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\nRestartSec=1\n' >/etc/systemd/system/kubelet.service
cat >/etc/systemd/system/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--kubeconfig=/payload/kubelet.conf --hostname-override=node1"
Environment="KUBELET_CONFIG_ARGS=--config=/etc/config.yaml"
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS
END
systemctl daemon-reload; systemctl start kubelet`

// TestSwap installs the real package, and swaps under the real systemd while one pod asks another for pages.
func TestSwap(t *testing.T) {
	needMachine(t)
	packages, _ := filepath.Glob(filepath.Join(cluster.Repository(), "dist/cleat_*_amd64.deb"))
	if len(packages) != 1 {
		t.Fatalf("dist/ has the packages %v: run `make test-vm`", packages)
	}
	n := bootNode(t, "systemd", map[string]string{"cleat.deb": packages[0]})
	static, err := json.Marshal(cluster.Pod("static", cluster.Idle, cluster.HostNetwork, func(p *v1.Pod) { p.Spec.NodeName = "" }))
	cluster.Must(t, err)
	n.Run(t, "cat >/etc/kubernetes/manifests/static.yaml <<'END'\n"+string(static)+"\nEND\n"+kubeletUnit)
	n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady)
	server := n.c.Run(t, cluster.Pod("server", "mkdir /www; echo page >/www/index.html; exec httpd -f -p 8080 -h /www", func(p *v1.Pod) {
		p.Spec.Containers[0].ReadinessProbe = &v1.Probe{TimeoutSeconds: 10, ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(8080)}}}
	}))
	client := n.c.Run(t, cluster.Pod("client", "while sleep 1; do wget -qO- "+server.Status.PodIP+":8080 || echo lost; done >/m/pages"))
	running := []*v1.Pod{server, client, n.c.Pods.Wait(t, "static-node1", "is Ready", cluster.Ready)}
	expectAgent := func(program string) {
		t.Helper()
		n.expect(t, map[string]string{"readlink /proc/$(systemctl show --value -p MainPID kubelet)/exe": "/usr/bin/" + program})
		canary := n.c.Create(t, cluster.Pod("", "true", cluster.Never, cluster.HostNetwork, func(p *v1.Pod) { p.GenerateName = program + "-" }))
		n.c.Pods.Wait(t, canary.Name, "has succeeded", cluster.Succeeded)
	}

	n.Run(t, "dpkg --install /payload/cleat.deb")
	t.Log(n.Run(t, "cleat-swap in 2>&1"))
	expectAgent("cleat")
	running = append(running, n.c.Run(t, cluster.Pod("cleats-own", cluster.Idle)))
	n.Run(t, "cleat-swap back 2>&1")
	expectAgent("kubelet")
	n.c.Pods.AlwaysSince(t, server, "stayed ready", cluster.Ready)

	// Upstream takes this setting, and cleat refuses it.
	n.Run(t, "echo 'featureGates: {QOSReserved: true}' >>/etc/config.yaml")
	if said := n.Run(t, "! cleat-swap in 2>&1"); !strings.Contains(said, "QOSReserved") || !strings.Contains(said, "nothing was changed") {
		t.Errorf("an unsafe swap says: %s", said)
	}
	if said := n.Run(t, "! cleat-swap in --force 2>&1"); !strings.Contains(said, "the swap was undone") {
		t.Errorf("a forced swap says: %s", said)
	}
	expectAgent("kubelet")

	n.Run(t, "cp /payload/config.yaml /etc; cleat-swap in --force 2>&1; dpkg --remove cleat 2>&1")
	expectAgent("kubelet")
	for _, pod := range running {
		n.c.Pods.AlwaysSince(t, pod, "kept its container", func(p *v1.Pod) bool { return cluster.ID(p) == cluster.ID(pod) })
	}
	n.expect(t, map[string]string{"sort -u /run/marks/pages": "page"})
	t.Log(n.Run(t, "wc -l </run/marks/pages"), "pages were served")
}
