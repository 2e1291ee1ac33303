package stats

import (
	"context"
	"maps"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/evict/pressure"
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
	meter   *Meter
	events  podspec.Recorder
	noticed func(types.UID, vitals.Figures)

	mu     sync.Mutex
	charts map[string]vitals.Chart // by instance
}

// NewVitals makes a Vitals. It calls noticed with the figures of each sickness that it warns of.
func NewVitals(pods podview.Lister, meter *Meter, events podspec.Recorder, noticed func(types.UID, vitals.Figures)) *Vitals {
	return &Vitals{pods: pods, cgroups: meter.cgroups, meter: meter, events: events, noticed: noticed, charts: map[string]vitals.Chart{}}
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
				v.noticed(view.Pod.UID, v.figures(warning.Occasion, view.Pod, instance))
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
		if group, found := v.cgroups.Container(view.Pod, instance.ID); found && v.chart(view.Pod, instance, group) {
			read = append(read, instance)
		}
	}
	return read
}

// chart adds a reading, unless the instance has just exited.
func (v *Vitals) chart(pod *v1.Pod, instance *plan.Instance, group cgroup.Group) bool {
	kills, killsErr := group.OOMKills()
	cpu, cpuErr := group.Throttling()
	podGroup, _ := v.cgroups.Pod(pod)
	shared, _ := podGroup.Throttling() // zero if pods have no cgroups
	if killsErr != nil || cpuErr != nil {
		return false
	}
	chart, known := v.charts[instance.ID]
	if !known {
		chart = vitals.Begin(instance.StartedAt)
	}
	v.charts[instance.ID] = chart.With(vitals.Reading{At: time.Now(), Kills: kills, Own: vitals.Quota(cpu), Pod: vitals.Quota(shared)})
	return true
}

// Figures reads how an instance stands or, for nil or one whose cgroup has gone, its pod.
func (v *Vitals) Figures(occasion vitals.Occasion, pod *v1.Pod, instance *plan.Instance) vitals.Figures {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.figures(occasion, pod, instance)
}

func (v *Vitals) figures(occasion vitals.Occasion, pod *v1.Pod, instance *plan.Instance) vitals.Figures {
	f := vitals.Figures{At: time.Now(), Occasion: occasion, OfPod: true, CPUs: v.meter.machine.Capacity.Cpu().Value()}
	group, found := v.cgroups.Pod(pod)
	if instance != nil {
		f.Container, f.Instance = instance.Name, instance.ID
		if own, alive := v.cgroups.Container(pod, instance.ID); alive && v.chart(pod, instance, own) {
			group, found, f.OfPod, f.Throttling = own, true, false, v.charts[instance.ID].Lately()
		}
	}
	if memory, err := group.Memory(); found && err == nil {
		f.Memory, f.MemoryPeak, f.MemoryLimit = memory.WorkingSet, group.MemoryDetails().Peak, group.MemoryLimit()
	}
	level, _ := v.meter.Level(pressure.MemoryAvailable)
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // It fails only for a bad address.
	f.NodeAvailable, f.Load = level.Available, float64(system.Loads[0])/(1<<unix.SI_LOAD_SHIFT)
	return f
}
