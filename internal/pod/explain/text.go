package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"k8s.io/apimachinery/pkg/util/duration"

	"cleat/internal/pod/podspec"
)

// The longest that a message is shown, in characters. JSON has all of it.
const (
	maxSentence = 700
	maxCell     = 110
)

// The terminal's codes for styles.
const (
	bold  = "1"
	green = "1;32"
	red   = "1;31"
)

// Text lays the explanation out for people. Its first two lines are the answer.
func (r Pod) Text(colour bool) string {
	p := &page{colour: colour, now: r.At}
	p.findings(fmt.Sprintf("Pod %s/%s (%s)", r.Namespace, r.Name, r.Status), r.Settled, r.Findings)
	p.note(r.Secondhand)
	p.incidents(slices.DeleteFunc(slices.Clone(r.Incidents), func(incident Incident) bool {
		told := func(f Finding) bool { // status has whole seconds
			return f.Cause == incident.Cause || len(r.Incidents) == 1 && f.Since.Equal(incident.At.Truncate(time.Second))
		}
		return slices.ContainsFunc(r.Findings, told)
	}))

	var rows [][]string
	for _, c := range r.Containers {
		name := c.Name
		if c.Role != roles[podspec.Main] {
			name += " (" + c.Role + ")"
		}
		rows = append(rows, []string{name, fmt.Sprint(c.Restarts), c.State})
	}
	p.table([]string{"CONTAINER", "RESTARTS", "STATE"}, rows)
	rows = nil
	for _, step := range r.Timeline {
		length, note := took(step.Ended.Sub(step.Began)), step.Why
		if step.Ended.IsZero() {
			length = took(r.At.Sub(step.Began)) + "+"
		}
		if step.Failure != "" {
			note = fmt.Sprintf("failed %s: %s", times(step.Repeats+1), step.Failure)
			if step.Kind.IsProbe() {
				note = "failed: " + step.Failure
			}
		}
		rows = append(rows, []string{p.clock(step.Began, ".000"), length, step.name(), note})
	}
	p.table([]string{"BEGAN", "TOOK", "STEP", "WHY"}, rows)
	return p.String()
}

// page is text for a terminal. All that goes onto it passes through Line, so none of it can steer the terminal.
type page struct {
	strings.Builder
	colour bool
	now    time.Time
}

func (p *page) styled(style, text string) string {
	if p.colour {
		return "\x1b[" + style + "m" + text + "\x1b[0m"
	}
	return text
}

func (p *page) findings(subject string, well bool, findings []Finding) {
	style := red
	if well {
		style = green
	}
	for i, f := range findings {
		if i > 0 {
			subject, style = "Also", bold
			p.WriteString("\n")
		}
		fmt.Fprintf(p, "%s: %s\n", p.styled(style, Line(subject, maxSentence)), fullStop(Line(f.Summary, maxSentence)))
		if f.Cause != "" {
			fmt.Fprintln(p, fullStop(sentenceCase(Line(f.Cause, maxSentence))))
		}
		next := f.Next
		if f.NextAt.After(p.now) {
			next += fmt.Sprintf(" in %s, at %s", age(f.NextAt.Sub(p.now)+time.Second-1), p.clock(f.NextAt, ""))
		} else if !f.NextAt.IsZero() {
			next += " now"
		}
		for _, detail := range [][2]string{{"Since:", p.moment(f.Since)}, {"Then: ", sentences(sentenceCase(f.Figures), "")}, {"Next: ", fullStop(sentenceCase(next))}, {"To do:", f.Advice}} {
			if detail[1] != "" {
				fmt.Fprintf(p, "  %s %s\n", p.styled(bold, detail[0]), Line(detail[1], maxSentence))
			}
		}
	}
}

// incidentsShown is how many of the latest are laid out. JSON has all.
const incidentsShown = 5

func (p *page) incidents(incidents []Incident) {
	if len(incidents) == 0 {
		return
	}
	heading := "EARLIER"
	if len(incidents) > incidentsShown {
		heading += fmt.Sprintf(" (the last %d of %d)", incidentsShown, len(incidents))
	}
	p.WriteString("\n" + p.styled(bold, heading) + "\n")
	for _, incident := range incidents[max(0, len(incidents)-incidentsShown):] {
		clock := p.clock(incident.At, "")
		fmt.Fprintf(p, "%s  %s\n", clock, sentences(sentenceCase(incident.Summary), incident.Cause))
		if incident.Figures != "" {
			fmt.Fprintf(p, "%*s  %s\n", len(clock), "", sentences(sentenceCase(incident.Figures), ""))
		}
	}
}

// sentences joins two, either of which may be empty, in a line.
func sentences(first, second string) string {
	return strings.TrimSpace(fullStop(Line(first, maxSentence)) + " " + fullStop(sentenceCase(Line(second, maxSentence))))
}

func (p *page) note(text string) {
	if text != "" {
		p.WriteString("\n" + fullStop(Line(text, maxSentence)) + "\n")
	}
}

func (p *page) table(heading []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	if heading == nil {
		p.WriteString("\n" + Table(rows))
		return
	}
	first, rest, _ := strings.Cut(Table(append([][]string{heading}, rows...)), "\n")
	p.WriteString("\n" + p.styled(bold, first) + "\n" + rest)
}

// Table aligns cells in columns. It shortens only the last, since the others may be names to copy.
func Table(rows [][]string) string {
	var aligned, trimmed strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		for _, cell := range row[:len(row)-1] {
			fmt.Fprint(columns, Line(cell, maxSentence), "\t")
		}
		fmt.Fprintln(columns, Line(row[len(row)-1], maxCell))
	}
	_ = columns.Flush() // A Builder takes everything.
	for line := range strings.Lines(aligned.String()) {
		trimmed.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	return trimmed.String()
}

func (p *page) clock(at time.Time, fraction string) string {
	if at = at.In(p.now.Location()); at.Format(time.DateOnly) != p.now.Format(time.DateOnly) {
		return at.Format("Jan 2 15:04:05")
	}
	return at.Format(time.TimeOnly + fraction)
}

func (p *page) ago(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return age(p.now.Sub(at)) + " ago"
}

func (p *page) moment(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return fmt.Sprintf("%s (%s)", p.clock(at, ""), p.ago(at))
}

// Line makes anyone's text into one line of at most about limit characters that a terminal only prints.
// It cuts the middle, because errors end with their cause.
func Line(text string, limit int) string {
	runes := []rune(Escape(strings.Join(strings.Fields(text), " ")))
	if len(runes) > limit {
		return string(runes[:limit/2]) + " ... " + string(runes[len(runes)-limit/2:])
	}
	return string(runes)
}

// Escape spells out what a terminal would obey, or not show, as Go does. It keeps newlines and tabs.
func Escape(text string) string {
	var safe strings.Builder
	for text != "" {
		r, width := utf8.DecodeRuneInString(text)
		if r == '\n' || r == '\t' || unicode.IsGraphic(r) && (r != utf8.RuneError || width > 1) {
			safe.WriteString(text[:width])
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:width]), `"`))
		}
		text = text[width:]
	}
	return safe.String()
}

// sentenceCase leaves alone a first word that is a name or a path.
func sentenceCase(text string) string {
	word, _, _ := strings.Cut(text, " ")
	if word == "" || word == "cleat" || strings.Trim(word, "abcdefghijklmnopqrstuvwxyz',") != "" {
		return text
	}
	return strings.ToUpper(text[:1]) + text[1:]
}

func fullStop(text string) string {
	if text == "" || strings.HasSuffix(text, ".") {
		return text
	}
	return text + "."
}

func age(d time.Duration) string { return duration.HumanDuration(max(d, 0)) }

func took(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprintf("%dms", max(d, 0).Milliseconds())
	case d < time.Minute:
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return age(d)
}

func times(n int) string {
	return cmp.Or(map[int]string{1: "once", 2: "twice"}[n], fmt.Sprintf("%d times", n))
}

func size(bytes int64) string {
	amount, unit := float64(bytes), ""
	for _, larger := range []string{"Ki", "Mi", "Gi", "Ti"} {
		if amount >= 1024 {
			amount, unit = amount/1024, larger
		}
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", amount), ".0") + unit
}
