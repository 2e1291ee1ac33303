// Package pressure decides when a node is short of memory, disk or process IDs, and what has to give. It is pure:
// package evict brings the measurements and the time, and carries out what is decided here.
package pressure

import "time"

// Signal names something that a node can run out of.
type Signal string

// The signals, as the configuration spells them.
const (
	MemoryAvailable            Signal = "memory.available"
	AllocatableMemoryAvailable Signal = "allocatableMemory.available"
	NodeFSAvailable            Signal = "nodefs.available"
	NodeFSInodesFree           Signal = "nodefs.inodesFree"
	ImageFSAvailable           Signal = "imagefs.available"
	ImageFSInodesFree          Signal = "imagefs.inodesFree"
	PIDAvailable               Signal = "pid.available"
)

// Amount is a number or a share of some capacity.
type Amount struct {
	Number  int64
	Percent float64
}

// Of is the amount for a given capacity.
func (a Amount) Of(capacity int64) int64 { return a.Number + int64(a.Percent*float64(capacity)/100) }

// Threshold says when a signal calls for eviction.
type Threshold struct {
	Signal Signal
	Below  Amount
	Hard   bool
	// Grace is how long a soft threshold must stay crossed.
	Grace time.Duration
	// MinReclaim is how far above the threshold the signal must come before eviction stops.
	MinReclaim Amount
}

// Level is how much is left of something.
type Level struct{ Available, Capacity int64 }
