package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

// Probing decides, for one probe step, when each attempt is made and what the attempts add up to. It counts time from
// the beginning of the step, so that setting the clock changes nothing.
type Probing struct {
	kind    Kind
	probe   *v1.Probe
	passing bool

	counted    time.Duration   // when the next attempt that counts is due
	early      []time.Duration // attempts whose failure does not count, in order
	spareUntil time.Duration

	passes, failures int32
}

const (
	// earlyUntil ends the early attempts. A container that takes longer does not notice a second more.
	earlyUntil = 4 * time.Second
	// longestUnready is the most that an unready container waits for an attempt, whatever the period. Upstream's resync
	// has the same effect.
	longestUnready = time.Minute
)

// Begin starts the step's count.
func (a ProbeArgs) Begin(kind Kind, probe *v1.Probe, now time.Time) *Probing {
	r := &Probing{kind: kind, probe: probe, passing: a.Passing, counted: a.First.Sub(now), spareUntil: a.SpareUntil.Sub(now)}
	if a.EarlyFrom.IsZero() {
		return r
	}
	gap := 125 * time.Millisecond
	if probe.Exec != nil { // a command costs far more than a connection
		gap = 500 * time.Millisecond
	}
	from := a.EarlyFrom.Sub(now)
	for r.early = []time.Duration{from}; gap <= earlyUntil && gap < periodOf(probe); gap *= 2 {
		r.early = append(r.early, from+gap)
	}
	return r
}

func periodOf(probe *v1.Probe) time.Duration { return seconds(max(probe.PeriodSeconds, 1)) }

// Next is when to make the next attempt. The failure of an early one counts for nothing.
func (r *Probing) Next() (at time.Duration, early bool) {
	if len(r.early) > 0 && r.early[0] < r.counted {
		return r.early[0], true
	}
	return r.counted, false
}

// Steady reports whether the container has just passed, as it did before.
func (r *Probing) Steady() bool { return r.passing && r.passes > 0 }

// Passed notes an attempt, and reports whether that ends the step with a yes.
func (r *Probing) Passed(began time.Duration) (done bool) {
	// A threshold asks for passes that are well apart, so the first early attempts end here.
	r.counted, r.early = began+periodOf(r.probe), nil
	r.passes, r.failures = min(r.passes+1, max(r.probe.SuccessThreshold, 1)), 0
	r.hurryUnready(began)
	return r.passes >= r.probe.SuccessThreshold && !r.passing
}

// Failed notes an attempt, and reports whether that ends the step with a no.
func (r *Probing) Failed(began, ended time.Duration) (done bool) {
	_, early := r.Next()
	if r.Skipped(began, ended); early {
		return false
	}
	r.passes, r.failures = 0, min(r.failures+1, max(r.probe.FailureThreshold, 1))
	mayFail := r.passing || r.kind == ProbeStartup
	switch {
	case !mayFail || r.failures < r.probe.FailureThreshold:
		return false
	case began < r.spareUntil:
		r.counted = min(r.counted, r.spareUntil)
		return false
	}
	return true
}

// Skipped notes an attempt that says nothing about the container.
func (r *Probing) Skipped(began, ended time.Duration) {
	if _, early := r.Next(); !early {
		r.counted = began + periodOf(r.probe)
	}
	r.early = slices.DeleteFunc(r.early, func(at time.Duration) bool { return at <= ended })
	r.hurryUnready(ended)
}

func (r *Probing) hurryUnready(latest time.Duration) {
	unready := r.kind == ProbeReadiness && !r.passing
	if unready && len(r.early) == 0 && r.counted > latest+longestUnready {
		r.early = append(r.early, latest+longestUnready)
	}
}
