// Package explain answers "why is my pod doing that?" in plain sentences. The planner gives a reason for every step
// and every wait; this package picks the one that matters most and says what follows from it. It is pure.
package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
)

// Pod is the explanation of one pod.
type Pod struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid,omitempty"`
	At        time.Time `json:"at"`
	// Status is the column of that name in kubectl get pods.
	Status string `json:"status"`
	// Settled means that the pod is Ready or has succeeded, waits for nothing, and is not sick.
	Settled bool `json:"settled"`
	// Findings is never empty. The first is the answer.
	Findings   []Finding   `json:"findings"`
	Containers []Container `json:"containers,omitempty"`
	Timeline   []Step      `json:"timeline,omitempty"`
	// Incidents is oldest first, and includes those that are over.
	Incidents []Incident `json:"incidents,omitempty"`
	// Secondhand says why the answer is not the node's own, or not of now, if it is not.
	Secondhand string `json:"secondhand,omitempty"`
	// Recorded means that the answer is from the recording alone.
	Recorded bool `json:"recorded,omitempty"`
}

// Finding is one thing that is going on.
type Finding struct {
	Summary string    `json:"summary"`
	Cause   string    `json:"cause,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	// Figures is how the container and the node stood at a kill, an eviction or a failed probe.
	Figures string `json:"figures,omitempty"`
	// Next is what cleat will do, and NextAt when, if that is a matter of time.
	Next   string    `json:"next,omitempty"`
	NextAt time.Time `json:"nextAt,omitzero"`
	// Advice is what an operator can do.
	Advice string `json:"advice,omitempty"`

	rank      rank
	diagnosis podspec.Cause
}

// rank puts causes before what follows from them.
type rank uint8

const (
	rankRuntime rank = iota // nothing else can be trusted or done
	rankVerdict
	rankBlocked
	rankCrashing
	rankStopping
	rankHook
	rankProbe
	rankRestarted
	rankInit
	rankTurn // a wait that is part of a start which is going well
	rankGate
	rankManifest
	rankSick // its status is fine
	rankBusy
	rankState // what the pod is, when nothing is in its way
	rankAside
)

// Refusal is a static pod's manifest that is not in effect.
type Refusal struct {
	Origin  string `json:"origin"`
	Message string `json:"message"`
	// Pods names, as "namespace/name", the pods that run on from an earlier version or another file.
	Pods  []string  `json:"pods,omitempty"`
	Since time.Time `json:"since,omitzero"`
}

// Options is what an explanation depends on besides the pod.
type Options struct {
	Now      time.Time
	Refusals []Refusal
	// ShowOutput withholds and masks nothing, even if the pod uses a Secret.
	ShowOutput bool
	// Afar means that the reader is not on the node.
	Afar bool
	// Vitals, if set, gives the charts of a pod's running containers, by name.
	Vitals func(*podview.Pod) map[string]vitals.Chart
	// Recorded, if set, gives the past of the pods that have one of the names, latest first.
	Recorded func(names ...string) []Past
}

// subject is the pod that is being explained.
type subject struct {
	*podview.Pod
	Options
	// withhold keeps out the text that the pod's own processes wrote.
	withhold bool
	earlier  []Incident
}

// OfPod explains a pod.
func OfPod(view *podview.Pod, options Options) Pod { return newSubject(view, options).explanation() }

func (s *subject) explanation() Pod {
	s.earlier = Merge(s.incidents(), s.earlier)
	findings := s.findings()
	return s.masked(Pod{
		Namespace: s.pod().Namespace, Name: nameOf(s.pod()), UID: s.pod().UID, At: s.Now,
		Status: statusColumn(s.Pod), Settled: s.settled(findings),
		Findings: findings, Containers: s.containers(), Timeline: s.timeline(), Incidents: s.earlier,
	})
}

func newSubject(view *podview.Pod, options Options) *subject {
	return &subject{Pod: view, Options: options, withhold: !options.ShowOutput && usesSecret(view.Pod)}
}

// OfRefusal explains a static pod that is not there because its manifest was refused.
func OfRefusal(namespace, name string, refusal Refusal, now time.Time) Pod {
	return Pod{Namespace: namespace, Name: name, At: now, Status: "Refused", Findings: []Finding{refusal.finding()}}
}

func (r Refusal) finding() Finding {
	return Finding{
		rank: rankManifest, Summary: "a static pod's manifest was refused", Cause: r.Message, Since: r.Since,
		Next: "cleat reads the manifest again when it changes", Advice: "Correct " + r.Origin + ".",
	}
}

func (s *subject) findings() []Finding {
	found := slices.Concat(s.aboutVerdict(), s.aboutWaits(), s.aboutSteps(), s.aboutExits(), s.aboutSickness(), []Finding{s.aboutState()})
	for _, refusal := range s.Refusals {
		if slices.Contains(refusal.Pods, podspec.FullName(s.pod())) {
			finding := refusal.finding()
			finding.Summary = "it runs as before, because its new manifest was refused"
			found = append(found, finding)
		}
	}
	if s.Unreported != "" {
		found = append(found, Finding{
			rank: rankAside, Summary: "the API server does not have this status", Cause: s.Unreported,
			Next: "cleat keeps trying to send it", Advice: "See the connection with: cleat explain --node",
		})
	}
	return ranked(found)
}

// ranked puts the answer first, and keeps what the pod is only if nothing is in its way.
func ranked(found []Finding) []Finding {
	slices.SortStableFunc(found, func(a, b Finding) int { return cmp.Compare(a.rank, b.rank) })
	if found[0].rank != rankState {
		found = slices.DeleteFunc(found, func(f Finding) bool { return f.rank == rankState })
	}
	return found
}

func (s *subject) settled(findings []Finding) bool {
	if !s.GoneAt.IsZero() || s.pod().Status.Phase == v1.PodSucceeded {
		return findings[0].rank == rankState
	}
	return !s.Ending && isTrue(s.pod(), v1.PodReady) && !slices.ContainsFunc(findings, func(f Finding) bool {
		return f.rank < rankBusy && f.rank != rankRestarted
	})
}

func (s *subject) pod() *v1.Pod { return s.Pod.Pod }

// container never returns nil: a step may be about a container that the spec does not have.
func (s *subject) container(name string) *v1.Container {
	c, _ := podspec.Container(s.pod(), name)
	return cmp.Or(c, &v1.Container{Name: name})
}

// logsCommand is how to read a container's log.
func (s *subject) logsCommand(container string) string {
	if s.Afar {
		return fmt.Sprintf("kubectl logs -n %s %s -c %s", s.pod().Namespace, s.pod().Name, container)
	}
	return "cleat logs " + podspec.FullName(s.pod()) + " -c " + container
}

func condition(pod *v1.Pod, kind v1.PodConditionType) v1.PodCondition {
	for _, each := range pod.Status.Conditions {
		if each.Type == kind {
			return each
		}
	}
	return v1.PodCondition{}
}

func isTrue(pod *v1.Pod, kind v1.PodConditionType) bool {
	return condition(pod, kind).Status == v1.ConditionTrue
}

func statusOf(pod *v1.Pod, container string) v1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		if status.Name == container {
			return status
		}
	}
	return v1.ContainerStatus{}
}
