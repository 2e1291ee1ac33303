package podview

import (
	"slices"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Entry is one step in a pod's history.
type Entry struct {
	Kind      plan.Kind
	Container string
	ID        string // the instance, if it is being stopped
	Volume    string // empty in the history of what went well: one entry stands for all volumes
	Why       plan.Why
	Began     time.Time
	Ended     time.Time // zero while under way
	KillAt    time.Time // while a container is being stopped: when its grace period ends
	// Failure is why the step failed or, for a probe, the output of its latest failed attempt.
	Failure podspec.Complaint
	// FailingSince is when a probe's attempts stopped passing, or zero if the latest passed.
	FailingSince time.Time
	// CannotRun means that a probe's latest attempt could not be made as written.
	CannotRun bool
	// Repeats counts the failures just before this one, which it stands for.
	Repeats int
}

// historyLength bounds the steps that are remembered of a pod.
const historyLength = 48

// Remember adds a step that has ended to a history. Snapshots share the history, so no entry is changed in place.
func Remember(history []Entry, entry Entry) []Entry {
	failed := !entry.Kind.IsProbe() && !entry.Failure.IsZero()
	ofVolume := entry.Kind == plan.AcquireVolumes || entry.Kind == plan.MountVolumes || entry.Kind == plan.UnmountVolumes
	// A step that fails again and again, or a pod's many volumes, must not push out how the pod got there.
	for i, earlier := range slices.Backward(history) {
		if earlier.Kind != entry.Kind || earlier.Container != entry.Container || earlier.Volume != entry.Volume {
			continue
		}
		// Failures count as alike whatever their text, which may hold an ID or an address that is new each time.
		alike := earlier.Why == entry.Why && earlier.Failure.IsZero() == entry.Failure.IsZero()
		if alike && (failed || ofVolume) {
			history = slices.Delete(slices.Clone(history), i, i+1)
			if sideBySide := !failed && !isRefresh(entry.Why); !sideBySide {
				entry.Repeats = earlier.Repeats + 1
			} else if earlier.Began.Before(entry.Began) {
				entry.Began = earlier.Began
			}
		}
		break
	}
	return append(history[max(len(history)+1-historyLength, 0):], entry)
}

func isRefresh(why plan.Why) bool {
	return why.Motive == plan.VolumeSourceChanged || why.Motive == plan.VolumeRenewalDue || why.Motive == plan.VolumeVanished
}
