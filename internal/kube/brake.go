package kube

import (
	"context"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	// While the server keeps shedding a kind of request, those go one at a time and this far apart.
	firstGap, widestGap = 250 * time.Millisecond, 5 * time.Second
	// No Retry-After counts for more than longestHold. The lease is held for its usual period at most, or obeying
	// would get the node's pods evicted.
	longestHold, longestLeaseHold = time.Minute, 10 * time.Second
)

// flow is a kind of request. The server sheds by kind, so refused events must not hold up the lease.
type flow struct {
	resource string
	reads    bool
}

func flowOf(request *http.Request) flow {
	f := flow{reads: request.Method == http.MethodGet}
	path := strings.Split(request.URL.Path, "/")
	if i := slices.Index(path, "apis"); i >= 0 && i+3 < len(path) && !slices.Contains(path[:i], "api") {
		path = path[i+3:]
	} else if i := slices.Index(path, "api"); i >= 0 && i+2 < len(path) {
		path = path[i+2:]
	}
	if len(path) > 2 && path[0] == "namespaces" {
		path = path[2:]
	}
	f.resource = path[0]
	return f
}

// brakes spare an overloaded server, whatever the retries of those who ask.
type brakes struct {
	mu sync.Mutex
	on map[flow]*brake
}

type brake struct {
	heldUntil time.Time // by Retry-After
	sheds     int       // in a row
	lastSent  time.Time
	eased     chan struct{} // closed when a request is served
}

// await returns when the request may go. It spends at most half of the request's time, since a request that is
// sent only to be cancelled is load for nothing.
func (b *brakes) await(ctx context.Context, f flow) error {
	wait, eased := b.take(f)
	if wait <= 0 {
		return nil
	}
	if deadline, bounded := ctx.Deadline(); bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	for ; wait > 0; wait, eased = b.take(f) {
		select {
		case <-eased:
		case <-time.After(wait):
		case <-ctx.Done():
			return apierrors.NewTooManyRequests("not sent, because the API server is overloaded", 0)
		}
	}
	return nil
}

// take gives the caller the turn, or says how long to wait for the next.
func (b *brakes) take(f flow) (wait time.Duration, eased <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	on := b.on[f]
	if on == nil {
		return 0, nil
	}
	if wait = time.Until(on.heldUntil); on.sheds > 0 {
		wait = max(wait, time.Until(on.lastSent.Add(retry.Delay(on.sheds, firstGap, widestGap))))
	}
	if wait <= 0 {
		on.lastSent = time.Now()
	}
	return wait, on.eased
}

// answered takes the server's reply to a request.
func (b *brakes) answered(f flow, response *http.Response) {
	code := response.StatusCode
	var asked time.Duration
	if code == http.StatusTooManyRequests || code >= http.StatusInternalServerError {
		asked = retryAfter(response.Header.Get("Retry-After"))
	}
	// A plain 500 may be one object's fault, and a gateway's page is an outage.
	busy := code == http.StatusTooManyRequests || code == http.StatusServiceUnavailable || code == http.StatusGatewayTimeout
	if asked > 0 || busy && !fromGateway(response) {
		b.shed(f, asked)
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if on := b.on[f]; on != nil && on.sheds > 0 {
		close(on.eased)
		on.sheds, on.eased = 0, make(chan struct{})
	}
}

// shed notes that the server turned a request away or let it time out, and for how long it asked to be left alone.
func (b *brakes) shed(f flow, asked time.Duration) {
	longest := longestHold
	if f.resource == "leases" {
		longest = longestLeaseHold
	}
	until := time.Now().Add(min(asked+sched.Jitter(asked/10), longest))
	b.mu.Lock()
	defer b.mu.Unlock()
	on := b.on[f]
	if on == nil {
		on = &brake{lastSent: time.Now(), eased: make(chan struct{})}
		b.on[f] = on
	}
	if on.sheds++; until.After(on.heldUntil) {
		on.heldUntil = until
	}
}

// retryAfter reads the header, which holds seconds or a date.
func retryAfter(header string) time.Duration {
	if seconds, err := strconv.Atoi(header); err == nil {
		return time.Duration(min(max(seconds, 0), math.MaxInt16)) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return min(max(time.Until(date), 0), longestHold)
	}
	return 0
}
