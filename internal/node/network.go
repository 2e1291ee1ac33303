package node

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"cleat/internal/base/sched"
)

const (
	lookupTimeout = 2 * time.Second
	networkRetry  = 5 * time.Second
)

// givenAddresses leaves out 0.0.0.0 and ::, which only ask for a family.
func givenAddresses(options Options) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(options.NodeIPs), netip.Addr.IsUnspecified)
}

// detects reports whether the agent has to find the node's address itself.
func detects(options Options) bool {
	return len(givenAddresses(options)) == 0 && (!options.ExternalCloud || len(options.NodeIPs) > 0)
}

// findAddresses returns those of --node-ip or else, as the upstream kubelet would choose it, one of the machine's:
// that of the node's name, or that of the default route.
func findAddresses(ctx context.Context, options Options) []netip.Addr {
	if !detects(options) {
		given := givenAddresses(options)
		for _, ip := range given {
			if !isLocal(ip) {
				slog.Warn("No interface of this machine has the address in --node-ip", "address", ip)
			}
		}
		return given
	}
	family := netip.IPv4Unspecified()
	if len(options.NodeIPs) > 0 {
		family = options.NodeIPs[0]
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	named, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", options.NodeName) // many nodes have no name in DNS
	if ip := choose(named, family, isLocal); ip.IsValid() {
		return []netip.Addr{ip}
	}
	routed, _ := utilnet.ResolveBindAddress(family.AsSlice())
	if ip, ok := netip.AddrFromSlice(routed); ok {
		return []netip.Addr{ip.Unmap()}
	}
	return nil
}

// choose picks the first address that others could reach this machine at, of the given family if there is one.
func choose(candidates []netip.Addr, family netip.Addr, local func(netip.Addr) bool) (chosen netip.Addr) {
	for _, ip := range candidates {
		if ip = ip.Unmap(); !ip.IsGlobalUnicast() || !local(ip) {
			continue
		}
		if ip.Is4() == family.Is4() {
			return ip
		}
		if !chosen.IsValid() {
			chosen = ip
		}
	}
	return chosen
}

func isLocal(ip netip.Addr) bool {
	addresses, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(addresses, func(address net.Addr) bool {
		network, ok := address.(*net.IPNet)
		return ok && network.IP.Equal(ip.AsSlice())
	})
}

// checkAddress notices that a detected address has gone, as when DHCP hands out another. Binding to it costs far
// less than listing the interfaces of a hundred pods.
func (m *Manager) checkAddress() {
	if !detects(m.options) {
		return
	}
	m.mu.Lock()
	ips := m.facts.ips
	m.mu.Unlock()
	for _, ip := range ips {
		if socket, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))); err == nil {
			_ = socket.Close()
		} else if !isLocal(ip) {
			m.edit(func() { m.facts.ips = nil })
			m.netWake.raise()
		}
	}
}

// Run looks for an address while the node has none, and hands the pod ranges to the runtime, until the context ends.
func (m *Manager) Run(ctx context.Context) {
	var told []string
	var toldAt int // facts.runtimeReturns at the time
	for {
		m.mu.Lock()
		f := m.facts
		m.mu.Unlock()
		settled := true
		if len(f.ips) == 0 && detects(m.options) {
			ips := findAddresses(ctx, m.options)
			if settled = len(ips) > 0; settled {
				m.edit(func() { m.facts.ips = ips })
			}
		}
		cidrs := m.Current().Spec.PodCIDRs
		if len(cidrs) == 0 && m.options.PodCIDR != "" {
			cidrs = strings.Split(m.options.PodCIDR, ",")
		}
		due := len(cidrs) > 0 && (!slices.Equal(cidrs, told) || toldAt != f.runtimeReturns)
		if due && m.SetPodCIDRs != nil && f.runtimeKnown && !f.runtimeDown {
			if err := m.SetPodCIDRs(ctx, cidrs); err == nil {
				told, toldAt = cidrs, f.runtimeReturns
			} else if settled = false; ctx.Err() == nil {
				slog.Warn("Cannot tell the runtime the pod address ranges", "error", err)
			}
		}

		var retry <-chan time.Time
		if !settled {
			retry = time.After(sched.Jitter(networkRetry))
		}
		select {
		case <-ctx.Done():
			return
		case <-m.netWake:
		case <-retry:
		}
	}
}
