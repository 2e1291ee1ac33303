// Package persistent mounts the volumes whose data outlives a pod or belongs to a driver: CSI, local, NFS and iSCSI.
//
// What pods share is decided by package staging, and done by the stager. What is one pod's own is the work of that
// pod's steps, which its planner schedules and retries. Three rules keep the data safe across a crash at any point:
//   - The disk has a record of a staging or a pod's mount from before it is made until after it is undone. So the
//     disk alone says what may be mounted, and every step is safe to repeat.
//   - The Node lists an attached volume as in use for at least that long.
//   - Nothing here deletes a volume's files: mount points are only ever removed when empty.
package persistent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/volume/staging"
)

// Options is what a Manager needs.
type Options struct {
	Layout    paths.Layout
	NodeName  string
	Scheduler sched.Scheduler
	Disk      Disk
	API       API
	Node      NodeStatus
	Drivers   Drivers
	Objects   Objects
	Recorder  Recorder
	Pods      Pods
	Kept      Kept // nil without offline recovery
	// NoController means that nothing attaches volumes to this node, so an iSCSI disk does not wait for that.
	NoController bool
	// MountsWithLabel says whether a ReadWriteOncePod volume, or any other, may get its SELinux label when it is mounted.
	MountsWithLabel func(ctx context.Context, oncePod bool) (bool, error)
}

// Manager owns every use of a persistent volume on the node. A pod's Release must not overlap its other calls.
type Manager struct {
	Options
	// life ends when the agent stops, which leaves volumes as they are. Calls that change something run under it,
	// not under their step's context. Were a pod's deletion to cut one short, the driver might mount the volume
	// after it had answered the call to unmount it.
	life   context.Context
	stager *stager

	mu      sync.Mutex
	claimed map[types.UID]*podVolumes
}

// podVolumes is what a pod's steps leave for one another.
type podVolumes struct {
	pod     *v1.Pod
	volumes map[string]*Volume // by their names in the pod's spec
	mounts  map[place]mount
}

// New reads from the disk which volumes may be mounted. The Manager works until the context ends.
func New(ctx context.Context, options Options) (*Manager, error) {
	m := &Manager{Options: options, life: ctx, claimed: map[types.UID]*podVolumes{}}
	found, err := m.recover()
	if err != nil {
		return nil, fmt.Errorf("reading which volumes are mounted: %w", err)
	}
	m.stager = newStager(m, staging.New(m.NodeName, found, m.Scheduler.Now()))
	m.Wake()
	return m, nil
}

// Wake must be called when the Node or a driver may have changed. It does not block.
func (m *Manager) Wake() { m.stager.mailbox.Wake() }

// Acquire finds what is behind one of a pod's volumes, and has that attached and staged. It waits for neither.
// It returns the volume if the pod's containers have had it already: they keep it, whoever else is away.
func (m *Manager) Acquire(ctx context.Context, pod *v1.Pod, source *v1.Volume) (adopted *Mounted, err error) {
	volume, err := m.lookUp(ctx, pod, source)
	if err != nil {
		return nil, err
	}
	volume.AcquiredAt = m.Scheduler.Now()
	return m.acquire(ctx, volume, source.Name)
}

func (m *Manager) acquire(ctx context.Context, volume *Volume, name string) (adopted *Mounted, err error) {
	m.edit(volume.pod, func(p *podVolumes) { p.volumes[name] = volume })
	if volume.PV.Spec.HostPath != nil {
		return nil, nil
	}
	if adopted, err = m.adopt(volume); err == nil && adopted == nil {
		err = volume.mayMount()
	}
	if err != nil {
		return nil, err
	}
	want := staging.Want{Use: m.use(volume), Name: name, Spec: volume.spec(), Adopted: adopted != nil}
	if s := volume.PV.Spec.ISCSI; s != nil {
		want.ListedAs = lunName(s.TargetPortal, s.IQN, s.Lun)
	}
	if want.Label, want.LabelError = mountLabel(volume); want.Label != "" || want.LabelError != nil {
		if may, err := m.MountsWithLabel(ctx, volume.hasMode(v1.ReadWriteOncePod)); err != nil {
			return nil, err
		} else if !may {
			want.Label, want.LabelError = "", nil
		}
	}
	return adopted, m.stager.want(ctx, want)
}

// Staging says how far the shared part of each acquired volume is, by its name in the pod's spec. It does no I/O.
// The map must not be changed.
func (m *Manager) Staging(uid types.UID) map[string]plan.VolumeState { return m.stager.statesOf(uid) }

// Release forgets a pod that has no mounts left. What it alone had staged is unstaged afterwards. It does no I/O.
func (m *Manager) Release(uid types.UID) {
	m.mu.Lock()
	delete(m.claimed, uid)
	m.mu.Unlock()
	m.stager.send(func(machine *staging.Machine) { machine.Release(uid) })
}

func (m *Manager) edit(pod *v1.Pod, change func(*podVolumes)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.claimed[pod.UID] == nil {
		m.claimed[pod.UID] = &podVolumes{volumes: map[string]*Volume{}, mounts: map[place]mount{}}
	}
	m.claimed[pod.UID].pod = pod
	change(m.claimed[pod.UID])
}

// acquired returns the volume with the pod as it is now.
func (m *Manager) acquired(pod *v1.Pod, name string) (*Volume, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := m.claimed[pod.UID]
	if p == nil || p.volumes[name] == nil {
		return nil, fmt.Errorf("volume %q has not been acquired", name)
	}
	volume := *p.volumes[name]
	volume.pod = pod
	return &volume, nil
}

func (m *Manager) mountAt(at place) (found mount) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if p := m.claimed[at.uid]; p != nil {
		found = p.mounts[at]
	}
	return found
}

func (m *Manager) setMount(volume *Volume, state mount) {
	at := volume.place()
	m.edit(volume.pod, func(p *podVolumes) { p.mounts[at] = state })
}

func (m *Manager) warn(volume *Volume, reason, format string, args ...any) {
	m.Recorder.Pod(volume.pod, "", v1.EventTypeWarning, reason, fmt.Sprintf(format, args...))
}

// tellOfDelay names what a pod's step hangs on, long before the step fails for it.
func (m *Manager) tellOfDelay(delay staging.Delay) {
	var pod *v1.Pod
	m.mu.Lock()
	if p := m.claimed[delay.Pod]; p != nil {
		pod = p.pod
	}
	m.mu.Unlock()
	at, _ := placeOf(delay.Pod, delay.Entry)
	reason := cmp.Or(delay.Reason, "FailedMount")
	if delay.Purpose == staging.Unpublish {
		reason = "FailedUnmount"
	}
	if pod == nil {
		slog.Warn("A volume is slow to unmount", "uid", delay.Pod, "volume", at.name, "doing", delay.Doing)
		return
	}
	m.Recorder.Pod(pod, "", v1.EventTypeWarning, reason, fmt.Sprintf("Volume %q: still %s", at.name, delay.Doing))
}
