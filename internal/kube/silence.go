package kube

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/url"
	"time"
)

const (
	// A request that timed out after this long, while no byte at all arrived, puts the connection in doubt.
	silenceLimit = 2 * time.Second
	knockTimeout = 5 * time.Second
	// Connections that cannot be asked are replaced on suspicion no more often than this.
	suspicionPeriod = 5 * time.Minute
)

var errSilent = errors.New("the server has gone silent")

// examine tells a slow server from a dead connection, after a request to it has timed out in silence. Hanging up
// makes every watch start again, so it is done only if a new connection does better than the one in use.
// HTTP/2 pings alone would take 45 s, which is nearly all the time that the node controller allows.
func (l *link) examine(server *url.URL, reads uint64) {
	defer l.examining.Store(false)
	reply := knock(l.transport, server, false)
	if reply != nil && reply.ProtoMajor == 1 {
		l.suspected.Store(reads) // the answer says nothing of the connections that the watches have
	}
	if reply != nil || l.reads.Load() != reads {
		return
	}
	l.record(errSilent)
	spare, err := l.spare()
	if err != nil {
		slog.Warn("Cannot try a second connection to the API server", "error", err)
	} else if knock(spare, server, true) == nil {
		return
	}
	l.hangUpSilent(reads)
}

// knock asks "OPTIONS *", which the HTTP server answers by itself: it needs no authentication, waits in no
// priority queue and touches no storage. The reply, whose body is closed, is nil if there was none.
func knock(transport http.RoundTripper, server *url.URL, once bool) *http.Response {
	ctx, cancel := context.WithTimeout(context.Background(), knockTimeout)
	defer cancel()
	request := &http.Request{
		Method: http.MethodOptions, URL: &url.URL{Scheme: server.Scheme, Host: server.Host, Path: "*"}, Header: http.Header{}, Close: once,
	}
	reply, err := transport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		return nil
	}
	_ = reply.Body.Close()
	return reply
}

// clearSuspicion is for HTTP/1, where a connection that carries a watch cannot be asked anything. Those that have
// stayed silent are replaced once the server is seen to be quick.
func (l *link) clearSuspicion() {
	if reads := l.suspected.Load(); reads != 0 && l.suspicions.Allow() {
		l.suspected.Store(0)
		l.hangUpSilent(reads)
	}
}
