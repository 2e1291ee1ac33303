package worker

import (
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/runtime/cri"
)

// reader keeps the worker's picture of the runtime current. One read runs at a time, so the picture never moves
// backwards. A step that changed the runtime counts as under way until a read that began after it has ended,
// so no plan is made from a picture older than the worker's own actions.
type reader struct {
	stale   cri.Stale
	waiting []func() // outcomes of steps, for after the next read
	busy    bool
	retryAt time.Time
}

// What the API allows a pod's termination messages to take.
const (
	messageLimit     = 4 << 10
	podMessagesLimit = 12 << 10
)

// Hint passes on a runtime event.
func (w *Worker) Hint(hint cri.Hint) {
	// Our own calls are read back when they return, so their events need not even wake the worker.
	if w.launches.Load() && isLaunch(hint) {
		return
	}
	w.mailbox.Send(func() {
		instance, sandbox := w.seen.Runtime.Instance(hint.ID), w.seen.Runtime.Sandbox(hint.ID)
		switch {
		case !isNews(hint, instance, sandbox):
		case instance != nil:
			w.reader.stale.AddInstance(instance.ID, instance.SandboxID)
		case sandbox != nil:
			w.reader.stale.AddSandbox(hint.ID)
		default:
			w.reader.stale.All = true
		}
	})
}

func isLaunch(hint cri.Hint) bool {
	return hint.Event == runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT || hint.Event == runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT
}

// isNews reports whether the picture lacks what the event tells of. The event is about the one that is not nil, if either.
func isNews(hint cri.Hint, instance *plan.Instance, sandbox *plan.Sandbox) bool {
	known := instance != nil || sandbox != nil
	switch hint.Event {
	case runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT:
		return !known
	case runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT:
		if instance != nil {
			return instance.State == plan.Created
		}
		return sandbox == nil || !sandbox.Ready
	case runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT:
		if instance != nil {
			return instance.State != plan.Exited
		}
		return sandbox == nil || sandbox.Ready
	default:
		return known
	}
}

func (w *Worker) launching() bool {
	for key := range w.tasks {
		if key.Kind == plan.RunSandbox || key.Kind == plan.CreateContainer || key.Kind == plan.StartContainer {
			return true
		}
	}
	return false
}

// Reread has the worker read all of its pod again, at once.
func (w *Worker) Reread() {
	w.mailbox.Send(func() { w.reader.stale.All, w.reader.retryAt = true, time.Time{} })
}

// read begins a read if one is due. It returns when to try again after a failure.
func (w *Worker) read(now time.Time) time.Time {
	r := &w.reader
	if r.busy || !r.stale.Any() {
		return time.Time{}
	}
	if now.Before(r.retryAt) {
		return r.retryAt
	}
	pod, known, first, stale, waiting := w.pod, w.seen.Runtime, !w.seen.RuntimeKnown, r.stale, r.waiting
	*r = reader{busy: true}
	w.env.Scheduler.Go(func() {
		var runtime plan.Runtime
		var logged map[string]int32
		err := sched.Isolate(w.log, func() (err error) {
			if runtime, err = w.podReader(pod).Read(w.env.Context, known, stale); err != nil {
				return err
			}
			w.trackLogs(pod, known, runtime)
			if first {
				logged = w.env.Logs.Attempts(pod)
			}
			return nil
		})
		w.mailbox.Send(func() {
			r.busy = false
			if err != nil {
				w.seen.RuntimeError = cri.Describe(err)
				r.stale.All, r.waiting = true, append(waiting, r.waiting...)
				r.retryAt = w.env.Scheduler.Now().Add(w.jitter(2 * time.Second))
				return
			}
			if !first {
				w.tellExits(runtime)
			}
			w.seen.Runtime, w.seen.RuntimeKnown, w.seen.RuntimeError = runtime, true, ""
			if first {
				w.seen.Logged, w.seen.Found = logged, runtime.Found()
			}
			for _, apply := range waiting {
				apply()
			}
			w.forgetGone()
		})
	})
	return time.Time{}
}

func (w *Worker) podReader(pod *v1.Pod) cri.Reader {
	containers := len(pod.Spec.InitContainers) + len(pod.Spec.Containers) + len(pod.Spec.EphemeralContainers)
	limit := min(messageLimit, podMessagesLimit/max(containers, 1))
	return cri.Reader{Client: w.env.Runtime, UID: pod.UID, Message: func(status *runtimeapi.ContainerStatus) string {
		return w.env.Logs.TerminationMessage(status, limit)
	}}
}

// trackLogs follows instances from their start to their end, even if both happened between two reads.
func (w *Worker) trackLogs(pod *v1.Pod, before, now plan.Runtime) {
	for i := range now.Instances {
		instance, was := &now.Instances[i], before.Instance(now.Instances[i].ID)
		if instance.State != plan.Created && (was == nil || was.State == plan.Created) {
			w.env.Logs.Track(pod, instance)
		}
		if instance.State == plan.Exited && (was == nil || was.State != plan.Exited) {
			w.env.Logs.Untrack(instance.ID)
		}
	}
	for _, was := range before.Instances {
		if was.Live() && now.Instance(was.ID) == nil {
			w.env.Logs.Untrack(was.ID)
		}
	}
}

// forgetGone drops the progress of steps on instances and sandboxes that no longer exist.
func (w *Worker) forgetGone() {
	for key, progress := range w.seen.Steps {
		gone := key.ID != "" && w.seen.Runtime.Instance(key.ID) == nil && w.seen.Runtime.Sandbox(key.ID) == nil
		if gone && progress.Running == nil {
			delete(w.seen.Steps, key)
		}
	}
}
