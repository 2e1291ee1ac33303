// Package node owns the Node object and its lease. Other parts tell it facts; Manager works out what the Node
// should say and Reporter patches what differs, so that nothing else writes the Node and nothing that others wrote is lost.
package node

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/sched"
)

// Options are the settings that show in the Node, or say where its addresses come from.
type Options struct {
	NodeName           string
	NodeLabels         map[string]string
	RegisterWithTaints []v1.Taint
	ProviderID         string
	ExternalCloud      bool
	NodeIPs            []netip.Addr
	// PodCIDR stands in for the Node's ranges while it has none.
	PodCIDR string
	// Port is that of the kubelet API.
	Port                         int32
	EnableControllerAttachDetach bool
	DeclaredFeatures             []string
}

// Parts is what a Manager needs from the rest of the agent. The functions may be nil.
type Parts struct {
	// Capacity and Allocatable are the machine's, without devices. System lacks the runtime's version.
	Capacity, Allocatable v1.ResourceList
	System                v1.NodeSystemInfo
	BootTime              time.Time

	// SetPodCIDRs is called until it succeeds, and again if the ranges change or the runtime comes back.
	SetPodCIDRs func(ctx context.Context, cidrs []string) error
	// OnChange is called, from any goroutine, when Current changes in a way that bears on pods. It must not block.
	OnChange func()
}

// Manager knows what the Node should say, with or without an API server. Its methods may be called at any time, from any goroutine.
type Manager struct {
	Parts
	options                        Options
	current                        atomic.Pointer[v1.Node]
	statusWake, imageWake, netWake signal
	excuseEnds                     *time.Timer

	mu       sync.Mutex
	facts    facts
	stored   *v1.Node              // the newest copy from the API server
	absent   bool                  // the server has said that there is none
	reported []v1.UniqueVolumeName // in use, as written, and not being removed
	changed  chan struct{}
}

// signal is a wake-up that coalesces.
type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New finds the node's addresses, which may take a DNS lookup, and makes the first Current.
func New(ctx context.Context, options Options, parts Parts) *Manager {
	m := &Manager{
		Parts: parts, options: options, statusWake: make(signal, 1), imageWake: make(signal, 1), netWake: make(signal, 1),
		changed: make(chan struct{}),
	}
	m.facts = facts{ips: findAddresses(ctx, m.options), starting: true, labels: map[string]string{}, annotations: map[string]string{}}
	m.facts.excusedUntil = time.Now().Add(absenceExcused)
	m.excuseEnds = time.AfterFunc(absenceExcused, func() { m.edit(func() {}) })
	m.current.Store(m.desiredNode(nil, time.Now()))
	return m
}

// Current is the API's Node with the status that the agent knows to be true. Before the server has answered, or
// without one, it is made from the configuration and has no UID. It must not be changed.
func (m *Manager) Current() *v1.Node { return m.current.Load() }

// Changed returns a channel that is closed when Current may next have changed.
func (m *Manager) Changed() <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.changed
}

// HostIPs are the addresses that pods see as their host's: the primary one, and one of the other family if any.
func (m *Manager) HostIPs() []string { return HostIPsOf(m.Current()) }

// HostIPsOf is HostIPs for any Node.
func HostIPsOf(node *v1.Node) []string {
	var ips []string
	var first netip.Addr
	addresses := node.Status.Addresses
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range addresses {
			switch ip, err := netip.ParseAddr(address.Address); {
			case address.Type != kind || err != nil:
			case len(ips) == 0:
				first, ips = ip, []string{ip.String()}
			case ip.Is4() != first.Is4():
				return append(ips, ip.String())
			}
		}
	}
	return ips
}

// edit changes the manager's state under its lock, and passes the consequences on.
func (m *Manager) edit(change func()) {
	defer sched.Unrecoverable()
	m.mu.Lock()
	change()
	node := m.desiredNode(m.stored, time.Now())
	before := m.current.Swap(node)
	close(m.changed)
	m.changed = make(chan struct{})
	m.mu.Unlock()

	m.statusWake.raise()
	if !sameMeaning(before, node) {
		m.netWake.raise()
		if m.OnChange != nil {
			m.OnChange()
		}
	}
}
