package history

import (
	"regexp"
	"slices"
	"strings"
)

// Intended is the manual's list of differences, as far as a scenario can show them.
type Intended []allowance

type allowance struct {
	topic   string
	pattern *regexp.Regexp
}

var marker = regexp.MustCompile(`<!-- twins: (.*?) -->`)

// ParseIntended reads the manual's tables. A row allows the differences that match a comment in it, such as
// <!-- twins: *kill-sandbox*: main? state: upstream [*], cleat [running] -->, where * is any text and ? any character.
func ParseIntended(manual string) (list Intended) {
	wildcards := strings.NewReplacer(`\*`, ".*", `\?`, ".")
	for row := range strings.Lines(manual) {
		cells := strings.Split(row, "|")
		if len(cells) < 3 || cells[0] != "" {
			continue
		}
		for _, found := range marker.FindAllStringSubmatch(row, -1) {
			pattern := regexp.MustCompile("^" + wildcards.Replace(regexp.QuoteMeta(found[1])) + "$")
			list = append(list, allowance{strings.TrimSpace(cells[1]), pattern})
		}
	}
	return list
}

// Sift returns the differences that no row allows, and the topics of the rows that allow the rest.
func (list Intended) Sift(differences []Difference) (unintended []Difference, topics []string) {
	for _, d := range differences {
		line := d.String()
		switch i := slices.IndexFunc(list, func(a allowance) bool { return a.pattern.MatchString(line) }); {
		case i < 0:
			unintended = append(unintended, d)
		case !slices.Contains(topics, list[i].topic):
			topics = append(topics, list[i].topic)
		}
	}
	return unintended, topics
}
