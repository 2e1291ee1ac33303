package evict

import v1 "k8s.io/api/core/v1"

// Snapshot is what the evictor knew at its latest sample. Nothing in it may be changed.
type Snapshot struct {
	Gauges []Gauge // most urgent first
	// Pressure lists the node conditions that are true. One stays so for the transition period after its cause has gone.
	Pressure []v1.NodeConditionType
}

// Snapshot does no I/O. Ranking tells who would go first.
func (e *Evictor) Snapshot() *Snapshot { return e.latest.Load() }
