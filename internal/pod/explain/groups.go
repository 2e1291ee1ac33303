package explain

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cleat/internal/pod/podspec"
)

// Groups is the explanation of several pods.
type Groups struct {
	Settled bool `json:"settled"`
	// Groups has the pods that give one answer together. The largest group comes first, and the settled pods last.
	Groups [][]Pod `json:"groups"`
}

// figures matches the counts and ages in which pods of one cause differ.
var figures = regexp.MustCompile(`\b\d[\w.]*`)

// ByCause groups pods by their first finding.
func ByCause(pods []Pod) Groups {
	all, index := Groups{Settled: true}, map[string]int{}
	for _, pod := range pods {
		key := ""
		if !pod.Settled {
			all.Settled, key = false, figures.ReplaceAllString(pod.answer().Summary, "N")
		}
		if _, known := index[key]; !known {
			index[key], all.Groups = len(all.Groups), append(all.Groups, nil)
		}
		all.Groups[index[key]] = append(all.Groups[index[key]], pod)
	}
	slices.SortStableFunc(all.Groups, func(a, b []Pod) int {
		return cmp.Or(podspec.TrueFirst(!a[0].Settled, !b[0].Settled), cmp.Compare(len(b), len(a)))
	})
	return all
}

// answer allows for a node that has sent no finding.
func (r Pod) answer() Finding {
	if len(r.Findings) == 0 {
		return Finding{Summary: "its node gives no reason"}
	}
	return r.Findings[0]
}

// Text gives each group the answer of its first pod.
func (g Groups) Text(colour bool) string {
	const namesShown = 5
	p := &page{colour: colour}
	var notes []string
	for i, pods := range g.Groups {
		first, count := pods[0], fmt.Sprintf("%d pods", len(pods))
		if len(pods) == 1 {
			count = "1 pod"
		}
		if p.now = first.At; i > 0 {
			p.WriteString("\n")
		}
		if first.Settled {
			p.findings(count, true, []Finding{{Summary: "settled"}})
		} else {
			p.findings(fmt.Sprintf("%s (%s)", count, first.Status), false, []Finding{first.answer()})
		}
		var names []string
		for _, pod := range pods {
			names, notes = append(names, pod.Name), append(notes, pod.Secondhand)
		}
		if more := len(names) - namesShown; more > 0 {
			names = append(names[:namesShown], fmt.Sprintf("and %d more", more))
		}
		fmt.Fprintf(p, "  %s %s\n", p.styled(bold, "Pods: "), Line(strings.Join(names, ", "), maxSentence))
	}
	slices.Sort(notes)
	for _, note := range slices.Compact(notes) {
		p.note(note)
	}
	return p.String()
}
