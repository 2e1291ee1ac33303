// Package flight is the format of the flight recorder: what the planner was given and what it answered, moment by
// moment, without anything that could be a secret. From that it tells a pod's past, and plans each moment again. It is pure.
package flight

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/redact"
	"cleat/internal/pod/vitals"
)

// Moment is one call of plan.Next. The names of its fields, and of theirs, are the format: see testdata/fields.txt.
type Moment struct {
	At   time.Time
	Pod  *v1.Pod
	Seen plan.Observed
	// Regranted means that the grant has another allocation than the record, however alike they look.
	Regranted bool

	Plan     plan.Plan
	Panicked bool // and so there is no plan

	// The rest is for explanations.
	SeenAt     time.Time
	Gone       bool
	Doing      []podview.Entry
	JustEnded  []podview.Entry
	Figures    []vitals.Figures
	Unreported string

	mask  redact.Mask
	shown *podview.Pod // nil if the worker published nothing, or the moment was read from a file
}

// Begin notes what the planner is about to be given.
func Begin(now time.Time, pod *v1.Pod, seen *plan.Observed, mask redact.Mask, seenAt time.Time) *Moment {
	return &Moment{
		At: now, Pod: pod, Seen: seen.Frozen(), Regranted: seen.Grant.Allocation != seen.Memory.Record.Allocation,
		Plan: plan.Plan{Memory: seen.Memory}, Panicked: true, SeenAt: seenAt, mask: mask,
	}
}

// Shown adds what the worker made of the plan, and the steps that have ended since the moment before. The view may be nil.
func (m *Moment) Shown(view *podview.Pod, justEnded []podview.Entry) {
	if m.JustEnded = justEnded; view != nil {
		m.Gone, m.Doing, m.Figures, m.Unreported = !view.GoneAt.IsZero(), view.Doing, view.Figures, view.Unreported
		m.mask, m.shown = view.Mask, view
	}
}

// needsStatus reports whether the planner reads the pod's own status, for the sizes of what another agent has made.
func (m *Moment) needsStatus() bool {
	return slices.ContainsFunc(m.Seen.Runtime.Instances, func(instance plan.Instance) bool { return instance.Resources == nil })
}

// withoutStatus keeps the class, which the planner reads. The rest would repeat Seen.Reported.
func withoutStatus(pod *v1.Pod) *v1.Pod {
	trimmed := *pod
	trimmed.Status = v1.PodStatus{QOSClass: pod.Status.QOSClass}
	return &trimmed
}

// following is the best guess at the next moment, against which that is written.
func (m *Moment) following() Moment {
	next := *m
	next.Seen.Memory, next.Plan.Events, next.JustEnded = m.Plan.Memory, nil, nil
	return next
}

// View is the snapshot that the worker published, as far as the moment tells.
func (m *Moment) View(history []podview.Entry) *podview.Pod {
	record := &m.Plan.Memory.Record
	pod := *record.Allocation.Apply(m.Pod)
	pod.Status = m.Plan.Memory.Status
	view := &podview.Pod{
		Pod: &pod, Runtime: m.Seen.Runtime, Marks: record.Containers, Verdict: record.Verdict, SeenAt: m.SeenAt,
		Ending: m.Plan.Stage >= plan.Ending, Provisional: m.Plan.Provisional(), Withdrawn: m.Seen.Withdrawn,
		Doing: m.Doing, Waits: m.Plan.Waits, History: history, Figures: m.Figures, Unreported: m.Unreported,
	}
	if m.Gone {
		view.GoneAt = m.At
	}
	return view
}
