package admit

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Candidate is a pod that may be preempted. Its claim is part of the usage.
type Candidate struct {
	UID      types.UID
	Claim    Claim
	QOS      v1.PodQOSClass
	Priority int32
}

type prospect struct {
	Candidate
	frees amounts
}

var qosRank = map[v1.PodQOSClass]int{v1.PodQOSBestEffort: 0, v1.PodQOSBurstable: 1, v1.PodQOSGuaranteed: 2}

// moreImportant sorts by priority and then by class, the highest first.
func moreImportant(a, b prospect) int {
	return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(qosRank[b.QOS], qosRank[a.QOS]))
}

// Victims picks the pods to end so that the claim's resources fit. A pod is taken only if all the less important
// ones together would not do, and no victim could be spared. If even all would not do, it picks none.
func Victims(claim Claim, used *Usage, allocatable v1.ResourceList, candidates []Candidate) (victims []types.UID, enough bool) {
	missing := used.shortfall(claim, allocatable)
	rest := make([]prospect, len(candidates))
	for i, candidate := range candidates {
		rest[i] = prospect{candidate, candidate.Claim.amounts()}
	}
	if len(missing.after(rest)) > 0 {
		return nil, false
	}
	slices.SortFunc(rest, func(a, b prospect) int { return cmp.Or(moreImportant(a, b), cmp.Compare(a.UID, b.UID)) })

	var chosen []prospect
	for len(rest) > 0 {
		equals := 1
		for equals < len(rest) && moreImportant(rest[0], rest[equals]) == 0 {
			equals++
		}
		chosen = append(chosen, cover(missing.after(chosen).after(rest[equals:]), rest[:equals])...)
		rest = rest[equals:]
	}
	// With several resources, later picks can make an earlier one needless.
	for i := 0; i < len(chosen); {
		if others := slices.Concat(chosen[:i], chosen[i+1:]); len(missing.after(others)) == 0 {
			chosen = others
		} else {
			victims = append(victims, chosen[i].UID)
			i++
		}
	}
	return victims, true
}

// cover picks from equals until nothing is missing: each time the pod that helps most and, of those, the smallest.
func cover(missing amounts, equals []prospect) (chosen []prospect) {
	for len(missing) > 0 && len(equals) > 0 {
		names := slices.Sorted(maps.Keys(missing)) // a fixed order, for sums that round alike every time
		help := func(p prospect) (share float64) {
			for _, name := range names {
				share += float64(min(p.frees[name], missing[name])) / float64(missing[name])
			}
			return share
		}
		best := slices.MinFunc(equals, func(a, b prospect) int {
			return cmp.Or(cmp.Compare(help(b), help(a)),
				cmp.Compare(a.frees[v1.ResourceMemory], b.frees[v1.ResourceMemory]),
				cmp.Compare(a.frees[v1.ResourceCPU], b.frees[v1.ResourceCPU]))
		})
		chosen, missing = append(chosen, best), missing.after([]prospect{best})
		equals = slices.DeleteFunc(slices.Clone(equals), func(p prospect) bool { return p.UID == best.UID })
	}
	return chosen
}

// after is what would still be missing with these pods gone.
func (a amounts) after(gone []prospect) amounts {
	left := amounts{}
	for name, n := range a {
		for _, p := range gone {
			n -= p.frees[name]
		}
		if n > 0 {
			left[name] = n
		}
	}
	return left
}
