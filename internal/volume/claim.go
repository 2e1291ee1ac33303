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
func (m *Manager) Staging(uid types.UID) map[string]plan.VolumeState {
	if m.options.Persistent == nil {
		return nil
	}
	return m.options.Persistent.Staging(uid)
}

func (m *Manager) acquirePersistent(ctx context.Context, pod *v1.Pod, source *v1.Volume) (usable bool, err error) {
	adopted, err := m.options.Persistent.Acquire(ctx, pod, source)
	if adopted == nil || err != nil {
		return false, err
	}
	m.remember(pod.UID, readyFrom(source, adopted))
	return true, nil
}

func (m *Manager) setUpPersistent(ctx context.Context, pod *v1.Pod, source *v1.Volume) (state ready, refreshAt time.Time, err error) {
	mounted, refreshAt, err := m.options.Persistent.SetUp(ctx, pod, source.Name)
	if mounted == nil {
		return ready{}, time.Time{}, err
	}
	state = readyFrom(source, mounted)
	if hostPath := mounted.PV.Spec.HostPath; hostPath != nil {
		state.verify = func() error { return checkHostPath(hostPath) }
		err = state.verify()
	}
	return state, refreshAt, err
}

func readyFrom(source *v1.Volume, mounted *persistent.Mounted) ready {
	return ready{
		Info:   Info{Name: source.Name, Path: mounted.Path, Kind: mounted.Kind(), Claim: mounted.Claim, Measure: mounted.Measure},
		folder: mounted.PV.Name, readOnly: mounted.ReadOnly, block: mounted.Block(), group: mounted.Group(),
		relabel: mounted.Relabel, verify: mounted.Verify, since: mounted.AcquiredAt,
	}
}
