package recorder

import (
	"time"

	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
)

// chapterSize is where a file ends, so that the ring can drop a long life in parts.
const chapterSize = 128 << 10

// chapter is the file that a pod's entries, or the node's, are added to.
type chapter struct {
	name name // zero before the first write, and after one that failed
	// size is what has been written, and opening how much of that came at once.
	size, opening int
	// since is when it took over from the one before, if it did.
	since  time.Time
	scribe flight.Scribe
}

// isFull keeps a very large pod from filling the ring with beginnings.
func (c *chapter) isFull() bool { return c.size > max(chapterSize, 2*c.opening) }

// extend writes to the chapter. If that is full or lost, it begins one with the given name.
func (r *Recorder) extend(c *chapter, fresh name, render func(out []byte) []byte) {
	if c.name != (name{}) && !c.isFull() {
		if out := render(r.buffer[:0]); len(out) == 0 || r.ring.extend(c.name, c.size, out) {
			c.size, r.buffer = c.size+len(out), out
			return
		}
	}
	header := r.header
	header.OfNode, c.scribe = fresh.kind == ofNode, flight.Scribe{}
	r.buffer = render(flight.AppendHeader(r.buffer[:0], header))
	c.name, c.size, c.opening = r.ring.begin(fresh, r.buffer), len(r.buffer), len(r.buffer)
}

func (r *Recorder) writeEvents(events []explain.NodeEvent) {
	r.extend(&r.node, name{kind: ofNode}, func(out []byte) []byte {
		for _, event := range events {
			out = flight.AppendEvent(out, event)
		}
		return out
	})
}

func (r *Recorder) writeMoments(moments []*flight.Moment) {
	first, last := moments[0], moments[len(moments)-1]
	c := r.pods[last.Pod.UID]
	if c == nil {
		c = &chapter{}
		r.pods[last.Pod.UID] = c
	}
	if c.isFull() {
		c.since = first.At.Add(-time.Minute) // an exit is older than the moment that shows it
	}
	r.extend(c, podName(last.Pod), func(out []byte) []byte {
		for _, moment := range moments {
			out = c.scribe.Append(out, moment)
		}
		return out
	})
	for _, moment := range moments {
		if c.name.kind == ofPod && moment.HasIncidentSince(c.since) {
			c.name = r.ring.markFailed(c.name)
		}
	}
	if last.Gone {
		delete(r.pods, last.Pod.UID)
	}
}
