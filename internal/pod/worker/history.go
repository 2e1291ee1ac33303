package worker

import (
	"slices"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
)

// remember adds a step to the history.
func (w *Worker) remember(t *task, now time.Time, problem *podspec.Problem) {
	w.countEnded(t, now, problem)
	entry := entryOf(t)
	entry.Ended = now
	switch answer := w.seen.Steps[t.Key].Done; {
	case problem != nil:
		entry.Failure = problem.Complaint()
	case (t.Kind == plan.FindImage || t.Kind == plan.PullAhead) && !answer.Yes():
		return
	case !t.Kind.IsProbe() || answer.Yes():
		entry.Failure, entry.Volume = podspec.Complaint{}, ""
	}
	w.history, w.justEnded = podview.Remember(w.history, entry), append(w.justEnded, entry)
	if t.Kind.IsProbe() && !entry.Failure.IsZero() {
		w.takeFigures(vitals.FailedProbe, w.seen.Runtime.Instance(t.ID))
	}
}

func entryOf(t *task) podview.Entry {
	entry := podview.Entry{
		Kind: t.Kind, Container: t.Container, Volume: t.Volume, Why: t.Why, Began: t.Began,
		Failure: t.probeFailure, FailingSince: t.failingSince, CannotRun: t.cannotRun,
	}
	if t.Kind == plan.PreStop || t.Kind == plan.StopContainer {
		entry.ID = t.ID
	}
	return entry
}

// figuresKept bounds the mishaps of a pod whose figures are remembered.
const figuresKept = 8

// takeFigures reads beside the worker. The instance is nil for a mishap of the whole pod.
func (w *Worker) takeFigures(occasion vitals.Occasion, instance *plan.Instance) {
	if w.env.Gauge == nil {
		return
	}
	pod := w.plan.Pod
	w.env.Scheduler.Go(func() { w.Noticed(w.env.Gauge.Figures(occasion, pod, instance)) })
}

// Noticed brings the figures of a mishap.
func (w *Worker) Noticed(figures vitals.Figures) {
	w.mailbox.Send(func() {
		w.figures = append(slices.Clip(w.figures[max(len(w.figures)+1-figuresKept, 0):]), figures)
	})
}
