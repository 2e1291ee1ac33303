package services

import (
	"context"
	"encoding/binary"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"cleat/internal/services/routing"
)

const (
	dnsPort = 53
	// askTimeout leaves time to ask another server before a pod's resolver, after 5 s, tries again.
	askTimeout = 2 * time.Second
	// streamIdle is how long a pod's connection may say nothing.
	streamIdle = 10 * time.Second
	// Beyond maxPending queries that wait for other servers, the table's own answer has to do. As many connections are taken.
	maxPending = 128
	// maxDatagram is what resolvers offer to take at most.
	maxDatagram = 4096
)

// names is all that a query is answered from.
type names struct {
	Setup
	clusterDNS, resolvers []netip.Addr
}

type dnsServer struct {
	datagrams, streams netip.AddrPort
	current            func() *names
	stop               context.CancelFunc
}

func listenDNS(ctx context.Context, address netip.Addr, current func() *names) (*dnsServer, error) {
	anyPort := netip.AddrPortFrom(address, 0)
	datagrams, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	if err != nil {
		return nil, err
	}
	streams, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort))
	if err != nil {
		_ = datagrams.Close()
		return nil, err
	}
	s := &dnsServer{datagrams: netip.MustParseAddrPort(datagrams.LocalAddr().String()), streams: netip.MustParseAddrPort(streams.Addr().String()), current: current}
	ctx, s.stop = context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _, _ = datagrams.Close(), streams.Close() })
	go s.serveDatagrams(ctx, datagrams)
	go s.serveStreams(ctx, streams)
	return s, nil
}

// serveDatagrams never lets queries for other servers hold up those that the table answers.
func (s *dnsServer) serveDatagrams(ctx context.Context, conn *net.UDPConn) {
	pending, buffer := make(chan struct{}, maxPending), make([]byte, maxDatagram)
	for ctx.Err() == nil {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			continue
		}
		respond := func(message []byte, mayAsk bool) {
			if reply := s.current().reply(ctx, "udp", message, mayAsk); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, from) // the pod asks again
			}
		}
		select {
		case pending <- struct{}{}:
			go func(message []byte) {
				respond(message, true)
				<-pending
			}(slices.Clone(buffer[:n]))
		default:
			respond(buffer[:n], false)
		}
	}
}

func (s *dnsServer) serveStreams(ctx context.Context, listener net.Listener) {
	open := make(chan struct{}, maxPending)
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, or stopping
			continue
		}
		select {
		case open <- struct{}{}:
			go func() {
				s.serveStream(ctx, conn)
				<-open
			}()
		default:
			_ = conn.Close()
		}
	}
}

func (s *dnsServer) serveStream(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	for ctx.Err() == nil && conn.SetDeadline(time.Now().Add(streamIdle)) == nil {
		message, err := readMessage(conn, "tcp")
		if err != nil {
			return
		}
		if reply := s.current().reply(ctx, "tcp", message, true); reply == nil || writeMessage(conn, "tcp", reply) != nil {
			return
		}
	}
}

// reply is nil for a message that deserves none.
func (n *names) reply(ctx context.Context, network string, message []byte, mayAsk bool) []byte {
	query, ok := routing.ParseQuery(message)
	if !ok {
		return nil
	}
	for _, source := range n.Table.Sources(query, n.ClusterDNSWorks) {
		for _, server := range map[routing.Source][]netip.Addr{routing.ClusterDNS: n.clusterDNS, routing.NodeResolvers: n.resolvers}[source] {
			if !mayAsk {
				break
			}
			if reply := ask(ctx, network, server, message); query.Outcome(reply) != routing.Unanswered {
				return reply
			}
		}
	}
	reply, _ := n.Table.Answer(query, network == "tcp") // only a name that is not one fails to be packed
	return reply
}

// ask returns another server's reply, or nil.
func ask(ctx context.Context, network string, server netip.Addr, message []byte) []byte {
	conn, err := dialPastTable(ctx, network, netip.AddrPortFrom(server, dnsPort))
	if err != nil {
		return nil
	}
	defer conn.Close()
	if conn.SetDeadline(time.Now().Add(askTimeout)) != nil || writeMessage(conn, network, message) != nil {
		return nil
	}
	reply, _ := readMessage(conn, network)
	return reply
}

// dialPastTable makes a connection that the node's own rules leave alone.
func dialPastTable(ctx context.Context, network string, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{Timeout: askTimeout, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if failed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, ownMark) }); failed != nil {
			return failed
		}
		return err
	}}
	return dialer.DialContext(ctx, network, to.String())
}

// On a stream, each message comes after its length.

func readMessage(conn net.Conn, network string) ([]byte, error) {
	if network == "udp" {
		message := make([]byte, maxDatagram)
		n, err := conn.Read(message)
		return message[:n], err
	}
	var length uint16
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(conn, int64(length)))
}

func writeMessage(conn net.Conn, network string, message []byte) error {
	if network == "tcp" {
		message = append(binary.BigEndian.AppendUint16(nil, uint16(min(len(message), math.MaxUint16))), message...)
	}
	_, err := conn.Write(message)
	return err
}
