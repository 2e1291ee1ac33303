package machine

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
)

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

// signals is in order of urgency.
var signals = []Signal{
	MemoryAvailable, AllocatableMemoryAvailable, PIDAvailable,
	NodeFSAvailable, ImageFSAvailable, NodeFSInodesFree, ImageFSInodesFree,
}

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

// thresholds lists the hard ones first, and each kind in order of urgency.
func thresholds(options Options) ([]Threshold, error) {
	hard, err := amounts("evictionHard", options.EvictionHard)
	if err != nil {
		return nil, err
	}
	soft, err := amounts("evictionSoft", options.EvictionSoft)
	if err != nil {
		return nil, err
	}
	reclaim, err := amounts("evictionMinimumReclaim", options.EvictionMinimumReclaim)
	if err != nil {
		return nil, err
	}
	// Pods can fill their own cgroup while the node still has memory, so the margin applies there too.
	_, explicit := hard[AllocatableMemoryAvailable]
	if !explicit && options.EnforcesAllocatable {
		hard[AllocatableMemoryAvailable], reclaim[AllocatableMemoryAvailable] = hard[MemoryAvailable], reclaim[MemoryAvailable]
	}
	var hards, softs []Threshold
	for _, signal := range signals {
		if below := hard[signal]; enables(below) {
			hards = append(hards, Threshold{Signal: signal, Below: below, Hard: true, MinReclaim: reclaim[signal]})
		}
		if below := soft[signal]; enables(below) {
			text := options.EvictionSoftGracePeriod[string(signal)]
			grace, err := time.ParseDuration(text)
			if err != nil || grace < 0 {
				return nil, fmt.Errorf("evictionSoftGracePeriod: %s has a soft threshold and needs a duration such as 90s, not %q", signal, text)
			}
			softs = append(softs, Threshold{Signal: signal, Below: below, Grace: grace, MinReclaim: reclaim[signal]})
		}
	}
	return append(hards, softs...), nil
}

// enables is false for 0% and 100%, which are both documented ways to turn a threshold off.
func enables(below Amount) bool { return below != Amount{} && below.Percent != 100 }

func amounts(field string, given map[string]string) (map[Signal]Amount, error) {
	parsed := map[Signal]Amount{}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if name == "containerfs.available" || name == "containerfs.inodesFree" {
			slog.Warn("Containers' file system follows the threshold of nodefs or imagefs, whichever holds it", "field", field, "unused", name)
			continue
		}
		if !slices.Contains(signals, Signal(name)) {
			return nil, fmt.Errorf("%s: %q is not one of %v", field, name, signals)
		}
		amount, ok := parseAmount(given[name])
		if !ok {
			return nil, fmt.Errorf("%s: %s: %q is neither a quantity such as 100Mi nor a share from 0%% to 100%%", field, name, given[name])
		}
		parsed[Signal(name)] = amount
	}
	return parsed, nil
}

func parseAmount(text string) (Amount, bool) {
	if number, isShare := strings.CutSuffix(text, "%"); isShare {
		percent, err := strconv.ParseFloat(number, 64)
		return Amount{Percent: percent}, err == nil && percent >= 0 && percent <= 100
	}
	const most = 1 << 60 // leaves room to add two amounts
	quantity, err := resource.ParseQuantity(text)
	if err != nil || quantity.Sign() < 0 || quantity.AsApproximateFloat64() > most {
		return Amount{}, false
	}
	return Amount{Number: quantity.Value()}, true
}
