package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

func (t Threshold) amount(n int64) string {
	if t.Bytes {
		return size(n)
	}
	return fmt.Sprint(n)
}

// Text lays the explanation out for people.
func (n NodeReport) Text(colour bool) string {
	p := &page{colour: colour, now: n.At}
	p.findings("Node "+n.Name, n.Healthy, n.Findings)
	p.note(n.Secondhand)

	var rows [][]string
	for _, c := range n.Conditions {
		rows = append(rows, []string{string(c.Type), string(c.Status), p.ago(c.LastTransitionTime.Time), cmp.Or(c.Message, c.Reason)})
	}
	if n.Unschedulable {
		rows = append(rows, []string{"Cordoned", "True", "", "the scheduler places no new pods here"})
	}
	p.table([]string{"CONDITION", "STATUS", "CHANGED", "CAUSE"}, rows)
	p.table([]string{"RESOURCE", "REQUESTED", "ALLOCATABLE", "SHARE"}, n.resourceRows())
	p.table([]string{"EVICTION SIGNAL", "AVAILABLE", "THRESHOLD", "DISTANCE", "FIRST TO GO"}, n.thresholdRows())
	if n.Secondhand == "" {
		p.table(nil, n.linkRows(p))
	}
	rows = nil
	for _, pod := range n.Unsettled {
		rows = append(rows, []string{pod.Namespace + "/" + pod.Name, pod.Status, pod.Why})
	}
	p.table([]string{"POD NOT SETTLED", "STATUS", "WHY"}, rows)
	return p.String()
}

func (n NodeReport) resourceRows() (rows [][]string) {
	for _, name := range slices.Sorted(maps.Keys(n.Allocatable)) {
		has, asked := n.Allocatable[name], n.Requested[name]
		if has.IsZero() {
			continue
		}
		row := []string{string(name), asked.String(), has.String(), fmt.Sprintf("%.0f%%", 100*asked.AsApproximateFloat64()/has.AsApproximateFloat64())}
		if isBytes(name) {
			row[1], row[2] = size(asked.Value()), size(has.Value())
		}
		rows = append(rows, row)
	}
	return rows
}

func (n NodeReport) thresholdRows() (rows [][]string) {
	for _, t := range n.Thresholds {
		signal, distance, first := t.Signal, t.amount(t.Available-t.Limit), "not ranked until it is close"
		if !t.Hard {
			signal += " (soft)"
		}
		if t.Available < t.Limit {
			distance = t.amount(t.Limit-t.Available) + " below"
		}
		switch {
		case !t.Known:
			rows = append(rows, []string{signal, "unknown", "", "", ""})
			continue
		case len(t.Victims) > 0:
			v := t.Victims[0]
			first = fmt.Sprintf("%s: uses %s, requests %s, priority %d", v.Pod, t.amount(v.Use), t.amount(v.Request), v.Priority)
		case t.Ranked:
			first = "no pod can be evicted"
		}
		rows = append(rows, []string{signal, t.amount(t.Available), t.amount(t.Limit), distance, first})
	}
	return rows
}

func (n NodeReport) linkRows(p *page) [][]string {
	link := "none; this node runs static pods alone"
	if api := n.API; api != nil && api.Reachable {
		link = fmt.Sprintf("%s answers since %s; %d watches", api.Server, p.moment(api.Since), api.Watches)
	} else if api != nil {
		link = fmt.Sprintf("%s does not answer since %s", api.Server, p.moment(api.Since))
	}
	rows := [][]string{{"API server:", link}}
	for _, c := range n.Certificates {
		if !c.NotAfter.IsZero() {
			rows = append(rows, []string{sentenceCase(c.Use) + " certificate:", c.expiry(n.At) + ", on " + c.NotAfter.Format(time.DateOnly)})
		}
	}
	return rows
}
