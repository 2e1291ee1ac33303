package flight

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"cleat/internal/pod/explain"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// clockSlack allows for the monotonic clock, which the agent counts by and a recording lacks.
const clockSlack = 2 * time.Millisecond

// Replan has this build decide the moment again, and says how its plan differs from the recorded one, if it does.
// Each moment has all its inputs, so one difference does not lead to others.
func (m *Moment) Replan() (now plan.Plan, difference string) {
	seen := m.Seen
	if held := seen.Memory.Record.Allocation; !m.Regranted {
		seen.Grant.Allocation = held
	}
	defer func() {
		if bug := recover(); bug != nil {
			now, difference = m.Plan, fmt.Sprint("this build's planner panics: ", bug)
		}
	}()
	if now = plan.Next(m.Pod, &seen, m.At); m.Panicked {
		return now, "the planner that recorded this panicked"
	}
	recorded, replayed := reflect.ValueOf(m.Plan), reflect.ValueOf(now)
	there, back := differ{slack: clockSlack}, differ{slack: clockSlack}
	if there.diff(recorded, replayed, place{}) && back.diff(replayed, recorded, place{}) {
		return now, fmt.Sprintf("this build decides %s in place of %s", there.out, back.out)
	}
	return now, ""
}

// Replay tells the story of pods' entries in the words of the planner's transcripts, with the plans of this build.
// Give it each pod's entries in order.
type Replay struct {
	Moments, Differences int

	out     strings.Builder
	header  *Header
	before  *Moment
	summary string // of the latest plan, until it has been printed
	clock   string
}

// Add takes the next entry.
func (r *Replay) Add(entry Entry) {
	m := entry.Moment
	if m == nil {
		return
	}
	r.Moments++
	if causes := r.causes(entry); len(causes) > 0 {
		r.settle()
		if clock := m.At.UTC().Format(time.DateTime); clock != r.clock {
			r.clock = clock
			r.line("# " + clock + " UTC")
		}
		for _, cause := range causes {
			r.line("> " + cause)
		}
	}
	now, difference := m.Replan()
	for _, event := range now.Events {
		r.line("  event: " + event.Reason)
	}
	if actions := m.actions(&now, r.before); actions != "" {
		r.line("  " + actions)
	}
	if m.Seen.RuntimeKnown {
		r.summary = now.Words(m.At)
	}
	if difference != "" {
		r.Differences++
		r.settle()
		r.line("! " + difference)
		r.line("! recorded: " + cmp.Or(m.actions(&m.Plan, r.before), "no new step"))
		r.line("! recorded: = " + m.Plan.Words(m.At))
	}
	r.before, r.header = m, entry.Header
}

// Story returns what has been told since it was last called.
func (r *Replay) Story() string {
	r.settle()
	defer r.out.Reset()
	return r.out.String()
}

func (r *Replay) causes(entry Entry) []string {
	switch m := entry.Moment; {
	case r.before == nil || r.before.Pod.UID != m.Pod.UID:
		r.settle()
		r.clock = ""
		r.line(fmt.Sprintf("# Pod %s on %s, as recorded by cleat %s", podspec.FullName(m.Pod), entry.Header.Node, entry.Header.Build))
		return append([]string{m.sketch()}, m.causesSince(&Moment{Pod: m.Pod})...)
	case r.header.BootID != entry.Header.BootID:
		return []string{"reboot"}
	case !r.header.StartedAt.Equal(entry.Header.StartedAt):
		return []string{"restart-agent"}
	default:
		return m.causesSince(r.before)
	}
}

func (r *Replay) settle() {
	if r.summary != "" {
		r.line("  = " + r.summary)
	}
	r.summary = ""
}

func (r *Replay) line(text string) {
	const longest = 1000
	indent := text[:len(text)-len(strings.TrimLeft(text, " "))]
	r.out.WriteString(indent + explain.Line(text, longest) + "\n")
}

// actions names the steps that a plan cancels or begins. The moment before may be nil.
func (m *Moment) actions(p *plan.Plan, before *Moment) string {
	var words []string
	for key, progress := range m.Seen.Steps {
		running := progress.Running
		if running == nil || !key.Kind.Interruptible() || slices.ContainsFunc(p.Steps, running.Same) {
			continue
		}
		hasWorked := key.Kind == plan.StopContainer && !cmp.Or(m.Seen.Runtime.Instance(key.ID), &plan.Instance{}).Live()
		if !hasWorked && (before == nil || slices.ContainsFunc(before.Plan.Steps, running.Same)) {
			words = append(words, strings.TrimSpace(fmt.Sprint("cancel ", key.Kind, " ", key.Container, key.Volume)))
		}
	}
	slices.Sort(words)
	for _, step := range p.Steps {
		if progress := m.Seen.Steps[step.Key]; progress == nil || progress.Running == nil {
			step.ID = m.label(step.ID)
			words = append(words, step.Words(m.At))
		}
	}
	return strings.Join(words, ", ")
}

// label names an instance or a sandbox by its attempt.
func (m *Moment) label(id string) string {
	if instance := m.Seen.Runtime.Instance(id); instance != nil {
		return fmt.Sprint(instance.Name, ".", instance.Attempt)
	}
	if sandbox := m.Seen.Runtime.Sandbox(id); sandbox != nil {
		return fmt.Sprint("sandbox.", sandbox.Attempt)
	}
	return id
}
