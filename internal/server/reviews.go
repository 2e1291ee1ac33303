package server

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

const (
	reviewTimeout = 10 * time.Second
	reviewsKept   = 1024
)

var errCallerLeft = errors.New("the caller left before its review")

// digest stands for a question, so that no token stays in memory.
type digest = [sha256.Size]byte

// reviews remembers the API server's answers to one kind of question. A yes comes with a T.
type reviews[T any] struct {
	// A flood of bad credentials can push out only other refusals. An expired yes stays, to mark its caller as known.
	granted, refused       *lru.Cache
	grantedFor, refusedFor time.Duration

	// Anyone who can reach the port can cause a review, so strangers use up neither the rate of known callers
	// nor that of the agent's other requests.
	known, strangers *turns
	asking           singleflight.Group
	warnings         rate.Sometimes
}

type answer[T any] struct {
	value   T
	yes     bool
	expires time.Time
}

type review[T any] func(context.Context) (value T, yes bool, err error)

func newReviews[T any](grantedFor, refusedFor time.Duration) *reviews[T] {
	return &reviews[T]{
		granted: lru.New(reviewsKept), grantedFor: grantedFor,
		refused: lru.New(reviewsKept), refusedFor: refusedFor,
		known: newTurns(), strangers: newTurns(),
		warnings: rate.Sometimes{Interval: time.Minute},
	}
}

// ask answers from memory or else by a review, which callers with the same question share. Failures are not remembered.
func (r *reviews[T]) ask(request *http.Request, question digest, review review[T]) (T, bool, error) {
	for {
		shared, err, _ := r.asking.Do(string(question[:]), func() (any, error) { return r.answer(request, question, review) })
		if errors.Is(err, errCallerLeft) && request.Context().Err() == nil {
			continue // It was another caller's place in line.
		}
		given, _ := shared.(answer[T])
		return given.value, given.yes, err
	}
}

func (r *reviews[T]) answer(request *http.Request, question digest, review review[T]) (answer[T], error) {
	last := r.recall(question)
	if time.Now().Before(last.expires) {
		return last, nil
	}
	queue := r.strangers
	if last.yes {
		queue = r.known
	}
	address, _, _ := net.SplitHostPort(request.RemoteAddr) // The listener is TCP.
	switch err := queue.wait(request.Context(), address); {
	case request.Context().Err() != nil:
		return answer[T]{}, errCallerLeft
	case err != nil:
		return answer[T]{}, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(request.Context()), reviewTimeout)
	defer cancel()
	value, yes, err := review(ctx)
	switch {
	case err != nil:
		r.warnings.Do(func() { slog.Warn("Refusing callers of the kubelet API who cannot be checked", "err", err) })
		return answer[T]{}, err
	case yes:
		r.granted.Add(question, answer[T]{value, true, time.Now().Add(r.grantedFor)})
	default:
		r.granted.Remove(question)
		r.refused.Add(question, answer[T]{expires: time.Now().Add(r.refusedFor)})
	}
	return answer[T]{value: value, yes: yes}, nil
}

// recall returns the last answer, however old.
func (r *reviews[T]) recall(question digest) answer[T] {
	kept, found := r.granted.Get(question)
	if !found {
		kept, _ = r.refused.Get(question)
	}
	last, _ := kept.(answer[T])
	return last
}
