package node

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ownConditions are the only ones that the agent writes. Ready comes last, where kubectl's users look for it.
var ownConditions = []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure, v1.NodeReady}

// conditions returns the stored ones with the agent's own brought up to date. Those last shown have the time of
// a change that is not stored yet.
func (f *facts) conditions(stored, shown []v1.NodeCondition, runtimeExcused bool, now metav1.Time) []v1.NodeCondition {
	all := slices.Clone(stored)
	for _, kind := range ownConditions {
		c := v1.NodeCondition{Type: kind, Status: v1.ConditionFalse, LastHeartbeatTime: now, LastTransitionTime: now}
		var holds bool
		if holds, c.Reason, c.Message = f.judge(kind, runtimeExcused); holds {
			c.Status = v1.ConditionTrue
		}
		if last := condition(shown, kind); last != nil && last.Status == c.Status {
			c.LastTransitionTime = last.LastTransitionTime
		}
		before := condition(all, kind)
		if before == nil {
			all = append(all, c)
			continue
		}
		if before.Status == c.Status && !before.LastTransitionTime.IsZero() {
			c.LastTransitionTime = before.LastTransitionTime
		} else if !c.LastTransitionTime.After(before.LastTransitionTime.Time) || before.Status == v1.ConditionUnknown {
			c.LastTransitionTime = now // somebody else's change is being put right
		}
		*before = c
	}
	return all
}

// judge words each condition as the upstream kubelet does, because alerts match on that.
func (f *facts) judge(kind v1.NodeConditionType, runtimeExcused bool) (holds bool, reason, message string) {
	switch short := slices.Contains(f.pressure, kind); {
	case kind == v1.NodeMemoryPressure && short:
		return true, "KubeletHasInsufficientMemory", "kubelet has insufficient memory available"
	case kind == v1.NodeMemoryPressure:
		return false, "KubeletHasSufficientMemory", "kubelet has sufficient memory available"
	case kind == v1.NodeDiskPressure && short:
		return true, "KubeletHasDiskPressure", "kubelet has disk pressure"
	case kind == v1.NodeDiskPressure:
		return false, "KubeletHasNoDiskPressure", "kubelet has no disk pressure"
	case kind == v1.NodePIDPressure && short:
		return true, "KubeletHasInsufficientPID", "kubelet has insufficient PID available"
	case kind == v1.NodePIDPressure:
		return false, "KubeletHasSufficientPID", "kubelet has sufficient PID available"
	}
	var troubles []string
	switch {
	case runtimeExcused:
	case !f.runtimeKnown:
		troubles = append(troubles, "container runtime has not answered yet")
	case f.runtimeTrouble != "":
		troubles = append(troubles, f.runtimeTrouble)
	}
	if f.shuttingDown {
		troubles = append(troubles, "node is shutting down")
	}
	if len(troubles) > 0 {
		return false, "KubeletNotReady", strings.Join(troubles, "; ")
	}
	return true, "KubeletReady", "kubelet is posting ready status"
}

func condition(all []v1.NodeCondition, kind v1.NodeConditionType) *v1.NodeCondition {
	if i := slices.IndexFunc(all, func(c v1.NodeCondition) bool { return c.Type == kind }); i >= 0 {
		return &all[i]
	}
	return nil
}

func sameConditions(want, have []v1.NodeCondition) bool {
	return !slices.ContainsFunc(ownConditions, func(kind v1.NodeConditionType) bool {
		a, b := condition(want, kind), condition(have, kind)
		return a == nil || b == nil || a.Status != b.Status || a.Reason != b.Reason || a.Message != b.Message
	})
}

// transitions has the reason of the event for each status that a condition can take.
var transitions = map[v1.NodeConditionType]map[v1.ConditionStatus]string{
	v1.NodeMemoryPressure: {v1.ConditionTrue: "NodeHasInsufficientMemory", v1.ConditionFalse: "NodeHasSufficientMemory"},
	v1.NodeDiskPressure:   {v1.ConditionTrue: "NodeHasDiskPressure", v1.ConditionFalse: "NodeHasNoDiskPressure"},
	v1.NodePIDPressure:    {v1.ConditionTrue: "NodeHasInsufficientPID", v1.ConditionFalse: "NodeHasSufficientPID"},
	v1.NodeReady:          {v1.ConditionTrue: "NodeReady", v1.ConditionFalse: "NodeNotReady"},
}

// announce records the events for a write that turned before, which may be nil, into after.
func (r *Reporter) announce(before, after *v1.Node) {
	if before == nil {
		before = &v1.Node{}
	}
	if boot := after.Status.NodeInfo.BootID; before.Status.NodeInfo.BootID != "" && before.Status.NodeInfo.BootID != boot {
		r.Recorder.Node(v1.EventTypeWarning, "Rebooted", fmt.Sprintf("Node %s has been rebooted, boot id: %s", after.Name, boot))
	}
	for _, kind := range ownConditions {
		was, is := condition(before.Status.Conditions, kind), condition(after.Status.Conditions, kind)
		if is != nil && (was == nil || was.Status != is.Status) {
			r.announceState(transitions[kind][is.Status])
		}
	}
}

func (r *Reporter) announceState(reason string) {
	r.Recorder.Node(v1.EventTypeNormal, reason, fmt.Sprintf("Node %s status is now: %s", r.options.NodeName, reason))
}
