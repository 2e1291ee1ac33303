package machine

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"cleat/internal/base/amount"
	"cleat/internal/evict/pressure"
)

// signals is in order of urgency.
var signals = []pressure.Signal{
	pressure.MemoryAvailable, pressure.AllocatableMemoryAvailable, pressure.PIDAvailable,
	pressure.NodeFSAvailable, pressure.ImageFSAvailable, pressure.NodeFSInodesFree, pressure.ImageFSInodesFree,
}

// thresholds lists the hard ones first, and each kind in order of urgency.
func thresholds(options Options) ([]pressure.Threshold, error) {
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
	_, explicit := hard[pressure.AllocatableMemoryAvailable]
	if !explicit && options.EnforcesAllocatable {
		hard[pressure.AllocatableMemoryAvailable], reclaim[pressure.AllocatableMemoryAvailable] = hard[pressure.MemoryAvailable], reclaim[pressure.MemoryAvailable]
	}
	var hards, softs []pressure.Threshold
	for _, signal := range signals {
		if below := hard[signal]; enables(below) {
			hards = append(hards, pressure.Threshold{Signal: signal, Below: below, Hard: true, MinReclaim: reclaim[signal]})
		}
		if below := soft[signal]; enables(below) {
			text := options.EvictionSoftGracePeriod[string(signal)]
			grace, err := time.ParseDuration(text)
			if err != nil || grace < 0 {
				return nil, fmt.Errorf("evictionSoftGracePeriod: %s has a soft threshold and needs a duration such as 90s, not %q", signal, text)
			}
			softs = append(softs, pressure.Threshold{Signal: signal, Below: below, Grace: grace, MinReclaim: reclaim[signal]})
		}
	}
	return append(hards, softs...), nil
}

// enables is false for 0% and 100%, which are both documented ways to turn a threshold off.
func enables(below pressure.Amount) bool { return below != pressure.Amount{} && below.Percent != 100 }

func amounts(field string, given map[string]string) (map[pressure.Signal]pressure.Amount, error) {
	parsed := map[pressure.Signal]pressure.Amount{}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if name == "containerfs.available" || name == "containerfs.inodesFree" {
			slog.Warn("Containers' file system follows the threshold of nodefs or imagefs, whichever holds it", "field", field, "unused", name)
			continue
		}
		if !slices.Contains(signals, pressure.Signal(name)) {
			return nil, fmt.Errorf("%s: %q is not one of %v", field, name, signals)
		}
		below, ok := parseAmount(given[name])
		if !ok {
			return nil, fmt.Errorf("%s: %s: %q is neither a quantity such as 100Mi nor a share from 0%% to 100%%", field, name, given[name])
		}
		parsed[pressure.Signal(name)] = below
	}
	return parsed, nil
}

func parseAmount(text string) (pressure.Amount, bool) {
	if number, isShare := strings.CutSuffix(text, "%"); isShare {
		percent, err := strconv.ParseFloat(number, 64)
		return pressure.Amount{Percent: percent}, err == nil && percent >= 0 && percent <= 100
	}
	const most = 1 << 60 // leaves room to add two amounts
	quantity, err := amount.Parse(text)
	if err != nil || quantity.Sign() < 0 || quantity.AsApproximateFloat64() > most {
		return pressure.Amount{}, false
	}
	return pressure.Amount{Number: quantity.Value()}, true
}
