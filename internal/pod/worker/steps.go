package worker

import (
	"context"
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/probe"
)

type kind struct {
	do func(*job, context.Context) error
	// reason names a failure that does not name itself. event is the reason of its Event, where that differs.
	reason, event string
	// readsBack holds the outcome until the runtime has been read again: the step changes it, or its failure would
	// restart a container that may only have finished.
	readsBack bool
}

var kinds = map[plan.Kind]kind{
	plan.Store:           {(*job).store, "FailedStore", "FailedStore", false},
	plan.AssignHardware:  {withArgs((*job).assignHardware), "FailedAssignHardware", "", false},
	plan.AcquireVolumes:  {(*job).acquireVolume, plan.ReasonFailedMount, "", false},
	plan.SetCgroup:       {withArgs((*job).setCgroup), "FailedToCreatePodContainer", "", false},
	plan.MountVolumes:    {(*job).mountVolume, plan.ReasonFailedMount, "", false},
	plan.RunSandbox:      {withArgs((*job).runSandbox), "FailedCreatePodSandBox", "FailedCreatePodSandBox", true},
	plan.PullImage:       {(*job).pullImage, plan.ReasonPullError, "", false},
	plan.PullAhead:       {(*job).pullAhead, plan.ReasonPullError, "", false},
	plan.FindImage:       {(*job).findImage, "InspectFailed", "", false},
	plan.ReuseImage:      {(*job).reuseImage, "InspectFailed", "", false},
	plan.CreateContainer: {withArgs((*job).createContainer), plan.ReasonCreateError, "Failed", true},
	plan.StartContainer:  {(*job).startContainer, "RunContainerError", "Failed", true},
	plan.PostStart:       {(*job).postStart, "PostStartHookError", "FailedPostStartHook", true},
	plan.ProbeStartup:    {withArgs((*job).probe), "Unhealthy", "", true},
	plan.ProbeReadiness:  {withArgs((*job).probe), "Unhealthy", "", false},
	plan.ProbeLiveness:   {withArgs((*job).probe), "Unhealthy", "", true},
	plan.ResizeContainer: {(*job).resizeContainer, "ResizeError", "", false},
	plan.SetCPUs:         {withArgs((*job).setCPUs), "FailedSetCPUs", "", true},
	plan.PreStop:         {(*job).preStop, plan.ReasonFailedPreStop, "", true},
	plan.StopContainer:   {withArgs((*job).stopContainer), "FailedKillPod", "", true},
	plan.StopSandbox:     {(*job).stopSandbox, "FailedKillPod", "", true},
	plan.ReleaseHardware: {(*job).releaseHardware, "FailedReleaseHardware", "", false},
	plan.UnmountVolumes:  {withArgs((*job).unmountVolume), "FailedUnmount", "", false},
	plan.ListVolumes:     {(*job).listVolumes, "FailedUnmount", "", false},
	plan.RemoveCgroup:    {(*job).removeCgroup, "FailedCleanup", "", false},
	plan.RemoveContainer: {(*job).removeContainer, "FailedCleanup", "", true},
	plan.RemoveSandbox:   {(*job).removeSandbox, "FailedCleanup", "", true},
	plan.RemoveFiles:     {(*job).removeFiles, "FailedCleanup", "", false},
}

func withArgs[A plan.Args](do func(*job, context.Context, A) error) func(*job, context.Context) error {
	return func(j *job, ctx context.Context) error { return do(j, ctx, j.Args.(A)) }
}

// job is one step with all that it needs, so that it can run beside the worker without touching its state.
type job struct {
	*Env
	plan.Step
	pod       crispec.Pod
	container *v1.Container // nil if the step is not about one, or the spec has none of that name
	runtime   plan.Runtime
	record    plan.Record
	// probed passes back an attempt that has something to complain of, or passes again.
	probed func(probe.Result)

	// Results.
	images    crispec.Images // for CreateContainer, an input
	called    bool           // the runtime was asked to change something
	createdID string
	result    plan.Result
}

func (w *Worker) newJob(t *task) *job {
	j := &job{
		Env: w.env, Step: t.Step, pod: crispec.Pod{Pod: w.plan.Pod}, runtime: w.seen.Runtime,
		record: w.plan.Memory.Record, images: w.images[t.Container],
		probed: func(result probe.Result) { w.mailbox.Send(func() { w.tellProbed(t, result) }) },
	}
	j.container, _ = podspec.Container(j.pod.Pod, t.Container)
	if allocation := j.record.Allocation; allocation != nil {
		j.pod.UserIDs = allocation.UserIDs
	}
	for _, ip := range w.plan.Memory.Status.PodIPs {
		j.pod.IPs = append(j.pod.IPs, ip.IP)
	}
	return j
}

// markStale names what the step has touched.
func (j *job) markStale(stale *cri.Stale) {
	switch instance := j.runtime.Instance(j.ID); {
	case j.Kind == plan.RunSandbox && j.createdID != "":
		stale.AddSandbox(j.createdID)
	case j.createdID != "":
		stale.AddInstance(j.createdID, j.Args.(plan.CreateArgs).SandboxID)
	case instance != nil:
		stale.AddInstance(instance.ID, instance.SandboxID)
	case j.ID != "":
		stale.AddSandbox(j.ID)
		for _, instance := range j.runtime.Instances {
			if instance.SandboxID == j.ID && (j.Kind == plan.RemoveSandbox || instance.State != plan.Exited) {
				stale.AddInstance(instance.ID, j.ID)
			}
		}
	}
}

func (j *job) store(context.Context) error {
	return j.Records.Put(string(j.pod.UID), j.record.Durable())
}

func (j *job) setCgroup(ctx context.Context, args plan.CgroupArgs) error {
	if j.Hardware.HasOwnCPUs(j.pod.Pod) {
		args.Envelope.CPULimit = 0 // a quota would only throttle containers that share with nobody
	}
	if args.SandboxID != "" {
		request := j.Launcher.SandboxResources(j.pod.Pod, args.Envelope)
		request.PodSandboxId = args.SandboxID
		if _, err := j.Runtime.UpdatePodSandboxResources(ctx, request); err != nil && cri.FaultOf(err) != cri.Unsupported {
			return fmt.Errorf("the runtime refuses the sandbox's new size: %w", err)
		}
	}
	return j.Cgroups.SetPod(ctx, j.pod.Pod, args.Envelope)
}

func (j *job) runSandbox(ctx context.Context, args plan.SandboxArgs) error {
	request, err := j.Launcher.Sandbox(ctx, j.pod, args.Attempt)
	if err != nil {
		return err
	}
	j.called = true
	reply, err := j.Runtime.RunPodSandbox(ctx, request)
	j.createdID = reply.GetPodSandboxId()
	return err
}

// sandboxRequest describes the newest sandbox again, for calls that want it along.
func (j *job) sandboxRequest(ctx context.Context) (*runtimeapi.RunPodSandboxRequest, error) {
	var attempt int32
	if len(j.runtime.Sandboxes) > 0 {
		attempt = j.runtime.Sandboxes[0].Attempt
	}
	request, err := j.Launcher.Sandbox(ctx, j.pod, attempt)
	if err != nil {
		problem := podspec.ProblemOf(err, "")
		problem.Reason, problem.Final = crispec.ReasonContainer, false
		return nil, problem
	}
	return request, nil
}

func (j *job) pullImage(ctx context.Context) error {
	sandbox, err := j.sandboxRequest(ctx)
	if err == nil {
		j.images, err = j.Images.Ensure(ctx, j.pod.Pod, j.container, sandbox)
		j.result = j.pulled()
	}
	return err
}

func (j *job) pullAhead(ctx context.Context) error {
	if sandbox, err := j.sandboxRequest(ctx); err == nil { // the pull in its turn tells of that failure
		j.result = plan.Answer(j.Images.PullAhead(ctx, j.pod.Pod, j.container, sandbox))
	}
	return ctx.Err()
}

func (j *job) reuseImage(ctx context.Context) error {
	sandbox, err := j.sandboxRequest(ctx)
	if err != nil {
		return err
	}
	images, found, err := j.Images.Reuse(ctx, j.pod.Pod, j.container, sandbox, j.record.Containers[j.Container].Images)
	if found {
		j.images = images
		j.result = j.pulled()
	}
	return err
}

func (j *job) pulled() plan.Pulled {
	pulled := plan.Pulled{j.container.Image: j.images.Ref}
	for name, id := range j.images.Volumes {
		pulled[podspec.Volume(j.pod.Pod, name).Image.Reference] = id
	}
	return pulled
}

func (j *job) findImage(ctx context.Context) error {
	sandbox, err := j.sandboxRequest(ctx) // the pull tells of that failure
	j.result = plan.Answer(err == nil && j.Images.Present(ctx, j.pod.Pod, j.container, sandbox))
	return nil
}

func (j *job) createContainer(ctx context.Context, args plan.CreateArgs) error {
	instance := crispec.Instance{Container: j.container, Attempt: args.Attempt, Streak: args.Streak, Images: j.images}
	for _, ephemeral := range j.pod.Spec.EphemeralContainers {
		if name := ephemeral.TargetContainerName; ephemeral.Name == j.Container && name != "" && !sharesProcesses(j.pod.Pod) {
			target := j.runtime.Newest(name)
			if target == nil || target.State != plan.Running {
				return lacksTarget(name, target != nil)
			}
			instance.TargetID = target.ID
		}
	}
	sandbox, err := j.sandboxRequest(ctx)
	if err != nil {
		return err
	}
	if err := j.Hardware.BeforeStart(ctx, j.pod.UID, j.container); err != nil {
		return err
	}
	config, err := j.Launcher.Container(ctx, j.pod, instance)
	if err != nil {
		return err
	}
	j.called = true
	reply, err := j.Runtime.CreateContainer(ctx,
		&runtimeapi.CreateContainerRequest{PodSandboxId: args.SandboxID, Config: config, SandboxConfig: sandbox.Config})
	if j.createdID = reply.GetContainerId(); err == nil {
		j.Events.Pod(j.pod.Pod, j.Container, v1.EventTypeNormal, "Created", "Container created")
	}
	return err
}

// lacksTarget has upstream's reasons: there the runtime is what refuses a target that has exited.
func lacksTarget(name string, wasCreated bool) *podspec.Problem {
	problem := podspec.Problemf(crispec.ReasonContainer, "target container %q is not running", name)
	if wasCreated {
		problem.Reason = plan.ReasonCreateError
	}
	problem.Awaits = podspec.Dependency{Kind: podspec.OnContainer, Name: name}
	return problem
}

// sharesProcesses reports whether every container sees the others' processes, so that a debug container needs no target.
func sharesProcesses(pod *v1.Pod) bool {
	return pod.Spec.HostPID || ptr.Deref(pod.Spec.ShareProcessNamespace, false)
}

func (j *job) startContainer(ctx context.Context) error {
	if err := j.Launcher.Mounts(ctx, j.pod, j.container); err != nil {
		return err
	}
	j.called = true
	_, err := j.Runtime.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: j.ID})
	if err == nil {
		j.Events.Pod(j.pod.Pod, j.Container, v1.EventTypeNormal, "Started", "Container started")
	}
	return err
}

func (j *job) target() podspec.Target {
	target := podspec.Target{Pod: j.pod.Pod, Container: j.container, ID: j.ID}
	if len(j.pod.IPs) > 0 {
		target.IP = j.pod.IPs[0]
	}
	return target
}

func (j *job) postStart(ctx context.Context) error {
	return j.Prober.Hook(ctx, j.target(), j.container.Lifecycle.PostStart)
}

func (j *job) preStop(ctx context.Context) error {
	return j.Prober.Hook(ctx, j.target(), j.container.Lifecycle.PreStop)
}

func (j *job) probe(ctx context.Context, args plan.ProbeArgs) error {
	passes, err := j.Prober.Watch(ctx, j.target(), j.Kind, args, j.probed)
	j.result = plan.Answer(passes)
	return err
}

func (j *job) resizeContainer(ctx context.Context) error {
	resources := j.Launcher.Resources(j.pod.Pod, j.container)
	resources.CpusetCpus = "" // only SetCPUs changes that, so that the two cannot race
	// The kernel would enforce a limit below the usage by killing.
	if limit := resources.MemoryLimitInBytes; limit > 0 {
		if used, err := j.Cgroups.ContainerMemory(j.pod.Pod, j.ID); err == nil && used > limit {
			return fmt.Errorf("attempting to set container %q memory limit (%d) below current usage (%d)", j.Container, limit, used)
		}
	}
	_, err := j.Runtime.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{ContainerId: j.ID, Linux: resources})
	return err
}

func (j *job) stopContainer(ctx context.Context, args plan.StopArgs) error {
	request := &runtimeapi.StopContainerRequest{ContainerId: j.ID, Timeout: args.Timeout(j.Scheduler.Now())}
	j.called = true
	_, err := j.Runtime.StopContainer(ctx, request)
	return unlessGone(err)
}

// unlessGone is for a stop: what the runtime no longer has does not run.
func unlessGone(err error) error {
	if cri.FaultOf(err) == cri.NotFound {
		return nil
	}
	return err
}

func (j *job) stopSandbox(ctx context.Context) error {
	j.called = true
	_, err := j.Runtime.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: j.ID})
	return unlessGone(err)
}

func (j *job) removeCgroup(ctx context.Context) error { return j.Cgroups.RemovePod(ctx, j.pod.UID) }

func (j *job) removeContainer(ctx context.Context) error {
	j.partWith()
	// The log goes first: after a crash in between, nothing else would lead to it.
	if err := j.Logs.RemoveInstance(j.pod.Pod, j.runtime.Instance(j.ID)); err != nil {
		return err
	}
	j.called = true
	_, err := j.Runtime.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: j.ID})
	return err
}

func (j *job) removeSandbox(ctx context.Context) error {
	j.partWith()
	j.called = true
	_, err := j.Runtime.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: j.ID})
	return err
}

func (j *job) removeFiles(context.Context) error {
	return errors.Join(
		j.Volumes.RemovePodDir(j.pod.UID),
		j.Logs.RemovePod(j.pod.Namespace, j.pod.Name, j.pod.UID),
		j.Records.Delete(string(j.pod.UID)),
	)
}
