package server

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// The rate is what the upstream kubelet allows by default.
const (
	reviewsPerSecond = 50
	reviewBurst      = 100
	longestWait      = 10 * time.Second
)

var errTooManyReviews = errors.New("too many callers are waiting to be checked")

// turns shares out a rate of reviews evenly among callers' addresses. Each address has a line, and only the first in a
// line waits for the rate, so one that floods the port delays another by a single review.
type turns struct {
	limit *rate.Limiter

	mu    sync.Mutex
	lines map[string]*line // by address, while somebody waits
}

type line struct {
	first   chan struct{} // one slot
	waiting int
}

func newTurns() *turns {
	return &turns{limit: rate.NewLimiter(reviewsPerSecond, reviewBurst), lines: map[string]*line{}}
}

func (t *turns) wait(ctx context.Context, address string) error {
	l := t.join(address)
	defer t.leave(address)
	limited, cancel := context.WithTimeout(ctx, longestWait)
	defer cancel()
	select {
	case l.first <- struct{}{}:
		defer func() { <-l.first }()
		if t.limit.Wait(limited) == nil {
			return nil
		}
	case <-limited.Done():
	}
	return errTooManyReviews
}

func (t *turns) join(address string) *line {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lines[address]
	if l == nil {
		l = &line{first: make(chan struct{}, 1)}
		t.lines[address] = l
	}
	l.waiting++
	return l
}

func (t *turns) leave(address string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.lines[address]
	if l.waiting--; l.waiting == 0 {
		delete(t.lines, address)
	}
}
