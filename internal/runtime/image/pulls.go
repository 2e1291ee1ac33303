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
	"cleat/internal/pod/podspec"
)

// pulls runs each distinct pull once, within the node's limits, for as long as some pod waits for it.
type pulls struct {
	slots *semaphore.Weighted
	pace  *rate.Limiter
	// rationed means that there are only so many slots.
	rationed bool
	// sharesOutages fails the pulls that queued behind one which did not reach their registry. Each could take half a
	// minute to find that out, while its pod has an image to fall back on.
	sharesOutages bool

	mu      sync.Mutex
	running map[string]*flight
}

type flight struct {
	registry string
	outage   error // found by another while this one was under way
	users    int
	cancel   context.CancelFunc
	done     chan struct{} // closed once the fields below are set
	image    *runtimeapi.Image
	took     time.Duration
	err      error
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
	return &pulls{
		slots: semaphore.NewWeighted(slots), pace: rate.NewLimiter(pace, max(1, int(options.RegistryBurst))),
		rationed: slots < math.MaxInt64, sharesOutages: options.OfflineRecovery, running: map[string]*flight{},
	}
}

// areSpare reports whether a pull that nobody waits for yet would hold up no other.
func (p *pulls) areSpare() bool {
	return !p.rationed && (p.pace.Limit() == rate.Inf || p.pace.Tokens() > float64(p.pace.Burst())/2)
}

// join waits for the pull of that key, which it starts if nobody has.
func (p *pulls) join(ctx context.Context, key, registry string, fetch fetchFunc) (*runtimeapi.Image, time.Duration, error) {
	defer sched.Unrecoverable()
	p.mu.Lock()
	f := p.running[key]
	if f == nil {
		own, cancel := context.WithCancel(context.WithoutCancel(ctx))
		f = &flight{registry: registry, cancel: cancel, done: make(chan struct{})}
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
	if f.err = p.outageFor(f); f.err != nil {
		return
	}
	if f.err = p.pace.Wait(ctx); f.err != nil {
		return
	}
	began := time.Now()
	f.image, f.err = fetch(ctx)
	f.took = time.Since(began)
	if p.sharesOutages && f.err != nil && podspec.ProblemOf(f.err, "").Cause == podspec.RegistryUnreachable {
		p.shareOutage(f.registry)
	}
}

func (p *pulls) outageFor(f *flight) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return f.outage
}

// shareOutage leaves out the failure's own words, which name another pod's image.
func (p *pulls) shareOutage(registry string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range p.running {
		if f.registry == registry {
			f.outage = &podspec.Problem{Cause: podspec.RegistryUnreachable, Message: "the pull before this one could not reach " + registry}
		}
	}
}
