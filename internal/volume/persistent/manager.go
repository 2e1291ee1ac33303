// Package persistent mounts the volumes whose data outlives a pod or belongs to a driver: CSI, local and NFS.
//
// Three rules keep that data safe across a crash at any step:
//   - A pod's folder shows that it uses a volume before anything is mounted, and until everything is unmounted,
//     staging included. So the disk alone says what may be mounted, and every step is safe to repeat.
//   - The Node lists an attached volume as in use for at least that long.
//   - Nothing here deletes a volume's files: mount points are only ever removed when empty.
//
// Each use of a volume by a pod has one goroutine, which sets it up, tends it and tears it down. Callers only
// wait for it, so a hung driver or server holds up nothing but the pods that need it.
package persistent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/host/machine"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
)

// Patience is how long a caller should wait for a step before telling the pod's owner what takes so long.
const Patience = 20 * time.Second

// NodeStatus is the agent's Node object.
type NodeStatus interface {
	csi.NodeObject
	SetVolumesInUse(names []v1.UniqueVolumeName)
	AwaitVolumeInUse(ctx context.Context, name v1.UniqueVolumeName) error
}

// Objects gives what drivers ask to be passed.
type Objects interface {
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	Token(ctx context.Context, pod *v1.Pod, audience string, expirationSeconds *int64) (string, time.Time, error)
}

// Options is what a Manager needs.
type Options struct {
	Layout   paths.Layout
	NodeName string
	Client   *kube.Client // nil without an API server
	Node     NodeStatus
	Drivers  *csi.Drivers
	Objects  Objects
	Recorder podspec.Recorder
	// Changed says that what a caller was refused for the pod has now happened. It must not block.
	Changed func(types.UID)
}

// Manager owns every use of a persistent volume on the node.
type Manager struct {
	Options
	life context.Context // ends when the agent stops, which leaves volumes as they are
	// sweep allows unstaging the volumes that no pod uses.
	sweep bool

	mu      sync.Mutex
	pods    map[types.UID]map[place]*use
	volumes map[v1.UniqueVolumeName]*shared
	// listing keeps lists of volumes in use from overtaking one another on their way to the Node.
	listing   sync.Mutex
	nodeKnown chan struct{}
}

// New reads from the disk which volumes may be mounted. The Manager works until the context ends.
func New(ctx context.Context, options Options) (*Manager, error) {
	m := &Manager{
		Options: options, life: ctx, nodeKnown: make(chan struct{}),
		pods: map[types.UID]map[place]*use{}, volumes: map[v1.UniqueVolumeName]*shared{},
	}
	if err := m.recover(); err != nil {
		return nil, fmt.Errorf("reading which volumes are mounted: %w", err)
	}
	if m.Client != nil {
		go m.takeOverList()
	}
	return m, nil
}

// Mounted is a volume that a pod's containers can use.
type Mounted struct {
	Path    string // a folder, or a device
	Relabel bool
	// Measure reads how full it is, and may hang. It is nil for a volume that cannot say.
	Measure func(context.Context) (machine.Disk, error)
}

// Acquire has the volume set up for the pod, and waits for that as long as patience allows. The work goes on after
// an error, until Release.
func (m *Manager) Acquire(ctx context.Context, volume *Volume, patience time.Duration) (Mounted, error) {
	at := volume.place()
	adopt := podspec.HasStarted(volume.pod) && m.isMounted(at)

	m.mu.Lock()
	u := m.pods[at.uid][at]
	if u != nil && u.stop == nil && u.identity != volume.identity() { // its record was damaged
		m.drop(u)
		u = nil
	}
	if u == nil {
		u = m.add(at, volume.identity())
	}
	if u.ending {
		m.mu.Unlock()
		return Mounted{}, errors.New("it is still being unmounted")
	}
	u.volume = volume
	if u.stop == nil {
		u.ready = adopt
		m.start(u)
	}
	m.mu.Unlock()

	if err := m.await(ctx, u, patience, func() bool { return u.ready }); err != nil {
		return Mounted{}, err
	}
	return Mounted{Path: m.target(at), Relabel: m.needsRelabel(u, volume), Measure: m.meter(at, u.identity)}, nil
}

func (m *Manager) meter(at place, who identity) func(context.Context) (machine.Disk, error) {
	switch {
	case at.kind == kindCSI:
		return func(ctx context.Context) (machine.Disk, error) {
			driver, err := m.Drivers.Get(ctx, who.driver)
			if err != nil {
				return machine.Disk{}, err
			}
			if !driver.Measures {
				return machine.Disk{}, errors.ErrUnsupported
			}
			return driver.Stats(ctx, who.handle, m.target(at))
		}
	case at.block:
		return nil
	}
	return func(context.Context) (machine.Disk, error) { return machine.StatDisk(m.target(at)) }
}

// Nudge has the pod's volumes tended at once if its annotations have changed, which is how users ask for that.
func (m *Manager) Nudge(pod *v1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, u := range m.pods[pod.UID] {
		if u.volume != nil && !maps.Equal(u.volume.pod.Annotations, pod.Annotations) {
			u.volume = new(*u.volume)
			u.volume.pod = pod
			select {
			case u.nudge <- struct{}{}:
			default:
			}
		}
	}
}

// Release has all the pod's volumes torn down, and waits for that as long as patience allows.
func (m *Manager) Release(ctx context.Context, uid types.UID, patience time.Duration) error {
	uses := m.end(uid)
	deadline := time.Now().Add(patience)
	var failures []error
	for _, u := range uses {
		if err := m.await(ctx, u, time.Until(deadline), func() bool { return u.gone }); err != nil {
			failures = append(failures, fmt.Errorf("unmounting volume %q: %w", u.name, err))
		}
	}
	return errors.Join(failures...)
}

func (m *Manager) end(uid types.UID) []*use {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, u := range m.pods[uid] {
		if !u.ending {
			u.ending, u.ready, u.failure = true, false, nil
			if u.stop == nil {
				m.start(u)
			}
			u.stop()
		}
	}
	return slices.Collect(maps.Values(m.pods[uid]))
}

// add, drop and start need m.mu.
func (m *Manager) add(at place, who identity) *use {
	if m.volumes[who.id] == nil {
		m.volumes[who.id] = &shared{turn: make(chan struct{}, 1), holders: map[place]string{}, staged: map[string]progress{}}
	}
	u := &use{
		place: at, identity: who, shared: m.volumes[who.id], doing: "beginning",
		news: make(chan struct{}), nudge: make(chan struct{}, 1),
	}
	u.shared.uses++
	if m.pods[at.uid] == nil {
		m.pods[at.uid] = map[place]*use{}
	}
	m.pods[at.uid][at] = u
	return u
}

func (m *Manager) drop(u *use) {
	if u.shared.uses--; u.shared.uses == 0 {
		delete(m.volumes, u.id)
	}
	if delete(m.pods[u.uid], u.place); len(m.pods[u.uid]) == 0 {
		delete(m.pods, u.uid)
	}
	u.gone = true
}

func (m *Manager) start(u *use) {
	ctx, stop := context.WithCancel(m.life)
	u.stop = stop
	go m.live(ctx, u)
}
