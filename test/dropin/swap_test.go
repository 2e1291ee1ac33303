package dropin

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/test/cluster"
)

// kinds are the edits that make a mix of pods. Each agent starts one of every kind.
func kinds(claim string) map[string]func(*v1.Pod) {
	amounts := v1.ResourceList{v1.ResourceCPU: resource.MustParse("50m"), v1.ResourceMemory: resource.MustParse("64Mi")}
	return map[string]func(*v1.Pod){
		"plain": func(*v1.Pod) {},
		"host":  cluster.HostNetwork,
		"never": cluster.Never,
		"init":  cluster.WithInit("first", "true"),
		"sidecar": func(p *v1.Pod) {
			cluster.WithInit("side", cluster.Idle)(p)
			p.Spec.InitContainers[0].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		},
		"probed": func(p *v1.Pod) {
			probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}, TimeoutSeconds: 20, PeriodSeconds: 3}
			c := &p.Spec.Containers[0]
			c.StartupProbe, c.ReadinessProbe, c.LivenessProbe = probe, probe, probe
		},
		"sized": func(p *v1.Pod) {
			p.Spec.Containers[0].Resources.Limits = amounts
			p.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
		},
		"port": func(p *v1.Pod) {
			p.Spec.Containers[0].Ports = []v1.ContainerPort{{ContainerPort: 80, HostPort: 8000 + int32(len(claim))}}
		},
		"settings": cluster.WithVolume("settings", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}}),
		"secret":   cluster.WithVolume("settings", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "settings"}}),
		"memory":   cluster.WithVolume("data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}),
		"subpath": func(p *v1.Pod) {
			cluster.WithVolume("data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})(p)
			p.Spec.Containers[0].VolumeMounts[1].SubPath = "part"
		},
		"disk":   cluster.WithVolume("data", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}),
		"widget": withWidget,
	}
}

func withWidget(p *v1.Pod) {
	p.Spec.Containers[0].Resources.Limits = v1.ResourceList{widget: resource.MustParse("1")}
}

const workload = `mkdir -p /data; echo kept >/data/file; echo $WIDGET >>/m/widgets; echo hello; ` + cluster.Idle

// swaps follows the pods that must not notice a change of agent.
type swaps struct {
	*cluster.Cluster
	pods       []*v1.Pod           // as each first was Ready
	containers map[string][]string // by the name of a pod, static or not
	// old is a kubelet of 1.34, which forgets readiness whenever it restarts, and lets any pod use any image.
	old bool
}

func (s *swaps) note(t *testing.T, name string) {
	t.Helper()
	if s.containers[name] = slices.Sorted(slices.Values(s.Live(t, name))); len(s.containers[name]) == 0 {
		t.Fatalf("%s does not run", name)
	}
}

func (s *swaps) await(t *testing.T, name string) {
	t.Helper()
	s.pods = append(s.pods, s.Pods.Wait(t, name, "is Ready", cluster.Ready))
	s.note(t, name)
}

func (s *swaps) startMix(t *testing.T, prefix string) {
	t.Helper()
	s.Apply(t, fmt.Sprintf(`kind: PersistentVolume
apiVersion: v1
metadata: {name: %[1]s}
spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Mi}, csi: {driver: %[2]s, volumeHandle: disk-%[1]s}}
---
kind: PersistentVolumeClaim
apiVersion: v1
metadata: {name: %[1]s}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}, volumeName: %[1]s}`, prefix, driverName))
	s.Kubectl(t, "wait", "--timeout=2m", "--for=jsonpath={.status.phase}=Bound", "pvc/"+prefix)
	for kind, edit := range kinds(prefix) {
		s.Create(t, cluster.Pod(prefix+"-"+kind, workload, edit))
	}
	for kind := range kinds(prefix) {
		s.await(t, prefix+"-"+kind)
	}
}

// swap changes agents as an operator would, and checks that the new one has taken on every pod.
func (s *swaps) swap(t *testing.T, direction, round string) {
	t.Helper()
	token := func() string {
		return s.Kubectl(t, "exec", "upstream-plain", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
	}
	oldToken := token()
	out, err := s.Command(t.Context(), "cleat-swap", direction).CombinedOutput()
	if t.Logf("cleat-swap %s:\n%s", direction, out); err != nil {
		t.Fatal(err)
	}
	s.Nodes.Wait(t, "node1", "has the other agent", func(n *v1.Node) bool { return cluster.NodeReady(n) && runsCleat(n) == (direction == "in") })
	for _, kind := range []string{"configmap", "secret"} {
		field := map[string]string{"configmap": "data", "secret": "stringData"}[kind]
		s.Kubectl(t, "patch", kind, "settings", "-p", fmt.Sprintf(`{%q: {"round": %q}}`, field, round))
	}
	for _, pod := range s.pods {
		if strings.HasSuffix(pod.Name, "-settings") || strings.HasSuffix(pod.Name, "-secret") {
			s.Kubectl(t, "annotate", "--overwrite", "pod", pod.Name, "round="+round) // or upstream takes a minute to look
			cluster.Eventually(t, pod.Name+" sees an update", func() bool {
				got, _ := s.Try(nil, "kubectl", "exec", pod.Name, "--", "cat", "/settings/round")
				return got == round
			})
		}
	}
	if direction == "in" {
		cluster.Eventually(t, "a running container gets a token from cleat", func() bool { return token() != oldToken })
	}
	s.unchanged(t)
}

func (s *swaps) unchanged(t *testing.T) {
	t.Helper()
	for name, want := range s.containers {
		if got := slices.Sorted(slices.Values(s.Live(t, name))); !slices.Equal(got, want) {
			t.Errorf("%s had the containers %.12q, and has %.12q", name, want, got)
		}
	}
	for _, pod := range s.pods {
		s.Pods.AlwaysSince(t, pod, "stayed Ready", func(p *v1.Pod) bool { return (s.old || cluster.Ready(p)) && cluster.ID(p) == cluster.ID(pod) })
		if log, err := s.PodAPI().GetLogs(pod.Name, &v1.PodLogOptions{Container: "main"}).DoRaw(t.Context()); err != nil || string(log) != "hello\n" {
			t.Errorf("the log of %s is %q, %v", pod.Name, log, err)
		}
		if _, kind, _ := strings.Cut(pod.Name, "-"); slices.Contains([]string{"memory", "subpath", "disk"}, kind) {
			if got := s.Kubectl(t, "exec", pod.Name, "--", "cat", "/data/file"); got != "kept" {
				t.Errorf("the volume of %s holds %q", pod.Name, got)
			}
		}
	}
}

// removeDisk deletes a pod whose volume the other agent mounted.
func (s *swaps) removeDisk(t *testing.T, prefix string) {
	t.Helper()
	name := prefix + "-disk"
	s.pods = slices.DeleteFunc(s.pods, func(p *v1.Pod) bool { return p.Name == name })
	delete(s.containers, name)
	s.Delete(t, name)
	s.Pods.WaitGone(t, name)
	cluster.Eventually(t, "its volume is unstaged", func() bool { return !strings.Contains(s.Exec(t, "cat", "/proc/mounts"), "disk-"+prefix+" ") })
}

func (s *swaps) addWidgetPod(t *testing.T, name string) {
	t.Helper()
	s.Create(t, cluster.Pod(name, workload, withWidget))
	s.await(t, name)
}

func TestSwapsRestartNothing(t *testing.T) {
	long(t)
	s := &swaps{Cluster: kubeadmInit(t, cluster.Tool("kubelet")), containers: map[string][]string{}}
	s.old = strings.Contains(s.Exec(t, "kubelet", "--version"), "v1.34.")
	s.Apply(t, "kind: CSIDriver\napiVersion: storage.k8s.io/v1\nmetadata: {name: "+driverName+"}\nspec: {attachRequired: false}")
	s.Kubectl(t, "create", "configmap", "settings", "--from-literal=round=0")
	s.Kubectl(t, "create", "secret", "generic", "settings", "--from-literal=round=0")
	serveDisks(t, s.Node)
	serveWidgets(t, s.Node)
	private := privateImage(t, s.Cluster)
	s.Nodes.Wait(t, "node1", "has widgets", func(n *v1.Node) bool { return n.Status.Allocatable.Name(widget, "").Value() == 4 })
	s.startMix(t, "upstream")
	for _, program := range controlPlane {
		s.note(t, program+"-node1")
	}

	s.swap(t, "in", "1")
	s.startMix(t, "cleat")
	s.Create(t, cluster.Pod("owner", workload, using(private, v1.PullIfNotPresent, "login")))
	s.await(t, "owner")
	// Upstream's checkpoint has the old size, and would make it restart the container once more.
	s.pods = slices.DeleteFunc(s.pods, func(p *v1.Pod) bool { return p.Name == "upstream-sized" })
	s.Kubectl(t, "patch", "pod", "upstream-sized", "--subresource=resize", "-p",
		`{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "96Mi"}, "requests": {"memory": "96Mi"}}}]}}`)
	s.Pods.Wait(t, "upstream-sized", "is resized", func(p *v1.Pod) bool { return cluster.Ready(p) && cluster.Main(p).RestartCount == 1 })
	s.await(t, "upstream-sized")

	// However it was started, upstream takes a container of less than 10 s to be new, and so not yet ready.
	started := cluster.Main(s.Pods.Wait(t, "cleat-probed", "is Ready", cluster.Ready)).State.Running.StartedAt
	cluster.Eventually(t, "the probed container is old enough", func() bool { return time.Since(started.Time) > 12*time.Second })
	s.swap(t, "back", "2")
	s.addWidgetPod(t, "third")
	s.Create(t, cluster.Pod("stranger", workload, using(private, v1.PullNever)))
	s.Create(t, cluster.Pod("colleague", workload, using(private, v1.PullNever, "login")))
	if !s.old {
		s.Pods.Wait(t, "stranger", "may not use cleat's image", waitsFor("ErrImageNeverPull"))
	}
	s.await(t, "colleague")
	s.removeDisk(t, "cleat")

	s.swap(t, "in", "3")
	s.addWidgetPod(t, "fourth")
	s.removeDisk(t, "upstream")
	s.unchanged(t)
	if held := slices.Sorted(strings.FieldsSeq(s.Marks("widgets"))); !slices.Equal(held, []string{"w0", "w1", "w2", "w3"}) {
		t.Errorf("four pods got the devices %q", held)
	}
}
