package routing

import "time"

const (
	// settling is how long the cluster's own routing has to look right. A service proxy takes a moment to follow.
	settling = 5 * time.Second
	// LongestHandover is for a cluster that has no service proxy or no DNS. It outlasts the back-off of one that crashed.
	LongestHandover = 10 * time.Minute
)

// Duties are the parts of the cluster's work that the node does in its place.
type Duties struct{ Routes, Names bool }

// Findings is what a look at the cluster's own routing shows.
type Findings struct {
	Proxy     bool // a Service's address leads somewhere without the node's help
	DNS       bool // the cluster's DNS knows its names
	Endpoints bool // the cluster has this node's pods at their present addresses
}

// Handover decides the node's Duties. The zero value has none.
type Handover struct {
	Duties
	// Since when each has held without a break, or zero.
	connected, proxyRight, dnsRight time.Time
}

// Begin takes on all duties, because the cluster's routing cannot be right.
func (h *Handover) Begin() { *h = Handover{Duties: Duties{Routes: true, Names: true}} }

// Saw gives up each duty once the cluster can do it. connected means that the API server answers.
func (h *Handover) Saw(found Findings, connected bool, now time.Time) {
	heldFor := func(since *time.Time, holds bool) time.Duration {
		switch {
		case !holds:
			*since = time.Time{}
			return 0
		case since.IsZero() || since.After(now):
			*since = now
		}
		return now.Sub(*since)
	}
	overdue, caughtUp := heldFor(&h.connected, connected) >= LongestHandover, connected && found.Endpoints
	h.Routes = heldFor(&h.proxyRight, caughtUp && found.Proxy) < settling && h.Routes && !overdue
	h.Names = heldFor(&h.dnsRight, caughtUp && found.DNS) < settling && h.Names && !overdue
}
