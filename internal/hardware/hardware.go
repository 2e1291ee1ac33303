// Package hardware owns which pod has which device, CPU and memory node, and joins that with its resource claims.
// The ledger only counts; this package names. With nothing of the kind in use, it never wakes.
package hardware

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/config"
	"cleat/internal/hardware/checkpoint"
	"cleat/internal/hardware/deviceplugin"
	"cleat/internal/hardware/dra"
	"cleat/internal/hardware/placement"
	"cleat/internal/plugin"
	"cleat/internal/pod/podview"
)

// Options are a Manager's links to the outside. No function may block.
type Options struct {
	Config  *config.Config
	Runtime runtimeapi.RuntimeServiceClient
	Claims  dra.Server // nil without an API server
	Pods    podview.Lister
	// Sys is /sys, and DeviceDir is device.Dir.
	Sys       fs.FS
	DeviceDir string

	// Offer passes on what device plugins offer. New calls it first.
	Offer func(capacity, allocatable v1.ResourceList)
	// Wake tells a pod's worker that a device's health has changed.
	Wake func(types.UID)
}

// Manager is a worker.Hardware.
type Manager struct {
	Options
	machine *placement.Machine
	devices *deviceplugin.Registry
	claims  *dra.Manager

	offersChanged, poolChanged signal

	saving sync.Mutex // guards files, and keeps an older state from being written after a newer one
	files  *checkpoint.Files

	mu         sync.Mutex
	holdings   map[types.UID]holding
	revision   int    // of the holdings
	sharedCPUs string // follows from them
}

// holding is one pod's. Its maps are replaced, never changed.
type holding struct {
	checkpoint.Pod
	// claimed means that the pod has been assigned in this run. Otherwise it may be an orphan, about to go.
	claimed bool
	// untraced names the resources that the pod runs with, although no record says with which devices.
	untraced []v1.ResourceName
}

type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// New reads what an earlier agent assigned. It fails on a policy that cannot work on this machine.
func New(options Options) (*Manager, error) {
	m := &Manager{Options: options, offersChanged: make(signal, 1), poolChanged: make(signal, 1), holdings: map[types.UID]holding{}}
	var err error
	if m.machine, err = Inspect(options.Config, options.Sys); err != nil {
		return nil, err
	}
	root := options.Config.Layout.Root
	if m.claims, err = dra.New(root, options.Claims, options.Wake); err != nil {
		return nil, fmt.Errorf("reading the prepared resource claims: %w", err)
	}
	var state checkpoint.State
	if m.files, state, err = checkpoint.Open(root, options.DeviceDir, m.machine); err != nil {
		return nil, fmt.Errorf("reading the assigned devices, CPUs and memory: %w", err)
	}
	for uid, pod := range state.Pods {
		m.holdings[uid] = holding{Pod: pod}
	}
	m.noteChange()
	m.devices = deviceplugin.NewRegistry(options.DeviceDir, state.Offered, m.offersChanged.raise)
	m.Offer(m.devices.Offers().Totals())
	return m, nil
}

// Handlers are for a plugin.Watcher.
func (m *Manager) Handlers() map[string]plugin.Handler {
	return map[string]plugin.Handler{plugin.Device: m.devices, plugin.DRA: m.claims}
}

// Run serves plugins and monitoring agents, and keeps the runtime's CPU sets right, until the context ends.
func (m *Manager) Run(ctx context.Context) {
	var parts sync.WaitGroup
	defer parts.Wait()
	// Most pods need neither socket, so the node goes on without one.
	serve := func(service string, run func(context.Context) error) {
		parts.Go(func() {
			if err := run(ctx); err != nil {
				slog.Error("Cannot open a local socket", "service", service, "err", err)
			}
		})
	}
	serve("device plugins", m.devices.Run)
	serve("pod resources", func(ctx context.Context) error {
		return plugin.Serve(ctx, filepath.Join(m.Config.Layout.Root, "pod-resources", "kubelet.sock"), m.registerPodResources)
	})
	parts.Go(func() { m.claims.Run(ctx) })
	if m.machine.StaticCPU {
		parts.Go(func() { m.keepCPUSets(ctx) })
	}
	for {
		if err := m.save(); err != nil {
			slog.Warn("Cannot record the node's devices", "err", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-m.offersChanged:
		}
		if ctx.Err() != nil {
			return // the plugins have not left; the agent has
		}
		m.Offer(m.devices.Offers().Totals())
		for uid := range m.snapshot() {
			m.Wake(uid)
		}
	}
}

func (m *Manager) snapshot() map[types.UID]holding {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.holdings)
}

func (m *Manager) holding(uid types.UID) holding {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.holdings[uid]
}

// setLocked replaces a pod's holding, or removes it if it is empty.
func (m *Manager) setLocked(uid types.UID, h holding) {
	if m.holdings[uid] = h; len(h.Pod)+len(h.untraced) == 0 {
		delete(m.holdings, uid)
	}
	m.noteChange()
}

func (m *Manager) set(uid types.UID, h holding) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.setLocked(uid, h)
}

func (m *Manager) noteChange() {
	m.revision++
	if m.machine.StaticCPU {
		m.sharedCPUs = m.machine.SharedCPUs(m.stock(m.holdings, nil).CPUs).String()
		m.poolChanged.raise()
	}
}

// stock is what the holdings leave of the machine and of the installed devices.
func (m *Manager) stock(holdings map[types.UID]holding, installed map[v1.ResourceName][]placement.Device) placement.Stock {
	stock := placement.Stock{CPUs: m.machine.AllocatableCPUs(), Devices: installed}
	for _, h := range holdings {
		for _, container := range h.Pod {
			stock = stock.Without(container.Grant)
		}
	}
	return stock
}

func (m *Manager) save() error {
	m.saving.Lock()
	defer m.saving.Unlock()
	state := checkpoint.State{Pods: map[types.UID]checkpoint.Pod{}, Offered: map[string][]string{}}
	for uid, h := range m.snapshot() {
		state.Pods[uid] = h.Pod
	}
	for name, offer := range m.devices.Offers() {
		state.Offered[string(name)] = placement.IDs(offer.Healthy)
	}
	return m.files.Save(state)
}

// Needed reports whether the pod has anything to assign.
func (m *Manager) Needed(pod *v1.Pod) bool { return dra.Needed(pod) || len(m.machine.Demands(pod)) > 0 }

// Release frees what the pod holds, and has its claims unprepared.
func (m *Manager) Release(ctx context.Context, uid types.UID) error {
	if h := m.holding(uid); len(h.Pod)+len(h.untraced) > 0 {
		m.set(uid, holding{})
		// A record that outlives its pod is swept at the next start, so a full disk need not keep the pod from going.
		if err := m.save(); err != nil {
			slog.Warn("Cannot record that a pod's devices are free", "uid", uid, "err", err)
		}
	}
	return m.claims.Unprepare(ctx, uid)
}

// Holders lists the pods that have something to release, for the sweep of those that left while no agent ran.
func (m *Manager) Holders() []types.UID {
	uids := slices.AppendSeq(m.claims.Holders(), maps.Keys(m.snapshot()))
	slices.Sort(uids)
	return slices.Compact(uids)
}
