package history

import (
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

var marker = regexp.MustCompile(`<!-- twins( part)?: (.*?) -->`)

// ParseIntended reads the manual's tables. A row allows the differences that match a comment in it, such as
// <!-- twins: *kill-sandbox*: main? state: upstream [*], cleat [running] -->, where * is any text and ? any character.
// "twins part:" says that the two pods go different ways from there, so that nothing else can be compared.
func ParseIntended(manual string) (list Intended) {
	wildcards := strings.NewReplacer(`\*`, ".*", `\?`, ".")
	for row := range strings.Lines(manual) {
		cells := strings.Split(row, "|")
		if len(cells) < 3 || cells[0] != "" {
			continue
		}
		for _, found := range marker.FindAllStringSubmatch(row, -1) {
			pattern := regexp.MustCompile("^" + wildcards.Replace(regexp.QuoteMeta(found[2])) + "$")
			list = append(list, allowance{strings.TrimSpace(cells[1]), pattern, found[1] != ""})
		}
	}
	return list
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
