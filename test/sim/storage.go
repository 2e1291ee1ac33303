package sim

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/crispec"
	"cleat/internal/volume/persistent"
)

// Package persistent runs here as it is, with its staging machine, against a modelled disk, CSI driver and attach controller.

// A claim's name is also that of the pod's volume, of the PersistentVolume, and its handle.
const (
	sharedClaim    = "shared"
	exclusiveClaim = "exclusive" // ReadWriteOncePod
	blockClaim     = "raw"
	inlineVolume   = "inline"

	longestDowntime = 5 * time.Second
)

var claimNames = []string{sharedClaim, exclusiveClaim, blockClaim}

// Faults of storage that last for a while.
const (
	driverRestarts Fault = "CSI driver restarts"
	driverRefuses  Fault = "CSI driver refuses every call"
)

func storageActions() []action {
	return []action{
		{driverRestarts, 1.5, false, (*world).restartDriver},
		{driverRefuses, 1.5, false, (*world).refuseCalls},
		{"volume is unmounted behind the agent's back", 1, false, (*world).unmountVolume},
		{"volume's record is damaged", 0.7, false, (*world).damageVolumeRecord},
	}
}

// storage is the truth about persistent volumes.
type storage struct {
	w      *world
	inPlay bool // this run's pods have claims
	files  files

	// The driver.
	spec         storagev1.CSIDriverSpec
	stages       bool
	driverDown   bool
	registration int
	working      map[string]*operation // by handle
	stagedAt     map[string]string     // by handle

	// The control plane.
	node        nodeVolumes
	attachments map[string]*attachment // by handle
	serials     int

	// For the rules.
	failures map[driverCall]failure
	vanished map[string]bool // the targets that a fault has unmounted
}

func newStorage(w *world) *storage {
	return &storage{
		w: w, files: files{}, spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}, registration: 1, node: nodeVolumes{version: 1},
		working: map[string]*operation{}, stagedAt: map[string]string{}, attachments: map[string]*attachment{},
		failures: map[driverCall]failure{}, vanished: map[string]bool{},
	}
}

// choose decides whether the run has a driver, and of what sort.
func (s *storage) choose() {
	w := s.w
	s.inPlay, s.stages = w.Chance(0.4), w.Chance(0.8)
	s.spec = storagev1.CSIDriverSpec{
		AttachRequired: new(w.Chance(0.75)), RequiresRepublish: new(w.Chance(0.2)),
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
	}
}

// addVolumes gives the exclusive claim to pods of one name, which overlap only until the older one has left.
func (s *storage) addVolumes(pod *v1.Pod) {
	for _, name := range append(slices.Clone(claimNames), inlineVolume) {
		chance := map[string]float64{sharedClaim: 0.7, exclusiveClaim: 0.8, blockClaim: 0.3, inlineVolume: 0.2}[name]
		if !s.inPlay || name == exclusiveClaim && pod.Name != apiNames[1] || !s.w.Chance(chance) {
			continue
		}
		source := v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
		if name == inlineVolume {
			source = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driverName}}
		}
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		if c := &pod.Spec.Containers[0]; name == blockClaim {
			c.VolumeDevices = append(c.VolumeDevices, v1.VolumeDevice{Name: name, DevicePath: "/dev/" + name})
		} else {
			c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

func (s *storage) powerOff() {
	clear(s.working)
	for _, entry := range s.files {
		entry.mount = ""
	}
}

func (s *storage) wakeAgent() {
	if a := s.w.agent; a != nil {
		a.storage.Wake()
	}
}

// somePodMount picks a file system that is published for a pod.
func (s *storage) somePodMount() string {
	mounts := slices.DeleteFunc(s.files.mounts(""), func(name string) bool { return !strings.HasPrefix(name, layout.Pods()) })
	if len(mounts) == 0 {
		return ""
	}
	return pick(s.w, mounts...)
}

func (w *world) unmountVolume() string {
	name := w.storage.somePodMount()
	if name == "" {
		return nothing
	}
	w.storage.files[name].mount, w.storage.vanished[name] = "", true
	return name
}

// damageVolumeRecord spares a volume that the driver is working on: with no name for it, no agent could await the outcome.
func (w *world) damageVolumeRecord() string {
	s := w.storage
	name := s.somePodMount()
	if name == "" || s.working[s.files.mountAt(name)] != nil {
		return nothing
	}
	s.files[path.Join(path.Dir(name), "vol_data.json")].content = []byte("{")
	w.crash(w.Between(0, time.Second))
	return name
}

// agentStorage is one run of the agent's part in it.
type agentStorage struct {
	*persistent.Manager
	usable      map[types.UID]map[string]*persistent.Mounted
	registersAt time.Duration

	// The node manager's.
	stored            nodeVolumes
	desired, reported []v1.UniqueVolumeName
	writing           bool
}

// storageEvents drops what is said of claims, which no modelled driver expands.
type storageEvents struct{ worker.Events }

func (storageEvents) Claim(*v1.PersistentVolumeClaim, string, string, string) {}

// openStorage puts the real Manager before the modelled volumes and launcher, as package volume does.
func (a *agent) openStorage(env *worker.Env) {
	w, registration := a.w, a.w.Between(0, 2*time.Second)
	a.storage = &agentStorage{usable: map[types.UID]map[string]*persistent.Mounted{}, registersAt: w.Elapsed() + registration}
	rates := w.rates
	w.rates = nil // an agent that dies before it has begun is one that starts later
	var kept persistent.Kept
	if w.recovery.enabled {
		kept = keptVolumes{a}
	}
	manager, err := persistent.New(a.Context, persistent.Options{
		Layout: layout, NodeName: nodeName, Scheduler: a.Process, Disk: diskPort{a, w.storage.files}, API: storageAPI{a},
		Node: nodePort{a}, Drivers: driverLink{agent: a}, Recorder: storageEvents{env.Events}, Pods: a.index, Kept: kept,
	})
	if w.rates = rates; err != nil {
		w.broke(NoPanic, "the agent cannot start: %v", err)
		return
	}
	a.storage.Manager = manager
	env.Volumes, env.Launcher = claimsPort{env.Volumes, a}, verifyingLauncher{env.Launcher, a}
	w.After(registration, func() {
		w.changed("", onDriver)
		manager.Wake()
	})
	w.After(w.Between(0, 300*time.Millisecond), nodePort{a}.list)
}

// claimsPort passes persistent volumes to the Manager, and the others on.
type claimsPort struct {
	worker.Volumes
	*agent
}

func (p claimsPort) remember(uid types.UID, name string, usable *persistent.Mounted) {
	if p.storage.usable[uid] == nil {
		p.storage.usable[uid] = map[string]*persistent.Mounted{}
	}
	p.storage.usable[uid][name] = usable
}

func (p claimsPort) Acquire(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (bool, error) {
	if !persistent.Handles(volume) {
		return p.Volumes.Acquire(ctx, pod, volume)
	}
	unanswered := p.w.holds(apiOutage)
	adopted, err := p.storage.Acquire(ctx, pod, volume)
	if adopted != nil {
		p.remember(pod.UID, volume.Name, adopted)
	} else if err == nil && unanswered && p.w.holds(apiOutage) && volume.CSI == nil {
		p.w.storage.checkAcquired(pod.UID, volume.Name)
	}
	return adopted != nil, err
}

func (p claimsPort) Staging(uid types.UID) map[string]plan.VolumeState { return p.storage.Staging(uid) }

func (p claimsPort) SetUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (time.Time, error) {
	if !persistent.Handles(volume) {
		return p.Volumes.SetUp(ctx, pod, volume)
	}
	usable, refreshAt, err := p.storage.SetUp(ctx, pod, volume.Name)
	if err == nil {
		p.remember(pod.UID, volume.Name, usable)
	}
	return refreshAt, err
}

// entries lists the persistent volumes in a pod's folder.
func (s *storage) entries(uid types.UID) (entries []string) {
	for _, dir := range []string{"volumes/kubernetes.io~csi", "volumeDevices/kubernetes.io~csi"} {
		for _, name := range s.files.list(path.Join(layout.Pod(uid), dir)) {
			entries = append(entries, path.Join(dir, name))
		}
	}
	return entries
}

func (p claimsPort) OnDisk(uid types.UID) ([]plan.DiskVolume, error) {
	entries := p.w.storage.entries(uid)
	found, err := p.Volumes.OnDisk(uid)
	for _, entry := range entries {
		found = append(found, plan.DiskVolume{Kind: "csi", Name: path.Base(entry), Persistent: true})
	}
	return found, err
}

func (p claimsPort) TearDown(ctx context.Context, uid types.UID, volume plan.DiskVolume) error {
	if !volume.Persistent {
		return p.Volumes.TearDown(ctx, uid, volume)
	}
	if !p.Dead() {
		p.w.mustHaveStopped(TeardownComesLast, uid, "the unmounting of "+volume.Name)
	}
	for _, entry := range p.w.storage.entries(uid) {
		if path.Base(entry) == volume.Name {
			return p.storage.TearDown(ctx, uid, entry)
		}
	}
	return nil
}

func (p claimsPort) Release(uid types.UID) {
	p.Volumes.Release(uid)
	p.storage.Release(uid)
	delete(p.storage.usable, uid)
}

func (p claimsPort) RemovePodDir(uid types.UID) error {
	if p.w.storage.entries(uid) != nil {
		return errors.New("a persistent volume is not yet unmounted")
	}
	err := p.Volumes.RemovePodDir(uid)
	if !p.w.holdingsOf(uid).folder {
		p.w.storage.files.removeAll(layout.Pod(uid))
	}
	return err
}

// verifyingLauncher refuses a start whose persistent volumes are not whole.
type verifyingLauncher struct {
	worker.Launcher
	*agent
}

func (l verifyingLauncher) verify(uid types.UID, c *v1.Container) error {
	for _, name := range append(slices.Clone(claimNames), inlineVolume) {
		if usable := l.storage.usable[uid][name]; podspec.Uses(c, name) && (usable == nil || usable.Verify() != nil) {
			return podspec.Awaiting(podspec.Dependency{Kind: podspec.OnVolume, Name: name}, podspec.VolumeVanished, "volume %s is not whole", name)
		}
	}
	return nil
}

func (l verifyingLauncher) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	if err := l.verify(pod.UID, instance.Container); err != nil {
		return nil, err
	}
	return l.Launcher.Container(ctx, pod, instance)
}

func (l verifyingLauncher) Mounts(ctx context.Context, pod crispec.Pod, c *v1.Container) error {
	if err := l.verify(pod.UID, c); err != nil {
		return err
	}
	return l.Launcher.Mounts(ctx, pod, c)
}
