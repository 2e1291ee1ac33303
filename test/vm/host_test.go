package vm

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

// TestHost covers what needs a kernel or an init of the node's own.
func TestHost(t *testing.T) {
	n := bootNode(t, "systemd", nil)
	n.Run(t, `sed -i 's|^ExecStart=.*|& --config-dir /etc/more|' /etc/systemd/system/cleat.service
		mkdir /etc/more
		cat >/etc/more/host.conf <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupRoot: /
kubeletCgroups: /agent.slice
systemCgroups: /strays.slice
imageMinimumGCAge: 1s
imageMaximumGCAge: 20s
END
		setsid -f sh -c 'echo $$ >/sys/fs/cgroup/cgroup.procs; echo $$ >/run/stray; exec sleep 9999' &>/dev/null
		systemctl daemon-reload; systemctl start cleat`)
	n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady)
	t.Run("cgroups of the agent and the system", n.testOwnCgroups)
	t.Run("AppArmor", n.testAppArmor)
	t.Run("crun", n.testCrun)
	t.Run("images by age", n.testImageAge) // last, since the first collection comes after five minutes
}

func (n node) testOwnCgroups(t *testing.T) {
	const groups = "cut -d: -f3 /proc/$(pidof cleat)/cgroup /proc/$(cat /run/stray)/cgroup /proc/{1,2}/cgroup"
	cluster.Eventually(t, "the agent and the stray process have moved, but not init or the kernel", func() bool {
		return strings.Join(strings.Fields(n.Run(t, groups)), " ") == "/agent.slice /strays.slice /init.scope /"
	})
}

func (n node) testAppArmor(t *testing.T) {
	n.Run(t, "echo 'profile no-tmp flags=(attach_disconnected) { file, capability, network, signal, deny /tmp/** w, }' | apparmor_parser --replace")
	confined := func(name string, kind v1.AppArmorProfileType, profile *string) {
		n.c.Create(t, cluster.Pod(name, "touch /tmp/file 2>/dev/null && wrote=wrote; echo $(cat /proc/self/attr/current) $wrote >/m/"+name,
			cluster.Never, cluster.HostNetwork, func(p *v1.Pod) {
				p.Spec.SecurityContext = &v1.PodSecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: kind, LocalhostProfile: profile}}
			}))
	}
	confined("own", v1.AppArmorProfileTypeLocalhost, new("no-tmp"))
	confined("default", v1.AppArmorProfileTypeRuntimeDefault, nil)
	confined("free", v1.AppArmorProfileTypeUnconfined, nil)
	confined("missing", v1.AppArmorProfileTypeLocalhost, new("not-loaded"))
	for _, name := range []string{"own", "default", "free"} {
		n.c.Pods.Wait(t, name, "has succeeded", cluster.Succeeded)
	}
	if event := n.c.WaitEvent(t, "missing", "Failed"); !strings.Contains(event.Message, "not-loaded") {
		t.Errorf("the event does not name the profile: %s", event.Message)
	}
	n.expect(t, map[string]string{
		"cat /run/marks/own": "no-tmp (enforce)", "cat /run/marks/default": "cri-containerd.apparmor.d (enforce) wrote",
		"cat /run/marks/free": "unconfined wrote", "ls /run/marks": "default free own",
	})
	n.remove(t, "own", "default", "free", "missing")
}

func (n node) testImageAge(t *testing.T) {
	const images = "/payload/bin/ctr -n k8s.io images list -q"
	once := n.c.AddImage(t, "once:1", cluster.Image{})
	keeper := n.c.Run(t, cluster.Pod("keeper", cluster.Idle, cluster.HostNetwork))
	n.c.Run(t, cluster.Pod("once", cluster.Idle, cluster.HostNetwork, func(p *v1.Pod) { p.Spec.Containers[0].Image = once }))
	n.remove(t, "once")
	cluster.Eventually(t, "the unused image has gone", func() bool { return !strings.Contains(n.Run(t, images), "once") })
	if left := n.Run(t, images); !strings.Contains(left, keeper.Spec.Containers[0].Image) || !strings.Contains(left, "pause") {
		t.Errorf("an image in use has gone too: %s", left)
	}
}

// With crun a container's processes are one level below its scope.
func (n node) testCrun(t *testing.T) {
	n.c.Apply(t, "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: crun}, handler: crun}")
	n.c.Create(t, cluster.Pod("burstable", hold(50)+" & "+cluster.Idle, sized("cpu=500m memory=100Mi", "cpu=1 memory=200Mi"),
		func(p *v1.Pod) { p.Spec.RuntimeClassName = new("crun") }))
	pod, container := n.groupsOf(t, "burstable")
	n.expect(t, map[string]string{"cat " + pod + "/memory.max " + container + "/container/memory.max": "209715200 209715200"})
	n.testStatistics(t)
}
