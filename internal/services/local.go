package services

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"cleat/internal/services/routing"
)

// Local serves a Setup in the agent's own network namespace.
type Local struct {
	// ClusterDNS are the addresses that pods send their queries to.
	ClusterDNS []netip.Addr
	// Resolvers are the node's own, for names outside the cluster.
	Resolvers func() []netip.Addr
	// HostIPs are where the DNS server would rather listen.
	HostIPs func() []string

	current atomic.Pointer[names]

	mu      sync.Mutex
	closed  bool
	servers map[netip.Addr]*dnsServer // by their own address
}

// Serve replaces what is served in one step. It lasts for a Lease.
func (l *Local) Serve(setup Setup) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	return l.serve(setup)
}

// Close ends the DNS server. The routes stay for the next agent, until their Lease is over.
func (l *Local) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if current := l.current.Load(); current != nil && current.Names {
		setup := current.Setup
		setup.Names = false
		return l.serve(setup)
	}
	return nil
}

func (l *Local) serve(setup Setup) error {
	l.current.Store(&names{setup, l.ClusterDNS, l.Resolvers()})
	var routed routing.Table
	if setup.Routes {
		routed = setup.Table
	}
	old, redirects := l.servers, []redirect(nil)
	l.servers = map[netip.Addr]*dnsServer{}
	var listenErr error
	for _, from := range l.ClusterDNS {
		if !setup.Names {
			break
		}
		server, err := l.serverFor(from, old)
		if listenErr = errors.Join(listenErr, err); err == nil {
			redirects = append(redirects, redirect{from, server.datagrams, server.streams})
		}
	}
	var err error
	if setup.Duties == (routing.Duties{}) {
		err = RemoveTable()
	} else {
		err = writeTable(routed, redirects)
	}
	for address, server := range old {
		if l.servers[address] == nil {
			server.stop()
		}
	}
	return errors.Join(err, listenErr)
}

func (l *Local) serverFor(clusterDNS netip.Addr, old map[netip.Addr]*dnsServer) (server *dnsServer, err error) {
	address, err := l.ownAddress(clusterDNS.Is4())
	if err != nil {
		return nil, err
	}
	if server = l.servers[address]; server == nil {
		server = old[address]
	}
	if server == nil {
		if server, err = listenDNS(context.Background(), address, l.current.Load); err != nil {
			return nil, err
		}
	}
	l.servers[address] = server
	return server, nil
}

// ownAddress is one that pods can reach. A node whose cable is out may have lost its own, and still have its pods' gateway.
func (l *Local) ownAddress(v4 bool) (found netip.Addr, err error) {
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return found, err
	}
	for _, each := range assigned {
		prefix, err := netip.ParsePrefix(each.String())
		switch address := prefix.Addr(); {
		case err != nil || address.Is4() != v4 || !address.IsGlobalUnicast():
		case slices.Contains(l.HostIPs(), address.String()):
			return address, nil
		case !found.IsValid():
			found = address
		}
	}
	if !found.IsValid() {
		return found, errors.New("the node has no address at which to answer its pods' DNS queries")
	}
	return found, nil
}
