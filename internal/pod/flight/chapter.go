package flight

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/explain"
)

// Format is the version of what this build writes. It rises only when an older release would misread that.
const Format = 1

// A chapter is some of one pod's moments, or of the node's events, and needs no other. Its first line is the title with
// the format. Each of the others is a checksum and JSON: first the Header, then the entries.
const title = "cleat-recording "

// longestLine bounds the memory that reading takes.
const longestLine = 4 << 20

// Header says where a chapter comes from.
type Header struct {
	Node  string `json:"node"`
	Build string `json:"build"`
	// BootID tells one boot of the machine from the next, and StartedAt one run of the agent.
	BootID    string    `json:"bootID"`
	BootedAt  time.Time `json:"bootedAt"`
	StartedAt time.Time `json:"startedAt"`
	// OfNode means that the entries are the node's events.
	OfNode bool `json:"ofNode,omitempty"`
}

func appendLine(out, content []byte) []byte {
	return append(append(fmt.Appendf(out, "%08x ", crc32.ChecksumIEEE(content)), content...), '\n')
}

// AppendHeader begins a chapter.
func AppendHeader(out []byte, header Header) []byte {
	content, _ := json.Marshal(header) //nolint:errchkjson // the times are the clock's
	return appendLine(fmt.Appendf(out, "%s%d\n", title, Format), content)
}

// AppendEvent adds to a chapter of the node's.
func AppendEvent(out []byte, event explain.NodeEvent) []byte {
	content, _ := json.Marshal(event) //nolint:errchkjson // the time is the clock's
	return appendLine(out, content)
}

// Scribe writes the moments of one chapter.
type Scribe struct {
	expected Moment
	// The latest pod, and that without its status. Most moments have the same, which then need not be compared.
	pod, trimmed *v1.Pod
}

// Append adds a moment, unless only the time has changed. It takes from the moment's pod what is not recorded of its status.
func (s *Scribe) Append(out []byte, moment *Moment) []byte {
	if !moment.needsStatus() {
		if moment.Pod != s.pod {
			s.pod, s.trimmed = moment.Pod, withoutStatus(moment.Pod)
		}
		moment.Pod = s.trimmed
	}
	s.expected.At = moment.At
	d := differ{out: out, vet: moment.vetted} // which borrows the room behind out
	changed := d.diff(reflect.ValueOf(&s.expected).Elem(), reflect.ValueOf(moment).Elem(), place{})
	if s.expected = moment.following(); !changed {
		return out
	}
	content := slices.Concat([]byte(`{"At":"`+formatTime(moment.At)+`",`), d.out[len(out)+1:])
	return appendLine(d.out[:len(out)], content)
}

// Entry is one line of a chapter. It has a moment or an event.
type Entry struct {
	Header *Header
	Moment *Moment
	Event  *explain.NodeEvent
}

// Read visits the entries of one or more chapters. A line that is damaged ends its chapter, since those after it build on
// it. The error tells of each such line, and of fields that this build does not know.
func Read(content []byte, visit func(Entry)) error {
	r := reader{visit: visit, applier: applier{unknown: map[string]bool{}}}
	var problems []error
	number, skipping := 0, false
	for line := range bytes.Lines(bytes.TrimPrefix(content, []byte("\ufeff"))) {
		number++
		line = bytes.TrimSpace(line)
		format, begins := bytes.CutPrefix(line, []byte(title))
		if len(line) == 0 || line[0] == '#' || skipping && !begins {
			continue
		}
		var err error
		if begins {
			err = r.begin(string(format))
		} else {
			err = r.read(line)
		}
		if skipping = err != nil; skipping && len(problems) < mostProblems {
			problems = append(problems, fmt.Errorf("line %d: %w", number, err))
		}
	}
	if unknown := slices.Sorted(maps.Keys(r.unknown)); len(unknown) > 0 {
		problems = append(problems, fmt.Errorf("this build does not know %q", unknown[:min(len(unknown), mostProblems)]))
	}
	return errors.Join(problems...)
}

const mostProblems = 10

type reader struct {
	applier
	visit    func(Entry)
	begun    bool
	header   *Header
	expected *Moment
}

func (r *reader) begin(format string) error {
	if format != strconv.Itoa(Format) {
		return fmt.Errorf("the recording has format %.20q, and this build reads only %d", format, Format)
	}
	r.begun, r.header, r.expected = true, nil, &Moment{}
	return nil
}

func (r *reader) read(line []byte) (err error) {
	sum, content, _ := bytes.Cut(line, []byte(" "))
	switch {
	case !r.begun:
		return errors.New("this is not a recording of cleat's")
	case len(line) > longestLine:
		return fmt.Errorf("it is longer than %d MiB", longestLine>>20)
	case string(sum) != fmt.Sprintf("%08x", crc32.ChecksumIEEE(content)):
		return errors.New("it is cut short or damaged, and the rest of its chapter is passed over")
	case r.header == nil:
		r.header = &Header{}
		return json.Unmarshal(content, r.header)
	case r.header.OfNode:
		var event explain.NodeEvent
		if err = json.Unmarshal(content, &event); err == nil {
			r.visit(Entry{Header: r.header, Event: &event})
		}
		return err
	}
	moment := r.expected
	if err := r.patch(moment, content); err != nil {
		return err
	}
	if moment.Pod == nil {
		return errors.New("it has no pod")
	}
	defer func() { // What explains and plans trusts its input, and a file can be edited.
		if bug := recover(); bug != nil {
			err = fmt.Errorf("it makes no sense: %v", bug)
		}
	}()
	r.expected = new(moment.following())
	r.visit(Entry{Header: r.header, Moment: moment})
	return nil
}
