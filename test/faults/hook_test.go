package faults

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "cleat/test/cluster"
)

// relayRuntime serves containerd at another socket. It answers every other ExecSync itself, with a timeout.
func relayRuntime(t *testing.T, n *Node, socket string) (execs *atomic.Int32) {
	t.Helper()
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	containerd := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "containerd"})
	containerd.Transport = &http.Transport{Protocols: &h2c, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", n.Path(RuntimeSocket))
	}}
	execs = new(atomic.Int32)
	server := &http.Server{Protocols: &h2c, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == runtimeapi.RuntimeService_ExecSync_FullMethodName && execs.Add(1)%2 == 1 {
			w.Header().Set("Content-Type", "application/grpc")
			w.Header().Set("Grpc-Status", strconv.Itoa(int(codes.DeadlineExceeded)))
			return
		}
		containerd.ServeHTTP(w, r)
	})}
	listener, err := net.Listen("unix", n.Path(socket))
	Must(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return execs
}

func TestAHookThatTheRuntimeGaveUpOnRunsAgain(t *testing.T) {
	const socket = "/run/relay.sock"
	c := Start(t, Options{NoAgent: true, Config: "containerRuntimeEndpoint: unix://" + socket})
	execs := relayRuntime(t, c.Node, socket)
	c.StartAgent(t)
	c.Nodes.Wait(t, c.Name, "is Ready", NodeReady)
	marking := func(word string) *v1.LifecycleHandler {
		return &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{"sh", "-c", "echo " + word + " >>/m/hooks"}}}
	}
	pod := c.Run(t, Pod("hooked", Idle, HostNetwork, func(p *v1.Pod) {
		p.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PostStart: marking("started"), PreStop: marking("stopping")}
	}))
	if restarts := Main(pod).RestartCount; restarts != 0 {
		t.Errorf("the container was restarted %d times", restarts)
	}
	c.Delete(t, "hooked")
	c.Pods.WaitGone(t, "hooked")
	if got := c.Marks("hooks"); got != "started stopping" || execs.Load() != 4 {
		t.Errorf("after %d calls, the hooks have written %q", execs.Load(), got)
	}
}
