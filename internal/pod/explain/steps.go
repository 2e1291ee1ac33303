package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

// overdue is how long after its deadline a container that still runs counts as stuck.
const overdue = 10 * time.Second

// stepVerbs says what each kind of step does. A phrase that ends in a space goes on with the container's name.
var stepVerbs = map[plan.Kind]struct{ do, doing string }{
	plan.Store:           {"write its record to disk", "writing its record to disk"},
	plan.AssignHardware:  {"get its devices, claims or CPUs", "getting its devices, claims or CPUs"},
	plan.AcquireVolumes:  {"get its volumes", "getting its volumes"},
	plan.SetCgroup:       {"set up its cgroup", "setting up its cgroup"},
	plan.MountVolumes:    {"mount its volumes", "mounting its volumes"},
	plan.RunSandbox:      {"create its sandbox", "creating its sandbox and network"},
	plan.PullImage:       {"get the image of container ", "pulling the image of container "},
	plan.CreateContainer: {"create container ", "creating container "},
	plan.StartContainer:  {"start container ", "starting container "},
	plan.PostStart:       {"run the postStart hook of container ", "running the postStart hook of container "},
	plan.ResizeContainer: {"resize container ", "resizing container "},
	plan.PreStop:         {"run the preStop hook of container ", "running the preStop hook of container "},
	plan.StopContainer:   {"stop container ", "stopping container "},
	plan.StopSandbox:     {"stop its sandbox", "stopping its sandbox and network"},
	plan.ReleaseHardware: {"release its devices or claims", "releasing its devices or claims"},
	plan.UnmountVolumes:  {"unmount its volumes", "unmounting its volumes"},
	plan.RemoveCgroup:    {"remove its cgroup", "removing its cgroup"},
	plan.RemoveContainer: {"remove an old instance of container ", "removing an old instance of container "},
	plan.RemoveSandbox:   {"remove an old sandbox", "removing an old sandbox"},
	plan.RemoveFiles:     {"remove its files", "removing its files"},
}

func stepPhrase(words string, kind plan.Kind, container string) string {
	if strings.HasSuffix(words, " ") {
		return words + container
	}
	return cmp.Or(words, string(kind))
}

// symptoms turns the words of registries, plugins and the kernel into a diagnosis. The first match counts.
// A phrase has a space in it, so that no name in the message can match.
var symptoms = []struct {
	kinds             []plan.Kind // none: any
	phrases           []string
	diagnosis, advice string
}{
	{nil, []string{"no space left"}, "the disk is full", "Free space on the node; cleat explain --node shows how much is left."},
	{
		pulling, []string{"401 unauthorized", "403 forbidden", "access denied", "authorization failed", "failed to authorize", "basic auth credentials", "denied: "},
		"the registry denies access", "Check the pod's imagePullSecrets. Some registries also answer so for a name that does not exist.",
	},
	{pulling, []string{"pull policy of never"}, "it is not on the node", "Load the image onto the node, or change imagePullPolicy."},
	{pulling, []string{"too many requests"}, "the registry limits its rate", "Pull with credentials, or through a mirror."},
	{pulling, []string{"no match for platform"}, "it is not built for this node's architecture", "Use an image for this architecture."},
	{pulling, []string{"not found", "manifest unknown"}, "the registry has no such image or tag", "Correct the image's name or tag, or push it."},
	{pulling, []string{"default image tag"}, "its name is not valid", "Correct the image's name."},
	{
		pulling, []string{"no such host", "connection refused", "i/o timeout", "x509: ", "tls: ", "network is unreachable", "dial tcp"},
		"the registry cannot be reached", "Check the registry's address, and the node's DNS, proxy and trusted certificates.",
	},
	{sandboxing, []string{"setup network", "destroy network", "cni plugin", "plugin type="}, "the network plugin (CNI) fails", cniAdvice},
	{
		mounting, []string{"registered csi drivers"}, "a CSI driver is not registered on this node",
		"Check that the driver's node plugin runs here, and that its name is spelt right.",
	},
	{
		slices.Concat(mounting, creating), []string{"find key ", "non-existent ", "has no key"}, "a key is missing from a ConfigMap or Secret",
		"Add the key, correct the reference, or mark it optional. cleat notices at once.",
	},
	{
		slices.Concat(mounting, creating), []string{`configmap "`, `secret "`, `configmaps "`, `secrets "`}, "a ConfigMap or Secret is not available",
		"Create it in the pod's namespace, correct the reference, or mark it optional. cleat notices at once.",
	},
	{[]plan.Kind{plan.UnmountVolumes, plan.RemoveFiles}, []string{"resource busy"}, "something still uses them", "Find the process with fuser -vm PATH."},
}

var (
	pulling    = []plan.Kind{plan.PullImage}
	sandboxing = []plan.Kind{plan.RunSandbox, plan.StopSandbox}
	mounting   = []plan.Kind{plan.AcquireVolumes, plan.MountVolumes, plan.UnmountVolumes}
	creating   = []plan.Kind{plan.CreateContainer}
)

func (s *subject) aboutFailure(wait plan.Wait, c *v1.Container) Finding {
	finding := Finding{
		rank: rankBlocked, Summary: "cleat cannot " + stepPhrase(stepVerbs[wait.Step].do, wait.Step, c.Name),
		Cause: s.output(wait.Step, c.Name, wait.Message()), Next: "cleat tries again",
	}
	if entry := latest(s.History, wait.Step, c.Name); entry != nil && entry.Repeats > 0 {
		finding.Next = fmt.Sprintf("after %d failures, cleat tries again", entry.Repeats+1)
	}
	message := strings.ToLower(wait.Message())
	for _, symptom := range symptoms {
		if (symptom.kinds == nil || slices.Contains(symptom.kinds, wait.Step)) &&
			slices.ContainsFunc(symptom.phrases, func(phrase string) bool { return strings.Contains(message, phrase) }) {
			finding.Summary, finding.Advice = finding.Summary+": "+symptom.diagnosis, symptom.advice
			break
		}
	}
	return finding
}

func (s *subject) aboutSteps() (found []Finding) {
	for _, step := range s.Doing {
		retried := slices.ContainsFunc(s.Waits, func(wait plan.Wait) bool { return wait.Step == step.Kind && wait.Container == step.Container })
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
		finding.Summary = "cleat is " + stepPhrase(stepVerbs[step.Kind].doing, step.Kind, step.Container)
	}
	return finding
}

func (s *subject) hasten() string {
	if s.pod().DeletionTimestamp == nil {
		return ""
	}
	return fmt.Sprintf("To cut the grace period short: kubectl delete pod -n %s %s --grace-period=1", s.pod().Namespace, s.pod().Name)
}

// latest finds the newest entry of a kind for a container, or returns nil.
func latest(entries []podview.Entry, kind plan.Kind, container string) *podview.Entry {
	for i, entry := range slices.Backward(entries) {
		if entry.Kind == kind && entry.Container == container {
			return &entries[i]
		}
	}
	return nil
}

// latestFailure is what a probe or a hook last had to complain of, unless it has succeeded since.
func (s *subject) latestFailure(kind plan.Kind, container string) string {
	for _, entries := range [][]podview.Entry{s.Doing, s.History} {
		if entry := latest(entries, kind, container); entry != nil && entry.Failure != "" {
			return s.output(kind, container, entry.Failure)
		}
	}
	return ""
}
