package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
	"cleat/internal/runtime/cri/termination"
)

// Incident is one thing that went wrong in a pod's life.
type Incident struct {
	At      time.Time `json:"at"`
	Summary string    `json:"summary"`
	Cause   string    `json:"cause,omitempty"`
	Figures string    `json:"figures,omitempty"`

	key string // the same in every snapshot that shows it
}

// incidentsKept bounds a pod's incidents. The first few stay, since they are how the trouble began.
const incidentsKept, firstIncidents = 100, 10

// Merge adds to the incidents that are known those that a later snapshot shows.
func Merge(known, shown []Incident) []Incident {
	for _, incident := range shown {
		if i := slices.IndexFunc(known, func(old Incident) bool { return old.key == incident.key }); i >= 0 {
			known[i].Figures = cmp.Or(known[i].Figures, incident.Figures)
		} else if known = append(known, incident); len(known) > incidentsKept {
			known = slices.Delete(known, firstIncidents, firstIncidents+1)
		}
	}
	slices.SortStableFunc(known, func(a, b Incident) int { return a.At.Compare(b.At) })
	return known
}

// IncidentsOf lists those that a snapshot shows.
func IncidentsOf(view *podview.Pod, options Options) []Incident {
	return newSubject(view, options).incidents()
}

func (s *subject) incidents() (found []Incident) {
	add := func(f Finding, key ...any) { // any: they are printed
		found = append(found, Incident{At: cmp.Or(f.Since, s.Now), Summary: f.Summary, Cause: f.Cause, Figures: f.Figures, key: fmt.Sprintln(key...)})
	}
	for _, finding := range s.aboutVerdict() {
		add(finding, s.Verdict.Reason)
	}
	for i := range s.Runtime.Instances {
		if instance := &s.Runtime.Instances[i]; s.failedByItself(instance) {
			ended := endOf(instance)
			cause, _ := s.exitOf(s.container(instance.Name), ended)
			add(Finding{Summary: s.failure(instance), Cause: cause, Since: instance.FinishedAt, Figures: s.figuresOfExit(ended)}, instance.ID)
		}
	}
	for i := range s.Waits {
		if wait := &s.Waits[i]; wait.Cause == plan.WaitRetry || wait.Cause == plan.WaitNetwork || wait.Cause == plan.WaitVolume && !wait.IsRoutine() {
			finding := s.aboutWait(*wait)
			finding.Cause, finding.Since = cmp.Or(finding.Cause, wait.Message()), wait.Since
			add(finding, wait.Cause, retriedBy(*wait), wait.Since.UnixNano())
		}
	}
	for i := range s.History {
		if entry := &s.History[i]; entry.Kind == plan.ProbeReadiness && !entry.Failure.IsZero() {
			figures := s.figures(func(f vitals.Figures) bool {
				return f.Occasion == vitals.FailedProbe && f.Container == entry.Container && f.At.Sub(entry.Ended).Abs() < time.Second
			})
			add(Finding{
				Summary: "container " + entry.Container + " stopped being ready", Cause: "Its readiness probe failed: " + s.quote(entry.Failure),
				Since: entry.Ended, Figures: figures,
			}, entry.Container, entry.Ended.UnixNano())
		}
	}
	for _, f := range s.Figures {
		if summary := sicknesses[f.Occasion]; summary != "" {
			add(Finding{Summary: fmt.Sprintf(summary, f.Container), Since: f.At, Figures: describeFigures(f)}, f.Occasion, f.At.UnixNano())
		}
	}
	return found
}

var sicknesses = map[vitals.Occasion]string{
	vitals.LostProcess: "container %s lost a process to the OOM killer",
	vitals.Throttled:   "container %s was heavily throttled",
}

func endOf(instance *plan.Instance) *v1.ContainerStateTerminated {
	return &v1.ContainerStateTerminated{
		ContainerID: "://" + instance.ID, ExitCode: instance.ExitCode, Reason: instance.Reason, Message: instance.Message,
		StartedAt: metav1.NewTime(instance.StartedAt), FinishedAt: metav1.NewTime(instance.FinishedAt),
	}
}

func (s *subject) failure(instance *plan.Instance) string {
	if check, failed := checks[s.stopOf(instance.Name, endOf(instance)).Why.Motive]; failed {
		return "container " + instance.Name + " failed its " + check.name
	}
	if termination.KindOf(instance.Reason, instance.ExitCode) == termination.OutOfMemory {
		return "container " + instance.Name + " ran out of memory"
	}
	return "container " + instance.Name + " failed"
}

// failedByItself is false for an instance that merely did not like being stopped.
func (s *subject) failedByItself(instance *plan.Instance) bool {
	if instance.State != plan.Exited {
		return false
	}
	why := s.stopOf(instance.Name, endOf(instance)).Why
	_, failedCheck := checks[why.Motive]
	return failedCheck || why.IsZero() && instance.ExitCode != 0 || termination.KindOf(instance.Reason, instance.ExitCode) == termination.OutOfMemory
}

// HasFailed reports whether somebody may want to read an instance's log once its pod has gone.
func HasFailed(view *podview.Pod, instance *plan.Instance) bool {
	s := &subject{Pod: view}
	return s.failedByItself(instance) || s.stopOf(instance.Name, endOf(instance)).Why.Motive == plan.HasVerdict
}

// figures describes the latest that match, if any.
func (s *subject) figures(match func(vitals.Figures) bool) string {
	for _, f := range slices.Backward(s.Figures) {
		if match(f) {
			return describeFigures(f)
		}
	}
	return ""
}

func (s *subject) figuresOfExit(ended *v1.ContainerStateTerminated) string {
	if ended == nil {
		return ""
	}
	_, id, _ := strings.Cut(ended.ContainerID, "://")
	_, failedCheck := checks[s.stopOf(cmp.Or(s.Runtime.Instance(id), &plan.Instance{}).Name, ended).Why.Motive]
	return s.figures(func(f vitals.Figures) bool {
		return f.Instance == id && (f.Occasion == vitals.Killed || f.Occasion == vitals.FailedProbe && failedCheck)
	})
}

func describeFigures(f vitals.Figures) string {
	var parts []string
	memory := map[bool]string{false: "it", true: "the pod"}[f.OfPod]
	switch dead := f.Occasion == vitals.Killed; {
	case f.MemoryPeak > 0 && (dead || f.Memory == 0):
		memory += " had used up to " + size(f.MemoryPeak) + " of memory"
	case f.Memory > 0 && !dead:
		memory += " used " + size(f.Memory) + " of memory"
	default:
		memory = ""
	}
	if memory != "" && f.MemoryLimit > 0 {
		memory += ", with a limit of " + size(f.MemoryLimit)
	}
	if memory != "" {
		parts = append(parts, memory)
	}
	if f.Throttling.Percent > 0 {
		parts = append(parts, fmt.Sprintf("it was throttled in %d%% of its periods over %s", f.Throttling.Percent, age(f.Throttling.Over)))
	}
	parts = append(parts, fmt.Sprintf("the node had %s available, and a load of %.1f on %d CPUs", size(f.NodeAvailable), f.Load, f.CPUs))
	return strings.Join(parts, "; ")
}
