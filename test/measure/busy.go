package main

// A node at work: probes, ConfigMaps and scrapes, and what it asks of the API server.

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// busy leaves its pods behind and restarts the API server, so it needs a cluster to itself.
func busy() {
	for i := range *density {
		name := fmt.Sprint(prefix, "busy", i)
		site := &core.ConfigMap{ObjectMeta: meta.ObjectMeta{Name: name}, Data: map[string]string{"index.html": name}}
		must(api.ConfigMaps("default").Create(ctx, site, meta.CreateOptions{}))
		must(api.Pods("default").Create(ctx, &core.Pod{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: core.PodSpec{
			NodeName: "node1",
			Volumes: []core.Volume{{Name: "site", VolumeSource: core.VolumeSource{
				ConfigMap: &core.ConfigMapVolumeSource{LocalObjectReference: core.LocalObjectReference{Name: name}}}}},
			Containers: []core.Container{{
				Name: "c", Image: busybox, Command: []string{"httpd", "-f", "-h", "/site"},
				VolumeMounts: []core.VolumeMount{{Name: "site", MountPath: "/site"}},
				ReadinessProbe: &core.Probe{PeriodSeconds: 10, TimeoutSeconds: 5,
					ProbeHandler: core.ProbeHandler{HTTPGet: &core.HTTPGetAction{Port: intstr.FromInt32(80)}}},
			}},
		}}, meta.CreateOptions{}))
	}
	for i := range *density {
		until(fmt.Sprint("busy", i), ready)
	}
	enough, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for tick := time.Tick(15 * time.Second); ; {
			scrape()
			select {
			case <-tick:
			case <-enough:
				return
			}
		}
	}()
	idle("busy")
	close(enough)
	<-done
	outage()
}

func scrape() {
	for _, path := range []string{"metrics", "metrics/resource", "metrics/cadvisor"} {
		must(api.RESTClient().Get().AbsPath("/api/v1/nodes/node1/proxy", path).DoRaw(ctx))
	}
}

// outage counts what the node asks in the minute after the API server has come back from half a minute away.
func outage() {
	end("apiserver", syscall.SIGKILL)
	time.Sleep(30 * time.Second)
	before, _ := audited()
	launch("apiserver")
	poll("the API server", func() bool {
		time.Sleep(100 * time.Millisecond)
		return api.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error() == nil
	})
	peak, last := 0, before
	for range 12 {
		time.Sleep(5 * time.Second)
		now, _ := audited()
		peak, last = max(peak, now-last), now
	}
	fmt.Printf("outage.requests %d in-a-minute\noutage.peak %.1f per-second\n", last-before, float64(peak)/5)
}

// audited reads from the audit log how many requests the node has made, and how many of its watches are open.
func audited() (requests, watches int) {
	log, _ := os.ReadFile(inBox("audit.log")) // absent until the first request
	for line := range strings.Lines(string(log)) {
		var entry struct{ Verb, Stage string }
		switch {
		case json.Unmarshal([]byte(line), &entry) != nil: // half written
		case entry.Verb != "watch":
			requests++
		case entry.Stage == "ResponseStarted":
			requests++
			watches++
		default:
			watches--
		}
	}
	return requests, watches
}
