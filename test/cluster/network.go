package cluster

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
)

// inNetwork calls open in a process's network namespace. A socket stays in the namespace that it was made in.
func inNetwork[T any](pid string, open func() (T, error)) (socket T, err error) {
	namespace, err := os.Open("/proc/" + pid + "/ns/net")
	if err != nil {
		return socket, err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			socket, err = open()
		}
	}()
	<-done
	return socket, err
}

// Dial connects from the node's network to an IP address and port: the node's own, a pod's or a service's.
func (n *Node) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	// A name would be looked up, and perhaps dialled, on other threads and so outside the box.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, err
	}
	return inNetwork(n.pid, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) })
}

// HTTP is a client in the node's network, without credentials. It accepts the agent's self-signed certificate.
func (n *Node) HTTP() *http.Client {
	return &http.Client{Transport: &http.Transport{
		DialContext: n.Dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}}
}

// AgentHTTP is HTTP with an administrator's certificate, for port 10250.
func (c *Cluster) AgentHTTP(t testing.TB) *http.Client {
	t.Helper()
	config := rest.CopyConfig(c.Config)
	config.Insecure, config.CAData = true, nil
	client, err := rest.HTTPClientFor(config)
	Must(t, err)
	return client
}

// AgentGet reads a path, such as "/metrics", from the first node's port 10250. The answer must be 200.
func (c *Cluster) AgentGet(t testing.TB, path string) string {
	t.Helper()
	reply, err := c.AgentHTTP(t).Get("https://" + net.JoinHostPort(c.IP, "10250") + path)
	Must(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	Must(t, err)
	if reply.StatusCode != http.StatusOK {
		t.Fatalf("GET %s: %s: %s", path, reply.Status, body)
	}
	return string(body)
}
