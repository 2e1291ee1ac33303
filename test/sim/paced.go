package sim

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/crispec"
)

// pace puts the calls that make up steps before the rule on back-offs, whatever serves them. link.go does so for the runtime.
func (a *agent) pace(env *worker.Env) {
	env.Records, env.Volumes, env.Hardware = pacedRecords{env.Records, a}, pacedVolumes{env.Volumes, a}, pacedHardware{env.Hardware, a}
	env.Cgroups, env.Images, env.Launcher = pacedCgroups{env.Cgroups, a}, pacedImages{env.Images, a}, pacedLauncher{env.Launcher, a}
}

type pacedRecords struct {
	worker.Records
	a *agent
}

func (p pacedRecords) Put(key string, record plan.Record) error {
	e := errand{kind: plan.Store, uid: types.UID(key)}
	return p.a.attempt(context.Background(), e, fmt.Sprint(record.Revision), func() error { return p.Records.Put(key, record) })
}

type pacedVolumes struct {
	worker.Volumes
	a *agent
}

func (p pacedVolumes) Acquire(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (bool, error) {
	e := errand{plan.AcquireVolumes, pod.UID, volume.Name}
	p.a.begin(e, "")
	usable, err := p.Volumes.Acquire(ctx, pod, volume)
	p.a.end(ctx, e, err)
	return usable, err
}

func (p pacedVolumes) SetUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (time.Time, error) {
	e := errand{plan.MountVolumes, pod.UID, volume.Name}
	p.a.begin(e, "")
	refreshAt, err := p.Volumes.SetUp(ctx, pod, volume)
	if p.a.end(ctx, e, err); err == nil {
		p.a.w.changed(pod.UID, podspec.Dependency{Kind: podspec.OnVolume, Name: volume.Name})
	}
	return refreshAt, err
}

func (p pacedVolumes) OnDisk(uid types.UID) ([]plan.DiskVolume, error) {
	// A listing from when a volume was still being set up has to be made again.
	settingUp := false
	for e, latest := range p.a.attempts {
		sets := e.kind == plan.AcquireVolumes || e.kind == plan.MountVolumes
		settingUp = settingUp || e.uid == uid && sets && (latest.underWay || p.a.w.since(latest.ended) < reaction)
	}
	if settingUp {
		return p.Volumes.OnDisk(uid)
	}
	e := errand{kind: plan.ListVolumes, uid: uid}
	p.a.begin(e, "")
	found, err := p.Volumes.OnDisk(uid)
	p.a.end(context.Background(), e, err)
	return found, err
}

func (p pacedVolumes) TearDown(ctx context.Context, uid types.UID, volume plan.DiskVolume) error {
	e := errand{plan.UnmountVolumes, uid, volume.Kind + "/" + volume.Name}
	return p.a.attempt(ctx, e, "", func() error { return p.Volumes.TearDown(ctx, uid, volume) })
}

func (p pacedVolumes) RemovePodDir(uid types.UID) error {
	defer p.a.forgetAttempts(uid)
	return p.a.attempt(context.Background(), errand{kind: plan.RemoveFiles, uid: uid}, "", func() error { return p.Volumes.RemovePodDir(uid) })
}

type pacedHardware struct {
	worker.Hardware
	a *agent
}

var onOtherHolders = podspec.Dependency{Kind: podspec.OnOtherHolders}

func (p pacedHardware) Assign(ctx context.Context, pod *v1.Pod, inUse bool) error {
	err := p.a.attempt(ctx, errand{kind: plan.AssignHardware, uid: pod.UID}, "", func() error { return p.Hardware.Assign(ctx, pod, inUse) })
	for uid := range p.a.held {
		if uid != pod.UID {
			p.a.w.changed(uid, onOtherHolders)
		}
	}
	return err
}

func (p pacedHardware) BeforeStart(ctx context.Context, uid types.UID, c *v1.Container) error {
	e, story := errand{plan.CreateContainer, uid, "the hardware of " + c.Name}, p.a.w.byUID[uid]
	p.a.supersede(e, story.lastResized())
	return p.a.attempt(ctx, e, c.Image+p.a.w.newestID(story.pod, c.Name), func() error { return p.Hardware.BeforeStart(ctx, uid, c) })
}

func (p pacedHardware) Release(ctx context.Context, uid types.UID) error {
	p.a.w.changed("", onOtherHolders) // its devices are free at once, and its claims when their drivers have agreed
	defer p.a.w.changed("", onOtherHolders)
	return p.a.attempt(ctx, errand{kind: plan.ReleaseHardware, uid: uid}, "", func() error { return p.Hardware.Release(ctx, uid) })
}

type pacedCgroups struct {
	worker.Cgroups
	a *agent
}

func (p pacedCgroups) SetPod(ctx context.Context, pod *v1.Pod, envelope podspec.Envelope) error {
	e := errand{kind: plan.SetCgroup, uid: pod.UID}
	return p.a.attempt(ctx, e, fmt.Sprint(envelope), func() error { return p.Cgroups.SetPod(ctx, pod, envelope) })
}

func (p pacedCgroups) RemovePod(ctx context.Context, uid types.UID) error {
	return p.a.attempt(ctx, errand{kind: plan.RemoveCgroup, uid: uid}, "", func() error { return p.Cgroups.RemovePod(ctx, uid) })
}

type pacedImages struct {
	worker.Images
	a *agent
}

func (p pacedImages) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) (crispec.Images, error) {
	e := errand{plan.PullImage, pod.UID, c.Name}
	p.a.begin(e, c.Image+" after "+p.a.w.newestID(pod, c.Name))
	images, err := p.Images.Ensure(ctx, pod, c, sandbox)
	p.a.end(ctx, e, err)
	return images, err
}

func (w *world) newestID(pod *v1.Pod, container string) string {
	if c := newest(w.storyOf(pod.Annotations).instances, container); c != nil {
		return c.ID
	}
	return ""
}

// pacedLauncher sees the beginning of the steps that create and start an instance, and their end if it is a failure.
type pacedLauncher struct {
	worker.Launcher
	a *agent
}

func (p pacedLauncher) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	c := instance.Container
	e := errand{plan.CreateContainer, pod.UID, c.Name}
	p.a.supersede(e, p.a.w.storyOf(pod.Annotations).lastResized())
	p.a.begin(e, fmt.Sprint(c.Image, instance.Attempt, sizeOf(pod.Pod)))
	config, err := p.Launcher.Container(ctx, pod, instance)
	if p.a.w.madeFrom[config] = c; err != nil {
		p.a.end(ctx, e, err)
	}
	return config, err
}

func (p pacedLauncher) Mounts(ctx context.Context, pod crispec.Pod, c *v1.Container) error {
	e := errand{plan.StartContainer, pod.UID, c.Name}
	p.a.begin(e, p.a.w.newestID(pod.Pod, c.Name))
	err := p.Launcher.Mounts(ctx, pod, c)
	if err != nil {
		p.a.end(ctx, e, err)
	}
	return err
}
