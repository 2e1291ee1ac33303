// Package judge compares what another agent has made of a pod with what cleat's planner and request builder would have.
// It is pure.
//
// It keeps no worker going beside the other agent, since one difference would then lead to all that follow. At each look
// it plans from the runtime as it really is, and takes the outcome of probes, hooks and pulls from the other's status.
package judge

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
)

// Area is what a difference is about.
type Area string

// The areas.
const (
	Decision Area = "decision"
	Status   Area = "status"
	Request  Area = "request"
	File     Area = "file"
	Cgroup   Area = "cgroup"
)

// Mismatch is one field in which the two agents disagree at some moment. Its values hold no Secret.
type Mismatch struct {
	Area      Area   `json:"area"`
	Container string `json:"container,omitempty"`
	Field     string `json:"field"`
	Upstream  string `json:"upstream"`
	Cleat     string `json:"cleat"`

	// Final means that waiting cannot mend it. Otherwise it has to outlast the patience, and then this Allowance.
	Final     bool          `json:"-"`
	Allowance time.Duration `json:"-"`
}

// Difference is a mismatch that is not one of timing.
type Difference struct {
	Mismatch
	// Intended is the topic in the manual's list of differences, if it is there.
	Intended string `json:"intended,omitempty"`
	// Moments are the plans that showed it.
	Moments []*flight.Moment `json:"-"`
}

// Look is all that is known of a pod at one moment.
type Look struct {
	Now time.Time
	// Pod has the status that upstream has reported, if Reported.
	Pod       *v1.Pod
	Reported  bool
	Withdrawn bool
	Runtime   plan.Runtime
	Grant     plan.Grant
	Node      plan.NodeState
	Mask      redact.Mask
	// RoomFreed is when another pod last let go of its room. Upstream counts that room as taken for a while longer.
	RoomFreed time.Time
	// Unready has, for the containers that upstream has yet to make, what would keep cleat from it too. That is nil for
	// one whose image may still be on its way.
	Unready map[string]*podspec.Problem
	// Found has what the caller has compared.
	Found []Mismatch
}

// Outcome is what a look has brought.
type Outcome struct {
	Differences []Difference // each is told once
	Unjudged    []Gap
	Waits       []Wait
	Changes     int
	// Doubts has the areas with a mismatch that may yet pass. Again is when to look at them again, or zero.
	Doubts []Area
	Again  time.Time
	// Runs means that the pod is to go on running, and Restarts that a swap would stop some of it all the same.
	Runs, Restarts bool
	// Overruled means that upstream runs the pod, whatever the grant says. Released means that it holds no room.
	Overruled, Released bool
	// Over means that nothing is left to look at.
	Over bool
}

// Pod follows one pod.
type Pod struct {
	// Patience is how long upstream may take over what needs no time.
	Patience time.Duration
	// New means that the pod came after the comparison began, so all of its life can be judged.
	New bool

	looked  bool
	picture plan.Runtime
	status  v1.PodStatus
	memory  plan.Memory
	doubts  map[Mismatch]time.Time // since when each has held
	told    map[Mismatch]bool
}

// sight is the working state of one look.
type sight struct {
	*Pod
	Look
	Outcome
	moments []*flight.Moment
	// blind means that something happened between two looks that has left no trace.
	blind bool
}

// See judges the next look.
func (p *Pod) See(look Look) Outcome {
	s := &sight{Pod: p, Look: look}
	s.Runtime = s.completed()
	if s.judgeAdmission() {
		s.judgeStarts()
		planned := s.imagine(s.Runtime, s.seed(), s.Now, "")
		s.judgeSteps(&planned)
		s.judgeStatus(&planned)
		s.Released = planned.Stage >= plan.Released
	}
	s.measureWaits()
	s.ripen()
	alive := slices.ContainsFunc(s.Runtime.Instances, func(i plan.Instance) bool { return i.Live() }) ||
		slices.ContainsFunc(s.Runtime.Sandboxes, func(s plan.Sandbox) bool { return s.Ready })
	s.Over = s.Withdrawn && !alive
	s.Released = s.Released || s.Over || podspec.IsTerminal(s.upstream().Phase) && !alive
	p.looked, p.picture, p.status = true, s.Runtime, *s.upstream()
	return s.Outcome
}

func (s *sight) pod() *v1.Pod            { return s.Look.Pod }
func (s *sight) upstream() *v1.PodStatus { return &s.pod().Status }

// ripen turns the mismatches that have lasted into differences.
func (s *sight) ripen() {
	doubts := map[Mismatch]time.Time{}
	for _, m := range s.Found {
		since, known := s.doubts[m]
		if !known {
			since = s.Now
		}
		doubts[m] = since
		// One line for each field of a pod, however often its values change.
		field := Mismatch{Area: m.Area, Container: m.Container, Field: m.Field}
		switch due := since.Add(s.Patience + m.Allowance); {
		case s.told[field]:
		case m.Final || !s.Now.Before(due):
			if s.told == nil {
				s.told = map[Mismatch]bool{}
			}
			s.told[field] = true
			s.Differences = append(s.Differences, Difference{Mismatch: m, Intended: s.intended(m), Moments: s.moments})
		default:
			again := due
			if patient := since.Add(s.Patience); s.Now.Before(patient) {
				again = patient // a stop counts as a restart from then on
			}
			if m.Area == File { // nothing tells of a file's change, and the wait for it is measured
				again = s.Now.Add(min(max(time.Second, s.Now.Sub(since)/4), due.Sub(s.Now)))
			}
			if s.Again.IsZero() || again.Before(s.Again) {
				s.Again = again
			}
			if !slices.Contains(s.Doubts, m.Area) {
				s.Doubts = append(s.Doubts, m.Area)
			}
		}
		s.Restarts = s.Restarts || s.Runs && m.Area == Decision && m.Cleat == stops && s.Now.Sub(since) >= s.Patience
	}
	for m, since := range s.doubts {
		if _, lasts := doubts[m]; !lasts && m.Area == File && m.Upstream != absent && !s.Released && !s.Withdrawn {
			s.Waits = append(s.Waits, Wait{WaitFiles, s.Now.Sub(since)})
			break
		}
	}
	s.doubts = doubts
}

// Gap is something that could not be judged.
type Gap string

// The gaps.
const (
	GapProbes     Gap = "probes and hooks, whose results were taken from upstream's status"
	GapEviction   Gap = "evictions and shutdowns, which were taken from upstream's status"
	GapSandbox    Gap = "pods that upstream gave no sandbox, as for a volume or the network; cleat may have failed too"
	GapPull       Gap = "pulls that failed"
	GapUnseen     Gap = "restarts whose cause upstream had already removed from the runtime"
	GapChanged    Gap = "values in requests whose sources may have changed since the container was made"
	GapHardware   Gap = "requests of pods with devices, claims or pinned CPUs"
	GapPersistent Gap = "the mounting of persistent volumes"
	GapIssued     Gap = "the content of tokens, certificates and trust bundles"
	GapNoConfig   Gap = "requests that the runtime does not show"
	GapUnreadable Gap = "pods for which the runtime or the API server did not answer"
)

// GapPending is a mismatch that might still have passed when the report was made.
func GapPending(area Area) Gap {
	return Gap("a mismatch in a " + area + " that upstream still had time to mend")
}
