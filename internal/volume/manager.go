// Package volume sets up, refreshes and removes pods' volumes, in the upstream kubelet's layout. The disk is the
// record: setting up adopts what is there, whoever made it, and tearing down needs only the pod's UID.
package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/metrics"
	"cleat/internal/base/paths"
	"cleat/internal/host/machine"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/persistent"
	"cleat/internal/volume/pki"
	"cleat/internal/volume/projection"
)

// ReasonFailedMount is the reason of a volume that cannot be set up.
const ReasonFailedMount = "FailedMount"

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
	Layout   paths.Layout
	NodeName string
	Client   *kube.Client // nil without an API server
	Objects  projection.Objects
	Recorder podspec.Recorder
	// Persistent takes claims, CSI and NFS volumes. Without it they are refused.
	Persistent *persistent.Manager
	// Allocatable bounds memory-backed volumes, and stands in for missing limits in the downward API.
	Allocatable v1.ResourceList
	// Changed asks for the pod's Acquire, if that failed, or else its Mount, to be called again. It must not block.
	Changed func(types.UID)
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

// Manager owns the volumes of all pods. For one pod, Mount must not overlap itself, nor Unmount any other call.
type Manager struct {
	options      Options
	sources      projection.Sources
	bundles      *pki.Bundles
	certificates *pki.Certificates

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
	failures int    // refreshes that failed in a row
}

// New makes a Manager. It touches nothing until a pod needs it.
func New(options Options) *Manager {
	m := &Manager{
		options:      options,
		bundles:      pki.NewBundles(options.Client, options.Changed),
		certificates: pki.NewCertificates(options.Client, options.NodeName, options.Recorder, options.Changed),
		pods:         map[types.UID]map[string]ready{},
	}
	m.sources = projection.Sources{
		Objects: options.Objects, Bundles: m.bundles, Certificates: m.certificates, Allocatable: options.Allocatable,
	}
	return m
}

// Acquire does what must precede the sandbox. A pod's user namespace changes nothing here or in Mount:
// files keep the IDs that the pod sees, and the runtime maps them on its mounts.
func (m *Manager) Acquire(ctx context.Context, pod *v1.Pod, _ *podspec.IDRange) error {
	_, err := forEachUsed(pod, func(volume *v1.Volume) (time.Time, error) {
		switch {
		case projection.Of(volume) != nil:
			return time.Time{}, m.checkProjected(ctx, pod, volume)
		case volume.EmptyDir != nil:
			return time.Time{}, nil
		}
		return m.setUp(ctx, pod, volume, persistent.Patience)
	})
	return err
}

// Mount sets up what is not yet, and brings files up to date. It returns when to call it again, if ever.
// It fails only for a volume that containers cannot use. One that merely cannot be refreshed keeps its files,
// and gets an event and an earlier refreshAt.
func (m *Manager) Mount(ctx context.Context, pod *v1.Pod, _ *podspec.IDRange) (refreshAt time.Time, err error) {
	if m.options.Persistent != nil {
		m.options.Persistent.Nudge(pod)
	}
	// Waiting for a driver here would keep the next refresh of the other volumes waiting too.
	return forEachUsed(pod, func(volume *v1.Volume) (time.Time, error) { return m.setUp(ctx, pod, volume, 0) })
}

func (m *Manager) setUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume, patience time.Duration) (refreshAt time.Time, err error) {
	began := time.Now()
	state, known := m.lookup(pod.UID, volume.Name)
	switch {
	case projection.Of(volume) != nil:
		state, refreshAt, err = m.setUpProjected(ctx, pod, volume, state.failures)
	case known:
		return time.Time{}, nil
	case volume.EmptyDir != nil:
		state, err = m.setUpEmptyDir(pod, volume)
	case volume.HostPath != nil:
		state, err = setUpHostPath(volume)
	case persistent.Handles(volume) && m.options.Persistent != nil:
		state, err = m.setUpPersistent(ctx, pod, volume, patience)
	default:
		return time.Time{}, &podspec.Problem{Reason: ReasonFailedMount, Message: "cleat does not support this kind of volume", Final: true}
	}
	if !known && state.Kind != "" {
		observe(state.Kind, "volume_mount", began, err)
	}
	if err == nil {
		m.remember(pod.UID, state)
	}
	return refreshAt, err
}

// forEachUsed runs do for all volumes at once, so that a slow one holds up no other, and merges the results.
// It leaves out image volumes, which are the runtime's, and volumes that no container uses.
func forEachUsed(pod *v1.Pod, do func(*v1.Volume) (time.Time, error)) (refreshAt time.Time, err error) {
	used := map[string]bool{}
	for c := range podspec.Containers(pod) {
		for _, mount := range c.VolumeMounts {
			used[mount.Name] = true
		}
		for _, device := range c.VolumeDevices {
			used[device.Name] = true
		}
	}
	times, failures := make([]time.Time, len(pod.Spec.Volumes)), make([]error, len(pod.Spec.Volumes))
	var group sync.WaitGroup
	for i := range pod.Spec.Volumes {
		if volume := &pod.Spec.Volumes[i]; used[volume.Name] && volume.Image == nil {
			group.Go(func() { times[i], failures[i] = do(volume) })
		}
	}
	group.Wait()

	var messages []string
	reason, final := ReasonFailedMount, false
	for i, failure := range failures {
		refreshAt = projection.Earlier(refreshAt, times[i])
		if failure != nil {
			messages = append(messages, failureMessage(pod.Spec.Volumes[i].Name, failure))
			if problem, ok := errors.AsType[*podspec.Problem](failure); ok && problem.Final {
				reason, final = problem.Reason, true
			}
		}
	}
	if messages == nil {
		return refreshAt, nil
	}
	return refreshAt, &podspec.Problem{Reason: reason, Message: strings.Join(messages, "; "), Final: final}
}

// failureMessage begins as upstream's does, because runbooks and alerts match on it.
func failureMessage(volume string, err error) string {
	return fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", volume, err)
}

func observe(kind, operation string, began time.Time, err error) {
	status := "success"
	if err != nil {
		status = "fail-unknown"
	}
	metrics.StorageOperations.WithLabelValues("kubernetes.io/"+kind, operation, status).Observe(time.Since(began).Seconds())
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

// Close ends what runs in the background. Volumes stay as they are.
func (m *Manager) Close() {
	m.bundles.Close()
	m.certificates.Close()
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

func (m *Manager) forget(uid types.UID) {
	m.bundles.Release(uid)
	m.certificates.Release(uid)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, uid)
}
