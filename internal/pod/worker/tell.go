package worker

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
	"cleat/internal/runtime/cri/termination"
	"cleat/internal/runtime/probe"
)

// Events, the log and snapshots are three views of the plan and what became of it.

// hasEvents is false for an orphan, which nobody could look up.
func (w *Worker) hasEvents() bool { return w.pod.Name != "" && !w.origin.Withdrawn }

func (w *Worker) event(container, eventType, reason, message string) {
	if w.hasEvents() {
		w.env.Events.Pod(w.pod, container, eventType, reason, w.conceal(message))
	}
}

// tell reports what is new in the plan.
func (w *Worker) tell(before *plan.Plan) {
	for _, event := range w.plan.Events {
		switch {
		case event.Container != "":
			w.event(event.Container, event.Type, event.Reason, event.Message)
		case w.hasEvents():
			w.env.Events.Annotated(w.pod, event.Annotations, event.Type, event.Reason, w.conceal(event.Message))
		}
	}
	if status := &w.plan.Memory.Status; before.Memory.Status.Phase != status.Phase {
		w.log.Info("Pod is "+string(status.Phase), "reason", status.Reason, "message", w.conceal(status.Message))
	}
	if verdict := w.plan.Memory.Record.Verdict; before.Stage == plan.Alive && verdict != nil && slices.ContainsFunc(w.seen.Runtime.Instances, isLive) {
		w.takeFigures(vitals.Verdict, nil)
	}
	for _, wait := range w.plan.Waits {
		if !slices.ContainsFunc(before.Waits, func(old plan.Wait) bool { return alreadyTold(old, wait) }) {
			w.tellWait(wait)
		}
	}
}

func isLive(instance plan.Instance) bool { return instance.Live() }

// alreadyTold is false for each new round of a pull's back-off, or of a failure to stage: those have an event each time.
func alreadyTold(old, wait plan.Wait) bool {
	if wait.Step != plan.PullImage && wait.Cause != plan.WaitVolume || wait.Until.IsZero() {
		old.Until = wait.Until
	}
	old.Since = wait.Since
	return old == wait
}

func (w *Worker) tellWait(wait plan.Wait) {
	w.log.Debug("Waiting", "cause", wait.Cause, "container", wait.Container, "why", w.conceal(wait.Message()))
	switch {
	case wait.IsRoutine():
	case wait.Cause == plan.WaitBackOff:
		w.event(wait.Container, v1.EventTypeWarning, "BackOff", fmt.Sprintf(
			"Back-off restarting failed container %s in pod %s_%s(%s)", wait.Container, w.pod.Name, w.pod.Namespace, w.pod.UID))
	case wait.Cause == plan.WaitNetwork, wait.Cause == plan.WaitVolume:
		w.event("", v1.EventTypeWarning, wait.Problem.Reason, wait.Message())
	case wait.Cause == plan.WaitAdmission && wait.Message() != "":
		w.event("", v1.EventTypeNormal, "WaitingForAdmission", wait.Message())
	case plan.IsPullFailure(wait.Problem.Reason):
		c, _ := podspec.Container(w.pod, wait.Container)
		w.event(wait.Container, v1.EventTypeNormal, "BackOff", fmt.Sprintf("Back-off pulling image %q", c.Image))
		w.event(wait.Container, v1.EventTypeWarning, "Failed", "Error: "+plan.ReasonPullBackOff)
	}
}

func (w *Worker) tellBegun(step plan.Step) {
	w.countBegun(step)
	w.log.Debug("Step begins", "step", step.Kind, "container", step.Container, "volume", step.Volume, "id", step.ID, "why", step.Why)
	begun := func(kind plan.Kind) bool {
		return w.seen.Steps[plan.Key{Kind: kind, Container: step.Container, ID: step.ID}] != nil
	}
	switch earlier := w.seen.Steps[step.Key]; {
	case step.Kind == plan.PreStop, step.Kind == plan.StopContainer:
		if !begun(plan.PreStop) && !begun(plan.StopContainer) {
			w.log.Info("Stopping a container", "container", step.Container, "why", step.Why)
			w.event(step.Container, v1.EventTypeNormal, "Killing", step.Why.String())
		}
	case step.Why.Motive == plan.NeedsNewSandbox && (earlier == nil || earlier.Failed == nil):
		w.event("", v1.EventTypeNormal, "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.")
	}
}

func (w *Worker) tellFailed(failure *plan.Failure) {
	message := w.vet(failure.Complaint()).String()
	w.log.Warn("Step failed", "step", failure.Kind, "container", failure.Container, "reason", failure.Reason,
		"error", w.conceal(message), "attempts", failure.Count)
	if failure.Cause == podspec.RuntimeUnavailable {
		return // that is the node's news, not the pod's
	}
	reason := cmp.Or(kinds[failure.Kind].event, failure.Reason)
	switch failure.Kind {
	case plan.PullImage:
		return // the pull tells its own story
	case plan.RunSandbox:
		if w.plan.Stage != plan.Alive {
			return // network plugins refuse a pod that has been deleted
		}
		message = "Failed to create pod sandbox: " + message
	case plan.SetCgroup:
		if failure.Why.Motive == plan.PodResized {
			reason = kinds[plan.ResizeContainer].reason
		}
	case plan.CreateContainer, plan.StartContainer:
		message = "Error: " + message
	default:
	}
	w.event(failure.Container, v1.EventTypeWarning, reason, message)
}

// tellExits leaves out the termination message, which is the container's own text.
func (w *Worker) tellExits(read plan.Runtime) {
	for i := range read.Instances {
		instance := &read.Instances[i]
		if was := w.seen.Runtime.Instance(instance.ID); instance.State == plan.Exited && (was == nil || was.State != plan.Exited) {
			w.countExit(instance)
			w.log.Info("Container exited", "container", instance.Name, "exitCode", instance.ExitCode, "reason", instance.Reason, "restarts", instance.Attempt)
			if w.seen.Steps[plan.Key{Kind: plan.StopContainer, Container: instance.Name, ID: instance.ID}] == nil && termination.WasKilled(instance.Reason, instance.ExitCode) {
				w.takeFigures(vitals.Killed, instance)
			}
		}
	}
}

func (w *Worker) tellProbed(t *task, result probe.Result) {
	t.cannotRun = result.Outcome == probe.Impossible
	if failure := result.Failure(); failure.IsZero() {
		t.failingSince = time.Time{}
	} else {
		t.probeFailure, t.failingSince = failure, cmp.Or(t.failingSince, w.env.Scheduler.Now())
	}
	result.Complaint = w.vet(result.Complaint)
	if reason, message := result.Event(t.Kind); reason != "" {
		w.event(t.Container, v1.EventTypeWarning, reason, message)
	}
}

func (w *Worker) publish(now time.Time, gone bool) *podview.Pod {
	if w.origin.Recalled && !w.seen.RuntimeKnown && w.seen.RuntimeError == "" {
		return nil // all that there is to show is a status from before the outage
	}
	pod, record := *w.plan.Pod, &w.plan.Memory.Record
	pod.Status = w.plan.Memory.Status
	view := &podview.Pod{
		Pod: &pod, Runtime: w.seen.Runtime, Verdict: record.Verdict, SeenAt: w.seenAt,
		Active: record.Allocation != nil && w.plan.Stage < plan.Released, Ending: w.plan.Stage >= plan.Ending,
		Waits: w.plan.Waits, History: w.history, Unreported: w.reporter.Trouble(), SawDiskShortage: w.seen.Node.DiskIsShort,
		Mask: w.mask, Withdrawn: w.seen.Withdrawn, Provisional: w.plan.Provisional(), Marks: record.Containers, Figures: w.figures,
	}
	if copied := w.reporter.Copy(); copied != nil {
		view.APIUID, view.ReportedIP = copied.UID, copied.Status.PodIP
		pod.Spec.Priority = cmp.Or(pod.Spec.Priority, copied.Spec.Priority)
	}
	for _, t := range w.tasks {
		entry := entryOf(t)
		if t.Kind == plan.PreStop || t.Kind == plan.StopContainer {
			entry.KillAt = sched.Earliest(w.plan.Memory.EndBy, w.plan.Memory.StopBy[t.ID])
		}
		view.Doing = append(view.Doing, entry)
	}
	slices.SortFunc(view.Doing, func(a, b podview.Entry) int {
		return cmp.Or(a.Began.Compare(b.Began), cmp.Compare(a.Container, b.Container), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Volume, b.Volume))
	})
	if gone {
		view.GoneAt = now
	}
	w.origin.Publish(view)
	return view
}
