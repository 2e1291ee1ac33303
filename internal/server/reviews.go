package server

import (
	"context"
	"crypto/sha256"
	"errors"
	"log/slog"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/cache"
)

const (
	reviewTimeout = 10 * time.Second
	reviewsKept   = 1024
	// Anyone who can reach the port can cause a review, so they have a rate limit apart from the agent's other requests.
	reviewsPerSecond = 20
	reviewBurst      = 100
)

var errTooManyReviews = errors.New("too many callers are waiting to be checked")

// digest stands for a question, so that no token stays in memory.
type digest = [sha256.Size]byte

// reviews remembers the API server's answers to one kind of question. A yes comes with a T.
type reviews[T any] struct {
	// A flood of bad credentials can push out only other refusals.
	granted, refused       *cache.LRUExpireCache
	grantedFor, refusedFor time.Duration

	asking   singleflight.Group
	limit    *rate.Limiter
	warnings rate.Sometimes
}

type answer[T any] struct {
	value T
	yes   bool
}

func newReviews[T any](grantedFor, refusedFor time.Duration) *reviews[T] {
	return &reviews[T]{
		granted: cache.NewLRUExpireCache(reviewsKept), grantedFor: grantedFor,
		refused: cache.NewLRUExpireCache(reviewsKept), refusedFor: refusedFor,
		limit:    rate.NewLimiter(reviewsPerSecond, reviewBurst),
		warnings: rate.Sometimes{Interval: time.Minute},
	}
}

// ask answers from memory or else by a review, which callers with the same question share. Failures are not remembered.
func (r *reviews[T]) ask(ctx context.Context, question digest, review func(context.Context) (T, bool, error)) (T, bool, error) {
	shared, err, _ := r.asking.Do(string(question[:]), func() (any, error) {
		if known, ok := r.granted.Get(question); ok {
			return known, nil
		}
		if known, ok := r.refused.Get(question); ok {
			return known, nil
		}
		if !r.limit.Allow() {
			return nil, errTooManyReviews
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviewTimeout)
		defer cancel()
		value, yes, err := review(ctx)
		switch {
		case err != nil:
			r.warnings.Do(func() { slog.Warn("Refusing callers of the kubelet API who cannot be checked", "err", err) })
			return nil, err
		case yes:
			r.granted.Add(question, answer[T]{value, true}, r.grantedFor)
		default:
			r.refused.Add(question, answer[T]{}, r.refusedFor)
		}
		return answer[T]{value, yes}, nil
	})
	known, _ := shared.(answer[T])
	return known.value, known.yes, err
}
