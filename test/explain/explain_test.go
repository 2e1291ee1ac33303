// Package explain_test causes trouble in a real cluster, and checks that the commands name it.
package explain_test

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"cleat/test/cluster"
)

// cleat runs a command on the node, and returns all that it printed and its exit code.
func cleat(t *testing.T, n *cluster.Node, args ...string) (string, int) {
	t.Helper()
	out, err := n.Command(t.Context(), append([]string{cluster.Cleat()}, args...)...).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return string(out), exit.ExitCode()
	}
	cluster.Must(t, err)
	return string(out), 0
}

func holdsAll(text string, words ...string) bool {
	for _, word := range words {
		if !strings.Contains(text, word) {
			return false
		}
	}
	return true
}

// answers waits until the first two lines of an explanation hold all the words, and returns the whole of it.
func answers(t *testing.T, n *cluster.Node, subject string, wantCode int, words ...string) string {
	t.Helper()
	for deadline := time.Now().Add(cluster.Patience); ; time.Sleep(time.Second) {
		out, code := cleat(t, n, "explain", subject)
		lines := strings.SplitAfterN(out+"\n\n", "\n", 3)
		if code == wantCode && holdsAll(lines[0]+lines[1], words...) {
			t.Log("\n" + out)
			return out
		}
		if time.Now().After(deadline) {
			t.Fatalf("want exit code %d and %q in the first two lines, got %d:\n%s", wantCode, words, code, out)
		}
	}
}

func prints(t *testing.T, n *cluster.Node, command string, wantCode int, words ...string) {
	t.Helper()
	out, code := cleat(t, n, strings.Fields(command)...)
	if code != wantCode || !holdsAll(out, words...) {
		t.Errorf("cleat %s: want exit code %d and %q, got %d:\n%s", command, wantCode, words, code, out)
	}
}

// pod uses the host's network, so that the node's network plugin can be broken for one pod's sake.
func pod(name, script string, edit func(*v1.Pod, *v1.Container)) *v1.Pod {
	return cluster.Pod(name, script, cluster.HostNetwork, func(p *v1.Pod) {
		if edit != nil {
			edit(p, &p.Spec.Containers[0])
		}
	})
}

func command(script string) *v1.ExecAction {
	return &v1.ExecAction{Command: []string{"sh", "-c", script}}
}

func TestCommands(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Config: "{containerLogMaxSize: 20Ki, containerLogMonitorInterval: 3s}"})
	cluster.Must(t, os.WriteFile(c.Dir+"/net.d/10-box.conflist", []byte(`{"cniVersion": "1.0.0", "name": "box", "plugins": [{"type": "absent"}]}`), 0o644))
	c.Kubectl(t, "create", "configmap", "settings", "--from-literal=size=3")
	c.Kubectl(t, "create", "secret", "generic", "login", "--from-literal=password=hunter2")
	c.Run(t, pod("healthy", "echo hello; "+cluster.Idle, nil))
	answers(t, c.Node, "--node", 0, "it is Ready")

	t.Run("together", func(t *testing.T) {
		causes(t, c)
		t.Run("broken manifest", func(t *testing.T) {
			t.Parallel()
			cluster.Must(t, os.WriteFile(c.Path(cluster.ManifestDir, "broken.yaml"),
				[]byte("apiVersion: v1\nkind: Pod\nmetadata: {name: broken}\nspec: {containers: [{name: main}]}\n"), 0o644))
			answers(t, c.Node, "broken", 1, "manifest was refused", "broken.yaml", "image")
			answers(t, c.Node, "--node", 1, "manifest was refused", "broken.yaml", "image")
		})
		t.Run("secret", func(t *testing.T) { t.Parallel(); secretsStayOut(t, c) })
		t.Run("kubectl streams", func(t *testing.T) { t.Parallel(); streams(t, c) })
		t.Run("kubectl logs", func(t *testing.T) { t.Parallel(); rotatedLogs(t, c) })
	})

	t.Run("port 10250", func(t *testing.T) {
		if out := c.Kubectl(t, "get", "--raw", "/api/v1/nodes/node1/proxy/explain/default/gated"); !strings.Contains(out, "readiness gate") {
			t.Errorf("got %s", out)
		}
		reply, err := c.HTTP().Get("https://" + c.IP + ":10250/explain/default/gated")
		cluster.Must(t, err)
		defer reply.Body.Close()
		if reply.StatusCode != http.StatusUnauthorized {
			t.Errorf("without credentials: %s", reply.Status)
		}
	})

	t.Run("Pods API", func(t *testing.T) {
		conn, err := grpc.NewClient("unix://"+c.Path("/var/lib/kubelet/pods-api/pods-api.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
		cluster.Must(t, err)
		defer conn.Close()
		healthy, got := c.Pods.Wait(t, "healthy", "is Ready", cluster.Ready), &v1.Pod{}
		reply, err := podsapi.NewPodsClient(conn).GetPod(t.Context(), &podsapi.GetPodRequest{PodUID: string(healthy.UID)})
		cluster.Must(t, errors.Join(err, got.Unmarshal(reply.GetPod())))
		if cluster.ID(got) != cluster.ID(healthy) {
			t.Errorf("got %v", got.Status)
		}
	})

	t.Run("without the API server", func(t *testing.T) {
		c.Kill(t, cluster.APIServer)
		answers(t, c.Node, "--node", 1, "cannot reach the API server")
		answers(t, c.Node, "healthy", 0, "running and Ready", "slowest step")
		prints(t, c.Node, "pods", 0, "healthy", "Init:0/1", "init container migrate has been running", "Warning: a manifest was refused")
		prints(t, c.Node, "logs healthy", 0, "hello")
		prints(t, c.Node, "logs wrong-tag", 3, "waiting to start", "cleat explain default/wrong-tag")
		prints(t, c.Node, "explain haelthy", 3, "Did you mean", "default/healthy")
		out, _ := cleat(t, c.Node, "pods")
		t.Log("\n" + out)
	})

	t.Run("eviction", func(t *testing.T) {
		c.Start(t, cluster.APIServer)
		c.Configure(t, `evictionHard: {memory.available: "99.9%"}`)
		c.StartAgent(t)
		answers(t, c.Node, "--node", 1, "MemoryPressure", "memory.available is")
		answers(t, c.Node, "healthy", 1, "evicted", "low on resource: memory", "Threshold quantity", "available")
	})
}

func causes(t *testing.T, c *cluster.Cluster) {
	registry := c.Listen(t, "127.0.0.1:0")
	go func() {
		_ = http.Serve(registry, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	}()
	hang := &v1.LifecycleHandler{Exec: command("sleep 99999")}
	for _, cause := range []struct {
		pod     *v1.Pod
		deleted bool // once it is Ready
		words   []string
	}{
		{pod: pod("missing-key", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
			c.Env = []v1.EnvVar{{Name: "A", ValueFrom: &v1.EnvVarSource{
				ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}, Key: "colour"},
			}}}
		}), words: []string{"a key is missing", "colour", "ConfigMap default/settings"}},
		{
			pod:   pod("wrong-tag", cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.Image = "busybox:lates" }),
			words: []string{"no such image or tag", "busybox:lates"},
		},
		{
			pod:   pod("denied", cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.Image = registry.Addr().String() + "/private:1" }),
			words: []string{"registry denies access", "403"},
		},
		{pod: pod("crashing", "echo no database >/dev/termination-log; exit 3", nil), words: []string{"keeps exiting", "code 3", "no database"}},
		{pod: pod("greedy", "sleep 1; exec tail /dev/zero", func(p *v1.Pod, c *v1.Container) {
			c.Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse("32Mi")}
		}), words: []string{"ran out of memory", "limit is 32Mi"}},
		{pod: pod("unready", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
			c.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt(9)}}}
		}), words: []string{"fails its readiness probe", "GET /ready on port 9", "connection refused"}},
		{pod: pod("unwell", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
			c.LivenessProbe = &v1.Probe{
				ProbeHandler: v1.ProbeHandler{Exec: command("echo deadlock; exit 1")}, PeriodSeconds: 2, TimeoutSeconds: 30, FailureThreshold: 1,
			}
		}), words: []string{"keeps failing its liveness probe", "deadlock"}},
		{pod: pod("gated", cluster.Idle, func(p *v1.Pod, _ *v1.Container) {
			p.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "example.com/balancer"}}
		}), words: []string{"readiness gate is not met", "example.com/balancer"}},
		{
			pod:   pod("hooked", cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.Lifecycle = &v1.Lifecycle{PostStart: hang} }),
			words: []string{"postStart hook of container main has been running"},
		},
		{pod: pod("lingering", cluster.Idle, func(p *v1.Pod, c *v1.Container) {
			c.Lifecycle, p.Spec.TerminationGracePeriodSeconds = &v1.Lifecycle{PreStop: hang}, new(int64(3600))
		}), deleted: true, words: []string{"Terminating", "preStop hook of container main has been running"}},
		{
			pod:   pod("initializing", cluster.Idle, func(p *v1.Pod, _ *v1.Container) { cluster.WithInit("migrate", cluster.Idle)(p) }),
			words: []string{"Init:0/1", "init container migrate has been running"},
		},
		{pod: cluster.Pod("networked", cluster.Idle), words: []string{"network plugin (CNI)", "absent"}},
		{pod: pod("csi", cluster.Idle, func(p *v1.Pod, _ *v1.Container) {
			cluster.WithVolume("data", v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: "disks.example.com"}})(p)
		}), words: []string{"CSI driver is not registered", "disks.example.com"}},
		{pod: pod("large", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
			c.Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("4096")}
		}), words: []string{"too little cpu", "requests 4096 cpu", "allocatable"}},
		{
			pod:     pod("held", cluster.Idle, func(p *v1.Pod, _ *v1.Container) { p.Finalizers = []string{"example.com/audit"} }),
			deleted: true, words: []string{"a finalizer holds up", "example.com/audit"},
		},
		{pod: pod("departed", cluster.Idle, nil), deleted: true, words: []string{"has left the node", "was deleted"}},
	} {
		t.Run(cause.pod.Name, func(t *testing.T) {
			c.Create(t, cause.pod)
			t.Parallel()
			if cause.deleted {
				c.Pods.Wait(t, cause.pod.Name, "is Ready", cluster.Ready)
				c.Delete(t, cause.pod.Name)
			}
			wantCode := 1
			if cause.pod.Name == "departed" {
				wantCode = 0
			}
			answers(t, c.Node, cause.pod.Name, wantCode, cause.words...)
		})
	}
}

func secretsStayOut(t *testing.T, c *cluster.Cluster) {
	c.Create(t, pod("careless", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
		c.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}}}
		c.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: command(`printf '\033[2J%s' $password; exit 1`)}, TimeoutSeconds: 30}
	}))
	shown := answers(t, c.Node, "careless", 1, "fails its readiness probe", "withheld")
	if shown += c.AgentGet(t, "/explain/default/careless?output=json&showOutput=true"); strings.Contains(shown, "hunter2") {
		t.Errorf("the Secret shows: %s", shown)
	}
	prints(t, c.Node, "explain careless --show-output", 1, `\x1b[2Jhunter2`)
	if event := c.WaitEvent(t, "careless", "Unhealthy"); !strings.HasSuffix(event.Message, "[2J[secret]") {
		t.Errorf("the probe's event says %q", event.Message)
	}

	// The runtime quotes the argument that it took for the command.
	c.Create(t, pod("slipped", cluster.Idle, func(_ *v1.Pod, c *v1.Container) {
		c.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}}}
		c.Command = []string{"--password=$(password)"}
	}))
	shown = answers(t, c.Node, "slipped", 1, "--password=[secret]")
	shown += c.Pods.Wait(t, "slipped", "has failed to start", func(pod *v1.Pod) bool {
		return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].LastTerminationState.Terminated != nil
	}).Status.String()
	if shown += c.WaitEvent(t, "slipped", "Failed").Message + c.Log(cluster.Agent); strings.Contains(shown, "hunter2") {
		t.Errorf("the Secret shows: %s", shown)
	}
}
