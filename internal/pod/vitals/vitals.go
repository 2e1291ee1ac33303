// Package vitals judges a running container by its cgroup's counters, which show trouble that its status does not. It is pure.
package vitals

import "time"

const (
	// Interval is how often each container is read when nobody asks.
	Interval = time.Minute
	// shortest is the least time over which throttling is judged.
	shortest = Interval / 2
	// lingers is how long a kill counts against a container.
	lingers = 10 * time.Minute
	// retell is when an event is sent again. The API server keeps one for as long.
	retell = time.Hour
)

// Reading is an instance's counters at one moment. They never fall.
type Reading struct {
	At    time.Time
	Kills int64 // processes that the kernel killed for memory
	// The pod's quota is the sum of its containers', and the kernel charges a wait to whichever ran out first.
	Own, Pod Quota
}

// Quota is how a cgroup has fared under its CPU quota.
type Quota struct {
	Periods          int64 // in which it had work
	ThrottledPeriods int64
	Time             time.Duration // that it was throttled for
}

func (q Quota) since(old Quota) Quota {
	return Quota{q.Periods - old.Periods, q.ThrottledPeriods - old.ThrottledPeriods, q.Time - old.Time}
}

// Chart is what an instance's readings add up to.
type Chart struct {
	Latest Reading
	// The latest kill came between these two, as the kernel keeps only a count.
	KilledAfter, KilledBy time.Time

	older, newer                     Reading // throttling is judged from older, which is at least shortest ago once the chart is that old
	started, toldKill, toldThrottled time.Time
}

// Begin is the chart of an instance that has not been read.
func Begin(startedAt time.Time) Chart {
	return Chart{Latest: Reading{At: startedAt}, started: startedAt}
}

// With adds a reading.
func (c Chart) With(r Reading) Chart {
	if r.Kills > c.Latest.Kills {
		c.KilledAfter, c.KilledBy = c.Latest.At, r.At
	}
	if c.newer.At.IsZero() { // the pod's counters may be older than the instance
		c.older, c.newer = r, r
	} else if r.At.Sub(c.newer.At) >= shortest {
		c.older, c.newer = c.newer, r
	}
	c.Latest = r
	return c
}

// KilledLately is false for a kill that may be old, as one from before the agent started.
func (c Chart) KilledLately() bool {
	return c.Latest.Kills > 0 && c.Latest.At.Sub(c.KilledAfter) < lingers
}

// Throttling is what a CPU limit has lately cost an instance.
type Throttling struct {
	Over    time.Duration
	Percent int64 // of the periods in which it had work
}

// Throttling reports whether the limit holds the instance back heavily. One that rarely works may hit its limit
// whenever it does, and still lose little, so the time that it lost counts too.
func (c Chart) Throttling() (throttling Throttling, heavy bool) {
	own, pod := c.Latest.Own.since(c.older.Own), c.Latest.Pod.since(c.older.Pod)
	if busy := 2*own.Periods >= pod.Periods; busy { // a neighbour's work is not held against one that mostly rests
		own.ThrottledPeriods, own.Time = min(max(own.ThrottledPeriods, pod.ThrottledPeriods), own.Periods), own.Time+pod.Time
	}
	throttling = Throttling{Over: c.Latest.At.Sub(c.older.At), Percent: 100 * own.ThrottledPeriods / max(own.Periods, 1)}
	return throttling, throttling.Over >= shortest && throttling.Percent >= 50 && own.Time >= throttling.Over/4
}

// Lately is Throttling or, until there are two readings, what the instance's own quota has cost it since its start.
func (c Chart) Lately() Throttling {
	if throttling, _ := c.Throttling(); throttling.Over >= shortest {
		return throttling
	}
	own := c.Latest.Own
	return Throttling{Over: c.Latest.At.Sub(c.started), Percent: 100 * own.ThrottledPeriods / max(own.Periods, 1)}
}

// News is what is worth an event now.
type News struct{ Kill, Throttling bool }

// Tell returns the news, and the chart that has told it. A short burst at the start is none.
func (c Chart) Tell() (Chart, News) {
	now := c.Latest.At
	_, heavy := c.Throttling()
	news := News{
		Kill:       c.KilledLately() && now.Sub(c.toldKill) >= retell,
		Throttling: heavy && now.Sub(c.started) >= Interval && now.Sub(c.toldThrottled) >= retell,
	}
	if news.Kill {
		c.toldKill = now
	}
	if news.Throttling {
		c.toldThrottled = now
	}
	return c, news
}
