package podspec

import "time"

// LongestTokenAge is when a service account token is replaced, however long it would last.
const LongestTokenAge = 24 * time.Hour

// TokenLife is the span of a service account token. It is zero for none.
type TokenLife struct {
	RefreshAt time.Time `json:"refreshAt"`
	Expires   time.Time `json:"expires"`
}

// IsDue reports whether to ask for another. A clock that has been set back by more than the token can tell counts too.
func (t TokenLife) IsDue(now time.Time) bool {
	return !now.Before(t.RefreshAt) || t.RefreshAt.Sub(now) > LongestTokenAge
}

// Serves reports whether a pod gets the token while no other can be had. On a node that is to work offline, a pod had
// better start with an expired one than not at all.
func (t TokenLife) Serves(now time.Time, offlineRecovery bool) bool {
	return now.Before(t.Expires) || offlineRecovery && !t.Expires.IsZero()
}
