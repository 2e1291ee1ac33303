package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Step is one line of a timeline.
type Step struct {
	// Kind is a kind of the planner's steps, Run for the time that a container ran, or NotReady for an outage.
	Kind      plan.Kind `json:"kind"`
	Container string    `json:"container,omitempty"`
	Volume    string    `json:"volume,omitempty"`
	Began     time.Time `json:"began"`
	Ended     time.Time `json:"ended,omitzero"`
	Why       string    `json:"why,omitempty"`
	Failure   string    `json:"failure,omitempty"`
	// Repeats counts the like steps just before this one, which it stands for.
	Repeats int `json:"repeats,omitempty"`
}

const (
	kindRun    plan.Kind = "Run"
	kindOutage plan.Kind = "NotReady"
)

func (s *subject) timeline() []Step {
	var steps []Step
	lapsed := map[string]podspec.Complaint{} // by container, from when it stops being ready until it is again or stops
	for _, entry := range slices.Concat(s.History, s.Doing) {
		if watching := entry.Kind.IsProbe() && entry.Ended.IsZero(); watching && !s.awaits(entry.Kind, entry.Container) {
			continue
		}
		step := Step{
			Kind: entry.Kind, Container: entry.Container, Volume: entry.Volume, Began: entry.Began, Ended: entry.Ended,
			Why: entry.Why.String(), Failure: s.quote(entry.Failure), Repeats: entry.Repeats,
		}
		lapse, inOutage := lapsed[entry.Container]
		switch failed := !entry.Ended.IsZero() && !entry.Failure.IsZero(); {
		case entry.Kind.IsProbe() && failed:
			step.Began = cmp.Or(entry.FailingSince, entry.Began) // until then it passed
			if entry.Kind == plan.ProbeReadiness {
				lapsed[entry.Container] = entry.Failure
			}
		case entry.Kind == plan.ProbeReadiness && inOutage:
			step.Kind, step.Why, step.Failure = kindOutage, "its readiness probe failed: "+s.quote(cmp.Or(entry.Failure, lapse)), ""
			delete(lapsed, entry.Container)
		case entry.Kind == plan.StartContainer:
			delete(lapsed, entry.Container)
		}
		steps = append(steps, step)
	}
	// Waiting for an init container is no step of cleat's, but is often why a start is slow.
	for _, instance := range s.Runtime.Instances {
		if instance.StartedAt.Unix() <= 0 {
			continue
		}
		run := Step{Kind: kindRun, Container: instance.Name, Began: instance.StartedAt}
		if instance.State == plan.Exited {
			run.Ended, run.Why = instance.FinishedAt, fmt.Sprintf("exit code %d (%s)", instance.ExitCode, instance.Reason)
		}
		steps = append(steps, run)
	}
	slices.SortStableFunc(steps, func(a, b Step) int { return a.Began.Compare(b.Began) })
	return steps
}

// awaits reports whether the pod waits for a probe to pass.
func (s *subject) awaits(kind plan.Kind, container string) bool {
	return slices.ContainsFunc(s.Waits, func(wait plan.Wait) bool {
		return wait.Container == container &&
			(wait.Cause == plan.WaitStartup && kind == plan.ProbeStartup || wait.Cause == plan.WaitReadiness && kind == plan.ProbeReadiness)
	})
}

// wayToReady names the latest outage or, without one, what took longest in the start.
func (s *subject) wayToReady() string {
	steps := s.timeline()
	for _, step := range slices.Backward(steps) {
		if step.Kind == kindOutage && !step.Ended.IsZero() {
			return fmt.Sprintf("Until %s ago, container %s was not ready for %s.", age(s.Now.Sub(step.Ended)), step.Container, took(step.Ended.Sub(step.Began)))
		}
	}
	steps = slices.DeleteFunc(steps, func(step Step) bool {
		_, role := podspec.Container(s.pod(), step.Container)
		return step.Ended.IsZero() || step.Kind == plan.PullAhead || step.Kind == kindRun && role != podspec.Init || step.Kind.IsProbe() && step.Failure != ""
	})
	// After a restart of the agent, the history is only that of taking the pod over.
	if !slices.ContainsFunc(steps, func(step Step) bool { return step.Kind == plan.StartContainer }) {
		return "It waits for nothing."
	}
	slowest := slices.MaxFunc(steps, func(a, b Step) int { return cmp.Compare(a.Ended.Sub(a.Began), b.Ended.Sub(b.Began)) })
	return fmt.Sprintf("The slowest step of its start was %s, at %s.", slowest.name(), took(slowest.Ended.Sub(slowest.Began)))
}

func (s Step) name() string {
	if about := cmp.Or(s.Volume, s.Container); about != "" {
		return string(s.Kind) + " " + about
	}
	return string(s.Kind)
}

// Container is where one of the pod's containers stands.
type Container struct {
	Name     string `json:"name"`
	Role     string `json:"role"`
	State    string `json:"state"`
	Restarts int32  `json:"restarts"`
	// Default marks the container that is meant when none is named.
	Default bool `json:"default,omitempty"`
}

var roles = [...]string{podspec.Main: "main", podspec.Init: "init", podspec.Sidecar: "sidecar", podspec.Ephemeral: "ephemeral"}

func (s *subject) containers() (containers []Container) {
	preferred, _ := podspec.Container(s.pod(), s.pod().Annotations[podspec.DefaultContainerAnnotation])
	for c, role := range podspec.Containers(s.pod()) {
		if preferred == nil && role == podspec.Main {
			preferred = c
		}
		status := statusOf(s.pod(), c.Name)
		containers = append(containers, Container{c.Name, roles[role], s.stateOf(status, role), status.RestartCount, c == preferred})
	}
	return containers
}

func (s *subject) stateOf(status v1.ContainerStatus, role podspec.Role) string {
	switch state := status.State; {
	case state.Running != nil:
		running := "running for " + age(s.Now.Sub(state.Running.StartedAt.Time))
		if !status.Ready && (role == podspec.Main || role == podspec.Sidecar) {
			return running + ", not ready"
		}
		return running
	case state.Terminated != nil:
		return fmt.Sprintf("exited with code %d (%s)", state.Terminated.ExitCode, state.Terminated.Reason)
	case state.Waiting != nil:
		return "waiting (" + state.Waiting.Reason + ")"
	}
	return "never started"
}
