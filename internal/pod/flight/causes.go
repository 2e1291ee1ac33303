package flight

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

func (m *Moment) sketch() string {
	var containers []string
	for c := range podspec.Containers(m.Pod) {
		containers = append(containers, c.Name+" "+c.Image)
	}
	return fmt.Sprintf("pod {%s} %s", strings.Join(containers, ", "), m.Pod.Spec.RestartPolicy)
}

// causes lists what has happened to a pod, as a transcript has it. The success of an ordinary step goes without saying.
type causes []string

func (c *causes) add(happened bool, words ...any) { // any: they are printed
	if happened {
		*c = append(*c, strings.TrimSpace(fmt.Sprintln(words...)))
	}
}

func (m *Moment) causesSince(before *Moment) []string {
	var c causes
	was, is := &before.Seen, &m.Seen
	c.add(m.Pod.DeletionTimestamp == nil && m.Pod.Generation != before.Pod.Generation, "edit")
	grace := ptr.Deref(m.Pod.DeletionGracePeriodSeconds, 0)
	c.add(m.Pod.DeletionTimestamp != nil && (before.Pod.DeletionTimestamp == nil || before.At.IsZero()), "delete", grace)
	c.add(is.Withdrawn && !was.Withdrawn, "withdraw")
	c.add(is.Grant.Allocation != nil && was.Grant.Allocation == nil, "admit")
	c.add(is.Grant.Holdup != was.Grant.Holdup && is.Grant.Holdup != plan.Holdup{}, "defer", is.Grant.Holdup)
	if verdict := is.Grant.Verdict; verdict != nil {
		c.add(was.Grant.Verdict == nil, "verdict", verdict.Reason+":", verdict.Message)
	}
	c.add(is.RuntimeError != was.RuntimeError, "runtime", is.RuntimeError)
	c.add(is.Node.NetworkError != was.Node.NetworkError, "network", is.Node.NetworkError)
	c.add(is.Contact != was.Contact && is.Contact == plan.ServerAway, "server away")
	c.add(is.Contact != was.Contact && was.Contact == plan.ServerAway, "server answers")
	c = slices.Concat(c, m.runtimeSince(before), m.outcomesSince(before), m.changesSince(before))
	due := !before.Plan.WakeAt.IsZero() && !m.At.Before(before.Plan.WakeAt)
	c.add(len(c) == 0 && due, "wait", fmt.Sprintf("%.3g", m.At.Sub(before.At).Seconds()))
	return c
}

func (m *Moment) runtimeSince(before *Moment) (c causes) {
	was, is := before.Seen.Runtime, m.Seen.Runtime
	ours := func(kind plan.Kind, id string) bool {
		return slices.ContainsFunc(before.Plan.Steps, func(step plan.Step) bool { return step.Kind == kind && step.ID == id })
	}
	for _, instance := range is.Instances {
		old := cmp.Or(was.Instance(instance.ID), &plan.Instance{})
		c.add(instance.State == plan.Exited && old.State != plan.Exited, "exit", instance.Name, instance.ExitCode, instance.Reason)
		c.add(instance.State == plan.Unknown && old.State != plan.Unknown, "unknown", instance.Name)
	}
	for _, old := range was.Instances {
		c.add(is.Instance(old.ID) == nil && !ours(plan.RemoveContainer, old.ID) && !ours(plan.RemoveSandbox, old.SandboxID), "remove", old.Name)
	}
	for _, old := range was.Sandboxes {
		c.add(old.Ready && !cmp.Or(is.Sandbox(old.ID), &plan.Sandbox{}).Ready && !ours(plan.StopSandbox, old.ID), "lose-sandbox")
	}
	return c
}

func (m *Moment) outcomesSince(before *Moment) (c causes) {
	for key, is := range m.Seen.Steps {
		was, about := cmp.Or(before.Seen.Steps[key], &plan.Progress{}), cmp.Or(key.Container, key.Volume, "-")
		if failed := is.Failed; failed != nil {
			c.add(was.Failed == nil || !was.Failed.At.Equal(failed.At), "fail", key.Kind, about, failed.Reason+":", failed.Message)
		}
		if done := is.Done; done != nil && (was.Done == nil || !was.Done.At.Equal(done.At)) {
			c.add(key.Kind.IsProbe() && !done.Yes(), "answer-no", key.Kind, about)
			c.add(key.Kind.IsProbe() && done.Yes() || key.Kind == plan.PostStart || key.Kind == plan.PreStop, "finish", key.Kind, about)
		}
	}
	slices.Sort(c)
	return c
}

func (m *Moment) changesSince(before *Moment) (c causes) {
	for on, tick := range m.Seen.Changes.Latest {
		followsStep := on.Kind == podspec.OnVolume || on.Kind == podspec.OnContainer
		c.add(tick != before.Seen.Changes.Latest[on] && !followsStep, "change", on.Kind, on.Name)
	}
	for name, state := range m.Seen.Staging {
		phase := map[plan.VolumePhase]string{plan.VolumeReady: "ready", plan.VolumeWaiting: "waiting", plan.VolumeFailed: "failed"}[state.Phase]
		c.add(state.Phase != before.Seen.Staging[name].Phase, "staging", name, phase, state.Problem.Message)
	}
	for name, mark := range m.Seen.Restarts {
		c.add(mark != before.Seen.Restarts[name], "restart", name)
	}
	slices.Sort(c)
	return c
}
