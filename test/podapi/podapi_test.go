// Package podapi checks, from inside real containers, the pod fields that Kubernetes' conformance tests leave out.
package podapi

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"cleat/test/cluster"
)

func status(field string) string { return `awk '/^` + field + `:/ { print $2 }' /proc/self/status` }

const writable = `w() { touch $1/x 2>/dev/null && echo rw || echo ro; }; `

// In each case the pod and container fields are laid over a busybox pod, whose script must print want.
var cases = []struct{ name, pod, container, script, want string }{
	{"seccomp-off", ``, ``, status("Seccomp"), "0"},
	{"seccomp-default", `securityContext: {seccompProfile: {type: RuntimeDefault}}`, ``, status("Seccomp"), "2"},
	{"seccomp-local", ``, `securityContext: {seccompProfile: {type: Localhost, localhostProfile: no-folders.json}}`,
		`mkdir /tmp/d 2>/dev/null || echo denied`, "denied"},
	{"capabilities", ``, `securityContext: {capabilities: {drop: [ALL], add: [NET_ADMIN]}}`, status("CapEff"), "0000000000001000"},
	{"masked-proc", ``, ``, `grep -c ' /proc/sys ' /proc/mounts`, "1"},
	{"user-namespace", `hostUsers: false, volumes: [{name: v, emptyDir: {}}]`,
		`securityContext: {procMount: Unmasked}, volumeMounts: [{name: v, mountPath: /v}]`,
		`awk '{ print $1, ($2 >= 65536), $3 }' /proc/self/uid_map; touch /v/f; stat -c %u /v/f; grep -c ' /proc/sys ' /proc/mounts`, "0 1 65536 0 0"},
	{"groups", `securityContext: {runAsUser: 7, runAsGroup: 8, fsGroup: 9, supplementalGroups: [10], supplementalGroupsPolicy: Strict},
    volumes: [{name: v, emptyDir: {}}]`, `volumeMounts: [{name: v, mountPath: /v}]`, `id -u; id -G; touch /v/f; stat -c %g /v/f`, "7 8 9 10 9"},
	{"shared-processes", `shareProcessNamespace: true`, ``, `cat /proc/1/comm`, "pause"},
	{"host-processes", `hostPID: true`, ``, `pidof containerd | wc -w`, "1"},
	{"recursive-read-only", `volumes: [{name: v, hostPath: {path: /run/outer}}]`,
		`volumeMounts: [{name: v, mountPath: /plain, readOnly: true}, {name: v, mountPath: /deep, readOnly: true, recursiveReadOnly: Enabled}]`,
		writable + `w /plain; w /plain/inner; w /deep/inner`, "ro rw ro"},
	{"propagation", `volumes: [{name: v, hostPath: {path: /run/outer}}]`,
		`volumeMounts: [{name: v, mountPath: /none}, {name: v, mountPath: /follows, mountPropagation: HostToContainer}]`,
		`for m in none follows; do grep " /$m " /proc/self/mountinfo | grep -c master:; done`, "0 1"},
	{"memory-volume", `volumes: [{name: v, emptyDir: {medium: Memory, sizeLimit: 4Mi}}]`, `volumeMounts: [{name: v, mountPath: /v}]`,
		`df -k /v | awk 'END { print $1, $2 }'`, "tmpfs 4096"},
	{"env-file", `volumes: [{name: v, emptyDir: {}}], initContainers: [{name: write, image: ` + cluster.Busybox + `,
    command: [sh, -c, "echo \"KEY='from a file'\" >/v/env"], volumeMounts: [{name: v, mountPath: /v}]}]`,
		`env: [{name: GOT, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: KEY}}}]`, `echo $GOT`, "from a file"},
	{"dns", `dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.53], options: [{name: ndots, value: "2"}]}`, ``,
		`cat /etc/resolv.conf`, "nameserver 192.0.2.53 options ndots:2"},
	{"dual-stack", ``, `env: [{name: IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}]`,
		`echo $IPS | grep -cE '^10\.244\.[0-9.]+,fd00:'; grep -c $HOSTNAME /etc/hosts`, "1 2"},
}

const dualStack = `{"cniVersion": "1.0.0", "name": "dual", "plugins": [{"type": "bridge", "bridge": "dual0",
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "fd00::/64"}], [{"subnet": "10.244.8.0/24"}]]}}]}`

func write(t *testing.T, path, content string, mode os.FileMode) {
	t.Helper()
	cluster.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	cluster.Must(t, os.WriteFile(path, []byte(content), mode))
}

// printed waits for the main container's last line, and returns the words before it.
func printed(t *testing.T, n *cluster.Node, pod string) string {
	t.Helper()
	var words []string
	cluster.Eventually(t, pod+" has run", func() bool {
		words = nil
		logs, _ := filepath.Glob(n.Path("/var/log/pods/default_" + pod + "_*/main/0.log"))
		for _, log := range logs {
			text, _ := os.ReadFile(log)
			for line := range strings.Lines(string(text)) {
				if fields := strings.Fields(line); len(fields) > 3 {
					words = append(words, fields[3:]...)
				}
			}
		}
		return len(words) > 0 && words[len(words)-1] == "END"
	})
	return strings.Join(words[:len(words)-1], " ")
}

// lackedBy names the cases that need something which an older runtime does not declare.
func lackedBy(t *testing.T, n *cluster.Node) map[string]bool {
	status, err := n.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{})
	cluster.Must(t, err)
	var handler *runtimeapi.RuntimeHandlerFeatures
	for _, one := range status.RuntimeHandlers {
		if one.Name == "" {
			handler = one.Features
		}
	}
	lacks := map[string]bool{
		"groups": !status.Features.GetSupplementalGroupsPolicy(), "user-namespace": !handler.GetUserNamespaces(), "recursive-read-only": !handler.GetRecursiveReadOnlyMounts(),
	}
	for name, lacking := range lacks {
		if lacking && n.RuntimeName() == "" {
			t.Errorf("the usual runtime cannot run the case %s", name)
		}
	}
	return lacks
}

func TestFieldsReachTheContainer(t *testing.T) {
	n := cluster.StartNode(t, cluster.Options{})
	n.Exec(t, "sh", "-c", `mkdir -p /run/outer/inner && mount -t tmpfs tmpfs /run/outer/inner && echo "$0" >$BOX/net.d/00-dual.conflist`, dualStack)
	// A user namespace may mount /proc only if its node has one with nothing mounted over it, and a box's own has.
	n.Exec(t, "sh", "-c", "mkdir /run/proc && mount -t proc proc /run/proc")
	write(t, n.Path("/var/lib/kubelet/seccomp/no-folders.json"),
		`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`, 0o644)
	lacks := lackedBy(t, n)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			pod := cluster.Pod(c.name, c.script+"; echo END", cluster.Never)
			pod.Spec.Volumes, pod.Spec.Containers[0].VolumeMounts = nil, nil
			cluster.Must(t, yaml.UnmarshalStrict([]byte("{"+c.pod+"}"), &pod.Spec))
			cluster.Must(t, yaml.UnmarshalStrict([]byte("{"+c.container+"}"), &pod.Spec.Containers[0]))
			name := n.Static(t, pod)
			if lacks[c.name] {
				cluster.Eventually(t, "it is refused for the runtime's sake", func() bool {
					why, _ := n.Try(nil, cluster.Cleat(), "explain", name)
					return strings.Contains(why, "Unsupported") || strings.Contains(why, "NotSupported")
				})
				if ran := n.Containers(t, name); len(ran) > 0 {
					t.Errorf("it ran without the feature: %v", ran)
				}
			} else if got := printed(t, n, name); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestCredentialProviderIsAskedBeforeAPull(t *testing.T) {
	const folder = "/var/lib/kubelet/providers"
	n := cluster.StartNode(t, cluster.Options{NoAgent: true, Flags: []string{
		"--image-credential-provider-config=" + folder + "/config.yaml", "--image-credential-provider-bin-dir=" + folder,
	}})
	write(t, n.Path(folder, "config.yaml"), `{apiVersion: kubelet.config.k8s.io/v1, kind: CredentialProviderConfig, providers: [
  {name: vault, apiVersion: credentialprovider.kubelet.k8s.io/v1, matchImages: [registry.k8s.io], defaultCacheDuration: 1h}]}`, 0o644)
	write(t, n.Path(folder, "vault"), `#!/bin/sh
cat >`+folder+`/request
echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
  "auth": {"registry.k8s.io": {"username": "node", "password": "sesame"}}}'`, 0o755)
	n.StartAgent(t)
	printed(t, n, n.Static(t, cluster.Pod("pulls", "echo END", cluster.Never, func(p *v1.Pod) {
		p.Spec.Containers[0].ImagePullPolicy = v1.PullAlways
	})))
	if request, err := os.ReadFile(n.Path(folder, "request")); !strings.Contains(string(request), "busybox") {
		t.Errorf("the provider was asked %q, %v", request, err)
	}
	if strings.Contains(n.Log(cluster.Agent), "sesame") {
		t.Error("the password is in the log")
	}
}

func TestALaterImageArrivesWhileAnInitContainerRuns(t *testing.T) {
	c := cluster.Start(t, cluster.Options{})
	const later = "registry.k8s.io/e2e-test-images/nginx:1.28.0-2"
	for name, image := range map[string]string{"web": later, "typo": "busybox:lates"} {
		c.Create(t, cluster.Pod(name, cluster.Idle, cluster.WithInit("first", cluster.Gate("go")), func(p *v1.Pod) { p.Spec.Containers[0].Image = image }))
	}
	cluster.Eventually(t, "the image is on the node", func() bool {
		reply, err := c.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: later}})
		return err == nil && reply.Image != nil
	})
	failsToPull := func(p *v1.Pod) bool {
		waiting := cluster.Main(p).State.Waiting
		return waiting != nil && strings.Contains(waiting.Reason, "ImagePull")
	}
	c.Mark(t, "go")
	c.Pods.Wait(t, "web", "is Ready", cluster.Ready)
	c.Pods.Wait(t, "typo", "shows its missing image", failsToPull)
	c.Pods.Always(t, "typo", "showed it only in its turn", func(p *v1.Pod) bool {
		return !failsToPull(p) || cluster.Status(p, "first").State.Terminated != nil
	})
}
