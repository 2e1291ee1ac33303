package plan

import (
	"slices"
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
	if terminal && p.outcomeIsWorthStoring() {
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
		if podspec.IsStatic(p.Pod) { // without a mirror to carry on from, clients tell by this that the agent has restarted
			status.StartTime = new(apiTime(p.now))
		}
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
	troubled := slices.ContainsFunc(p.Waits, func(wait Wait) bool { return !wait.IsRoutine() })
	p.Brief = !troubled && p.newsIsBrief()
}

// outcomeIsWorthStoring is false for a pod that is on its way out of the API. Others can call a pod finished while it
// runs, but a stored outcome says that it holds no room.
func (p *planner) outcomeIsWorthStoring() bool {
	record := &p.Memory.Record
	leaving := p.Pod.DeletionTimestamp != nil || p.seen.Withdrawn
	heldRoom := record.Allocation != nil && record.Outcome == ""
	return heldRoom && p.Stage >= Released && !leaving
}

// hadContainers is false for a pod that was rejected. kubectl would show a container's state in place of the reason.
func (p *planner) hadContainers() bool {
	if previous := &p.seen.Memory.Status; podspec.IsTerminal(previous.Phase) && len(previous.ContainerStatuses) > 0 {
		return true
	}
	if p.Memory.Record.Verdict.Kind() == podspec.Rejected {
		return p.anyContainer(func(c *container) bool { return c.last != nil })
	}
	return p.Memory.Record.Allocation != nil || !podspec.IsTerminal(p.seen.Memory.Status.Phase)
}

// phase turns terminal only when everything has stopped, and then stays.
func (p *planner) phase() v1.PodPhase {
	if final := p.finalPhase(); final != "" {
		return final
	}
	allRan, allSucceeded := true, true
	for c := range p.each() {
		if c.role == podspec.Main {
			allRan = allRan && c.last != nil && !p.inHook(c)
			allSucceeded = allSucceeded && c.succeeded()
		}
	}
	verdict := p.Memory.Record.Verdict.Kind()
	maySucceed := verdict == podspec.NoVerdict || verdict == podspec.Preempted
	switch {
	case p.Stage >= Released && allSucceeded && maySucceed:
		return v1.PodSucceeded
	case p.Stage >= Released:
		return v1.PodFailed
	case p.isInitializing():
		return v1.PodPending
	case allRan || p.seen.Memory.Status.Phase == v1.PodRunning:
		return v1.PodRunning
	}
	return v1.PodPending
}

// isInitializing takes a pod back to Pending when an init container runs again, as after a reboot, until the last has passed.
func (p *planner) isInitializing() bool {
	if p.seen.Memory.Status.Phase == v1.PodPending {
		return p.anyContainer(func(c *container) bool { return c.role == podspec.Init && !c.passed }) && !p.initialized
	}
	return p.anyContainer(func(c *container) bool { return c.role == podspec.Init && (c.live() || c.startable) })
}

func (p *planner) describeResources(status *v1.PodStatus) {
	previous := &p.seen.Memory.Status
	status.AllocatedResources, status.Resources = previous.AllocatedResources, previous.Resources
	if p.Memory.Record.Allocation == nil {
		return
	}
	status.AllocatedResources = p.totals().Requests
	if !p.sizing.inProgress || status.Resources == nil {
		status.Resources = p.totals()
	}
}

// apiTime cuts a time to what the API can hold, so that a status equals its stored copy.
func apiTime(t time.Time) metav1.Time {
	if t.IsZero() {
		return metav1.Time{}
	}
	return metav1.Unix(t.Unix(), 0)
}
