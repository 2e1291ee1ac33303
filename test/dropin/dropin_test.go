// Package dropin tests cleat in the kubelet's place: under kubeadm, with its certificates, and taking turns with it.
package dropin

import (
	"debug/elf"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"cleat/test/cluster"
)

const (
	token   = "abcdef.0123456789abcdef"
	etcdTag = "3.7.0-0" // kubeadm chooses etcd's flags by it
)

var controlPlane = []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}

func long(t *testing.T) {
	t.Helper()
	if os.Getenv("CLEAT_DROPIN") == "" {
		t.Skip("takes minutes: run `sudo make test-dropin`")
	}
}

func write(t *testing.T, n *cluster.Node, path, content string) {
	t.Helper()
	cluster.Must(t, os.WriteFile(n.Path(path), []byte(content), 0o600))
}

func exists(n *cluster.Node, path string) bool {
	_, err := n.Try(nil, "test", "-e", path) // an absolute link only resolves inside
	return err == nil
}

// installUnit gives the node a kubelet.service that runs the binary, and cleat's programs as its package lays them out.
func installUnit(t *testing.T, n *cluster.Node, kubelet string) {
	t.Helper()
	n.Exec(t, "sh", "-ec", `cd "$1"
		mount -t tmpfs tmpfs /etc/systemd
		install -D -m 644 packaging/kubelet.service /etc/systemd/system/kubelet.service
		install -D -m 644 -t /etc/systemd/system/kubelet.service.d test/dropin/testdata/10-kubeadm.conf
		cp test/dropin/testdata/systemctl packaging/cleat-swap "$BOX/bin"
		ln -s "$2" "$BOX/bin/kubelet"
		ln -s "$3" "$BOX/bin/cleat"
		ln -s "$BOX/bin" /run/bin`, "-", cluster.Repository(), kubelet, cluster.Cleat())
}

// The preflight checks that are left out concern the machine, not the agent.
const nodeRegistration = `nodeRegistration: {ignorePreflightErrors: [SystemVerification, Swap, NumCPU, Mem]}`

// kubeadmInit makes a one-node cluster whose control plane runs as the given agent's static pods.
func kubeadmInit(t *testing.T, kubelet string) *cluster.Cluster {
	t.Helper()
	n := cluster.StartNode(t, cluster.Options{NoAgent: true})
	installUnit(t, n, kubelet)
	release := n.Exec(t, "kubeadm", "version", "-o", "short")
	for _, program := range controlPlane {
		tag := release
		if program == "etcd" {
			tag = etcdTag
		}
		n.AddImage(t, program+":"+tag, imageOf(t, program))
	}
	agentConfig, err := os.ReadFile(n.Path(cluster.ConfigFile))
	cluster.Must(t, err)
	write(t, n, "/run/init.yaml", `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: `+token+`}]
localAPIEndpoint: {advertiseAddress: `+n.IP+`}
skipPhases: [addon]
`+nodeRegistration+`
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: `+release+`
encryptionAlgorithm: ECDSA-P256
etcd: {local: {dataDir: /run/etcd, imageTag: `+etcdTag+`}}
dns: {disabled: true}
proxy: {disabled: true}
controllerManager: {extraArgs: [{name: flex-volume-plugin-dir, value: /run/flex}, {name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
---
`+string(agentConfig))
	kubeadm(t, n, "init", "--config", "/run/init.yaml")

	c := &cluster.Cluster{Node: n}
	c.Config, err = clientcmd.BuildConfigFromFlags("", n.Path("/etc/kubernetes/super-admin.conf"))
	cluster.Must(t, err)
	c.Config.QPS, c.Config.Dial = -1, n.Dial
	c.Config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	c.Client, err = kubernetes.NewForConfig(c.Config)
	cluster.Must(t, err)
	c.Pods = cluster.Follow[*v1.Pod](t, c.Client.CoreV1().RESTClient(), "pods")
	c.Nodes = cluster.Follow[*v1.Node](t, c.Client.CoreV1().RESTClient(), "nodes")
	c.Nodes.Wait(t, n.Name, "is Ready", cluster.NodeReady)
	for _, object := range []string{"serviceaccount/default", "configmap/kube-root-ca.crt"} {
		c.Kubectl(t, "wait", "--for=create", "--timeout=2m", object)
	}
	return c
}

// imageOf holds a program and, if that was linked to need one, this machine's loader.
func imageOf(t *testing.T, program string) cluster.Image {
	t.Helper()
	files := fstest.MapFS{}
	add := func(name, source string) {
		content, err := os.ReadFile(source)
		cluster.Must(t, err)
		files[name] = &fstest.MapFile{Data: content, Mode: 0o755}
	}
	add(path.Join("usr/local/bin", program), cluster.Tool(program))
	binary, err := elf.Open(cluster.Tool(program))
	cluster.Must(t, err)
	defer binary.Close()
	if section := binary.Section(".interp"); section != nil {
		name, err := section.Data()
		cluster.Must(t, err)
		loader := strings.TrimRight(string(name), "\x00")
		add(loader[1:], loader)
	}
	return cluster.Image{Files: files}
}

// kubeadm has time limits of its own.
func kubeadm(t *testing.T, n *cluster.Node, args ...string) {
	t.Helper()
	if out, err := n.Command(t.Context(), append([]string{"kubeadm"}, args...)...).CombinedOutput(); err != nil {
		t.Fatalf("kubeadm %s: %v\n%s", args[0], err, out)
	}
}

func runsCleat(n *v1.Node) bool {
	return cluster.NodeReady(n) && strings.Contains(n.Status.NodeInfo.KubeletVersion, "+cleat")
}

func TestKubeadm(t *testing.T) {
	long(t)
	c := kubeadmInit(t, cluster.Cleat())
	c.Nodes.Wait(t, "node1", "runs cleat", runsCleat)
	for _, program := range controlPlane {
		c.Pods.Wait(t, "kube-system/"+program+"-node1", "is Ready", cluster.Ready)
	}
	cluster.Eventually(t, "kubeadm's certificate is replaced", func() bool { return exists(c.Node, "/var/lib/kubelet/pki/kubelet-client-current.pem") })

	second := c.AddNode(t, cluster.Options{NoAgent: true})
	second.Exec(t, "sh", "-c", "cd /etc/kubernetes && rm -r pki *.conf")
	installUnit(t, second, cluster.Cleat())
	write(t, second, "/run/join.yaml", `apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: {bootstrapToken: {apiServerEndpoint: "`+c.IP+`:6443", token: `+token+`, unsafeSkipCAVerification: true}}
`+nodeRegistration)
	kubeadm(t, second, "join", "--config", "/run/join.yaml")
	c.Nodes.Wait(t, "node2", "runs cleat", runsCleat)

	pod := c.Run(t, cluster.Pod("scheduled", "echo hello; "+cluster.Idle, func(p *v1.Pod) { p.Spec.NodeName = "" }))
	if log := c.Kubectl(t, "logs", pod.Name); pod.Spec.NodeName != "node2" || log != "hello" {
		t.Errorf("the pod ran on %s, and logged %q", pod.Spec.NodeName, log)
	}

	for _, n := range []*cluster.Node{second, c.Node} {
		kubeadm(t, n, "reset", "--force")
		if left := n.Exec(t, "sh", "-c", "ctr -n k8s.io containers list -q; ls /var/lib/kubelet; grep ' /var/lib/kubelet/' /proc/mounts || :"); left != "" {
			t.Errorf("the reset of %s left:\n%s", n.Name, left)
		}
	}
}

func TestInstalledPackageRunsAPod(t *testing.T) {
	long(t)
	n := cluster.StartNode(t, cluster.Options{NoAgent: true, Config: withoutAPI})
	packages, _ := filepath.Glob(filepath.Join(cluster.Repository(), "dist", "*_"+n.Exec(t, "dpkg", "--print-architecture")+".deb"))
	if len(packages) != 1 {
		t.Fatalf("want one package from `make dist`, found %q", packages)
	}
	// What dpkg writes stays in the box.
	n.Exec(t, "sh", "-ec", `for dir in /usr /var/lib/dpkg; do
		mkdir -p /run/upper$dir /run/work$dir
		mount -t overlay -o lowerdir=$dir,upperdir=/run/upper$dir,workdir=/run/work$dir overlay $dir
	done
	dpkg --no-triggers --install "$1"`, "-", packages[0])
	if exists(n, "/etc/systemd/system/kubelet.service.d/zz-cleat.conf") {
		t.Error("installing the package swapped the agent")
	}
	n.Static(t, cluster.Pod("hello", "echo ran >/m/hello", cluster.Never))
	n.Exec(t, "sh", "-c", `cd / && setsid -f /usr/bin/cleat --config `+cluster.ConfigFile+` --node-ip `+n.IP+` >"$BOX/agent.log" 2>&1`)
	n.WaitMarks(t, "hello", "ran")
	if offered := n.Exec(t, "bash", "-c", `. /usr/share/bash-completion/completions/cleat; COMP_WORDS=(cleat --max-p) COMP_CWORD=1; _cleat; echo $COMPREPLY`); offered != "--max-pods" {
		t.Errorf("completion offers %q", offered)
	}
	n.Exec(t, "dpkg", "--no-triggers", "--remove", "cleat")
	if exists(n, "/usr/bin/cleat") {
		t.Error("removing the package left the program")
	}
}
