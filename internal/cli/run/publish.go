package run

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cleat/internal/pod/podview"
	"cleat/internal/services/routing"
	"cleat/internal/staticpod/workload"
)

const (
	dialTimeout = 10 * time.Second
	// acceptPause is for when descriptors have run out.
	acceptPause = 100 * time.Millisecond
)

// publisher relays connections from the machine's loopback to pods, which takes no rule in the machine's firewall.
type publisher struct {
	out     printer
	machine network
	pods    podview.Lister // nil until serve

	asked map[workload.Publication]*gate
	hosts map[uint16]*gate
	said  map[string]bool // the lines that told of the last set
}

// gate is one published port.
type gate struct {
	listener net.Listener
	target   atomic.Pointer[workload.Target]
}

func newPublisher(out printer, machine network) *publisher {
	return &publisher{out: out, machine: machine, asked: map[workload.Publication]*gate{}, hosts: map[uint16]*gate{}}
}

// open takes the ports that were asked for, so that a run which cannot have one ends before it has begun.
func (p *publisher) open(asked []workload.Publication) (err error) {
	for _, wish := range asked {
		if p.asked[wish] != nil {
			continue
		}
		if p.asked[wish], err = p.listen(wish.Local); err != nil {
			return fmt.Errorf("-p %s: %w", wish, err)
		}
	}
	return nil
}

func (p *publisher) listen(port uint16) (*gate, error) {
	g := &gate{}
	g.target.Store(&workload.Target{})
	err := p.machine.do(func() (err error) {
		g.listener, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)})
		return err
	})
	if err != nil {
		return nil, err
	}
	return g, nil
}

// serve begins to accept connections.
func (p *publisher) serve(pods podview.Lister) {
	p.pods = pods
	for _, g := range p.asked {
		go g.serve(pods)
	}
}

// update leads each port to what it means in the set, and says what is new about that. It comes after serve.
func (p *publisher) update(set *workload.Set) {
	said := map[string]bool{}
	lead := func(g *gate, target workload.Target) {
		g.target.Store(&target)
		said[fmt.Sprintf("Publishing port %d of %s at %s", target.Port, target.Label, g.listener.Addr())] = true
	}
	for wish, g := range p.asked {
		if target, err := set.Target(wish); err != nil {
			g.target.Store(&workload.Target{})
			said[fmt.Sprintf("%s leads nowhere: %v", g.listener.Addr(), err)] = true
		} else {
			lead(g, target)
		}
	}
	targets, notTCP := set.HostPorts()
	if len(notTCP) > 0 {
		said["Not published, as only TCP is: host port "+strings.Join(notTCP, ", ")] = true
	}
	for port, g := range p.hosts {
		if _, wanted := targets[port]; !wanted {
			_ = g.listener.Close() // nothing was written
			delete(p.hosts, port)
		}
	}
	for port, target := range targets {
		if p.hosts[port] == nil {
			g, err := p.listen(port)
			if err != nil { // other pods can still reach it
				said[fmt.Sprintf("Not published: host port %d of %s: %v", port, target.Label, err)] = true
				continue
			}
			p.hosts[port] = g
			go g.serve(p.pods)
		}
		lead(p.hosts[port], target)
	}
	for _, line := range slices.Sorted(maps.Keys(said)) {
		if !p.said[line] {
			p.out.say("%s", line)
		}
	}
	p.said = said
}

func (g *gate) serve(pods podview.Lister) {
	for {
		switch client, err := g.listener.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptPause)
		default:
			go relay(client.(*net.TCPConn), endsOf(g.target.Load(), pods.All()))
		}
	}
}

func endsOf(target *workload.Target, pods []*podview.Pod) []netip.AddrPort {
	if target.Service != nil {
		return routing.ServiceEnds(target.Service, target.Port, pods)
	}
	return routing.PodEnds(target.Pods, target.Port, pods)
}

// relay joins the client to one of the ends. If there is none, or it refuses, the client's connection is reset.
func relay(client *net.TCPConn, ends []netip.AddrPort) {
	defer client.Close()
	if len(ends) > 0 {
		if conn, err := net.DialTimeout("tcp", ends[rand.IntN(len(ends))].String(), dialTimeout); err == nil {
			defer conn.Close()
			var copies sync.WaitGroup
			copies.Go(func() { pass(client, conn.(*net.TCPConn)) })
			pass(conn.(*net.TCPConn), client)
			copies.Wait()
			return
		}
	}
	_ = client.SetLinger(0) // else it is closed in the usual way
}

// pass copies one direction, and passes its end on. The other direction outlasts it unless it broke.
func pass(from, to *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil {
		_, _ = from.Close(), to.Close()
	}
	_ = to.CloseWrite()
}
