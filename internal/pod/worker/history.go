package worker

import (
	"slices"
	"time"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// historyLength bounds the steps that are remembered of a pod.
const historyLength = 48

// remember adds a step to the history. Snapshots share the history, so an entry is never changed in place.
func (w *Worker) remember(t *task, now time.Time, problem *podspec.Problem) {
	w.countEnded(t, now, problem)
	entry := entryOf(t)
	entry.Ended = now
	switch answer := w.seen.Steps[t.Key].Done; {
	case problem != nil:
		entry.Failure = problem.Complaint()
	case t.Kind == plan.FindImage && !answer.Yes():
		return
	case !t.Kind.IsProbe() || answer.Yes():
		entry.Failure, entry.Volume = podspec.Complaint{}, ""
	}
	history := w.history
	// A step that fails again and again, or a pod's many volumes, must not push out how the pod got there.
	for i, earlier := range slices.Backward(history) {
		if earlier.Kind != entry.Kind || earlier.Container != entry.Container || earlier.Volume != entry.Volume {
			continue
		}
		// Failures count as alike whatever their text, which may hold an ID or an address that is new each time.
		alike := earlier.Why == entry.Why && earlier.Failure.IsZero() == entry.Failure.IsZero()
		if alike && (problem != nil || t.Volume != "") {
			history = slices.Delete(slices.Clone(history), i, i+1)
			if sideBySide := problem == nil && !isRefresh(entry.Why); sideBySide {
				entry.Began = sched.Earliest(earlier.Began, entry.Began)
			} else {
				entry.Repeats = earlier.Repeats + 1
			}
		}
		break
	}
	w.history = append(history[max(len(history)+1-historyLength, 0):], entry)
}

func isRefresh(why plan.Why) bool {
	return why.Motive == plan.VolumeSourceChanged || why.Motive == plan.VolumeRenewalDue || why.Motive == plan.VolumeVanished
}

func entryOf(t *task) podview.Entry {
	return podview.Entry{
		Kind: t.Kind, Container: t.Container, Volume: t.Volume, Why: t.Why, Began: t.Began,
		Failure: t.probeFailure, FailingSince: t.failingSince, CannotRun: t.cannotRun,
	}
}
