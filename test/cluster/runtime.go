package cluster

import (
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const podNameLabel = "io.kubernetes.pod.name"

func (n *Node) awaitRuntime(t testing.TB) {
	t.Helper()
	Eventually(t, "containerd answers", func() bool {
		_, err := n.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{})
		return err == nil
	})
}

// Containers is what the runtime holds for pods of that name, whatever the API says.
func (n *Node) Containers(t testing.TB, pod string) []*runtimeapi.Container {
	t.Helper()
	list, err := n.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{LabelSelector: map[string]string{podNameLabel: pod}},
	})
	Must(t, err)
	return list.Containers
}

// Sandboxes is what the runtime holds for pods of that name.
func (n *Node) Sandboxes(t testing.TB, pod string) []*runtimeapi.PodSandbox {
	t.Helper()
	list, err := n.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{LabelSelector: map[string]string{podNameLabel: pod}},
	})
	Must(t, err)
	return list.Items
}

// Live is the IDs of a pod's running containers.
func (n *Node) Live(t testing.TB, pod string) (ids []string) {
	t.Helper()
	for _, c := range n.Containers(t, pod) {
		if c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			ids = append(ids, c.Id)
		}
	}
	return ids
}

// LiveSandboxes is the IDs of a pod's ready sandboxes.
func (n *Node) LiveSandboxes(t testing.TB, pod string) (ids []string) {
	t.Helper()
	for _, s := range n.Sandboxes(t, pod) {
		if s.State == runtimeapi.PodSandboxState_SANDBOX_READY {
			ids = append(ids, s.Id)
		}
	}
	return ids
}

// KillTask sends SIGKILL to a container or a sandbox, behind the agent's back.
func (n *Node) KillTask(t testing.TB, id string) {
	t.Helper()
	n.Exec(t, "ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", id)
}
