package pressure

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

const slowestSample = 10 * time.Second

// kind is what signals about one resource have in common.
type kind struct {
	resource  v1.ResourceName
	condition v1.NodeConditionType
	// perSecond is how fast a busy pod could use the resource up. It sets how soon the sampler must look again.
	perSecond     float64
	fastestSample time.Duration
}

var (
	memory = kind{v1.ResourceMemory, v1.NodeMemoryPressure, 4 << 30, 100 * time.Millisecond}
	pids   = kind{"pids", v1.NodePIDPressure, 10_000, 100 * time.Millisecond}
	bytes  = kind{v1.ResourceEphemeralStorage, v1.NodeDiskPressure, 500 << 20, time.Second}
	inodes = kind{"inodes", v1.NodeDiskPressure, 20_000, time.Second}

	kinds = map[Signal]kind{
		MemoryAvailable: memory, AllocatableMemoryAvailable: memory, PIDAvailable: pids,
		NodeFSAvailable: bytes, ImageFSAvailable: bytes,
		NodeFSInodesFree: inodes, ImageFSInodesFree: inodes,
	}
)

// Condition is the pressure that the signal raises.
func (s Signal) Condition() v1.NodeConditionType { return kinds[s].condition }

// InBytes reports whether the signal measures bytes. The others count inodes or processes.
func (s Signal) InBytes() bool { return kinds[s] == memory || kinds[s] == bytes }

// OnDisk reports whether the signal is about a file system.
func (s Signal) OnDisk() bool { return kinds[s].condition == v1.NodeDiskPressure }

// Resource names what the signal measures, as events and messages do.
func (s Signal) Resource() v1.ResourceName { return kinds[s].resource }

// Gauge is one threshold, and where its signal stood at the latest sample.
type Gauge struct {
	Threshold
	Level
	// Known is false if the signal could not be read. Nothing is evicted on ignorance.
	Known bool
	// CrossedAt is when the signal fell below the threshold. It is zero again once the signal has recovered.
	CrossedAt time.Time
	// Acting means that the threshold calls for eviction: it is crossed, and any grace is over.
	Acting bool
}

// Limit is the threshold as a number.
func (g Gauge) Limit() int64 { return g.Below.Of(g.Capacity) }

// Headroom is how far the signal is above the point at which the gauge changes its mind. It is negative below it.
func (g Gauge) Headroom() int64 {
	if g.Acting {
		return g.Available - g.Limit() - g.MinReclaim.Of(g.Capacity)
	}
	return g.Available - g.Limit()
}

// Judge turns samples into pressure.
type Judge struct {
	gauges     []Gauge // most urgent first
	transition time.Duration
	// lastPressed is when each condition that is still true last had a crossed threshold.
	lastPressed map[v1.NodeConditionType]time.Time
}

// NewJudge takes the thresholds, most urgent first, and how long a condition outlasts its cause.
func NewJudge(thresholds []Threshold, transition time.Duration) *Judge {
	j := &Judge{transition: transition, lastPressed: map[v1.NodeConditionType]time.Time{}}
	for _, threshold := range thresholds {
		j.gauges = append(j.gauges, Gauge{Threshold: threshold})
	}
	return j
}

// Observe takes a sample, and returns how long the next one can wait.
func (j *Judge) Observe(now time.Time, levels map[Signal]Level) time.Duration {
	wait := slowestSample
	for condition, last := range j.lastPressed {
		if now.Sub(last) >= j.transition {
			delete(j.lastPressed, condition)
		}
	}
	for i := range j.gauges {
		g := &j.gauges[i]
		g.Level, g.Known = levels[g.Signal]
		kind := kinds[g.Signal]
		if !g.Known || g.Headroom() >= 0 {
			g.CrossedAt, g.Acting = time.Time{}, false
		} else {
			if g.CrossedAt.IsZero() {
				g.CrossedAt = now
			}
			g.Acting, j.lastPressed[kind.condition] = now.Sub(g.CrossedAt) >= g.Grace, now
		}
		switch {
		case !g.CrossedAt.IsZero():
			wait = min(wait, time.Second) // the end of an eviction also brings a sample
		case g.Known:
			seconds := min(float64(g.Headroom())/kind.perSecond, slowestSample.Seconds())
			wait = min(wait, max(kind.fastestSample, time.Duration(seconds*float64(time.Second))))
		}
	}
	return wait
}

// Conditions lists the node conditions that are true, in a fixed order.
func (j *Judge) Conditions() []v1.NodeConditionType {
	var conditions []v1.NodeConditionType
	for condition := range j.lastPressed {
		conditions = append(conditions, condition)
	}
	slices.Sort(conditions)
	return conditions
}

// Pressure is what the rest of the agent hears of the signals.
type Pressure struct {
	Conditions []v1.NodeConditionType
	// DiskIsShort means that a disk calls for eviction now. Its condition outlasts that, and is no reason to delete logs.
	DiskIsShort bool
}

// Pressure sums up the latest sample.
func (j *Judge) Pressure() Pressure {
	_, short := j.Urgent(true)
	return Pressure{j.Conditions(), short}
}

// Urgent finds the threshold to act on first, among those about disks or among the others.
func (j *Judge) Urgent(disk bool) (Gauge, bool) {
	for _, g := range j.gauges {
		if g.Acting && g.Signal.OnDisk() == disk {
			return g, true
		}
	}
	return Gauge{}, false
}

// Overtakes reports whether a hard threshold calls for eviction while this soft one is being relieved.
// It does not wait out the soft one's grace.
func (j *Judge) Overtakes(relieved Threshold) bool {
	gauge, urgent := j.Urgent(relieved.Signal.OnDisk())
	return urgent && gauge.Hard && !relieved.Hard
}

// Gauges returns a copy of them all.
func (j *Judge) Gauges() []Gauge { return slices.Clone(j.gauges) }

// Gauge returns that of one of the judge's thresholds.
func (j *Judge) Gauge(threshold Threshold) Gauge {
	return j.gauges[slices.IndexFunc(j.gauges, func(g Gauge) bool { return g.Threshold == threshold })]
}
