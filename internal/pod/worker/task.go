package worker

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
)

// task is a step under way.
type task struct {
	plan.Attempt
	cancel        context.CancelFunc
	cancelled     bool
	objectChanges int
	probeOutput   string // of the latest failed attempt
}

func (w *Worker) progress(key plan.Key) *plan.Progress {
	if w.seen.Steps[key] == nil {
		w.seen.Steps[key] = &plan.Progress{}
	}
	return w.seen.Steps[key]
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
	t := &task{Attempt: plan.Attempt{Step: step, Began: now}, cancel: cancel, objectChanges: w.seen.ObjectChanges}
	w.tellBegun(step)
	j := w.newJob(t)
	w.tasks[step.Key], w.progress(step.Key).Running = t, &t.Attempt

	w.env.Scheduler.Go(func() {
		defer cancel()
		kind := kinds[step.Kind]
		err := w.guarded(func() error { return kind.do(j, ctx) })
		w.mailbox.Send(func() {
			if !kind.readsBack {
				w.finish(t, j, err)
				return
			}
			// A call that failed may have done anything.
			stale := &w.reader.stale
			stale.All = stale.All || err != nil && !t.cancelled && j.called
			j.markStale(stale)
			if stale.Any() {
				w.reader.waiting = append(w.reader.waiting, func() { w.finish(t, j, err) })
			} else {
				w.finish(t, j, err)
			}
		})
	})
}

// guarded turns a panic into a failure of one step of one pod.
func (w *Worker) guarded(work func() error) (err error) {
	defer func() {
		if bug := recover(); bug != nil {
			w.log.Error("A bug in cleat failed a step", "panic", fmt.Sprint(bug), "stack", string(debug.Stack()))
			err = fmt.Errorf("internal error: %v", bug)
		}
	}()
	return work()
}

func (w *Worker) finish(t *task, j *job, err error) {
	now, progress := w.env.Scheduler.Now(), w.progress(t.Key)
	progress.Running = nil
	delete(w.tasks, t.Key)
	switch {
	case err == nil:
		progress.Done, progress.Failed = &plan.Success{Step: t.Step, At: now, Answer: j.answer, RefreshAt: j.refreshAt}, nil
		if t.Kind == plan.PullImage {
			w.images = with(w.images, t.Container, j.images)
		}
		w.remember(t, now, "")
	case t.cancelled:
		if !t.Kind.IsProbe() {
			w.remember(t, now, "interrupted")
		}
	default:
		failure := &plan.Failure{
			Step: t.Step, Problem: problemOf(t.Kind, err), Count: 1, First: now, At: now,
			Spread: w.env.Scheduler.Random(), ObjectChanges: t.objectChanges,
		}
		if earlier := progress.Failed; earlier != nil && earlier.Image == t.Image {
			failure.Count, failure.First = earlier.Count+1, earlier.First
		}
		progress.Failed = failure
		w.tellFailed(failure)
		w.remember(t, now, failure.Message)
	}
}

func problemOf(kind plan.Kind, err error) podspec.Problem {
	if problem, ok := errors.AsType[*podspec.Problem](err); ok {
		return podspec.Problem{Reason: problem.Reason, Message: err.Error(), Final: problem.Final}
	}
	return podspec.Problem{Reason: kinds[kind].reason, Message: cri.Describe(err)}
}

func with[K comparable, V any](m map[K]V, key K, value V) map[K]V {
	if m == nil {
		m = map[K]V{}
	}
	m[key] = value
	return m
}
