package image

import (
	"context"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
)

// pulls runs each distinct pull once, within the node's limits, for as long as some pod waits for it.
type pulls struct {
	slots *semaphore.Weighted
	pace  *rate.Limiter

	mu      sync.Mutex
	running map[string]*flight
}

type flight struct {
	users  int
	cancel context.CancelFunc
	done   chan struct{} // closed once the fields below are set
	image  *runtimeapi.Image
	took   time.Duration
	err    error
}

type fetchFunc func(context.Context) (*runtimeapi.Image, error)

func newPulls(options Options) *pulls {
	slots, pace := int64(math.MaxInt64), rate.Inf
	if options.SerializeImagePulls {
		slots = 1
	} else if options.MaxParallelImagePulls > 0 {
		slots = int64(options.MaxParallelImagePulls)
	}
	if options.RegistryPullQPS > 0 {
		pace = rate.Limit(options.RegistryPullQPS)
	}
	return &pulls{slots: semaphore.NewWeighted(slots), pace: rate.NewLimiter(pace, max(1, int(options.RegistryBurst))), running: map[string]*flight{}}
}

// join waits for the pull of that key, which it starts if nobody has.
func (p *pulls) join(ctx context.Context, key string, fetch fetchFunc) (*runtimeapi.Image, time.Duration, error) {
	defer sched.Unrecoverable()
	p.mu.Lock()
	f := p.running[key]
	if f == nil {
		own, cancel := context.WithCancel(context.WithoutCancel(ctx))
		f = &flight{cancel: cancel, done: make(chan struct{})}
		p.running[key] = f
		go p.fly(own, f, fetch)
	}
	f.users++
	p.mu.Unlock()
	defer p.leave(key, f)

	select {
	case <-f.done:
		return f.image, f.took, f.err
	case <-ctx.Done():
		return nil, 0, ctx.Err()
	}
}

func (p *pulls) leave(key string, f *flight) {
	defer sched.Unrecoverable()
	p.mu.Lock()
	defer p.mu.Unlock()
	f.users--
	if f.users == 0 {
		f.cancel()
	}
	select {
	case <-f.done:
	default:
		if f.users > 0 {
			return
		}
	}
	if p.running[key] == f {
		delete(p.running, key)
	}
}

func (p *pulls) fly(ctx context.Context, f *flight, fetch fetchFunc) {
	defer close(f.done)
	if f.err = p.slots.Acquire(ctx, 1); f.err != nil {
		return
	}
	defer p.slots.Release(1)
	if f.err = p.pace.Wait(ctx); f.err != nil {
		return
	}
	began := time.Now()
	f.image, f.err = fetch(ctx)
	f.took = time.Since(began)
}
