package agent

import (
	"maps"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/stats"
)

func (a *agent) routeStatistics() error {
	maps.Copy(a.routes, a.meter.Routes(stats.Sources{
		Pods: a.pods, Volumes: a.volumesToMeasure, Inventory: a.hardware.Inventory, Certificates: a.api.certificateStates, Health: a.health,
	}))
	return nil
}

func (a *agent) volumesToMeasure(uid types.UID) (volumes []stats.Volume) {
	for _, info := range a.volumes.Volumes(uid) {
		volumes = append(volumes, stats.Volume{Name: info.Name, Plugin: "kubernetes.io/" + info.Kind, Claim: info.Claim, Measure: info.Measure})
	}
	return volumes
}
