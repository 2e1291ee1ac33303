// Package node owns the Node object and its lease. Other parts tell it facts; it works out what the Node should
// say and patches what differs, so that nothing else writes the Node and nothing that others wrote is lost.
package node

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/config"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
)

// Options are what a Manager is made from. The functions may be nil.
type Options struct {
	Config   *config.Config
	Client   *kube.Client // nil without an API server
	Recorder podspec.Recorder

	// Capacity and Allocatable are the machine's, without devices. System lacks the runtime's version.
	Capacity, Allocatable v1.ResourceList
	System                v1.NodeSystemInfo

	ListImages func(ctx context.Context) ([]*runtimeapi.Image, error)
	// SetPodCIDRs is called until it succeeds, and again if the ranges change or the runtime comes back.
	SetPodCIDRs func(ctx context.Context, cidrs []string) error
	// OnChange is called, from any goroutine, when Current changes in a way that bears on pods. It must not block.
	OnChange func()
}

// Manager keeps the Node true. Its methods may be called at any time, from any goroutine.
type Manager struct {
	Options
	current                        atomic.Pointer[v1.Node]
	statusWake, imageWake, netWake signal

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
func New(ctx context.Context, options Options) *Manager {
	m := &Manager{
		Options: options, statusWake: make(signal, 1), imageWake: make(signal, 1), netWake: make(signal, 1),
		changed: make(chan struct{}),
	}
	m.facts = facts{ips: findAddresses(ctx, m.Config), starting: true, labels: map[string]string{}, annotations: map[string]string{}}
	m.current.Store(m.desire(nil, time.Now()))
	return m
}

// Run registers the Node and keeps it and its lease up to date, until the context ends.
func (m *Manager) Run(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() { m.keepNetwork(ctx) })
	if m.Client == nil {
		return
	}
	m.Recorder.Node(v1.EventTypeNormal, "Starting", "Starting cleat.")
	group.Go(func() { m.watch(ctx) })
	group.Go(func() { m.keepStatus(ctx) })
	group.Go(func() { m.keepLease(ctx) })
	group.Go(func() { m.keepImages(ctx) })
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

// Refresh reads the Node anew, for a decision that must not rest on a lagging watch. It always returns Current.
func (m *Manager) Refresh(ctx context.Context) (*v1.Node, error) {
	if m.Client == nil {
		return m.Current(), nil
	}
	_, err := m.call(ctx, m.Client.Core().Get().Name(m.Config.NodeName))
	return m.Current(), err
}

// HostIPs are the addresses that pods see as their host's: the primary one, and one of the other family if any.
func (m *Manager) HostIPs() []string {
	var ips []string
	var first netip.Addr
	addresses := m.Current().Status.Addresses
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
	m.mu.Lock()
	change()
	node := m.desire(m.stored, time.Now())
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

func (m *Manager) watch(ctx context.Context) {
	what := kube.Selection{Resource: "nodes", Name: m.Config.NodeName, Fresh: true}
	kube.Follow(ctx, m.Client, what, kube.Handler[*v1.Node]{
		Listed: func(all []*v1.Node) {
			// Taken even if it is older than a reply: the watch goes on from here, and so a restore of etcd shows.
			m.edit(func() {
				if m.stored, m.absent = nil, len(all) == 0; !m.absent {
					m.stored = all[0]
				}
			})
		},
		Changed: m.saw,
		Deleted: func(node *v1.Node) {
			m.edit(func() {
				if m.stored == nil || m.stored.UID == node.UID {
					m.stored, m.absent = nil, true
				}
			})
		},
	})
}

func (m *Manager) saw(node *v1.Node) {
	m.edit(func() {
		if m.stored != nil {
			if order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, m.stored.ResourceVersion); order <= 0 && err == nil {
				return
			}
		}
		m.stored, m.absent = node, false
	})
}
