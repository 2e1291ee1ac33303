package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
)

const (
	dialTimeout = 10 * time.Second
	// While the server is away, one watch tries it about this often, on behalf of all.
	scoutPeriod = 2 * time.Second
)

// State is what is known of the connection to the API server.
type State struct {
	Server string
	// Reachable means that the latest request got an answer, of whatever kind. Since is when that last changed.
	Reachable bool
	Since     time.Time
	// LastAnswer is zero if the server has never answered.
	LastAnswer time.Time
	// Failure is why the server counts as unreachable.
	Failure string
	Watches int
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// link carries every request. It knows whether the server is there, spares one that is overloaded, and drops a
// connection that is dead.
type link struct {
	transport http.RoundTripper
	spare     func() (http.RoundTripper, error) // with connections of its own
	dialer    dialFunc
	brakes    brakes
	reads     atomic.Uint64 // on any connection
	watches   atomic.Int32
	patient   atomic.Int32 // how many follow a patient Selection
	connected atomic.Bool
	dialing   chan struct{} // held by the request that opens the first connection
	scouting  chan struct{} // held by the watch that will try an absent server next

	examining  atomic.Bool
	suspected  atomic.Uint64 // if not zero, connections that have read nothing since this count of reads may be dead
	suspicions *rate.Limiter

	mu      sync.Mutex
	conns   map[*conn]struct{}
	state   State
	back    chan struct{} // nil unless the server is away; closed on its return
	changed func(State)

	refused chan struct{} // closed once a connection has been
	refuse  func()
}

func newLink(server string, dialer dialFunc) *link {
	if dialer == nil {
		dialer = (&net.Dialer{Timeout: dialTimeout, KeepAlive: 30 * time.Second}).DialContext
	}
	refused := make(chan struct{})
	return &link{
		refused: refused, refuse: sync.OnceFunc(func() { close(refused) }),
		dialer: dialer, dialing: make(chan struct{}, 1), scouting: make(chan struct{}, 1), conns: map[*conn]struct{}{},
		brakes: brakes{on: map[flow]*brake{}}, suspicions: rate.NewLimiter(rate.Every(suspicionPeriod), 1),
		state: State{Server: server, Since: time.Now(), Failure: "not contacted yet"},
	}
}

func (l *link) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, kind := request.Context(), flowOf(request)
	if err := l.brakes.await(ctx, kind); err != nil {
		return nil, err
	}
	if !l.connected.Load() {
		// Left alone, each of a hundred waiting requests would do a TLS handshake of its own.
		select {
		case l.dialing <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		release := sync.OnceFunc(func() { <-l.dialing })
		defer release()
		request = request.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
			GotConn: func(httptrace.GotConnInfo) { l.connected.Store(true); release() },
		}))
	}

	began, reads := time.Now(), l.reads.Load()
	response, err := l.transport.RoundTrip(request)
	code := "<error>"
	if err == nil {
		code = strconv.Itoa(response.StatusCode)
		l.brakes.answered(kind, response)
	}
	metrics.RESTRequests.WithLabelValues(code, request.Method, request.URL.Host).Inc()
	metrics.RESTDuration.WithLabelValues(request.Method, request.URL.Host).Observe(time.Since(began).Seconds())
	quick := time.Since(began) < silenceLimit
	switch {
	case err == nil && fromGateway(response):
		l.record(fmt.Errorf("a proxy answers with status %d", response.StatusCode))
	case err == nil:
		if l.record(nil); quick && response.StatusCode < http.StatusBadRequest {
			l.clearSuspicion()
		}
	case ctx.Err() == nil:
		l.record(err)
	case quick || !errors.Is(ctx.Err(), context.DeadlineExceeded): // the caller gave up
	case !l.connected.Load():
		l.record(errSilent)
	default:
		l.brakes.shed(kind, 0)
		if l.reads.Load() == reads && l.examining.CompareAndSwap(false, true) {
			go l.examine(request.URL, reads)
		}
	}
	return response, err
}

// fromGateway recognises a load balancer that has no API server behind it.
func fromGateway(response *http.Response) bool {
	return response.StatusCode >= http.StatusBadGateway && response.StatusCode <= http.StatusGatewayTimeout &&
		!strings.HasPrefix(response.Header.Get("Content-Type"), "application/")
}

// record notes whether a request got an answer.
func (l *link) record(err error) {
	now := time.Now()
	l.mu.Lock()
	wasAway, first := l.back != nil, l.back == nil && !l.state.Reachable
	if l.state.Reachable != (err == nil) {
		l.state.Reachable, l.state.Since = err == nil, now
	}
	if err == nil {
		l.state.LastAnswer, l.state.Failure = now, ""
		if wasAway {
			close(l.back)
			l.back = nil
		}
	} else {
		l.state.Failure = err.Error()
		if !wasAway {
			l.back = make(chan struct{})
		}
	}
	if l.changed != nil && (first || wasAway == (err == nil)) {
		l.changed(l.state)
	}
	l.mu.Unlock()

	if err == nil && wasAway {
		slog.Info("The API server answers again")
	} else if err != nil && !wasAway {
		slog.Warn("Cannot reach the API server", "error", err)
	}
}

// awaitTurn holds a watch back while the server is away, so that an outage costs the same with one watch as with
// a thousand. It reports whether it did wait.
func (l *link) awaitTurn(ctx context.Context) bool {
	l.mu.Lock()
	back := l.back
	l.mu.Unlock()
	if back == nil {
		return false
	}
	select {
	case <-ctx.Done():
	case <-back:
		sched.Sleep(ctx, sched.Jitter(scoutPeriod/2))
	case l.scouting <- struct{}{}:
		sched.Sleep(ctx, sched.Jitter(scoutPeriod))
		<-l.scouting
	}
	return true
}

func (l *link) snapshot() State {
	l.mu.Lock()
	defer l.mu.Unlock()
	state := l.state
	state.Watches = int(l.watches.Load())
	return state
}

func (l *link) dial(ctx context.Context, network, address string) (net.Conn, error) {
	raw, err := l.dialer(ctx, network, address)
	if errors.Is(err, syscall.ECONNREFUSED) {
		l.refuse()
	}
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: raw, link: l}
	c.lastRead.Store(l.reads.Load())
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[c] = struct{}{}
	return c, nil
}

func (l *link) hangUp() { l.hangUpSilent(math.MaxUint64) }

// hangUpSilent closes the connections that have read nothing since the link's count of reads was as given.
func (l *link) hangUpSilent(reads uint64) {
	l.mu.Lock()
	open := slices.Collect(maps.Keys(l.conns))
	l.mu.Unlock()
	for _, c := range open {
		if c.lastRead.Load() <= reads {
			_ = c.Close()
		}
	}
}

type conn struct {
	net.Conn
	link     *link
	lastRead atomic.Uint64 // the link's count of reads
}

func (c *conn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if n > 0 {
		c.lastRead.Store(c.link.reads.Add(1))
	}
	return n, err
}

func (c *conn) Close() error {
	c.link.mu.Lock()
	delete(c.link.conns, c)
	if len(c.link.conns) == 0 {
		c.link.connected.Store(false)
	}
	c.link.mu.Unlock()
	return c.Conn.Close()
}
