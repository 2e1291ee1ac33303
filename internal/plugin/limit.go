package plugin

import (
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Limit keeps a local client in a tight loop from taking the agent's time. Its rate and its error are the upstream kubelet's.
type Limit struct{ tokens *rate.Limiter }

// NewLimit allows 100 calls a second, and bursts of 10.
func NewLimit() Limit { return Limit{rate.NewLimiter(100, 10)} }

// Admit returns the answer for a call that is one too many.
func (l Limit) Admit() error {
	if l.tokens.Allow() {
		return nil
	}
	return status.Error(codes.ResourceExhausted, "rejected by rate limit")
}
