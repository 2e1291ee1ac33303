package main

// An agent's start: on a new node, and on a full one.

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// join times a new node to Ready; and, on one whose network comes late, the first pod from the moment that it does.
func join() {
	var joins, firstPods, floors []time.Duration
	for i := range (*runs + 2) / 3 {
		forgetNode()
		nodes := must(api.Nodes().Watch(ctx, meta.ListOptions{}))
		timed(&joins, func() {
			launch("agent")
			for event := range nodes.ResultChan() {
				if slices.ContainsFunc(event.Object.(*core.Node).Status.Conditions, func(c core.NodeCondition) bool {
					return c.Type == core.NodeReady && c.Status == core.ConditionTrue
				}) {
					return
				}
			}
			check(fmt.Errorf("the watch of the Node ended"))
		})
		nodes.Stop()

		name := fmt.Sprint("first", i)
		forgetNode()
		restore := withdrawNetwork()
		launch("agent")
		create(name, pause, nil)
		time.Sleep(3 * time.Second)
		timed(&firstPods, func() { restore(); until(name, ready) })
		remove(name)

		withoutAgent(func() {
			var bare barePod
			restore := withdrawNetwork()
			timed(&floors, func() { restore(); poll("the network", networkReady); bare = runBare(name) })
			bare.remove()
		})
	}
	report("join", joins)
	report("first-pod", firstPods)
	report("floor.first-pod", floors)
}

// forgetNode ends the agent, and removes its Node and all that it has stored.
func forgetNode() {
	poll("the agent's clean-up", func() bool {
		return runtimeIsEmpty() && len(must(filepath.Glob("/var/lib/kubelet/pods/*/volumes/*/*"))) == 0
	})
	end("agent", syscall.SIGKILL)
	check(api.Nodes().Delete(ctx, "node1", meta.DeleteOptions{}))
	for _, stored := range must(filepath.Glob("/var/lib/kubelet/*")) {
		if filepath.Base(stored) != "config.yaml" {
			check(os.RemoveAll(stored))
		}
	}
}

func withdrawNetwork() (restore func()) {
	file, aside := inBox("net.d/10-box.conflist"), inBox("network.aside")
	config := read(file)
	check(os.Rename(file, aside))
	poll("the network's end", func() bool { return !networkReady() })
	return func() { check(os.WriteFile(file, []byte(config), 0o644)) }
}

func networkReady() bool {
	return slices.ContainsFunc(must(runtime.Status(ctx, &cri.StatusRequest{})).Status.Conditions, func(c *cri.RuntimeCondition) bool {
		return c.Type == cri.NetworkReady && c.Status
	})
}

// resume restarts the agent of a full node, and waits until each pod's probe has run again. It leaves its pods behind.
func resume() {
	const host, port = "192.0.2.10", 5082
	var probed sync.Map // by path
	serve(fmt.Sprint(host, ":", port), func(_ http.ResponseWriter, r *http.Request) { probed.Store(r.URL.Path, true) })
	tuneRuntime(true)
	pods := *crowded / 2
	for i := range pods {
		probe := &core.HTTPGetAction{Host: host, Port: intstr.FromInt32(port), Path: fmt.Sprint("/", i)}
		submit(fmt.Sprint("resume", i), core.PodSpec{NodeName: "node1", Containers: []core.Container{{Name: "c", Image: pause,
			ReadinessProbe: &core.Probe{PeriodSeconds: 10, TimeoutSeconds: 5, ProbeHandler: core.ProbeHandler{HTTPGet: probe}}}}})
	}
	for i := range pods {
		until(fmt.Sprint("resume", i), ready)
	}
	var samples []time.Duration
	for range 3 {
		time.Sleep(3 * time.Second)
		end("agent", syscall.SIGTERM)
		timed(&samples, func() {
			probed.Clear()
			launch("agent")
			for i := range pods {
				poll("a probe", func() bool { _, ran := probed.Load(fmt.Sprint("/", i)); return ran })
			}
		})
	}
	report("resume", samples)
}
