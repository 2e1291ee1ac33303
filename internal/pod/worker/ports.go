package worker

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/vitals"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/probe"
)

// The interfaces here are all that a worker touches outside itself, besides the runtime and the API server.
// Every method may be called again after a failure or a crash, returns soon after its context ends, and is
// called for many pods at once. An error may be a *podspec.Problem. Undoing works without a prior doing,
// and from the UID alone.

// Volumes owns pods' volumes. Calls for different volumes of one pod run side by side.
type Volumes interface {
	// Acquire gets what the volume is made from. For one that pods share it asks for attachment and staging, and does
	// not wait for them. It reports whether containers can already use the volume, as an earlier agent left it.
	Acquire(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (usable bool, err error)
	// Staging tells how far that is, by the pod's names for its volumes. It does no I/O.
	Staging(uid types.UID) map[string]plan.VolumeState
	// SetUp makes the volume whole and up to date. It returns when to call it again, if ever.
	SetUp(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (refreshAt time.Time, err error)
	// OnDisk lists what the pod's folder shows, and TearDown unmounts one of those with its subPaths.
	OnDisk(uid types.UID) ([]plan.DiskVolume, error)
	TearDown(ctx context.Context, uid types.UID, volume plan.DiskVolume) error
	// Release says that the pod has no mounts left. It does no I/O.
	Release(uid types.UID)
	// RemovePodDir removes the pod's folder, and fails rather than delete through a mount.
	RemovePodDir(uid types.UID) error
}

// Cgroups owns pods' own cgroups.
type Cgroups interface {
	// SetPod creates or updates the pod's cgroup. It refuses a memory limit below what the pod uses.
	SetPod(ctx context.Context, pod *v1.Pod, envelope podspec.Envelope) error
	// RemovePod kills what is left in the pod's cgroup, and removes it.
	RemovePod(ctx context.Context, uid types.UID) error
	// ContainerMemory is the memory that an instance uses and could not give back.
	ContainerMemory(pod *v1.Pod, id string) (int64, error)
}

// Images gets images onto the node.
type Images interface {
	// Ensure pulls, as their policies ask, the container's image and those of the image volumes that it mounts.
	Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) (crispec.Images, error)
	// PullAhead gets the container's image if the node lacks it, and reports whether it did. It tells of no failure.
	PullAhead(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) bool
	// Reuse is Ensure with the images that the container ran last, and no pull. It reports whether the node has them all.
	Reuse(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest, ran plan.Pulled) (crispec.Images, bool, error)
	// Present reports whether Ensure would need no pull.
	Present(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) bool
}

// Launcher gathers what a request to the runtime needs, writes the files that it names, and builds it.
type Launcher interface {
	// Sandbox is also called for the copy of the request that pulls and containers need.
	Sandbox(ctx context.Context, pod crispec.Pod, attempt int32) (*runtimeapi.RunPodSandboxRequest, error)
	Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error)
	// Mounts makes sure that the container's mounts are whole, as Container does. Time passes between the two.
	Mounts(ctx context.Context, pod crispec.Pod, c *v1.Container) error
	// Resources and SandboxResources are what an in-place resize sends.
	Resources(pod *v1.Pod, c *v1.Container) *runtimeapi.LinuxContainerResources
	SandboxResources(pod *v1.Pod, envelope podspec.Envelope) *runtimeapi.UpdatePodSandboxResourcesRequest
}

// Prober runs probes and lifecycle hooks against a running instance.
type Prober interface {
	// Watch runs the container's probe of that kind, as plan.Probing directs, and returns its answer.
	// It calls tell for each attempt that has something to complain of, and returns an error only if the context ends.
	Watch(ctx context.Context, target podspec.Target, kind plan.Kind, args plan.ProbeArgs, tell func(probe.Result)) (bool, error)
	Hook(ctx context.Context, target podspec.Target, handler *v1.LifecycleHandler) error
}

// Logs owns the files around containers' logs.
type Logs interface {
	// Attempts returns the highest attempt that left a log, by container name.
	Attempts(pod *v1.Pod) map[string]int32
	// Track links a running instance's log for log shippers, and keeps it rotated. Untrack ends the rotation.
	Track(pod *v1.Pod, instance *plan.Instance)
	Untrack(id string)
	// RemoveInstance removes an instance's log, its rotated files and its link.
	RemoveInstance(pod *v1.Pod, instance *plan.Instance) error
	// RemovePod removes every log and link of the pod. The name may be empty if only the UID is known.
	RemovePod(namespace, name string, uid types.UID) error
	// TerminationMessage reads what an exited container left, by the policy in its annotations, within limit bytes.
	TerminationMessage(status *runtimeapi.ContainerStatus, limit int) string
}

// Events takes a pod's events.
type Events interface {
	podspec.Recorder
	Annotated(pod *v1.Pod, annotations map[string]string, eventType, reason, message string)
}

// Ledger owns what pods share.
type Ledger interface {
	Grant(uid types.UID) plan.Grant
	// SandboxTurn joins the queue for making a sandbox, or leaves it, and reports whether the pod has its turn.
	SandboxTurn(uid types.UID, needed bool) bool
	End(uid types.UID)
	Release(uid types.UID)
	Readmit(uid types.UID) plan.Holdup
}

// Records keeps each pod's decisions on disk, by UID.
type Records interface {
	Put(key string, record plan.Record) error
	Delete(key string) error
}

// Objects watches the API objects that pods refer to. No method does I/O.
type Objects interface {
	// KnownSecret returns nil for a Secret that does not exist, or if the API server has not answered.
	KnownSecret(namespace, name string) (secret *v1.Secret, answered bool)
	Hold(pod *v1.Pod, changed func(podspec.Dependency))
	Release(uid types.UID)
}

// Recorder keeps what becomes of pods for later.
type Recorder interface {
	// Record does no I/O.
	Record(moment *flight.Moment)
	// Parting comes before an instance is removed, while its log is still there.
	Parting(uid types.UID, instance *plan.Instance)
}

// Gauge reads how an instance, or with nil its whole pod, stands now.
type Gauge interface {
	Figures(occasion vitals.Occasion, pod *v1.Pod, instance *plan.Instance) vitals.Figures
}
