package faults

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "cleat/test/cluster"
)

var serial atomic.Int64

// cycle takes one pod through its whole life. The kinds take turns: run once, run until deleted, deleted while starting.
func cycle(t *testing.T, c *Cluster) {
	number := serial.Add(1)
	name := fmt.Sprint("churn-", number)
	scratch := WithVolume("scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	switch number % 3 {
	case 0:
		c.Create(t, Pod(name, "echo ran >>/m/"+name, Never, scratch))
		// A runtime that dies may lose the outcome. That is a failure, never a second run.
		pod := c.Pods.Wait(t, name, "has ended", Ended)
		defer func() {
			if ran := c.Marks(name); ran != "ran" && (ran != "" || Succeeded(pod)) && (ran != "ran ran" || !startWasForgotten(c, pod)) {
				t.Errorf("%s is %s, and wrote %q", name, pod.Status.Phase, ran)
			}
		}()
	case 1:
		c.Run(t, Pod(name, Idle, scratch, Grace(2), WithInit("init", "true"), func(p *v1.Pod) {
			p.Spec.Containers[0].ReadinessProbe = &v1.Probe{
				ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}, PeriodSeconds: 2, TimeoutSeconds: 30,
			}
		}))
	case 2:
		c.Create(t, Pod(name, Idle, scratch, Grace(2)))
		c.Pods.Wait(t, name, "is taken up", func(p *v1.Pod) bool { return p.Status.StartTime != nil })
	}
	c.Delete(t, name)
	c.Pods.WaitGone(t, name)
	var last *v1.Pod
	c.Pods.Always(t, name, "moves forward", func(p *v1.Pod) bool {
		defer func() { last = p }()
		return last == nil || Main(p).RestartCount >= Main(last).RestartCount && (!Ended(last) || p.Status.Phase == last.Status.Phase)
	})
	c.Pods.Forget(name)
}

// churn cycles pods, three at a time, for as long as meanwhile lasts.
func churn(t *testing.T, c *Cluster, meanwhile func(*testing.T)) {
	ctx, enough := context.WithCancel(t.Context())
	ended := make(chan bool)
	const lanes = 3
	for range lanes {
		go func() {
			ended <- t.Run("pods", func(t *testing.T) {
				for ctx.Err() == nil {
					cycle(t, c)
				}
			})
		}()
	}
	t.Run("meanwhile", meanwhile)
	enough()
	for range lanes {
		<-ended
	}
}

// leftovers lists what the node holds beyond that of the pods that are meant to be there.
func leftovers(t *testing.T, c *Cluster, kept ...*v1.Pod) (found []string) {
	sandboxes, err := c.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	Must(t, err)
	for _, sandbox := range sandboxes.Items {
		found = append(found, "sandbox of "+sandbox.Metadata.Name+" "+sandbox.Metadata.Uid)
	}
	containers, err := c.Runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
	Must(t, err)
	for _, container := range containers.Containers {
		found = append(found, fmt.Sprint("container ", container.Labels))
	}
	for _, pattern := range []string{
		"/var/lib/kubelet/pods/*", "/var/lib/kubelet/cleat/pods/*", "/var/log/pods/*", "/var/log/containers/*",
		"/sys/fs/cgroup/kubepods/*/pod*", "/sys/fs/cgroup/*/kubepods/*/pod*",
	} {
		paths, _ := filepath.Glob(c.Path(pattern))
		found = append(found, paths...)
	}
	addresses, _ := filepath.Glob(c.Path("/var/lib/cni/networks/*/10.*"))
	for _, path := range addresses {
		if !slices.ContainsFunc(kept, func(p *v1.Pod) bool { return p.Status.PodIP == filepath.Base(path) }) {
			found = append(found, path)
		}
	}
	mounts, err := os.ReadFile(c.Path("/proc/1/mounts"))
	Must(t, err)
	for line := range strings.Lines(string(mounts)) {
		if strings.Contains(line, "/var/lib/kubelet/pods/") {
			found = append(found, line)
		}
	}
	return slices.DeleteFunc(found, func(thing string) bool {
		return slices.ContainsFunc(kept, func(p *v1.Pod) bool {
			return strings.Contains(thing, string(p.UID)) || strings.Contains(thing, ID(p))
		})
	})
}

func awaitTidy(t *testing.T, c *Cluster, kept ...*v1.Pod) {
	t.Helper()
	var found []string
	defer func() {
		if len(found) > 0 {
			t.Logf("left over:\n%s", strings.Join(found, "\n"))
		}
	}()
	Eventually(t, "nothing is left of deleted pods", func() bool {
		deleteLeakedTasks(c)
		found = leftovers(t, c, kept...)
		return len(found) == 0
	})
}

// startWasForgotten reports whether containerd died while it started the pod's container, and then showed that as never started.
func startWasForgotten(c *Cluster, pod *v1.Pod) bool {
	return strings.Contains(c.Log(Containerd), `"cleaning leaked shim process" id=`+ID(pod))
}

var leakedTask = regexp.MustCompile(`StartContainer for \\"(\w+)\\" failed.*failed to get task pid: context canceled`)

// deleteLeakedTasks mends a fault of containerd's. If its caller dies at one moment of a start, it keeps a task that
// no call of CRI can remove.
func deleteLeakedTasks(c *Cluster) {
	for _, leak := range leakedTask.FindAllStringSubmatch(c.Log(Containerd), -1) {
		_, _ = c.Try(nil, "ctr", "-n", "k8s.io", "tasks", "delete", "--force", leak[1])
	}
}
