package plan

import (
	"cmp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

func (p *planner) describeContainers(status *v1.PodStatus) {
	for c := range p.each() {
		switch c.role {
		case podspec.Main:
			status.ContainerStatuses = append(status.ContainerStatuses, p.containerStatus(c))
		case podspec.Ephemeral:
			status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, p.containerStatus(c))
		default:
			status.InitContainerStatuses = append(status.InitContainerStatuses, p.containerStatus(c))
		}
	}
	byName := func(a, b v1.ContainerStatus) int { return strings.Compare(a.Name, b.Name) }
	slices.SortFunc(status.ContainerStatuses, byName)
	slices.SortFunc(status.EphemeralContainerStatuses, byName)
}

func (p *planner) containerStatus(c *container) v1.ContainerStatus {
	status := v1.ContainerStatus{
		Name: c.Name, Image: c.Image, RestartCount: p.leastRestarts(c),
		VolumeMounts: p.mountStatuses(c), AllocatedResourcesStatus: p.seen.Hardware.Health[c.Name],
	}
	if c.role != podspec.Ephemeral {
		status.Started = new(p.started(c))
	}
	status.State, status.LastTerminationState = p.states(c)
	if final := p.finalStatus(c); final != nil && status.State.Terminated == nil {
		kept := *final
		kept.RestartCount = status.RestartCount
		return kept
	}
	if last := c.last; last != nil {
		status.ContainerID, status.RestartCount, status.User = p.fullID(last), max(last.Attempt, status.RestartCount), last.User
		status.Image, status.ImageID = cmp.Or(last.Image, c.Image), last.ImageID
		if c.wasShown() { // the runtime's name for an image changes as tags come and go
			status.Image, status.ImageID = c.shown.Image, c.shown.ImageID
		}
	}
	if c.role == podspec.Init {
		status.Ready = status.State.Terminated != nil && (p.mustHaveSucceeded(c) || c.last != nil && !c.failed() && !p.cutShortForGood(c))
	} else {
		status.Ready = c.role != podspec.Ephemeral && p.ready(c)
	}
	if wasMade := c.last != nil && c.last.ID != ""; wasMade && c.role != podspec.Ephemeral {
		status.AllocatedResources, status.Resources = c.Resources.Requests, p.shownResources(c)
	}
	return status
}

// finalStatus is a terminated one that the container's policy would not restart, or nil. The API refuses to see it leave
// that state, as the init containers of a pod that has lost its sandbox do.
func (p *planner) finalStatus(c *container) *v1.ContainerStatus {
	reported := p.staysTerminated(c, p.seen.Reported)
	switch {
	case c.shown.State.Terminated != nil && (reported || p.staysTerminated(c, &p.seen.Memory.Status)):
		return c.shown
	case reported && !podspec.IsStatic(p.Pod): // a node that started offline did not know of it
		return findStatus(p.seen.Reported, c.Name)
	}
	return nil
}

// leastRestarts keeps the count from falling where the previous status is one that was kept for offline recovery.
func (p *planner) leastRestarts(c *container) int32 {
	if !p.seen.Node.OfflineRecovery || podspec.IsStatic(p.Pod) || p.seen.Reported == nil {
		return c.shown.RestartCount
	}
	return max(c.shown.RestartCount, p.seen.Logged[c.Name], c.marks.Reached-1, findStatus(p.seen.Reported, c.Name).RestartCount)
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
	trouble := p.trouble(c)
	switch {
	case c.state == live:
		return v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: apiTime(c.last.StartedAt)}}, p.terminated(c.prior)
	case trouble != nil:
		now.Waiting = &v1.ContainerStateWaiting{Reason: trouble.Reason, Message: trouble.Message}
	case p.leavesBackOff(c):
		now.Waiting = c.shown.State.Waiting
	case p.showsItsExit(c):
		return p.terminated(c.last), p.terminated(c.prior)
	case p.mustHaveSucceeded(c):
		lost := lostInstance(c.Name, 0)
		lost.ExitCode, lost.Reason = 0, "Completed"
		return p.terminated(lost), before
	case p.missedItsTurn(c):
		lost := lostInstance(c.Name, 0)
		lost.Message = "The pod ended before this container was started"
		return p.terminated(lost), before
	case c.wasRetired() && p.mayRestartAll():
		now.Waiting = &v1.ContainerStateWaiting{Reason: "RestartingAllContainers"}
	case len(p.Pod.Spec.InitContainers) > 0 && (c.last == nil || !p.initialized):
		now.Waiting = &v1.ContainerStateWaiting{Reason: "PodInitializing"}
	default:
		now.Waiting = &v1.ContainerStateWaiting{Reason: "ContainerCreating"}
	}
	return now, p.terminated(c.last)
}

// showsItsExit is false for a container that runs again for another cause than that exit.
func (p *planner) showsItsExit(c *container) bool {
	switch {
	case c.last == nil:
		return false
	case p.Stage != Alive:
		return !p.mayYetRestart(c)
	case c.wasRetired(), c.replaced():
		return false
	case c.failed() && c.last.ExitCode == 0: // the API would take that exit for final
		return false
	}
	ranElsewhere := !c.current && c.last.SandboxID != ""
	initRunsAgain := c.role == podspec.Init && ranElsewhere && !p.initialized
	return !initRunsAgain
}

// mustHaveSucceeded reports whether what came after a container, of which nothing is left, proves that it succeeded.
func (p *planner) mustHaveSucceeded(c *container) bool {
	if p.Memory.Record.Outcome == v1.PodSucceeded {
		return c.role == podspec.Main || c.role == podspec.Init
	}
	return c.role == podspec.Init && c.last == nil && p.initialized
}

// missedItsTurn reports whether the pod has ended while the container was due. Of init containers only the first
// is shown so, which gives every pod that has ended an exit code.
func (p *planner) missedItsTurn(c *container) bool {
	if over := p.Stage >= Released || p.Memory.Record.Outcome != ""; !over || p.mayComeBack() {
		return false
	}
	if c.isInit() {
		return c == &p.containers[0]
	}
	return p.mainsWereDue()
}

// mayYetRestart reports whether the container must not be shown as ended, although its pod is ending: a crash can
// lose the verdict, and the API would then refuse to see the container run again.
func (p *planner) mayYetRestart(c *container) bool {
	verdictMayBeLost := p.Stage == Ending && p.Memory.Record.Verdict != nil && p.finalPhase() == ""
	stoppedToRunAgain := c.role == podspec.Main && c.replaced()
	return verdictMayBeLost && stoppedToRunAgain && !restarts(c, p.declaredPolicy(c), c.last.ExitCode)
}

// mainsWereDue reports whether the pod ever got past its init containers.
func (p *planner) mainsWereDue() bool {
	return len(p.Pod.Spec.InitContainers) == 0 ||
		p.anyContainer(func(c *container) bool { return c.role == podspec.Main && c.last != nil }) ||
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
	shown := v1.ResourceRequirements{Requests: c.Resources.Requests, Limits: c.Resources.Limits, Claims: c.Resources.Claims}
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
