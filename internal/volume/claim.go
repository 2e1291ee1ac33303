package volume

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/volume/persistent"
)

// Staging tells how far the attachment and staging of the pod's volumes are.
func (m *Manager) Staging(types.UID) map[string]plan.VolumeState { return nil }

func (m *Manager) acquirePersistent(ctx context.Context, pod *v1.Pod, source *v1.Volume) (usable bool, err error) {
	state, err := m.mountPersistent(ctx, pod, source, persistent.Patience)
	if err == nil {
		m.remember(pod.UID, state)
	}
	return err == nil, err
}

func (m *Manager) setUpPersistent(_ context.Context, pod *v1.Pod, source *v1.Volume) (ready, time.Time, error) {
	m.options.Persistent.Nudge(pod)
	state, _ := m.lookup(pod.UID, source.Name)
	return state, time.Time{}, nil
}

func (m *Manager) mountPersistent(ctx context.Context, pod *v1.Pod, source *v1.Volume, patience time.Duration) (ready, error) {
	volume, err := m.options.Persistent.Resolve(ctx, pod, source)
	if err != nil {
		return ready{}, err
	}
	state := ready{
		Info:   Info{Name: source.Name, Kind: volume.Kind(), Claim: volume.Claim},
		folder: volume.PV.Name, readOnly: volume.ReadOnly, block: volume.Block(), group: volume.Group(),
	}
	if hostPath := volume.PV.Spec.HostPath; hostPath != nil {
		state.Path, state.verify = hostPath.Path, func() error { return checkHostPath(hostPath) }
		return state, state.verify()
	}
	mounted, err := m.options.Persistent.Acquire(ctx, volume, patience)
	state.Path, state.relabel, state.Measure = mounted.Path, mounted.Relabel, mounted.Measure
	return state, err
}
