package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/cri/termination"
)

// recently is how long a restart stays worth mentioning. Back-off starts afresh after the same time.
const recently = 10 * time.Minute

// onProbation is how long a container that kept exiting has to run before its pod counts as settled.
const onProbation = time.Minute

// exitCodes holds the codes that shells and the kernel give a meaning.
var exitCodes = map[int32]string{
	126: "the command cannot be executed", 127: "the command was not found",
	130: "SIGINT", 132: "SIGILL", 134: "SIGABRT", 135: "SIGBUS", 137: "SIGKILL", 139: "SIGSEGV", 141: "SIGPIPE", 143: "SIGTERM",
}

// aboutExits covers the containers that have failed and are not backing off.
func (s *subject) aboutExits() (found []Finding) {
	if s.Verdict != nil {
		return nil // Their exits follow from that.
	}
	for c, role := range podspec.Containers(s.pod()) {
		backingOff := slices.ContainsFunc(s.Waits, func(wait plan.Wait) bool { return wait.Cause == plan.WaitBackOff && wait.Container == c.Name })
		if backingOff || role == podspec.Ephemeral || s.Ending && role == podspec.Sidecar {
			continue
		}
		status := statusOf(s.pod(), c.Name)
		now, before := status.State.Terminated, status.LastTerminationState.Terminated
		switch {
		case now != nil && now.ExitCode != 0 && !s.endedWithPod(c.Name, now):
			cause, advice := s.exitOf(c, now)
			finding := Finding{rank: rankCrashing, Summary: "container " + c.Name + " failed", Cause: cause, Since: now.FinishedAt.Time, Advice: advice}
			finding.Figures = s.figuresOfExit(now)
			if s.pod().DeletionTimestamp != nil {
				finding.rank = rankRestarted // What holds up the deletion matters more.
			}
			if s.GoneAt.IsZero() {
				finding.Advice = cmp.Or(advice, "Read its last words: "+s.logsCommand(c.Name))
			}
			if s.pod().Status.Phase == v1.PodFailed {
				finding.Next = "cleat does not run the pod again"
			}
			found = append(found, finding)
		case now == nil && before != nil && !s.Ending && s.Now.Sub(before.FinishedAt.Time) < recently:
			cause, advice := s.exitOf(c, before)
			finding := Finding{
				rank: rankRestarted, Summary: fmt.Sprintf("container %s ended %s ago, and is run again", c.Name, age(s.Now.Sub(before.FinishedAt.Time))),
				Cause: cause, Since: before.FinishedAt.Time, Advice: cmp.Or(advice, "Read its last words: "+s.logsCommand(c.Name)+" --previous"),
			}
			finding.Figures = s.figuresOfExit(before)
			// Between two crashes a container may be Ready for a moment.
			if newest := s.Runtime.Newest(c.Name); newest != nil && newest.Streak > 1 && s.Now.Sub(cmp.Or(newest.StartedAt, s.Now)) < onProbation {
				finding.rank, finding.Summary = rankCrashing, s.crashLoop(status, before)
				finding.Next = "cleat is running it again"
			}
			found = append(found, finding)
		}
	}
	return found
}

func (s *subject) crashLoop(status v1.ContainerStatus, ended *v1.ContainerStateTerminated) string {
	habit := "exiting"
	if ended != nil {
		if check, failed := checks[s.stopOf(status.Name, ended).Why.Motive]; failed {
			habit = "failing its " + check.name
		} else if termination.KindOf(ended.Reason, ended.ExitCode) == termination.OutOfMemory {
			habit = "running out of memory"
		}
	}
	return fmt.Sprintf("container %s keeps %s (restarts: %d)", status.Name, habit, status.RestartCount)
}

// endedWithPod reports whether a container ended, or never ran, merely because its pod was told to go.
func (s *subject) endedWithPod(container string, ended *v1.ContainerStateTerminated) bool {
	why := s.stopOf(container, ended).Why
	told := s.pod().DeletionTimestamp != nil || !s.GoneAt.IsZero()
	stoppedWithPod := !why.IsZero() && !why.Motive.LiesInContainer()
	neverRan := told && ended.ContainerID == ""
	return stoppedWithPod || neverRan
}

// exitOf says why an instance ended. It gives advice only where there is better than to read the log.
func (s *subject) exitOf(c *v1.Container, ended *v1.ContainerStateTerminated) (cause, advice string) {
	if ended == nil {
		return "", ""
	}
	after := ""
	_, id, _ := strings.Cut(ended.ContainerID, "://")
	if instance := s.Runtime.Instance(id); instance != nil && instance.StartedAt.Unix() > 0 {
		after = " after " + took(instance.FinishedAt.Sub(instance.StartedAt))
	}
	if stop := s.stopOf(c.Name, ended); !stop.Why.IsZero() {
		stop.Why.Again = false // The summary says what came next.
		cause = fmt.Sprintf("cleat stopped it%s. %s", after, stop.Why)
		if failure := s.failureBehind(stop); failure != "" {
			cause += ": " + failure
		}
		return cause, ""
	}
	switch termination.KindOf(ended.Reason, ended.ExitCode) {
	case termination.OutOfMemory:
		bound, advice := s.memoryBound(c)
		return "The kernel killed it" + after + " because it ran out of memory (OOMKilled); " + bound, advice
	case termination.NeverStarted:
		return "The runtime could not start it: " + s.startError(c, ended), "Check the container's command, user and mounts against its image."
	case termination.Lost:
		return "Its outcome is not known: " + ended.Message, ""
	case termination.Interrupted:
		return fmt.Sprintf("The runtime found it gone, as after a reboot, so its exit code of %d is not its own", ended.ExitCode), ""
	case termination.Exited:
	}
	cause = fmt.Sprintf("It exited with code %d", ended.ExitCode)
	if meaning := exitCodes[ended.ExitCode]; meaning != "" {
		cause += " (" + meaning + ")"
	}
	cause += after
	switch {
	case ended.FinishedAt.Add(time.Second).Before(s.SeenAt) && (c.LivenessProbe != nil || c.StartupProbe != nil):
		return cause + ". That was before the agent restarted; a failed probe may have had it stopped", ""
	case ended.ExitCode == 0 && s.pod().Spec.RestartPolicy == v1.RestartPolicyAlways:
		return cause + ", and restartPolicy is Always", "Keep its main process in the foreground, or run it as a Job."
	case ended.Message != "":
		return cause + ", saying: " + s.quote(podspec.Complaint{Output: ended.Message}), ""
	}
	return cause, ""
}

// memoryBound says what a container that ran out of memory ran into.
func (s *subject) memoryBound(c *v1.Container) (bound, advice string) {
	if limit := c.Resources.Limits.Memory(); !limit.IsZero() {
		return "its limit is " + limit.String(), "Raise resources.limits.memory, or have the program use less."
	}
	if shared := s.pod().Spec.Resources; shared != nil && !shared.Limits.Memory().IsZero() {
		return "the pod's limit is " + shared.Limits.Memory().String(), "Raise spec.resources.limits.memory, or have the pod use less."
	}
	return "it has no limit, so the node ran short", "Give it a memory request that covers what it uses."
}

// stopOf returns the step by which cleat stopped an instance, or zero if it did not.
func (s *subject) stopOf(container string, ended *v1.ContainerStateTerminated) podview.Entry {
	from, until := ended.StartedAt.Time, ended.FinishedAt.Add(time.Second) // Status has whole seconds.
	_, id, _ := strings.Cut(ended.ContainerID, "://")
	for _, entries := range [][]podview.Entry{s.Doing, s.History} {
		for _, stop := range slices.Backward(entries) {
			if stop.Kind != plan.StopContainer && stop.Kind != plan.PreStop || stop.Container != container {
				continue
			}
			if stop.ID == id && !stop.Began.Before(from) && !stop.Began.After(until) {
				return stop
			}
		}
	}
	return podview.Entry{}
}

// checks has the probes and hooks whose failure is a motive for a stop.
var checks = map[plan.Motive]struct {
	name string
	step plan.Kind
}{
	plan.LivenessProbeFailed: {"liveness probe", plan.ProbeLiveness},
	plan.StartupProbeFailed:  {"startup probe", plan.ProbeStartup},
	plan.PostStartFailed:     {"postStart hook", plan.PostStart},
}

// failureBehind is the output of the probe or hook for which a container is stopped, if that is why.
func (s *subject) failureBehind(stop podview.Entry) string {
	if check, failed := checks[stop.Why.Motive]; failed {
		if entry := latest(s.History, plan.Key{Kind: check.step, Container: stop.Container}); entry != nil {
			return s.quote(entry.Failure)
		}
	}
	return ""
}
