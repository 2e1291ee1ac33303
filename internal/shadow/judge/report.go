package judge

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"cleat/internal/pod/explain"
)

// Report is what a comparison has come to.
type Report struct {
	Verdict string    `json:"verdict"`
	Node    string    `json:"node"`
	Began   time.Time `json:"began"`
	At      time.Time `json:"at"`
	Pods    int       `json:"pods"`
	Changes int       `json:"changes"`
	// Requests counts the sandboxes and containers whose requests were compared.
	Requests int `json:"requests"`
	// WouldRestart names the running pods of which a swap would stop something.
	WouldRestart []string `json:"wouldRestart"`
	Differences  []Entry  `json:"differences"`
	Intended     []Entry  `json:"intended"`
	// Unlisted counts the differences for which the report had no room.
	Unlisted int `json:"unlisted,omitempty"`

	Waits map[WaitKind]Waited `json:"waits"`
	// Upstream is missing if its process could not be read.
	Upstream *Cost `json:"upstream,omitempty"`
	Shadow   Cost  `json:"shadow"`
	// NotJudged counts pods.
	NotJudged map[Gap]int `json:"notJudged"`
}

// Entry is a difference, with the first pod that showed it.
type Entry struct {
	Difference
	Pod string `json:"pod"`
	// Times counts the pods' containers that showed the same.
	Times     int    `json:"times"`
	Recording string `json:"recording,omitempty"`
}

// Waited sums up one kind of wait.
type Waited struct {
	Times   int     `json:"times"`
	Seconds float64 `json:"seconds"`
}

// Cost is what a process has used.
type Cost struct {
	Millicores    float64 `json:"millicores"`
	ResidentBytes int64   `json:"residentBytes"`
}

// NewReport is empty.
func NewReport(node string, began time.Time) *Report {
	return &Report{Node: node, Began: began, Differences: []Entry{}, Intended: []Entry{}, Waits: map[WaitKind]Waited{}, NotJudged: map[Gap]int{}}
}

const (
	mostEntries  = 200
	longestValue = 300
)

// Add returns the new entry, or nil if the difference is like an earlier one or there is no room.
func (r *Report) Add(pod string, d Difference) *Entry {
	list := &r.Differences
	if d.Intended != "" {
		list = &r.Intended
	}
	d.Upstream, d.Cleat, d.Moments = explain.Line(d.Upstream, longestValue), explain.Line(d.Cleat, longestValue), nil
	switch i := slices.IndexFunc(*list, func(e Entry) bool {
		return e.Area == d.Area && e.Intended == d.Intended && (d.Intended != "" || kindOf(e.Field) == kindOf(d.Field) && e.Upstream == d.Upstream && e.Cleat == d.Cleat)
	}); {
	case i >= 0:
		(*list)[i].Times++
	case len(*list) == mostEntries:
		r.Unlisted++
	default:
		*list = append(*list, Entry{Difference: d, Pod: pod, Times: 1})
		return &(*list)[len(*list)-1]
	}
	return nil
}

// kindOf leaves out which mount, variable or file a field is of.
func kindOf(field string) string {
	before, rest, _ := strings.Cut(field, "[")
	return before + rest[strings.LastIndex(rest, "]")+1:]
}

// Waited adds a wait.
func (r *Report) Waited(wait Wait) {
	sum := r.Waits[wait.Kind]
	r.Waits[wait.Kind] = Waited{sum.Times + 1, sum.Seconds + max(wait.Took, 0).Seconds()}
}

// Concluded returns a copy with its verdict.
func (r *Report) Concluded(now time.Time, wouldRestart []string) Report {
	c := *r
	c.At, c.WouldRestart = now, append([]string{}, slices.Sorted(slices.Values(wouldRestart))...)
	c.Differences, c.Intended, c.Waits, c.NotJudged = slices.Clone(r.Differences), slices.Clone(r.Intended), maps.Clone(r.Waits), maps.Clone(r.NotJudged)
	restarts := "none"
	if len(wouldRestart) > 0 {
		restarts = count(len(wouldRestart), "pod")
	}
	c.Verdict = fmt.Sprintf("%s and %s seen in %s; a swap would restart %s; %s",
		count(c.Pods, "pod"), count(c.Changes, "change"), duration.HumanDuration(now.Sub(c.Began)), restarts, count(len(c.Differences)+c.Unlisted, "difference"))
	if len(c.Intended) > 0 {
		c.Verdict += fmt.Sprintf(", besides %d intended", len(c.Intended))
	}
	return c
}

// Clean reports whether nothing speaks against a swap.
func (r Report) Clean() bool { return len(r.WouldRestart)+len(r.Differences)+r.Unlisted == 0 }

func count(n int, noun string) string {
	digits := fmt.Sprint(n)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	if n == 1 {
		return "1 " + noun
	}
	return digits + " " + noun + "s"
}

// Text lays the report out for people.
func (r Report) Text(bool) string {
	var out strings.Builder
	section := func(heading string, lines []string) {
		if len(lines) > 0 {
			out.WriteString("\n" + heading + "\n  " + strings.Join(lines, "\n  ") + "\n")
		}
	}
	fmt.Fprintf(&out, "%s: %s.\n", r.Node, r.Verdict)
	section("A swap would restart", r.WouldRestart)
	section("Differences", entryLines(r.Differences))
	section("Intended differences", entryLines(r.Intended))

	var lines []string
	for _, kind := range slices.Sorted(maps.Keys(r.Waits)) {
		sum := r.Waits[kind]
		lines = append(lines, fmt.Sprintf("%.1f s, or %.2f s each, in %s from %s", sum.Seconds, sum.Seconds/float64(sum.Times), count(sum.Times, "wait"), kind))
	}
	if upstream := r.Upstream; upstream != nil && upstream.Millicores > r.Shadow.Millicores {
		lines = append(lines, fmt.Sprintf("%.1f of upstream's %.1f millicores, and %d of its %d MiB, if cleat costs what this shadow did; it would also run probes and serve statistics",
			upstream.Millicores-r.Shadow.Millicores, upstream.Millicores, (upstream.ResidentBytes-r.Shadow.ResidentBytes)>>20, upstream.ResidentBytes>>20))
	}
	section("cleat would have saved up to", lines)
	lines = nil
	for _, gap := range slices.Sorted(maps.Keys(r.NotJudged)) {
		lines = append(lines, count(r.NotJudged[gap], "pod")+": "+string(gap))
	}
	section("Not judged", lines)
	return explain.Escape(out.String())
}

func entryLines(entries []Entry) (lines []string) {
	for _, e := range entries {
		lines = append(lines, e.Heading(), "  upstream: "+e.Upstream, "  cleat:    "+e.Cleat)
		if e.Intended != "" {
			lines = append(lines, "  listed as: "+e.Intended)
		}
		if e.Recording != "" {
			lines = append(lines, "  cleat replay "+e.Recording)
		}
	}
	return lines
}

// Heading says where the difference is.
func (e Entry) Heading() string {
	heading := strings.TrimSpace(cmp.Or(e.Pod, "the node")+" "+e.Container) + ": " + string(e.Area) + ", " + e.Field
	if e.Times > 1 {
		heading += fmt.Sprintf(" (and %d more like it)", e.Times-1)
	}
	return explain.Line(heading, longestValue)
}
