package explain

import (
	"fmt"
	"slices"
	"time"

	"cleat/internal/pod/podspec"
)

// NodeEvent is a change in one of the node's subjects. Recordings hold it as JSON.
type NodeEvent struct {
	At      time.Time `json:"at"`
	Subject string    `json:"subject"`
	State   string    `json:"state"`
	Detail  string    `json:"detail,omitempty"`
	Bad     bool      `json:"bad,omitempty"`
}

// The subjects besides conditions, eviction signals and pods, and the agent's states.
const (
	OfAgent   = "cleat"
	OfAPI     = "API server"
	OfRuntime = "runtime"

	AgentStarted = "started"
	AgentStopped = "stopped"
)

// Gap tells what came between two runs of the agent.
func Gap(lastState string, rebooted bool, bootedAt, startedAt time.Time) []NodeEvent {
	switch clean := lastState == AgentStopped; {
	case rebooted && clean:
		return []NodeEvent{{At: bootedAt, Subject: "machine", State: "booted"}}
	case rebooted:
		return []NodeEvent{{At: bootedAt, Subject: "machine", State: "booted", Detail: "cleat had not been stopped, as after a crash or a power cut", Bad: true}}
	case !clean:
		return []NodeEvent{{At: startedAt, Subject: OfAgent, State: "had been killed, or had crashed", Detail: "some time before this", Bad: true}}
	}
	return nil
}

// NodeTimeline is what happened on the node in some time.
type NodeTimeline struct {
	Name   string      `json:"name"`
	At     time.Time   `json:"at"`
	Since  time.Time   `json:"since"`
	Events []NodeEvent `json:"events"`
}

// TimelineOf joins the node's own events and its pods' incidents. Of a pod that keeps failing it has the first and the last.
func TimelineOf(name string, events []NodeEvent, pods []Past, since, now time.Time) NodeTimeline {
	events = append([]NodeEvent{}, events...)
	for _, pod := range pods {
		incidents := slices.DeleteFunc(slices.Clone(pod.Incidents), func(incident Incident) bool { return incident.At.Before(since) })
		for i, incident := range incidents {
			event := NodeEvent{At: incident.At, Subject: "pod " + podspec.FullName(pod.Last.Pod), State: incident.Summary, Detail: incident.Cause, Bad: true}
			if last := i == len(incidents)-1; i > 0 && !last {
				continue
			} else if i > 1 {
				event.State += fmt.Sprintf(" (the last of %d incidents)", len(incidents))
			}
			events = append(events, event)
		}
	}
	events = slices.DeleteFunc(events, func(event NodeEvent) bool { return event.At.Before(since) })
	slices.SortStableFunc(events, func(a, b NodeEvent) int { return a.At.Compare(b.At) })
	return NodeTimeline{Name: name, At: now, Since: since, Events: events}
}

// Text lays the timeline out for people.
func (t NodeTimeline) Text(colour bool) string {
	p := &page{colour: colour, now: t.At}
	if len(t.Events) == 0 {
		fmt.Fprintf(p, "%s: nothing is recorded since %s.\n", p.styled(bold, Line("Node "+t.Name, maxSentence)), p.moment(t.Since))
		return p.String()
	}
	fmt.Fprintf(p, "%s since %s:\n\n", p.styled(bold, Line("Node "+t.Name, maxSentence)), p.moment(t.Since))
	for _, event := range t.Events {
		subject := Line(event.Subject, maxSentence)
		if event.Bad {
			subject = p.styled(red, subject)
		}
		fmt.Fprintf(p, "%s  %s: %s\n", p.clock(event.At, ""), subject, sentences(event.State, event.Detail))
	}
	return p.String()
}

// Crossing is the event of a threshold whose signal has gone below it, or has recovered.
func (t Threshold) Crossing(now time.Time) NodeEvent {
	event := NodeEvent{
		At: now, Subject: t.Signal, State: "is above its eviction threshold", Bad: !t.CrossedAt.IsZero(),
		Detail: fmt.Sprintf("it is %s, against %s", t.amount(t.Available), t.amount(t.Limit)),
	}
	if !t.Hard {
		event.Subject += " (soft)"
	}
	if event.Bad {
		event.State = "is below its eviction threshold"
	}
	return event
}
