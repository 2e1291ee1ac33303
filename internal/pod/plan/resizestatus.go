package plan

import (
	"encoding/json"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// resizeConditions also tells of each turn that a resize takes.
func (p *planner) resizeConditions() (conditions []v1.PodCondition) {
	if p.Stage != Alive {
		return nil
	}
	if holdup := p.seen.Grant.Holdup; holdup.ResizeReason() != "" {
		conditions = append(conditions, p.resizePending(holdup))
	}
	before := findCondition(&p.seen.Memory.Status, v1.PodResizeInProgress)
	switch allocation := p.Memory.Record.Allocation; {
	case p.sizing.inProgress:
		progress := condition(v1.PodResizeInProgress, true, "", p.resizeFailure())
		if progress.Message != "" {
			progress.Reason = v1.PodReasonError
		}
		progress.ObservedGeneration = allocation.Generation
		conditions = append(conditions, progress)
		if before == nil || before.ObservedGeneration < allocation.Generation {
			p.tell(v1.EventTypeNormal, "ResizeStarted", "Pod resize started: "+sizes(p.Pod, allocation.Generation, ""))
		}
	case before != nil:
		p.tell(v1.EventTypeNormal, "ResizeCompleted", "Pod resize completed: "+sizes(p.Pod, before.ObservedGeneration, ""))
	}
	return conditions
}

func (p *planner) resizePending(holdup Holdup) v1.PodCondition {
	reason, before := holdup.ResizeReason(), findCondition(&p.seen.Memory.Status, v1.PodResizePending)
	wait := Wait{Cause: WaitResize, Holdup: holdup, Since: p.now}
	goesOn := before != nil && before.Reason == reason
	if goesOn {
		wait.Since = before.LastTransitionTime.Time
	}
	p.wait(wait)
	told := goesOn && before.ObservedGeneration == p.asked.Generation
	if specHasCome := p.asked != p.Pod; specHasCome && !told { // the ledger's answer can overtake it
		p.tell(v1.EventTypeWarning, "Resize"+reason, "Pod resize "+reason+": "+sizes(p.asked, p.asked.Generation, holdup.String()))
	}
	return condition(v1.PodResizePending, true, reason, holdup.String())
}

// sizes says which resize an event is about, as the JSON that upstream's events have.
func sizes(pod *v1.Pod, generation int64, problem string) string {
	type size struct {
		Name      string                  `json:"name"`
		Resources v1.ResourceRequirements `json:"resources"`
	}
	summary := struct {
		InitContainers []size `json:"initContainers,omitempty"`
		Containers     []size `json:"containers,omitempty"`
		Generation     int64  `json:"generation"`
		Error          string `json:"error,omitempty"`
	}{Generation: generation, Error: problem}
	for c, role := range podspec.Containers(pod) {
		switch role {
		case podspec.Init, podspec.Sidecar:
			summary.InitContainers = append(summary.InitContainers, size{c.Name, c.Resources})
		case podspec.Main:
			summary.Containers = append(summary.Containers, size{c.Name, c.Resources})
		default:
		}
	}
	text, _ := json.Marshal(summary) //nolint:errchkjson // names and amounts always encode
	return string(text)
}
