package run

import (
	"io"
	"net"
	"net/netip"
	"testing"
)

// A client such as nc says that it has finished by closing its half, and only then gets its answer.
func TestRelayPassesOnAHalfClose(t *testing.T) {
	listen := func(serve func(*net.TCPConn)) netip.AddrPort {
		listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			if conn, err := listener.AcceptTCP(); err == nil {
				defer conn.Close()
				serve(conn)
			}
		}()
		return netip.MustParseAddrPort(listener.Addr().String())
	}
	pod := listen(func(conn *net.TCPConn) {
		question, _ := io.ReadAll(conn)
		_, _ = conn.Write(append(question, " pong"...))
	})
	published := listen(func(conn *net.TCPConn) { relay(conn, []netip.AddrPort{pod}) })
	client, err := net.DialTCP("tcp4", nil, net.TCPAddrFromAddrPort(published))
	must(t, err)
	defer client.Close()
	_, err = io.WriteString(client, "ping")
	must(t, err)
	must(t, client.CloseWrite())
	if answer, err := io.ReadAll(client); string(answer) != "ping pong" {
		t.Errorf("got %q and %v", answer, err)
	}
}
