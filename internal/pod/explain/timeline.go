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
	// Kind is a kind of the planner's steps, or Run for the time that a container ran.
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

const kindRun plan.Kind = "Run"

func (s *subject) timeline() []Step {
	var steps []Step
	for _, entry := range slices.Concat(s.History, s.Doing) {
		if watching := entry.Kind.IsProbe() && entry.Ended.IsZero(); watching && !s.awaits(entry.Kind, entry.Container) {
			continue
		}
		steps = append(steps, Step{
			Kind: entry.Kind, Container: entry.Container, Volume: entry.Volume, Began: entry.Began, Ended: entry.Ended,
			Why: entry.Why.String(), Failure: s.quote(entry.Failure), Repeats: entry.Repeats,
		})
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

// slowestStep names what took longest on the way to Ready.
func (s *subject) slowestStep() string {
	steps := slices.DeleteFunc(s.timeline(), func(step Step) bool {
		_, role := podspec.Container(s.pod(), step.Container)
		return step.Ended.IsZero() || step.Kind == kindRun && role != podspec.Init || step.Kind.IsProbe() && step.Failure != ""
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
	preferred, _ := podspec.Container(s.pod(), s.pod().Annotations["kubectl.kubernetes.io/default-container"])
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
