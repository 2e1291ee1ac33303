package ledger

import (
	"cmp"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// settle answers every waiting pod that can be answered, the most important first.
// A grant that shrinks a pod makes room, so it goes round until nothing moves.
func (l *Ledger) settle() {
	slices.SortStableFunc(l.waiting, func(a, b *entry) int {
		return cmp.Or(cmp.Compare(rank(b.pod), rank(a.pod)), podspec.TrueFirst(a.resizesFirst(), b.resizesFirst()))
	})
	for waited := -1; len(l.waiting) > 0 && waited != len(l.waiting); {
		waited = len(l.waiting)
		var promised []admit.Claim // to protected pods that wait for their victims
		l.waiting = slices.DeleteFunc(l.waiting, func(e *entry) bool {
			switch {
			case e.ending:
				return true
			case e.booked:
				return l.resize(e, &promised)
			}
			return l.admit(e, &promised)
		})
	}
}

func rank(pod *v1.Pod) int64 {
	if podspec.IsProtected(pod) {
		return max(int64(podspec.Priority(pod)), podspec.SystemPriority)
	}
	return int64(podspec.Priority(pod))
}

func (e *entry) resizesFirst() bool { return e.booked && podspec.QOS(e.pod) == v1.PodQOSGuaranteed }

// usedWith is the present usage and the given claims.
func (l *Ledger) usedWith(claims []admit.Claim) *admit.Usage {
	used := l.used.Clone()
	for _, claim := range claims {
		used.Add(claim)
	}
	return used
}

// admit reports whether the pod has its answer.
func (l *Ledger) admit(e *entry, promised *[]admit.Claim) bool {
	if l.names[e.name] > 0 {
		l.setGrant(e, plan.Grant{Holdup: plan.Holdup{Kind: plan.BehindOlderSelf}})
		return false
	}
	if rejection := admit.Check(e.pod, l.node); rejection != nil {
		return l.refuse(e, rejection)
	}
	allocation, used := plan.Allocate(e.pod, nil), l.usedWith(*promised)
	short := admit.Fit(allocation.Claim, used, l.allocatable())
	if short == nil {
		if needsUserIDs(e.pod) {
			if allocation.UserIDs = l.freeUserIDs(); allocation.UserIDs == nil {
				return l.refuse(e, new(outOfUserIDs))
			}
		}
		l.book(e, allocation)
		return true
	}

	if still := l.makeRoom(e, allocation.Claim, used); still != nil {
		return l.refuse(e, still)
	}
	if podspec.IsProtected(e.pod) {
		*promised = append(*promised, allocation.Claim)
	}
	l.setGrant(e, plan.Grant{Holdup: plan.Holdup{Kind: plan.BehindLeavingPods, Rejection: *short}})
	return false
}

// makeRoom returns nil if the claim will fit once the pods that are leaving have gone. A protected pod adds to those.
func (l *Ledger) makeRoom(e *entry, claim admit.Claim, used *admit.Usage) *podspec.Rejection {
	for _, other := range l.leaving {
		used.Remove(other.grant.Allocation.Claim)
	}
	still := admit.Fit(claim, used, l.allocatable())
	mayPreempt := still != nil && podspec.IsProtected(e.pod) && still.Shortage.Resource != "" // never for a port
	if mayPreempt && l.preempt(e, claim, used, still.Shortage) {
		return nil
	}
	return still
}

// refuse rejects a pod, and reports whether that is final. A static pod has no other node to go to, so it waits.
func (l *Ledger) refuse(e *entry, rejection *podspec.Rejection) bool {
	switch {
	case podspec.IsStatic(e.pod):
	case admit.RestsOnNodeObject(rejection) && l.options.Refresh != nil && !e.refresh:
		if !e.refreshing {
			e.refreshing = true
			l.after = append(l.after, func() { l.options.Refresh(func() { l.step(func() { e.refresh = true }) }) })
		}
	default:
		if pod := e.pod; l.options.Rejected != nil {
			l.after = append(l.after, func() { l.options.Rejected(pod, rejection.Shortage.Resource) })
		}
		l.giveVerdict(e, rejection.Verdict())
		return true
	}
	l.setGrant(e, plan.Grant{Holdup: plan.Holdup{Kind: plan.NodeUnfit, Rejection: *rejection}})
	return false
}

// preempt ends enough ordinary pods for the claim to fit, if that is possible.
func (l *Ledger) preempt(e *entry, claim admit.Claim, used *admit.Usage, short podspec.Shortage) bool {
	var candidates []admit.Candidate
	for _, other := range l.entries {
		if other.mayBeEnded() && !other.ending {
			candidates = append(candidates, admit.Candidate{
				UID: other.uid, Claim: other.grant.Allocation.Claim, QOS: podspec.QOS(other.pod), Priority: podspec.Priority(other.pod),
			})
		}
	}
	slices.SortFunc(candidates, func(a, b admit.Candidate) int { return cmp.Compare(a.UID, b.UID) })
	victims, enough := admit.Victims(claim, used, l.allocatable(), candidates)
	for _, uid := range victims {
		metrics.Preemptions.WithLabelValues(string(short.Resource)).Inc()
		l.giveVerdict(l.entries[uid], &podspec.Verdict{
			Reason: podspec.ReasonPreempting, Disruption: true,
			Message: fmt.Sprintf("Preempted in order to admit critical pod %s. %s", podspec.FullName(e.pod), short),
		})
	}
	return enough
}

// resize reports whether the pod has what its spec asks for.
func (l *Ledger) resize(e *entry, promised *[]admit.Claim) bool {
	held := e.grant.Allocation
	if held.Matches(e.pod) {
		l.setGrant(e, plan.Grant{Allocation: held})
		return true
	}
	wanted := plan.Allocate(e.pod, held.UserIDs)
	// Only what grows has to fit: a pod may always give something back.
	grown, added := held.Claim.GrowthTo(wanted.Claim)
	others := l.usedWith(*promised)
	others.Remove(held.Claim)
	kind := plan.ResizeInfeasible
	rejection := cmp.Or(admit.CheckResize(held.Apply(e.pod), e.pod, l.node), admit.Fit(grown, &admit.Usage{}, l.allocatable()))
	if rejection == nil && len(grown.Requests) > 0 {
		kind, rejection = plan.ResizeDeferred, admit.Fit(grown, others, l.allocatable())
		switch {
		case l.uncounted:
			rejection = cmp.Or(rejection, &podspec.Rejection{Detail: "Node has yet to count the pods that already run on it"})
		case rejection != nil && podspec.IsProtected(e.pod) && l.makeRoom(e, grown, others) == nil:
			*promised = append(*promised, added)
		}
	}
	if rejection != nil {
		l.setGrant(e, plan.Grant{Allocation: held, Holdup: plan.Holdup{Kind: kind, Rejection: *rejection}})
		return false
	}
	l.book(e, wanted)
	return true
}
