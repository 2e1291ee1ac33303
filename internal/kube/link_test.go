package kube_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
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

func TestOneConnectionIsSharedAndReplacedWhenSilent(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { expect(t, "protocol", r.ProtoMajor, 2) }))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()

	var dials atomic.Int32
	var latest atomic.Pointer[losingConn]
	client, err := kube.New(&rest.Config{
		Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}, QPS: -1,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			raw, err := new(net.Dialer).DialContext(ctx, network, address)
			dials.Add(1)
			latest.Store(&losingConn{Conn: raw})
			return latest.Load(), err
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Reconnect()
	burst := func() {
		var group sync.WaitGroup
		for range 50 {
			group.Go(func() { expect(t, "error", client.Core().Get().Resource("pods").Do(t.Context()).Error(), nil) })
		}
		group.Wait()
	}
	burst()
	expect(t, "connections", dials.Load(), 1)

	latest.Load().frozen.Store(true)
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	expect(t, "failed", client.Core().Get().Resource("pods").Do(ctx).Error() != nil, true)
	expect(t, "failure", client.State().Failure, "the server has gone silent")
	burst()
	expect(t, "reachable", client.State().Reachable, true)
	expect(t, "a new connection", dials.Load() > 1, true)
}
