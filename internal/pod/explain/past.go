package explain

import (
	"cmp"
	"slices"
	"time"

	"cleat/internal/pod/podview"
)

// StatusUnknown is the status of a pod whose recording breaks off, and of which no agent knows more.
const StatusUnknown = "Unknown"

// Past is what the recording has of one pod.
type Past struct {
	// Last is the pod at its latest moment. That was At, in the boot with BootID.
	Last      *podview.Pod
	At        time.Time
	BootID    string
	Incidents []Incident
}

// recalling adds to a present pod what only the recording has.
func (s *subject) recalling(past Past) {
	s.earlier = past.Incidents
	if past.Last == nil {
		return
	}
	view := *s.Pod
	before := slices.DeleteFunc(slices.Clone(past.Last.History), func(entry podview.Entry) bool { return !entry.Ended.Before(view.SeenAt) })
	view.History = append(before, view.History...)
	s.Pod = &view
}

// subject explains a pod that has not left as of its latest moment, since nothing is known of the time after that.
func (p Past) subject(options Options) *subject {
	if options.Vitals = nil; p.Last.GoneAt.IsZero() {
		options.Now = p.At.In(options.Now.Location())
	}
	s := newSubject(p.Last, options)
	s.earlier = p.Incidents
	return s
}

// Explain answers from the recording alone.
func (p Past) Explain(options Options) Pod {
	explanation := p.subject(options).explanation()
	explanation.Recorded = true
	if p.Last.GoneAt.IsZero() {
		explanation.Secondhand = "This is how the pod stood when it was last recorded, " + (&page{now: options.Now}).moment(p.At)
	}
	return explanation
}

// Row sums the pod up. mayStillHold means that nothing speaks against its latest moment.
func (p Past) Row(now time.Time, mayStillHold bool) Row {
	s := p.subject(Options{Now: now})
	row := s.row(now)
	if p.Last.GoneAt.IsZero() && !mayStillHold {
		row.Status, row.Why = StatusUnknown, "it was "+row.Status+" when it was last recorded, "+age(now.Sub(p.At))+" ago"
	} else if row.Status == StatusGone {
		row.Why = cmp.Or(row.Why, s.lastIncident())
	}
	return row
}

func (s *subject) lastIncident() string {
	if len(s.earlier) == 0 {
		return ""
	}
	return "earlier, " + s.earlier[len(s.earlier)-1].Summary
}
