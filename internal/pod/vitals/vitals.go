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

// Reading is an instance's counters at one moment. They start at zero, and never fall.
type Reading struct {
	At    time.Time
	Kills int64 // processes that the kernel killed for memory
	// Periods counts those of the CPU quota in which the instance had work.
	Periods, ThrottledPeriods int64
	Throttled                 time.Duration
}

// Chart is what an instance's readings add up to.
type Chart struct {
	Latest Reading
	// The latest kill came between these two, as the kernel keeps only a count.
	KilledAfter, KilledBy time.Time

	older, newer                     Reading // throttling is judged from older, which is at least shortest ago once the instance is that old
	started, toldKill, toldThrottled time.Time
}

// Begin is the chart of an instance that has not been read.
func Begin(startedAt time.Time) Chart {
	start := Reading{At: startedAt}
	return Chart{Latest: start, older: start, newer: start, started: startedAt}
}

// With adds a reading.
func (c Chart) With(r Reading) Chart {
	if r.Kills > c.Latest.Kills {
		c.KilledAfter, c.KilledBy = c.Latest.At, r.At
	}
	if r.At.Sub(c.newer.At) >= shortest {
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
	throttling = Throttling{
		Over:    c.Latest.At.Sub(c.older.At),
		Percent: 100 * (c.Latest.ThrottledPeriods - c.older.ThrottledPeriods) / max(c.Latest.Periods-c.older.Periods, 1),
	}
	lost := c.Latest.Throttled - c.older.Throttled
	return throttling, throttling.Over >= shortest && throttling.Percent >= 50 && lost >= throttling.Over/4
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
