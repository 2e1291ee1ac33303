package cluster

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Stand-in images that every node's registry serves. ../harness/images.py lists the rest.
const (
	Busybox = "registry.k8s.io/e2e-test-images/busybox:1.37.0-2"
	Agnhost = "registry.k8s.io/e2e-test-images/agnhost:2.66.1"
	Pause   = "registry.k8s.io/pause:3.10.2"
)

// Scripts that run until they are stopped.
const (
	Idle = `trap "exit 0" TERM; sleep 99999 & wait`  // leaves at once when asked
	Deaf = `trap "" TERM; while :; do sleep 1; done` // has to be killed
)

// Gate is a script step that waits until the test calls Mark with that name.
func Gate(mark string) string { return "until [ -e /m/" + mark + " ]; do sleep 0.2; done" }

// Container runs a script in busybox. It sees the node's marks at /m: a record of what really ran.
func Container(name, script string) v1.Container {
	return v1.Container{
		Name: name, Image: Busybox, Command: []string{"sh", "-c", script},
		VolumeMounts: []v1.VolumeMount{{Name: "marks", MountPath: "/m"}},
	}
}

// Pod is bound to node1 in the default namespace, and has one Container named main.
func Pod(name, script string, edits ...func(*v1.Pod)) *v1.Pod {
	pod := &v1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceDefault},
		Spec: v1.PodSpec{
			NodeName:   "node1",
			Containers: []v1.Container{Container("main", script)},
			Volumes:    []v1.Volume{{Name: "marks", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: marksDir}}}},
		},
	}
	for _, edit := range edits {
		edit(pod)
	}
	return pod
}

// Never is an edit that sets the restart policy.
func Never(p *v1.Pod) { p.Spec.RestartPolicy = v1.RestartPolicyNever }

// OnFailure is an edit that sets the restart policy.
func OnFailure(p *v1.Pod) { p.Spec.RestartPolicy = v1.RestartPolicyOnFailure }

// HostNetwork is an edit. It saves the pod the time of setting up a network.
func HostNetwork(p *v1.Pod) { p.Spec.HostNetwork = true }

// Grace is an edit that sets the termination grace period.
func Grace(seconds int64) func(*v1.Pod) {
	return func(p *v1.Pod) { p.Spec.TerminationGracePeriodSeconds = &seconds }
}

// WithContainer is an edit that adds a main container.
func WithContainer(name, script string) func(*v1.Pod) {
	return func(p *v1.Pod) { p.Spec.Containers = append(p.Spec.Containers, Container(name, script)) }
}

// WithInit is an edit that adds an init container.
func WithInit(name, script string) func(*v1.Pod) {
	return func(p *v1.Pod) { p.Spec.InitContainers = append(p.Spec.InitContainers, Container(name, script)) }
}

// WithVolume is an edit that adds a volume and mounts it in the first container at /<name>.
func WithVolume(name string, source v1.VolumeSource) func(*v1.Pod) {
	return func(p *v1.Pod) {
		p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		first := &p.Spec.Containers[0]
		first.VolumeMounts = append(first.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
	}
}

// Condition is the pod's condition of that type, or the zero value.
func Condition(p *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, condition := range p.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.PodCondition{}
}

// Status is the status of the named container, of any role, or the zero value.
func Status(p *v1.Pod, container string) v1.ContainerStatus {
	for _, status := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses, p.Status.EphemeralContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return v1.ContainerStatus{}
}

// Main is the status of the container named main.
func Main(p *v1.Pod) v1.ContainerStatus { return Status(p, "main") }

// ID is the runtime's ID of the container named main.
func ID(p *v1.Pod) string {
	_, id, _ := strings.Cut(Main(p).ContainerID, "://")
	return id
}

// Ready is a condition to wait for.
func Ready(p *v1.Pod) bool { return Condition(p, v1.PodReady).Status == v1.ConditionTrue }

// Succeeded is a condition to wait for.
func Succeeded(p *v1.Pod) bool { return p.Status.Phase == v1.PodSucceeded }

// Failed is a condition to wait for.
func Failed(p *v1.Pod) bool { return p.Status.Phase == v1.PodFailed }

// Ended is Succeeded or Failed.
func Ended(p *v1.Pod) bool { return Succeeded(p) || Failed(p) }

// NodeCondition is the node's condition of that type, or the zero value.
func NodeCondition(n *v1.Node, kind v1.NodeConditionType) v1.NodeCondition {
	for _, condition := range n.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return v1.NodeCondition{}
}

// NodeReady is a condition to wait for.
func NodeReady(n *v1.Node) bool { return NodeCondition(n, v1.NodeReady).Status == v1.ConditionTrue }

// Mark makes an empty file that pods see as /m/<name>.
func (n *Node) Mark(t testing.TB, name string) {
	t.Helper()
	Must(t, os.WriteFile(n.Path(marksDir, name), nil, 0o666))
}

// Unmark removes /m/<name>.
func (n *Node) Unmark(t testing.TB, name string) {
	t.Helper()
	Must(t, os.Remove(n.Path(marksDir, name)))
}

// Marks is the words that pods wrote to /m/<name>, joined by single spaces.
func (n *Node) Marks(name string) string {
	text, _ := os.ReadFile(n.Path(marksDir, name))
	return strings.Join(strings.Fields(string(text)), " ")
}

// WaitMarks waits until Marks is exactly that.
func (n *Node) WaitMarks(t testing.TB, name, want string) {
	t.Helper()
	defer func() {
		if got := n.Marks(name); t.Failed() && got != want {
			t.Logf("/m/%s holds %q", name, got)
		}
	}()
	Eventually(t, "/m/"+name+" holds "+want, func() bool { return n.Marks(name) == want })
}

// Static writes or replaces a static pod's manifest in one step. It returns the name of the pod and of its mirror.
func (n *Node) Static(t testing.TB, pod *v1.Pod) string {
	t.Helper()
	pod = pod.DeepCopy()
	pod.Spec.NodeName = ""
	manifest, err := json.Marshal(pod)
	Must(t, err)
	draft := n.Path(filepath.Dir(ManifestDir), pod.Name+".draft")
	Must(t, os.WriteFile(draft, manifest, 0o644))
	Must(t, os.Rename(draft, n.Path(ManifestDir, pod.Name+".yaml")))
	return pod.Name + "-" + n.Name
}

// RemoveStatic removes the manifest that Static wrote for a pod of that name, without the node's.
func (n *Node) RemoveStatic(t testing.TB, name string) {
	t.Helper()
	Must(t, os.Remove(n.Path(ManifestDir, name+".yaml")))
}
