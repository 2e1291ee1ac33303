package volume

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
)

func (m *Manager) setUpPersistent(ctx context.Context, pod *v1.Pod, source *v1.Volume, patience time.Duration) (ready, error) {
	volume, err := m.options.Persistent.Resolve(ctx, pod, source)
	if err != nil {
		return ready{}, err
	}
	state := ready{
		Info:   Info{Name: source.Name, Kind: volume.Kind(), Claim: volume.Claim},
		folder: volume.PV.Name, readOnly: volume.ReadOnly, block: volume.Block(), group: volume.Group(),
	}
	if hostPath := volume.PV.Spec.HostPath; hostPath != nil {
		state.Path = hostPath.Path
		return state, checkHostPath(hostPath)
	}
	mounted, err := m.options.Persistent.Acquire(ctx, volume, patience)
	state.Path, state.relabel, state.Measure = mounted.Path, mounted.Relabel, mounted.Measure
	return state, err
}
