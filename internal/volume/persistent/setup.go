package persistent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/retry"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/staging"
)

// refreshPeriod is how often a volume is published again, or its claim read, where its driver calls for that.
const refreshPeriod = time.Minute

// Mounted is a volume that a pod's containers can use.
type Mounted struct {
	*Volume
	Path    string // a folder, or a device
	Relabel bool
	// Measure reads how full it is, and may hang. It is nil for a volume that cannot say.
	Measure func(context.Context) (machine.Disk, error)
	// Verify returns an error unless it is still as it was set up. It asks neither a driver nor a server.
	Verify func() error
}

// mount is what is known of a pod's mount.
type mount struct {
	phase mountPhase
	// target is what was at the target when it was complete. A driver need not mount anything there.
	target presence
	label  string
}

type mountPhase uint8

const (
	notSetUp mountPhase = iota
	adopted             // an earlier agent completed it, and it is still to be published again
	complete
)

// adopt returns the mount that is there if the pod's containers have had it, so that its ownership is right too.
func (m *Manager) adopt(volume *Volume) (*Mounted, error) {
	at := volume.place()
	if !podspec.HasStarted(volume.pod) {
		return nil, nil
	}
	if isMount, err := m.Disk.IsMount(m.lastMount(at)); !isMount {
		return nil, err
	}
	state := m.mountAt(at)
	if state.phase == notSetUp {
		target, err := m.presenceAt(m.target(at))
		if err != nil {
			return nil, err
		}
		found, _ := m.useAt(at) // a damaged record was logged at the start, and is written again
		state = mount{phase: adopted, target: target, label: found.Label}
		m.setMount(volume, state)
	}
	return m.mounted(volume, state), nil
}

// SetUp mounts an acquired volume for the pod, gives it to its fsGroup and expands it, or does again what of that has
// to be repeated. It returns when to call it again, if ever. A repetition that fails leaves the mount as it was.
// With an error, the result has only the Volume, if that is known.
func (m *Manager) SetUp(ctx context.Context, pod *v1.Pod, name string) (usable *Mounted, refreshAt time.Time, err error) {
	volume, err := m.acquired(pod, name)
	if err != nil {
		return nil, time.Time{}, err
	}
	if hostPath := volume.PV.Spec.HostPath; hostPath != nil {
		return &Mounted{Volume: volume, Path: hostPath.Path}, time.Time{}, nil
	}
	at := volume.place()
	usable = &Mounted{Volume: volume}
	if state := m.mountAt(at); state.phase != notSetUp {
		if whole, err := m.isWhole(at, state); err != nil {
			return usable, time.Time{}, err
		} else if !whole {
			m.vanished(volume)
		}
	}
	if m.mountAt(at).phase == notSetUp {
		if err := m.renew(ctx, volume, name); err != nil {
			return usable, time.Time{}, err
		}
	}
	setUp := m.setUpBuiltIn
	if at.kind == kindCSI {
		setUp = m.setUpCSI
	}
	err = m.stager.inTurn(ctx, m.use(volume), staging.Publish, func(t *turn) error {
		repeats, err := setUp(ctx, t, volume, m.mountAt(at).phase)
		if err != nil {
			return err
		}
		state := mount{phase: complete, label: t.Label}
		if state.target, err = m.presenceAt(m.target(at)); err != nil {
			return err
		}
		m.setMount(volume, state)
		if usable = m.mounted(volume, state); repeats {
			refreshAt = m.Scheduler.Now().Add(retry.Jitter(refreshPeriod, m.Scheduler.Random()))
		}
		return nil
	})
	return usable, refreshAt, err
}

// vanished has the volume staged and mounted anew.
func (m *Manager) vanished(volume *Volume) {
	use := m.use(volume)
	m.setMount(volume, mount{})
	m.stager.send(func(machine *staging.Machine) { machine.Vanished(use) })
}

func (m *Manager) verify(at place) error {
	if whole, err := m.isWhole(at, m.mountAt(at)); whole || err != nil {
		return err
	}
	return fmt.Errorf("%s is no longer mounted", m.target(at))
}

func (m *Manager) isWhole(at place, state mount) (bool, error) {
	if state.phase == notSetUp {
		return false, nil
	}
	if target, err := m.presenceAt(m.target(at)); target < state.target || err != nil {
		return false, err
	}
	if at.block {
		return m.Disk.IsMount(m.deviceMap(at))
	}
	return true, nil
}

func (m *Manager) mounted(volume *Volume, state mount) *Mounted {
	at := volume.place()
	return &Mounted{
		Volume: volume, Path: m.target(at), Relabel: state.label == "" && m.needsRelabel(volume),
		Measure: timed(volume, m.meter(volume)), Verify: func() error { return m.verify(at) },
	}
}

type meter = func(context.Context) (machine.Disk, error)

func timed(volume *Volume, measure meter) meter {
	source := "statfs"
	if csi := volume.PV.Spec.CSI; csi != nil {
		source = csi.Driver
	} else if volume.Block() {
		source = "block"
	}
	return func(ctx context.Context) (machine.Disk, error) {
		defer prometheus.NewTimer(metrics.VolumeMeasures.WithLabelValues(source)).ObserveDuration()
		return measure(ctx)
	}
}

func (m *Manager) meter(volume *Volume) meter {
	target, source := m.target(volume.place()), volume.PV.Spec.CSI
	switch {
	case source != nil:
		return func(ctx context.Context) (machine.Disk, error) {
			driver, err := m.Drivers.Get(ctx, source.Driver)
			if err != nil {
				return machine.Disk{}, err
			}
			if !driver.Measures {
				return machine.Disk{}, errors.ErrUnsupported
			}
			return driver.Stats(ctx, source.VolumeHandle, target)
		}
	case volume.Block():
		return func(context.Context) (machine.Disk, error) { return statDevice(target) }
	}
	return func(context.Context) (machine.Disk, error) { return machine.StatDisk(target) }
}

// mapDevice records that the pod has the device, and keeps that open. Otherwise a disk that is pulled would free its
// number for the next one, which the container would then write to.
func (m *Manager) mapDevice(volume *Volume, device string) error {
	path := m.deviceMap(volume.place())
	if err := m.Disk.MapDevice(device, path); err != nil {
		return err
	}
	if err := m.Disk.GuardDevice(path); err != nil { // a node without loop devices can still run the pod
		m.warn(volume, "FailedMapVolume", "The device of volume %q is not kept open, so another disk could take its number: %v", volume.PV.Name, err)
	}
	return nil
}
