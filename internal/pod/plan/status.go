package plan

import (
	"cmp"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

// describe replaces the status in Memory with the present one.
func (p *planner) describe() {
	previous, record := &p.seen.Memory.Status, &p.Memory.Record
	status := v1.PodStatus{ObservedGeneration: p.Pod.Generation, Phase: p.phase(), QOSClass: podspec.QOS(p.Pod)}
	terminal := podspec.IsTerminal(status.Phase)
	// The outcome of a pod that is on its way out of the API is not worth a write.
	// Others can call a pod finished while it runs, but a stored outcome says that it holds no room.
	if terminal && p.Stage >= Released && record.Outcome == "" && record.Allocation != nil && p.Pod.DeletionTimestamp == nil && !p.seen.Withdrawn {
		p.decide().Outcome = status.Phase
	}
	switch {
	case terminal && record.Verdict != nil:
		status.Reason, status.Message = record.Verdict.Reason, record.Verdict.Message
	case terminal && podspec.IsTerminal(previous.Phase):
		status.Reason, status.Message = previous.Reason, previous.Message
	}
	if status.StartTime = previous.StartTime; status.StartTime == nil && record.Revision > 0 {
		status.StartTime = new(apiTime(record.StartedAt))
	}
	for _, ip := range p.seen.Node.IPs {
		status.HostIP, status.HostIPs = p.seen.Node.IPs[0], append(status.HostIPs, v1.HostIP{IP: ip})
	}
	for _, ip := range p.addresses() {
		status.PodIPs = append(status.PodIPs, v1.PodIP{IP: ip})
		status.PodIP = status.PodIPs[0].IP
	}
	if !terminal || p.hadContainers() {
		p.describeContainers(&status)
	}
	p.describeResources(&status)
	status.Conditions = p.conditions(&status)
	p.Memory.Status = status
	p.Brief = len(p.Waits) == 0 && (p.aboutToRun() || p.justDeleted() || p.aboutToEnd())
}

// hadContainers is false for a pod that was rejected. kubectl would show a container's state in place of the reason.
func (p *planner) hadContainers() bool {
	if previous := &p.seen.Memory.Status; podspec.IsTerminal(previous.Phase) && len(previous.ContainerStatuses) > 0 {
		return true
	}
	if p.Memory.Record.Verdict.Kind() == podspec.Rejected {
		return slices.ContainsFunc(p.containers, func(c container) bool { return c.last != nil })
	}
	return p.Memory.Record.Allocation != nil || !podspec.IsTerminal(p.seen.Memory.Status.Phase)
}

func (p *planner) aboutToRun() bool {
	return p.Stage == Alive && p.Memory.Status.Phase == v1.PodPending &&
		!slices.ContainsFunc(p.Steps, func(step Step) bool { return step.Kind == PostStart })
}

// justDeleted reports whether the only news is the generation, which a deletion raises. Most pods are gone in a moment.
func (p *planner) justDeleted() bool {
	since, reported := p.Memory.EndBy.Add(-p.Memory.EndGrace), p.seen.Reported
	if p.Stage != Ending || p.Pod.DeletionTimestamp == nil || p.Memory.Record.Verdict != nil || !p.within(since, pause) ||
		reported == nil || holds(reported, v1.PodReady) != holds(&p.Memory.Status, v1.PodReady) {
		return false
	}
	p.wakeAt(since.Add(pause))
	return true
}

// aboutToEnd reports whether the last container has just exited, so that the terminal phase is a moment away.
func (p *planner) aboutToEnd() bool {
	var lastExit time.Time
	for _, instance := range p.seen.Runtime.Instances {
		if instance.State != Exited {
			return false
		}
		if instance.FinishedAt.After(lastExit) {
			lastExit = instance.FinishedAt
		}
	}
	if p.Stage != Ending || !p.within(lastExit, pause) {
		return false
	}
	p.wakeAt(lastExit.Add(pause))
	return true
}

// phase turns terminal only when everything has stopped, and then stays.
func (p *planner) phase() v1.PodPhase {
	if final := p.finalPhase(); final != "" {
		return final
	}
	allRan, allSucceeded := true, true
	for i := range p.containers {
		if c := &p.containers[i]; c.role == podspec.Main {
			allRan = allRan && c.last != nil
			allSucceeded = allSucceeded && c.exited() && c.last.ExitCode == 0 && !c.retired(c.last)
		}
	}
	switch {
	case p.Stage >= Released && allSucceeded && p.Memory.Record.Verdict == nil:
		return v1.PodSucceeded
	case p.Stage >= Released:
		return v1.PodFailed
	case allRan || p.seen.Memory.Status.Phase == v1.PodRunning:
		return v1.PodRunning
	}
	return v1.PodPending
}

func (p *planner) describeContainers(status *v1.PodStatus) {
	for i := range p.containers {
		switch c := &p.containers[i]; c.role {
		case podspec.Main:
			status.ContainerStatuses = append(status.ContainerStatuses, p.containerStatus(c))
		case podspec.Ephemeral:
			status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, p.containerStatus(c))
		default:
			status.InitContainerStatuses = append(status.InitContainerStatuses, p.containerStatus(c))
		}
	}
	slices.SortFunc(status.ContainerStatuses, func(a, b v1.ContainerStatus) int { return strings.Compare(a.Name, b.Name) })
}

func (p *planner) containerStatus(c *container) v1.ContainerStatus {
	status := v1.ContainerStatus{
		Name: c.Name, Image: c.Image, RestartCount: c.shown.RestartCount, Started: new(p.started(c)),
		VolumeMounts: p.mountStatuses(c), AllocatedResourcesStatus: p.seen.DeviceHealth[c.Name],
	}
	status.State, status.LastTerminationState = p.states(c)
	// The API refuses to see a container leave the terminated state unless its policy would restart it.
	// That happens to the init containers of a pod that has lost its sandbox.
	if c.shown.State.Terminated != nil && status.State.Terminated == nil &&
		(p.staysTerminated(c, &p.seen.Memory.Status) || p.staysTerminated(c, p.seen.Reported)) {
		return *c.shown
	}
	if last := c.last; last != nil {
		status.ContainerID, status.RestartCount, status.User = p.fullID(last), max(last.Attempt, status.RestartCount), last.User
		status.Image, status.ImageID = cmp.Or(last.Image, c.Image), last.ImageID
		if c.wasShown() { // the runtime's name for an image changes as tags come and go
			status.Image, status.ImageID = c.shown.Image, c.shown.ImageID
		}
	}
	if c.role == podspec.Init {
		status.Ready = status.State.Terminated != nil && status.State.Terminated.ExitCode == 0
	} else {
		status.Ready = c.role != podspec.Ephemeral && p.ready(c)
	}
	if c.role != podspec.Ephemeral && c.last != nil {
		status.AllocatedResources, status.Resources = c.Resources.Requests, p.shownResources(c)
	}
	return status
}

func (p *planner) staysTerminated(c *container, status *v1.PodStatus) bool {
	if status == nil {
		return false
	}
	ended := findStatus(status, c.Name).State.Terminated
	return ended != nil && !restarts(c, p.declaredPolicy(c), ended.ExitCode) && !p.mayRestartAll()
}

// states returns a container's state, and the one before it.
func (p *planner) states(c *container) (now, before v1.ContainerState) {
	switch {
	case c.live():
		return v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: apiTime(c.last.StartedAt)}}, p.terminated(c.prior)
	case c.last != nil && (p.Stage != Alive && !p.mayYetRestart(c) || p.Stage == Alive && c.waiting == nil && !p.awaitsNewStart(c)):
		return p.terminated(c.last), p.terminated(c.prior)
	case c.role == podspec.Main && p.Memory.Record.Outcome == v1.PodSucceeded,
		c.role == podspec.Init && c.last == nil && p.initialized:
		lost := lostInstance(c.Name, 0)
		lost.ExitCode = 0 // what came after it proves that much
		return p.terminated(lost), before
	case (p.Stage >= Released || p.Memory.Record.Outcome != "") && !c.isInit() && p.mainsWereDue():
		lost := lostInstance(c.Name, 0)
		lost.Message = "The pod ended before this container was started"
		return p.terminated(lost), before
	case c.waiting != nil:
		now.Waiting = c.waiting
	case c.last != nil && c.retired(c.last):
		now.Waiting = &v1.ContainerStateWaiting{Reason: "RestartingAllContainers"}
	case len(p.Pod.Spec.InitContainers) > 0 && (c.last == nil || !p.initialized):
		now.Waiting = &v1.ContainerStateWaiting{Reason: "PodInitializing"}
	default:
		now.Waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	}
	return now, p.terminated(c.last)
}

// awaitsNewStart reports whether the container runs again for another cause than its own exit.
func (p *planner) awaitsNewStart(c *container) bool {
	return c.retired(c.last) || c.replaced() || c.role == podspec.Init && !c.current && !p.initialized && c.last.SandboxID != ""
}

// mayYetRestart reports whether the container must not be shown as ended, although its pod is ending: a crash can
// lose the verdict, and the API would then refuse to see the container run again.
func (p *planner) mayYetRestart(c *container) bool {
	return p.Stage == Ending && p.Memory.Record.Verdict != nil && p.finalPhase() == "" &&
		c.role == podspec.Main && c.replaced() && !restarts(c, p.declaredPolicy(c), c.last.ExitCode)
}

// mainsWereDue reports whether the pod ever got past its init containers.
func (p *planner) mainsWereDue() bool {
	return len(p.Pod.Spec.InitContainers) == 0 ||
		slices.ContainsFunc(p.containers, func(c container) bool { return c.role == podspec.Main && c.last != nil }) ||
		holds(&p.seen.Memory.Status, v1.PodInitialized)
}

func (p *planner) terminated(instance *Instance) v1.ContainerState {
	if instance == nil || instance.State != Exited {
		return v1.ContainerState{}
	}
	return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
		ExitCode: instance.ExitCode, Reason: instance.Reason, Message: instance.Message, ContainerID: p.fullID(instance),
		StartedAt: apiTime(instance.StartedAt), FinishedAt: apiTime(instance.FinishedAt),
	}}
}

func (p *planner) fullID(instance *Instance) string {
	if instance.ID == "" {
		return ""
	}
	return p.seen.Node.RuntimeName + "://" + instance.ID
}

func (p *planner) mountStatuses(c *container) []v1.VolumeMountStatus {
	var statuses []v1.VolumeMountStatus
	for _, mount := range c.VolumeMounts {
		status := v1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mode := mount.RecursiveReadOnly; mount.ReadOnly {
			status.RecursiveReadOnly = new(v1.RecursiveReadOnlyDisabled)
			if mode != nil && *mode != v1.RecursiveReadOnlyDisabled && p.seen.Node.RecursiveReadOnly {
				status.RecursiveReadOnly = new(v1.RecursiveReadOnlyEnabled)
			}
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// shownResources is what a container has, without the limits that it only inherits from the pod.
func (p *planner) shownResources(c *container) *v1.ResourceRequirements {
	shown := v1.ResourceRequirements{Requests: c.Resources.Requests, Limits: c.Resources.Limits}
	if c.live() {
		has := p.actuated(c)
		shown.Requests, shown.Limits = has.Requests, nil
		for name, limit := range has.Limits {
			if _, own := c.Resources.Limits[name]; own {
				if shown.Limits == nil {
					shown.Limits = v1.ResourceList{}
				}
				shown.Limits[name] = limit
			}
		}
	}
	return &shown
}

func (p *planner) describeResources(status *v1.PodStatus) {
	previous := &p.seen.Memory.Status
	status.AllocatedResources, status.Resources = previous.AllocatedResources, previous.Resources
	if p.Memory.Record.Allocation == nil {
		return
	}
	status.AllocatedResources = podspec.Requests(p.Pod)
	if !p.resizing || status.Resources == nil {
		status.Resources = &v1.ResourceRequirements{Requests: status.AllocatedResources, Limits: podspec.Limits(p.Pod)}
	}
}

// apiTime cuts a time to what the API can hold, so that a status equals its stored copy.
func apiTime(t time.Time) metav1.Time {
	if t.IsZero() {
		return metav1.Time{}
	}
	return metav1.Unix(t.Unix(), 0)
}
