// Package server is the kubelet API: port 10250, which the API server and monitoring call, and the two plain ports
// for health checks and read-only access. On port 10250 no request is routed until it has been authorized.
package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
)

// The limits that docs/api.md states.
const (
	maxHeaderBytes = 1 << 20 // with the URL, which holds the whole command of an exec
	maxBodyBytes   = 64 << 10
	maxStreams     = 1024 // logs, exec, attach, port-forward and run together
	requestTimeout = 30 * time.Second
	idleTimeout    = 90 * time.Second
)

// Parts is what the server needs from the rest of the agent.
type Parts struct {
	Pods     podview.Lister
	Runtime  runtimeapi.RuntimeServiceClient
	Logs     *logs.Manager
	Reviewer Reviewer
	// Restart passes on what plan.RestartsFor has made of a request on the local socket.
	Restart func(uid types.UID, restarts map[string]int32)

	GetCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	// ClientCAs is asked on every request. If it is nil, or gives nil, client certificates count for nothing.
	ClientCAs func() *x509.CertPool

	// Health says why the agent should be restarted, if it should. It may be nil.
	Health func() error
	// LogLevel is what /debug/flags/v sets. It may be nil.
	LogLevel *slog.LevelVar
	// Routes adds handlers, by http.ServeMux pattern. The path decides who may call one: see subresources.
	// Those under /metrics and /stats are also served on the read-only port.
	Routes map[string]http.Handler
}

// Server serves the kubelet API.
type Server struct {
	Parts
	options    Options
	tls        *tls.Config
	auth       *auth
	streams    chan struct{} // one slot for each open stream
	systemLogs string
	startedAt  time.Time
}

// New checks the configuration. It opens no port.
func New(options Options, parts Parts) (*Server, error) {
	security, err := tlsConfig(options.TLS, parts.GetCertificate)
	if err != nil {
		return nil, err
	}
	if options.EnableContentionProfiling && options.EnableProfilingHandler {
		runtime.SetBlockProfileRate(1)
	}
	return &Server{
		Parts: parts, options: options, tls: security,
		auth:       newAuth(options.Auth, parts.Reviewer, parts.ClientCAs),
		streams:    make(chan struct{}, maxStreams),
		systemLogs: "/var/log",
		startedAt:  time.Now(),
	}, nil
}

// Run serves every configured port until the context ends. It returns early, with an error, if a port cannot be served.
func (s *Server) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	open := func(setting, host string, port int32, security *tls.Config, handler func() http.Handler) {
		if port <= 0 {
			return
		}
		group.Go(func() error {
			listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
			if err == nil {
				err = serve(ctx, listener, security, handler())
			}
			if err != nil {
				return fmt.Errorf("cannot serve %s %d: %w", setting, port, err)
			}
			return nil
		})
	}
	if s.options.EnableServer {
		open("port", s.options.Address, s.options.Port, s.tls, s.secureHandler)
	}
	open("readOnlyPort", s.options.Address, s.options.ReadOnlyPort, nil, s.readOnlyHandler)
	open("healthzPort", s.options.HealthzBindAddress, s.options.HealthzPort, nil, s.healthHandler)
	<-ctx.Done()
	return group.Wait()
}

func serve(ctx context.Context, listener net.Listener, security *tls.Config, handler http.Handler) error {
	server := &http.Server{
		Handler:        limitBody(handler),
		TLSConfig:      security,
		MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout:    requestTimeout, // Responses have no limit, since logs and streams may last for days.
		IdleTimeout:    idleTimeout,
		BaseContext:    func(net.Listener) context.Context { return ctx },
		// Every port scan and TCP health check is a failed handshake.
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stop()
	defer listener.Close()
	var err error
	if security != nil {
		err = server.ServeTLS(listener, "", "")
	} else {
		err = server.Serve(listener)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

func limitBody(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > maxBodyBytes {
			http.Error(w, fmt.Sprintf("a request's body may have %d KiB at most", maxBodyBytes>>10), http.StatusRequestEntityTooLarge)
			return
		}
		http.MaxBytesHandler(next, maxBodyBytes).ServeHTTP(w, r)
	})
}
