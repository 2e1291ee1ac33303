package stats

import (
	"context"
	"maps"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/sched"
	"cleat/internal/host/cgroup"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
)

// Vitals keeps a chart of each running instance.
type Vitals struct {
	pods    podview.Lister
	cgroups *cgroup.Manager
	events  podspec.Recorder

	mu     sync.Mutex
	charts map[string]vitals.Chart // by instance
}

// NewVitals makes a Vitals.
func NewVitals(pods podview.Lister, cgroups *cgroup.Manager, events podspec.Recorder) *Vitals {
	return &Vitals{pods: pods, cgroups: cgroups, events: events, charts: map[string]vitals.Chart{}}
}

// Of reads a pod's running containers afresh, and returns their charts by name.
func (v *Vitals) Of(view *podview.Pod) map[string]vitals.Chart {
	v.mu.Lock()
	defer v.mu.Unlock()
	charts := map[string]vitals.Chart{}
	for _, instance := range v.read(view) {
		charts[instance.Name] = v.charts[instance.ID]
	}
	return charts
}

// Run reads all containers now and then, so that trouble has a time, and warns of it.
func (v *Vitals) Run(ctx context.Context) {
	for sched.Sleep(ctx, vitals.Interval) {
		v.round()
	}
}

func (v *Vitals) round() {
	v.mu.Lock()
	defer v.mu.Unlock()
	running := map[string]bool{}
	for _, view := range v.pods.All() {
		for _, instance := range v.read(view) {
			chart, news := v.charts[instance.ID].Tell()
			v.charts[instance.ID], running[instance.ID] = chart, true
			for _, warning := range explain.Warnings(view, instance.Name, chart, news) {
				v.events.Pod(view.Pod, instance.Name, v1.EventTypeWarning, warning.Reason, warning.Message)
			}
		}
	}
	maps.DeleteFunc(v.charts, func(id string, _ vitals.Chart) bool { return !running[id] })
}

// read returns the instances that it could read. One in a virtual machine has no cgroup of its own here.
func (v *Vitals) read(view *podview.Pod) (read []*plan.Instance) {
	if view.Ending {
		return nil
	}
	for c := range podspec.Containers(view.Pod) {
		instance := view.Runtime.Newest(c.Name)
		if instance == nil || instance.State != plan.Running {
			continue
		}
		group, found := v.cgroups.Container(view.Pod, instance.ID)
		if !found {
			continue
		}
		kills, killsErr := group.OOMKills()
		cpu, cpuErr := group.Throttling()
		pod, _ := v.cgroups.Pod(view.Pod)
		shared, _ := pod.Throttling() // zero if pods have no cgroups
		if killsErr != nil || cpuErr != nil {
			continue // it has just exited
		}
		chart, known := v.charts[instance.ID]
		if !known {
			chart = vitals.Begin(instance.StartedAt)
		}
		v.charts[instance.ID] = chart.With(vitals.Reading{At: time.Now(), Kills: kills, Own: vitals.Quota(cpu), Pod: vitals.Quota(shared)})
		read = append(read, instance)
	}
	return read
}
