package workload

import (
	"fmt"
	"slices"
	"strings"
)

// reason is why something in a manifest is not honoured. It begins a line that names all of those things.
type reason string

// The reasons, in the order of their lines.
const (
	skipped        reason = "Skipped, as they mean nothing on one node"
	noController   reason = "Not acted on, as there are no controllers"
	noScheduler    reason = "Not acted on, as there is only one node"
	noToken        reason = "Given no service account token, as there is no API server"
	undefinedClaim reason = "Given an empty folder, though no manifest defines them"
	plainFolder    reason = "Not acted on, as a claim is an empty folder"
	onlyClusterIP  reason = "Not acted on, as a Service has only the address that cleat picks; -p publishes it"
	unserved       reason = "Leading nowhere, as they select no pods"
)

var reasons = []reason{skipped, noController, noScheduler, noToken, undefinedClaim, plainFolder, onlyClusterIP, unserved}

// mostNamed keeps a note to a few lines of a terminal.
const mostNamed = 30

type notes struct{ subjects map[reason][]string }

func (n *notes) add(why reason, subject string) {
	if n.subjects == nil {
		n.subjects = map[reason][]string{}
	}
	n.subjects[why] = append(n.subjects[why], subject)
}

// fields notes those of an object's fields that are set.
func (n *notes) fields(why reason, of origin, set map[string]bool) {
	var names []string
	for name, isSet := range set {
		if isSet {
			names = append(names, name)
		}
	}
	if slices.Sort(names); len(names) > 0 {
		n.add(why, fmt.Sprintf("%s (%s)", of, strings.Join(names, ", ")))
	}
}

func (n *notes) lines() (lines []string) {
	for _, why := range reasons {
		subjects := slices.Compact(slices.Sorted(slices.Values(n.subjects[why])))
		if len(subjects) > mostNamed {
			subjects = append(subjects[:mostNamed], fmt.Sprintf("and %d more", len(subjects)-mostNamed))
		}
		if len(subjects) > 0 {
			lines = append(lines, fmt.Sprintf("%s: %s.", why, strings.Join(subjects, ", ")))
		}
	}
	return lines
}
