package sim

import (
	"fmt"
	"strings"
)

// Tally sums up runs. The zero value is empty.
type Tally struct {
	Runs, Failures int
	counts         map[string]int
}

// Add counts one run.
func (t *Tally) Add(result Result) {
	if t.Runs++; t.counts == nil {
		t.counts = map[string]int{}
	}
	if result.Violation != nil {
		t.Failures++
	}
	for fault, n := range result.Faults {
		t.counts[string(fault)] += n
	}
	for kind, n := range result.Steps {
		t.counts[string(kind)] += n
	}
}

func countable() (names []string) {
	for _, fault := range Faults() {
		names = append(names, string(fault))
	}
	for _, kind := range StepKinds {
		names = append(names, string(kind))
	}
	return names
}

// Unseen lists the faults and kinds of step that never occurred.
func (t *Tally) Unseen() (names []string) {
	for _, name := range countable() {
		if t.counts[name] == 0 {
			names = append(names, name)
		}
	}
	return names
}

func (t *Tally) String() string {
	var table strings.Builder
	for _, name := range countable() {
		fmt.Fprintf(&table, "%10d  %s\n", t.counts[name], name)
	}
	return table.String()
}
