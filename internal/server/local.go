package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"cleat/internal/base/dirwatch"
	"cleat/internal/base/paths"
	"cleat/internal/base/sched"
	"cleat/internal/base/store"
)

// SocketPath is where the agent answers the cleat commands. The folder's mode is what keeps all but root out.
func SocketPath(paths paths.Layout) string { return filepath.Join(paths.State(), "local", "api.sock") }

// ServeLocal serves the socket until the context ends. Until started returns the Server, it tells only of the node.
// It keeps trying rather than fail: a full disk must not stop the agent for the sake of this socket.
func (e *Explainer) ServeLocal(ctx context.Context, socket string, started func() *Server) {
	mux := http.NewServeMux()
	for pattern, route := range e.routes(true) {
		mux.Handle(pattern, route)
	}
	mux.Handle("GET /list", handler(e.list))
	mux.Handle("GET /debug/pprof/", handler(profile))
	for pattern, route := range map[string]func(*Server, http.ResponseWriter, *http.Request) error{
		"GET /containerLogs/{namespace}/{pod}/{container}": (*Server).containerLogs,
		"POST /exec/{namespace}/{pod}/{container}":         (*Server).exec,
		"POST /restart/{namespace}/{pod}":                  (*Server).restart,
	} {
		mux.Handle(pattern, handler(func(w http.ResponseWriter, r *http.Request) error { return route(started(), w, r) }))
	}
	answer := handler(func(w http.ResponseWriter, r *http.Request) error {
		if started() == nil && r.URL.Path != "/explain" && !strings.HasPrefix(r.URL.Path, "/debug/") {
			return refuse(http.StatusServiceUnavailable, "the agent is still starting, and does not know its pods yet\nSee why: cleat explain --node")
		}
		mux.ServeHTTP(w, r)
		return nil
	})
	for attempt := 1; ; attempt++ {
		listener, err := listenLocal(ctx, socket)
		if err == nil {
			present, stop := dirwatch.WhileSocket(ctx, socket)
			err = serve(present, listener, nil, answer)
			stop()
		}
		if err == nil && ctx.Err() == nil {
			continue // the socket was removed
		}
		if err != nil && attempt == 1 {
			slog.Warn("cleat pods, explain, logs, exec and restart do not work until their socket can be opened", "socket", socket, "err", err)
		}
		if !sched.Sleep(ctx, sched.Jitter(10*time.Second)) {
			return
		}
	}
}

func listenLocal(ctx context.Context, socket string) (net.Listener, error) {
	dir := filepath.Dir(socket)
	if err := errors.Join(store.MakeDir(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
		return nil, err
	}
	if conn, err := DialLocal(ctx, socket); err == nil {
		return nil, errors.Join(errors.New("another agent answers there"), conn.Close())
	}
	if os.Remove(socket) != nil {
		_ = store.SetAside(socket) // If anything is still there, listening says so.
	}
	return byShortPath(socket, func(path string) (net.Listener, error) {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
		if err != nil {
			return nil, err
		}
		listener.SetUnlinkOnClose(false) // The short path will mean something else by then.
		return listener, nil
	})
}

// DialLocal connects to the agent's socket.
func DialLocal(ctx context.Context, socket string) (net.Conn, error) {
	return byShortPath(socket, func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) })
}

// byShortPath reaches a socket through its open folder, since a socket's address may have only 107 bytes.
func byShortPath[T any](socket string, open func(path string) (T, error)) (T, error) {
	dir, err := unix.Open(filepath.Dir(socket), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		var none T
		return none, err
	}
	defer func() { _ = unix.Close(dir) }()
	return open(fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(socket)))
}
