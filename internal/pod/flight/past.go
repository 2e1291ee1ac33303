package flight

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/explain"
	"cleat/internal/pod/podview"
)

// Past gathers what one pod's entries add up to. Give it them in order.
type Past struct {
	explain.Past
	history []podview.Entry
}

// Add takes the next entry.
func (p *Past) Add(entry Entry) {
	moment := entry.Moment
	if moment == nil {
		return
	}
	for _, ended := range moment.JustEnded {
		p.history = podview.Remember(p.history, ended)
	}
	if moment.Seen.RuntimeKnown || p.Last == nil { // or the plan says nothing yet
		view := moment.View(p.history)
		p.Incidents = explain.Merge(p.Incidents, explain.IncidentsOf(view, explain.Options{Now: moment.At}))
		p.Last, p.At, p.BootID = view, moment.At, entry.Header.BootID
	}
}

// HasIncidentSince reports whether the moment shows a failure that is no older than that.
func (m *Moment) HasIncidentSince(since time.Time) bool {
	view := m.shown
	if view == nil {
		view = m.View(nil)
	}
	incidents := explain.IncidentsOf(view, explain.Options{Now: m.At})
	return m.Panicked || slices.ContainsFunc(incidents, func(incident explain.Incident) bool { return !incident.At.Before(since) })
}

// NodePast gathers the node's entries. Give it them in order.
type NodePast struct {
	Name   string
	Events []explain.NodeEvent
	header *Header
	states map[string]string // by subject
}

// Add takes the next entry. It adds what no agent could record, and drops what a new agent merely found unchanged.
func (n *NodePast) Add(entry Entry) {
	event, header, before := entry.Event, entry.Header, n.header
	if event == nil {
		return
	}
	if n.Name, n.header = header.Node, header; before == nil {
		n.states = map[string]string{}
	} else if !before.StartedAt.Equal(header.StartedAt) {
		n.Events = append(n.Events, explain.Gap(n.states[explain.OfAgent], header.BootID != before.BootID, header.BootedAt, header.StartedAt)...)
		delete(n.states, explain.OfAgent)
	}
	if event.Subject == string(v1.NodeReady) && event.At.Sub(header.StartedAt) < starting {
		// An agent is not Ready until it has asked the runtime. That is news only if it stays so.
		if i := slices.IndexFunc(n.Events, n.isUnreadyStart); i >= 0 && !event.Bad {
			n.Events, n.states[event.Subject] = slices.Delete(n.Events, i, i+1), event.State
		}
	}
	was, known := n.states[event.Subject]
	if n.states[event.Subject] = event.State; was != event.State && (known || event.Bad || event.Subject == explain.OfAgent) {
		n.Events = append(n.Events, *event)
	}
}

const starting = 5 * time.Second

func (n *NodePast) isUnreadyStart(event explain.NodeEvent) bool {
	return event.Subject == string(v1.NodeReady) && !event.At.Before(n.header.StartedAt)
}
