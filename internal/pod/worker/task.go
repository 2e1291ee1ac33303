package worker

import (
	"cmp"
	"context"
	"slices"
	"time"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
)

// task is a step under way.
type task struct {
	*plan.Attempt
	cancel       context.CancelFunc
	cancelled    bool
	probeFailure podspec.Complaint // of the latest failed attempt
	failingSince time.Time
	cannotRun    bool
}

// reconcile makes the tasks match the plan. A step that replaces another begins once that one has ended.
func (w *Worker) reconcile(now time.Time) {
	for key, t := range w.tasks {
		if key.Kind.Interruptible() && !t.cancelled && !slices.ContainsFunc(w.plan.Steps, t.Same) {
			t.cancelled = true
			t.cancel()
		}
	}
	for _, step := range w.plan.Steps {
		if w.tasks[step.Key] == nil {
			w.begin(step, now)
		}
	}
}

func (w *Worker) begin(step plan.Step, now time.Time) {
	ctx := w.env.Context
	if !step.Kind.Interruptible() {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	w.tellBegun(step)
	t := &task{Attempt: w.seen.Begin(step, now), cancel: cancel}
	j := w.newJob(t)
	w.tasks[step.Key] = t
	w.env.Scheduler.Go(func() {
		defer cancel()
		kind := kinds[step.Kind]
		err := sched.Isolate(w.log, func() error { return kind.do(j, ctx) })
		w.mailbox.Send(func() {
			if !kind.readsBack {
				w.finish(t, j, err)
				return
			}
			// A call that failed may have done anything.
			stale := &w.reader.stale
			if failed := err != nil && !t.cancelled; failed && j.called {
				stale.All = true
			}
			j.markStale(stale)
			if stale.Any() {
				w.reader.waiting = append(w.reader.waiting, func() { w.finish(t, j, err) })
			} else {
				w.finish(t, j, err)
			}
		})
	})
}

func (w *Worker) finish(t *task, j *job, err error) {
	now := w.env.Scheduler.Now()
	delete(w.tasks, t.Key)
	switch {
	case err == nil:
		w.seen.Succeed(t.Key, j.result, now)
		if t.Kind == plan.PullImage || t.Kind == plan.ReuseImage {
			w.images = with(w.images, t.Container, j.images)
		}
		w.remember(t, now, nil)
	case t.cancelled:
		w.seen.Interrupt(t.Key)
		if !t.Kind.IsProbe() {
			w.remember(t, now, &podspec.Problem{Message: "interrupted"})
		}
	default:
		problem := cri.Diagnose(t.Kind, err)
		problem.Reason = cmp.Or(problem.Reason, kinds[t.Kind].reason)
		failure := w.seen.Fail(t.Key, *problem, now, w.env.Scheduler.Random())
		if t.Kind == plan.StartContainer && j.called && cri.FaultOf(err) == cri.Failed {
			w.seen.NoteFailedStart(*j.runtime.Instance(t.ID), failure)
		}
		w.tellFailed(failure)
		w.remember(t, now, problem)
	}
}

func with[K comparable, V any](m map[K]V, key K, value V) map[K]V {
	if m == nil {
		m = map[K]V{}
	}
	m[key] = value
	return m
}
