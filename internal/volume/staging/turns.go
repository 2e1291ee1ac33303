package staging

import (
	"slices"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// request is for a turn. It lasts until EndTurn, or until it is refused.
type request struct {
	ticket  Ticket
	use     Use
	purpose Purpose
	since   time.Time
	granted bool
	doing   string
	reason  string
	told    string // what the latest Delay said
}

// Ask requests a turn for a pod's step. A turn to publish comes only while the volume is staged.
func (m *Machine) Ask(ticket Ticket, id Use, purpose Purpose, now time.Time) {
	if purpose == Unpublish {
		// The Machine knows the volume even if its record has been damaged since.
		u := m.find(id.is)
		if u == nil {
			u = m.find(id.samePlace)
		}
		if u == nil {
			u = m.addFound(FoundUse{Use: id})
		}
		id = u.Use
	}
	m.requests = append(m.requests, &request{ticket: ticket, use: id, purpose: purpose, since: now})
}

func (m *Machine) request(ticket Ticket) int {
	return slices.IndexFunc(m.requests, func(r *request) bool { return r.ticket == ticket })
}

// Doing notes what a turn is being used for, in case it takes long.
func (m *Machine) Doing(ticket Ticket, reason, doing string) {
	if i := m.request(ticket); i >= 0 {
		m.requests[i].reason, m.requests[i].doing = reason, doing
	}
}

// EndTurn ends a turn, or withdraws the request for it. Changes is nil if the turn was not used.
func (m *Machine) EndTurn(ticket Ticket, changes *Changes) {
	i := m.request(ticket)
	if i < 0 {
		return
	}
	r := m.requests[i]
	if m.requests = slices.Delete(m.requests, i, i+1); !r.granted {
		return
	}
	delete(m.busy, r.use.Volume.Name)
	switch u := m.find(r.use.is); {
	case u == nil || changes == nil:
	case changes.Gone:
		m.drop(r.use.samePlace)
	default:
		u.published, m.volume(u.Volume).size = changes.Published, changes.Size
	}
}

func (m *Machine) answerRequests(now time.Time, d *Decisions) {
	m.requests = slices.DeleteFunc(m.requests, func(r *request) (refused bool) {
		if !r.granted {
			if refusal := m.answer(r, now, d); refusal != nil {
				d.Turns = append(d.Turns, Turn{Ticket: r.ticket, Refusal: refusal})
				return true
			}
		}
		if deadline := r.since.Add(turnPatience); now.Before(deadline) {
			d.wakeBy(deadline)
		} else if r.doing != r.told {
			r.told = r.doing
			d.Delays = append(d.Delays, Delay{r.use, r.purpose, r.reason, r.doing})
		}
		return false
	})
}

// answer grants the turn, leaves the request to wait, or returns why it is refused.
func (m *Machine) answer(r *request, now time.Time, d *Decisions) (refusal *podspec.Problem) {
	u := m.find(r.use.is)
	if u == nil || r.purpose == Publish && u.want == nil {
		return podspec.Problemf("", "the pod no longer has the volume")
	}
	v := m.volume(u.Volume)
	if r.purpose == Publish {
		switch state := m.readiness(v, u, now, d); state.Phase {
		case plan.VolumeFailed:
			return &state.Problem
		case plan.VolumeWaiting:
			r.doing = state.Problem.Message
			return nil
		}
	} else if m.expectsDriver(v, now, d) {
		return nil
	}
	if m.busy[v.Name] {
		r.doing = "waiting for another call about the volume to end"
		return nil
	}
	m.busy[v.Name], r.granted = true, true
	d.Turns = append(d.Turns, Turn{
		Ticket: r.ticket, Volume: v.Volume, Label: u.label, PublishContext: v.publishContext,
		Shared:  slices.ContainsFunc(m.otherPods(v, u), func(other *use) bool { return other.published != Undone }),
		Changes: Changes{Published: u.published, Size: v.size},
	})
	return nil
}
