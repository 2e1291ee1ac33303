package faults

import (
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

func TestAStalledAPIServerIsNotAskedForEverythingAgain(t *testing.T) {
	c := Start(t, Options{})
	c.Run(t, Pod("before", Idle, HostNetwork))
	began := time.Now()
	c.Signal(t, APIServer, syscall.SIGSTOP)
	Eventually(t, "the agent notices", func() bool { return strings.Contains(c.Log(Agent), "the server has gone silent") })
	c.Signal(t, APIServer, syscall.SIGCONT)
	c.Run(t, Pod("after", Idle, HostNetwork))
	for _, r := range c.Requests() {
		if reads := r.Verb == "list" || r.Verb == "watch"; reads && r.At.After(began) {
			t.Errorf("a watch started again: %v", r)
		}
	}
}

func TestTheStrategyGetReadsAfreshAndDoesNotWatch(t *testing.T) {
	c := Start(t, Options{Config: "configMapAndSecretChangeDetectionStrategy: Get\nsyncFrequency: 2s"})
	set := func(value string) {
		c.Apply(t, `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"key": "`+value+`"}}`)
	}
	mounting := func(p *v1.Pod) {
		source := &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}
		p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "settings", VolumeSource: v1.VolumeSource{ConfigMap: source}})
		p.Spec.Containers[0].VolumeMounts = append(p.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "settings", MountPath: "/settings"})
	}
	set("a")
	c.Run(t, Pod("old", "until grep -q c /settings/key; do sleep 0.1; done", Never, HostNetwork, mounting))
	set("b")
	c.Create(t, Pod("new", "grep -q b /settings/key", Never, HostNetwork, mounting))
	c.Pods.Wait(t, "new", "has read the new value", Succeeded)
	set("c")
	c.Pods.Wait(t, "old", "has seen its volume change", Succeeded)
	for _, r := range c.Requests() {
		if r.Object.Resource == "configmaps" && r.Verb != "get" {
			t.Errorf("not a plain read: %v", r)
		}
	}
}
