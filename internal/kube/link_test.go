package kube_test

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// losingConn drops what is written once it is frozen, like a path whose NAT entry has expired.
type losingConn struct {
	net.Conn
	frozen atomic.Bool
}

func (c *losingConn) Write(data []byte) (int, error) {
	if c.frozen.Load() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func TestALoadBalancersErrorPageIsNoAnswer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "no healthy upstream", http.StatusServiceUnavailable)
	}))
	defer server.Close()
	client, err := kube.New(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "failed", client.Core().Get().Resource("pods").Do(t.Context()).Error() != nil, true)
	expect(t, "failure", client.State().Failure, "a proxy answers with status 503")
}

// remote is a real HTTP server at the far end of pipes, so that a test can run on the fake clock.
type remote struct {
	client   *kube.Client
	accepted chan net.Conn
	closing  sync.Once
	// slow holds up every request but watches. stalled holds up all that the server reads.
	slow    atomic.Bool
	stalled atomic.Pointer[chan struct{}]
	watches atomic.Int32 // ever opened

	mu    sync.Mutex
	conns []*losingConn
}

type stallingConn struct {
	net.Conn
	remote *remote
}

func (c stallingConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if stall := c.remote.stalled.Load(); stall != nil {
		<-*stall
	}
	return n, err
}

func (r *remote) Accept() (net.Conn, error) {
	if conn, open := <-r.accepted; open {
		return stallingConn{conn, r}, nil
	}
	return nil, net.ErrClosed
}

func (r *remote) Close() error { r.closing.Do(func() { close(r.accepted) }); return nil }
func (*remote) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1} }

func (r *remote) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	switch {
	case request.URL.Query().Has("watch"):
		r.watches.Add(1)
		_ = http.NewResponseController(w).Flush()
		<-request.Context().Done()
	case r.slow.Load():
		<-request.Context().Done()
	default:
		_, _ = io.WriteString(w, `{"apiVersion": "v1", "kind": "PodList"}`)
	}
}

// buffered lets a writer go on while nobody reads, as a socket does.
func buffered() (near, far net.Conn) {
	near, nearEnd := net.Pipe()
	far, farEnd := net.Pipe()
	carry := func(from, to net.Conn) {
		queue := make(chan []byte, 1024)
		go func() {
			for data := range queue {
				_, _ = to.Write(data)
			}
			_ = to.Close()
		}()
		defer close(queue)
		for {
			data := make([]byte, 4096)
			n, err := from.Read(data)
			if err != nil {
				return
			}
			queue <- data[:n]
		}
	}
	go carry(nearEnd, farEnd)
	go carry(farEnd, nearEnd)
	return near, far
}

// withRemote runs the test with one watch open.
func withRemote(t *testing.T, http2 bool, test func(t *testing.T, r *remote)) {
	synctest.Test(t, func(t *testing.T) {
		r := &remote{accepted: make(chan net.Conn, 100)}
		server := &httptest.Server{Listener: r, EnableHTTP2: http2, Config: &http.Server{Handler: r, ErrorLog: log.New(io.Discard, "", 0)}}
		server.StartTLS()
		defer server.Close()
		var err error
		r.client, err = kube.New(&rest.Config{
			Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}, QPS: -1,
			Dial: func(context.Context, string, string) (net.Conn, error) {
				near, far := buffered()
				r.accepted <- far
				r.mu.Lock()
				defer r.mu.Unlock()
				r.conns = append(r.conns, &losingConn{Conn: near})
				return r.conns[len(r.conns)-1], nil
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		ctx, stop := context.WithCancel(t.Context())
		go kube.Follow(ctx, r.client, kube.Selection{Resource: "pods"}, kube.Handler[*v1.Pod]{Listed: func([]*v1.Pod) {}})
		synctest.Wait()
		test(t, r)
		stop()
		pass(time.Minute)
		r.each(func(c *losingConn) { _ = c.Close() })
	})
}

func (r *remote) each(do func(*losingConn)) (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.conns {
		do(c)
	}
	return len(r.conns)
}

// beat asks as the lease does, and reports whether it was answered.
func (r *remote) beat(t *testing.T) bool {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	return r.client.Core().Get().Resource("nodes").MaxRetries(0).Do(ctx).Error() == nil
}

func TestRequestsShareOneConnection(t *testing.T) {
	withRemote(t, true, func(t *testing.T, r *remote) {
		r.client.Reconnect()
		synctest.Wait()
		var group sync.WaitGroup
		for range 50 {
			group.Go(func() { expect(t, "answered", r.beat(t), true) })
		}
		group.Wait()
		expect(t, "connections, with the first", r.each(func(*losingConn) {}), 2)
	})
}

func TestADeadConnectionIsReplaced(t *testing.T) {
	for _, http2 := range []bool{true, false} {
		withRemote(t, http2, func(t *testing.T, r *remote) {
			r.beat(t)
			r.each(func(c *losingConn) { c.frozen.Store(true) })
			expect(t, "answered", r.beat(t), false)
			pass(6 * time.Second)
			expect(t, "answered 16 s later", r.beat(t), true)
			pass(5 * time.Second)
			expect(t, "watches opened", r.watches.Load(), 2)
		})
	}
}

func TestASlowServerKeepsItsWatches(t *testing.T) {
	for _, http2 := range []bool{true, false} {
		withRemote(t, http2, func(t *testing.T, r *remote) {
			r.slow.Store(true)
			for range 30 {
				expect(t, "answered", r.beat(t), false)
				expect(t, "reachable", r.client.State().Reachable, true)
			}
			expect(t, "watches opened", r.watches.Load(), 1)
		})
	}
}

func TestAServerThatStallsKeepsItsWatches(t *testing.T) {
	withRemote(t, true, func(t *testing.T, r *remote) {
		stall := make(chan struct{})
		r.stalled.Store(&stall)
		for range 3 {
			expect(t, "answered", r.beat(t), false)
		}
		expect(t, "failure", r.client.State().Failure, "the server has gone silent")
		close(stall)
		expect(t, "answered", r.beat(t), true)
		pass(20 * time.Second)
		expect(t, "watches opened", r.watches.Load(), 1)
	})
}
