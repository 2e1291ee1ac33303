package core

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	. "cleat/test/cluster"
)

func TestGatesThatAreOff(t *testing.T) {
	t.Parallel()
	c := Start(t, Options{Flags: []string{
		"--feature-gates=HostnameOverride=false,InPlacePodVerticalScaling=false,RestartAllContainersOnContainerExits=false," +
			"ComponentFlagz=false,KubeletPSI=false,KubeletFineGrainedAuthz=false,ExecProbeTimeout=false",
		"--pod-sysctls=net.core.somaxconn=777",
	}})
	if declared := c.Nodes.Wait(t, c.Name, "is Ready", NodeReady).Status.DeclaredFeatures; slices.Contains(declared, "RestartAllContainersOnContainerExits") {
		t.Errorf("the node declares %v", declared)
	}
	c.Create(t, Pod("renamed", Idle, func(p *v1.Pod) { p.Spec.HostnameOverride = new("other") }))
	if status := c.Pods.Wait(t, "renamed", "is refused", Failed).Status; !strings.Contains(status.Message, "HostnameOverride") {
		t.Errorf("it is refused with %q", status.Message)
	}

	slow := c.Run(t, Pod("slow", "cat /proc/sys/net/core/somaxconn >/m/backlog; "+Idle, func(p *v1.Pod) {
		main := &p.Spec.Containers[0]
		main.LivenessProbe = &v1.Probe{PeriodSeconds: 1, FailureThreshold: 1, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"sleep", "2"}}}}
		main.Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("10m")}
	}))
	c.WaitMarks(t, "backlog", "777")
	if event := c.WaitEvent(t, "slow", "Unhealthy"); !strings.Contains(event.Message, "unknown state: command timed out") {
		t.Errorf("the probe's event says %q", event.Message)
	}
	c.Kubectl(t, "patch", "pod", "slow", "--subresource=resize", "-p", `{"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "20m"}}}]}}`)
	c.Pods.Wait(t, "slow", "cannot be resized", func(p *v1.Pod) bool { return Condition(p, v1.PodResizePending).Reason == v1.PodReasonInfeasible })
	c.Pods.AlwaysSince(t, slow, "kept its container", func(p *v1.Pod) bool { return ID(p) == ID(slow) })

	if summary := c.AgentGet(t, "/stats/summary"); strings.Contains(summary, `"psi"`) {
		t.Errorf("the summary has pressure: %s", summary)
	}
	if _, err := c.Try(nil, "kubectl", "get", "--raw", "/api/v1/nodes/node1/proxy/flagz"); err == nil {
		t.Error("/flagz is served")
	}
	c.Kubectl(t, "create", "serviceaccount", "reader")
	c.Kubectl(t, "create", "clusterrole", "reader", "--verb=get", "--resource=nodes/pods")
	c.Kubectl(t, "create", "clusterrolebinding", "reader", "--clusterrole=reader", "--serviceaccount=default:reader")
	answer := c.Exec(t, "curl", "-sk", "--oauth2-bearer", c.Kubectl(t, "create", "token", "reader"), "https://127.0.0.1:10250/pods")
	if !strings.Contains(answer, "subresource(s)=[proxy]") {
		t.Errorf("a right to nodes/pods gets %.200s", answer)
	}
}
