package agent

import (
	"context"
	"maps"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/machine"
	"cleat/internal/stats"
	"cleat/internal/volume"
)

func (a *agent) routeStatistics() error {
	maps.Copy(a.routes, a.meter.Routes(stats.Sources{Pods: a.pods, Volumes: a.volumesToMeasure, Health: a.health}))
	return nil
}

func (a *agent) volumesToMeasure(uid types.UID) (volumes []stats.Volume) {
	for _, info := range a.volumes.Volumes(uid) {
		v := stats.Volume{Name: info.Name, Plugin: "kubernetes.io/" + info.Kind, Claim: info.Claim}
		if !info.OnDisk && info.Kind != volume.KindHostPath {
			v.Measure = func(context.Context) (machine.Disk, error) { return machine.StatDisk(info.Path) }
		}
		volumes = append(volumes, v)
	}
	return volumes
}
