package stats

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"cleat/internal/base/sched"
)

// patience is how long a request waits for all its slow measurements. It goes without those that take longer.
const patience = 5 * time.Second

// cache holds measurements that are costly, or that can hang on a dead disk or server. However many requests come,
// each is taken at most once in a lifetime, and never twice at once.
type cache[K comparable, V any] struct {
	lifetime time.Duration

	mu      sync.Mutex
	entries map[K]*measurement[V]
	sweptAt time.Time
}

type measurement[V any] struct {
	done chan struct{}
	// These may be read once done is closed.
	value   V
	err     error
	expires time.Time
}

func (m *measurement[V]) expired(now time.Time) bool {
	select {
	case <-m.done:
		return !now.Before(m.expires)
	default:
		return false
	}
}

// start returns the measurement that is fresh or under way, or else begins one.
func (c *cache[K, V]) start(key K, measure func(context.Context) (V, error)) *measurement[V] {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if now.Sub(c.sweptAt) > c.lifetime { // forgets pods that have gone
		maps.DeleteFunc(c.entries, func(_ K, m *measurement[V]) bool { return m.expired(now) })
		c.sweptAt = now
	}
	if m := c.entries[key]; m != nil && !m.expired(now) {
		return m
	}
	if c.entries == nil {
		c.entries = map[K]*measurement[V]{}
	}
	m := &measurement[V]{done: make(chan struct{})}
	c.entries[key] = m
	go func() {
		defer close(m.done)
		const longest, restFactor = 10 * time.Minute, 9
		ctx, cancel := context.WithTimeout(context.Background(), longest) // it outlives the request, for the next to use
		defer cancel()
		m.err = sched.Isolate(slog.Default(), func() (err error) {
			m.value, err = measure(ctx)
			return err
		})
		m.expires = time.Now().Add(max(c.lifetime, restFactor*time.Since(now)))
	}()
	return m
}

// await returns the value, unless the measurement failed or is still under way when the context ends.
func (m *measurement[V]) await(ctx context.Context) (value V, ok bool) {
	select {
	case <-m.done:
	case <-ctx.Done():
	}
	select {
	case <-m.done:
		return m.value, m.err == nil
	default:
		return value, false
	}
}
