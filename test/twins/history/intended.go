package history

import (
	"fmt"
	"regexp"
	"strings"
)

// Intended is the manual's list of differences, as far as a scenario can show them.
type Intended []allowance

type allowance struct {
	topic   string
	pattern *regexp.Regexp
	parts   bool
}

// ParseIntended reads the form of intended.txt. Each of its topics has to be a row of the manual.
func ParseIntended(text, manual string) (list Intended, err error) {
	wildcards, topic := strings.NewReplacer(`\*`, ".*", `\?`, "."), ""
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		switch verb, pattern, _ := strings.Cut(line, " "); {
		case line == "" || verb == "#":
		case topic != "" && (verb == "allows" || verb == "parts"):
			list = append(list, allowance{topic, regexp.MustCompile("^" + wildcards.Replace(regexp.QuoteMeta(pattern)) + "$"), verb == "parts"})
		case strings.Contains(manual, "\n| "+line+" |"):
			topic = line
		default:
			return nil, fmt.Errorf("the manual's list of differences has no row %q", line)
		}
	}
	return list, nil
}

// Sifted is what the manual makes of some differences.
type Sifted struct {
	Unintended []Difference
	Topics     []string // of the rows that allow the others
	Parted     bool
}

// Sift holds differences against the list.
func (list Intended) Sift(differences []Difference) (s Sifted) {
	for _, d := range differences {
		line, allowed := d.String(), false
		for _, a := range list {
			if a.pattern.MatchString(line) {
				allowed, s.Parted, s.Topics = true, s.Parted || a.parts, append(s.Topics, a.topic)
			}
		}
		if !allowed {
			s.Unintended = append(s.Unintended, d)
		}
	}
	if s.Parted {
		s.Unintended = nil
	}
	return s
}
