package ledger

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Readmit takes back the verdict on a released pod and books it as it was, or says what stands in the way.
func (l *Ledger) Readmit(uid types.UID) (refusal plan.Holdup) {
	l.step(func() {
		e := l.entries[uid]
		allocation := *e.grant.Allocation
		rejection := cmp.Or(admit.CheckComeback(e.pod, l.node), admit.Fit(allocation.Claim, l.usedWith(l.awaited()), l.allocatable()))
		if held := allocation.UserIDs; held != nil && l.userIDs[held.First] {
			if allocation.UserIDs = l.freeUserIDs(); allocation.UserIDs == nil {
				rejection = cmp.Or(rejection, new(outOfUserIDs))
			}
		}
		if rejection != nil {
			refusal = plan.Holdup{Kind: plan.NodeUnfit, Rejection: *rejection}
			return
		}
		e.ending, e.grant.Verdict = false, nil
		if l.book(e, &allocation); !allocation.Matches(e.pod) && !slices.Contains(l.waiting, e) {
			l.waiting = append(l.waiting, e)
		}
	})
	return refusal
}

// awaited lists the claims of the protected pods that others are making room for.
func (l *Ledger) awaited() (claims []admit.Claim) {
	for _, e := range l.waiting {
		if podspec.IsProtected(e.pod) && e.grant.Holdup.Kind == plan.BehindLeavingPods {
			claims = append(claims, admit.ClaimOf(e.pod))
		}
	}
	return claims
}
