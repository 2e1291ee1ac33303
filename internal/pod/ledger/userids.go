package ledger

import (
	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// UserIDPool is the host IDs that pods' user namespaces may map to: Ranges blocks of PerPod IDs, from First.
type UserIDPool struct {
	First, PerPod, Ranges uint32
}

var outOfUserIDs = podspec.Rejection{Reason: "OutOfUserIDs", Detail: "every range of user IDs for hostUsers: false is in use"}

func needsUserIDs(pod *v1.Pod) bool { return pod.Spec.HostUsers != nil && !*pod.Spec.HostUsers }

// freeUserIDs returns the lowest free range, or nil.
func (l *Ledger) freeUserIDs() *podspec.IDRange {
	pool := l.options.UserIDs
	for i := range pool.Ranges {
		if first := pool.First + i*pool.PerPod; !l.userIDs[first] {
			return &podspec.IDRange{First: first, Length: pool.PerPod}
		}
	}
	return nil
}
