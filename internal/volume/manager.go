// Package volume sets up, refreshes and removes pods' volumes, in the upstream kubelet's layout. The disk is the
// record: setting up adopts what is there, whoever made it, and tearing down needs only the pod's UID.
package volume

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/metrics"
	"cleat/internal/base/paths"
	"cleat/internal/host/machine"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/persistent"
	"cleat/internal/volume/projection"
)

// The kinds of volume, as their folders are named.
const (
	KindEmptyDir    = "empty-dir"
	KindHostPath    = "host-path"
	KindConfigMap   = "configmap"
	KindSecret      = "secret"
	KindDownwardAPI = "downward-api"
	KindProjected   = "projected"
)

// Options is what a Manager needs.
type Options struct {
	Layout       paths.Layout
	Objects      projection.Objects
	Bundles      projection.Bundles
	Certificates projection.Certificates
	Recorder     podspec.Recorder
	// Persistent takes claims, CSI, NFS and iSCSI volumes. Without it they are refused.
	Persistent *persistent.Manager
	// Allocatable bounds memory-backed volumes, and stands in for missing limits in the downward API.
	Allocatable v1.ResourceList
}

// Info describes a volume that is set up.
type Info struct {
	Name string // as in the pod's spec
	Path string
	Kind string
	// Claim names the PersistentVolumeClaim behind it, if any.
	Claim string
	// OnDisk means that it takes up the node's own disk, and so counts as the pod's ephemeral storage.
	OnDisk bool
	// Measure reads how full the volume's own file system is, and may hang. It is nil for a volume without one.
	Measure func(context.Context) (machine.Disk, error)
}

// Manager owns the volumes of all pods. Calls for one volume of one pod must not overlap.
type Manager struct {
	options Options
	sources projection.Sources

	mu   sync.Mutex
	pods map[types.UID]map[string]ready // by volume name
}

// ready is a volume that containers can use.
type ready struct {
	Info
	folder   string // its name under volume-subpaths
	readOnly bool
	relabel  bool
	block    bool
	group    *int64 // a supplemental group for the pod's containers
	// since is when a persistent volume began to wait for its attachment and staging.
	since time.Time
	// verify says why it is no longer whole, if so. It must not hang.
	verify func() error
	// files are those of a projected volume, or nil while they are not known or are being replaced.
	files *[]string
}

// New makes a Manager. It touches nothing until a pod needs it.
func New(options Options) *Manager {
	return &Manager{options: options, pods: map[types.UID]map[string]ready{}, sources: projection.Sources{
		Objects: options.Objects, Bundles: options.Bundles, Certificates: options.Certificates, Allocatable: options.Allocatable,
	}}
}

// Acquire gets what the volume is made from, and reports whether containers can use it as it is.
func (m *Manager) Acquire(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (usable bool, err error) {
	switch {
	case podspec.ClassOf(volume) == podspec.ProjectedVolume:
		usable, err = m.acquireProjected(ctx, pod, volume)
	case persistent.Handles(volume) && m.options.Persistent != nil:
		usable, err = m.acquirePersistent(ctx, pod, volume)
	default:
		err = &podspec.Problem{Message: "cleat does not support this kind of volume", Final: true}
	}
	return usable, mountFailure(volume.Name, err)
}

// SetUp makes the volume whole and up to date, and returns when to call it again, if ever. A pod's user namespace
// changes nothing here: files keep the IDs that the pod sees, and the runtime maps them on its mounts.
func (m *Manager) SetUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (refreshAt time.Time, err error) {
	began := time.Now()
	state, known := m.lookup(pod.UID, volume.Name)
	switch podspec.ClassOf(volume) {
	case podspec.EmptyVolume:
		state, err = m.setUpEmptyDir(pod, volume)
	case podspec.ProjectedVolume:
		state, refreshAt, err = m.setUpProjected(ctx, pod, volume)
	case podspec.HostVolume:
		state, err = setUpHostPath(volume)
	case podspec.PersistentVolume:
		state, refreshAt, err = m.setUpPersistent(ctx, pod, volume)
	}
	if !known && state.Kind != "" {
		observe(state.Kind, "volume_mount", began, err)
	}
	if !known && err == nil {
		metrics.VolumeWaits.WithLabelValues("kubernetes.io/"+state.Kind, "overall_volume_mount").Observe(time.Since(cmp.Or(state.since, began)).Seconds())
	}
	if err == nil {
		m.remember(pod.UID, state)
	}
	return refreshAt, mountFailure(volume.Name, err)
}

func mountFailure(volume string, err error) error {
	if err == nil {
		return nil
	}
	problem := podspec.ProblemOf(err, plan.ReasonFailedMount)
	problem.Message = plan.MountFailure(volume, problem.Message)
	return problem
}

func observe(kind, operation string, began time.Time, err error) {
	status := "success"
	if err != nil {
		status = "fail-unknown"
	}
	metrics.StorageOperations.WithLabelValues("kubernetes.io/"+kind, operation, status, "false").Observe(time.Since(began).Seconds())
}

// Volumes lists the pod's volumes that are set up, by name.
func (m *Manager) Volumes(uid types.UID) []Info {
	m.mu.Lock()
	defer m.mu.Unlock()
	var infos []Info
	for _, name := range slices.Sorted(maps.Keys(m.pods[uid])) {
		infos = append(infos, m.pods[uid][name].Info)
	}
	return infos
}

// Groups lists the supplemental groups that the pod's PersistentVolumes give it.
func (m *Manager) Groups(uid types.UID) []int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	var groups []int64
	for _, state := range m.pods[uid] {
		if state.group != nil {
			groups = append(groups, *state.group)
		}
	}
	slices.Sort(groups)
	return slices.Compact(groups)
}

func (m *Manager) lookup(uid types.UID, name string) (ready, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	state, ok := m.pods[uid][name]
	return state, ok
}

func (m *Manager) remember(uid types.UID, state ready) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pods[uid] == nil {
		m.pods[uid] = map[string]ready{}
	}
	m.pods[uid][state.Name] = state
}

// forget stops a volume from being measured.
func (m *Manager) forget(uid types.UID, folder string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.pods[uid], func(_ string, state ready) bool { return state.folder == folder })
}

// Release forgets a pod that has no mounts left.
func (m *Manager) Release(uid types.UID) {
	m.options.Bundles.Release(uid)
	m.options.Certificates.Release(uid)
	if m.options.Persistent != nil {
		m.options.Persistent.Release(uid)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, uid)
}
