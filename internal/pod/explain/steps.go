package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

// overdue is how long after its deadline a container that still runs counts as stuck.
const overdue = 10 * time.Second

// stepVerbs says what each kind of step does. A phrase has %s where the container or the volume goes.
var stepVerbs = map[plan.Kind]struct{ do, doing string }{
	plan.Store:           {"write its record to disk", "writing its record to disk"},
	plan.AssignHardware:  {"get its devices, claims or CPUs", "getting its devices, claims or CPUs"},
	plan.AcquireVolumes:  {"get volume %s", "getting volume %s"},
	plan.SetCgroup:       {"set up its cgroup", "setting up its cgroup"},
	plan.MountVolumes:    {"mount volume %s", "mounting volume %s"},
	plan.RunSandbox:      {"create its sandbox", "creating its sandbox and network"},
	plan.PullImage:       {"get the image of container %s", "pulling the image of container %s"},
	plan.PullAhead:       {"get the image of container %s ahead of its turn", "pulling the image of container %s ahead of its turn"},
	plan.FindImage:       {"look for the image of container %s on the node", "looking for the image of container %s on the node"},
	plan.ReuseImage:      {"find the image that container %s ran last", "looking for the image that container %s ran last"},
	plan.CreateContainer: {"create container %s", "creating container %s"},
	plan.StartContainer:  {"start container %s", "starting container %s"},
	plan.PostStart:       {"run the postStart hook of container %s", "running the postStart hook of container %s"},
	plan.ProbeStartup:    {"run the startup probe of container %s", "running the startup probe of container %s"},
	plan.ProbeReadiness:  {"run the readiness probe of container %s", "running the readiness probe of container %s"},
	plan.ProbeLiveness:   {"run the liveness probe of container %s", "running the liveness probe of container %s"},
	plan.ResizeContainer: {"resize container %s", "resizing container %s"},
	plan.SetCPUs:         {"set the CPUs of container %s", "setting the CPUs of container %s"},
	plan.PreStop:         {"run the preStop hook of container %s", "running the preStop hook of container %s"},
	plan.StopContainer:   {"stop container %s", "stopping container %s"},
	plan.StopSandbox:     {"stop its sandbox", "stopping its sandbox and network"},
	plan.ReleaseHardware: {"release its devices or claims", "releasing its devices or claims"},
	plan.ListVolumes:     {"list its volumes", "listing its volumes"},
	plan.UnmountVolumes:  {"unmount volume %s", "unmounting volume %s"},
	plan.RemoveCgroup:    {"remove its cgroup", "removing its cgroup"},
	plan.RemoveContainer: {"remove an old instance of container %s", "removing an old instance of container %s"},
	plan.RemoveSandbox:   {"remove an old sandbox", "removing an old sandbox"},
	plan.RemoveFiles:     {"remove its files", "removing its files"},
}

func stepPhrase(template string, key plan.Key) string {
	return cmp.Or(strings.Replace(template, "%s", cmp.Or(key.Volume, key.Container), 1), string(key.Kind))
}

// keyOf leaves out the instance, since an explanation is about containers.
func keyOf(entry podview.Entry) plan.Key {
	return plan.Key{Kind: entry.Kind, Container: entry.Container, Volume: entry.Volume}
}

func retriedBy(wait plan.Wait) plan.Key {
	return plan.Key{Kind: wait.Step, Container: wait.Container, Volume: wait.Volume}
}

func (s *subject) aboutFailure(wait plan.Wait) Finding {
	finding := Finding{
		rank: rankBlocked, Summary: "cleat cannot " + stepPhrase(stepVerbs[wait.Step].do, retriedBy(wait)),
		Cause: s.quote(wait.Problem.Complaint()), Next: "cleat tries again",
	}
	if entry := latest(s.History, retriedBy(wait)); entry != nil && entry.Repeats > 0 {
		finding.Next = fmt.Sprintf("after %d failures, cleat tries again", entry.Repeats+1)
	}
	return finding.diagnosed(wait.Problem.Cause)
}

func (s *subject) aboutSteps() (found []Finding) {
	for _, step := range s.Doing {
		retried := slices.ContainsFunc(s.Waits, func(wait plan.Wait) bool { return retriedBy(wait) == keyOf(step) })
		if !step.Kind.IsProbe() && !retried {
			found = append(found, s.aboutStep(step))
		}
	}
	return found
}

func (s *subject) aboutStep(step podview.Entry) Finding {
	took := age(s.Now.Sub(step.Began))
	finding := Finding{rank: rankBusy, Cause: step.Why.String(), Since: step.Began, NextAt: step.KillAt}
	if failure := s.failureBehind(step); failure != "" {
		finding.Cause += ". It said: " + failure
	}
	switch step.Kind {
	case plan.PostStart:
		finding.rank, finding.Summary = rankHook, fmt.Sprintf("the postStart hook of container %s has been running for %s", step.Container, took)
		finding.Cause = "Until the hook returns, the container does not count as started and those after it wait."
		finding.Next, finding.Advice = "cleat waits for the hook", "Make the hook return. Deleting the pod interrupts it."
	case plan.PreStop:
		finding.rank, finding.Summary = rankStopping, fmt.Sprintf("the preStop hook of container %s has been running for %s", step.Container, took)
		finding.Next, finding.Advice = "if the hook has not returned, cleat stops the container", s.hasten()
	case plan.StopContainer:
		finding.rank, finding.Summary = rankStopping, fmt.Sprintf("container %s was told to stop %s ago, and has not exited", step.Container, took)
		finding.Next, finding.Advice = "cleat kills it", s.hasten()
		if !step.KillAt.IsZero() && s.Now.Sub(step.KillAt) > overdue {
			finding.Next, finding.NextAt = "cleat waits for the runtime, which should have killed it by now", time.Time{}
			finding.Advice = "Look for a process that the kernel holds (state D in ps), often on a dead network mount."
		}
	default:
		finding.Summary = "cleat is " + stepPhrase(stepVerbs[step.Kind].doing, keyOf(step))
	}
	return finding
}

func (s *subject) hasten() string {
	if s.pod().DeletionTimestamp == nil {
		return ""
	}
	return fmt.Sprintf("To cut the grace period short: kubectl delete pod -n %s %s --grace-period=1", s.pod().Namespace, s.pod().Name)
}

// latest finds the newest entry with that key, or returns nil.
func latest(entries []podview.Entry, key plan.Key) *podview.Entry {
	for i, entry := range slices.Backward(entries) {
		if keyOf(entry) == key {
			return &entries[i]
		}
	}
	return nil
}

// latestFailure is what a probe or a hook last had to complain of, unless it has succeeded since.
func (s *subject) latestFailure(kind plan.Kind, container string) string {
	for _, entries := range [][]podview.Entry{s.Doing, s.History} {
		if entry := latest(entries, plan.Key{Kind: kind, Container: container}); entry != nil && !entry.Failure.IsZero() {
			return s.quote(entry.Failure)
		}
	}
	return ""
}
