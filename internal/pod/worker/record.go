package worker

import (
	"time"

	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

// decide plans, and notes for the recorder what it planned from.
func (w *Worker) decide(now time.Time) {
	if w.env.Recorder != nil {
		w.moment = flight.Begin(now, w.pod, &w.seen, w.mask, w.seenAt)
	}
	w.plan = plan.Next(w.pod, &w.seen, now)
	if w.moment != nil {
		w.moment.Plan, w.moment.Panicked = w.plan, false
	}
}

// record hands over the step's moment, also after a panic. The view is nil if the step published none.
func (w *Worker) record(view *podview.Pod) {
	if w.moment != nil {
		w.moment.Shown(view, w.justEnded)
		w.env.Recorder.Record(w.moment)
	}
	w.moment, w.justEnded = nil, nil
}

// partWith lets the recorder have what it wants of the logs of the instances that the step removes.
func (j *job) partWith() {
	for i := range j.runtime.Instances {
		if instance := &j.runtime.Instances[i]; j.Recorder != nil && (instance.ID == j.ID || instance.SandboxID == j.ID) {
			j.Recorder.Parting(j.pod.UID, instance)
		}
	}
}
