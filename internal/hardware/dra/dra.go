// Package dra has drivers prepare the resource claims of the node's pods, and unprepare each when its last pod ends.
// The scheduler has already picked the devices.
package dra

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// The reasons of the problems that Prepare and Unprepare return.
const (
	ReasonPrepare   = "FailedPrepareDynamicResources"
	ReasonUnprepare = "FailedUnprepareDynamicResources"
)

// Server is what the manager needs of the API server.
type Server interface {
	Claim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	// SliceDrivers lists the drivers that have ResourceSlices on this node, and DeleteSlices removes one's.
	SliceDrivers(ctx context.Context) ([]string, error)
	DeleteSlices(ctx context.Context, driver string) error
}

// Manager owns the prepared claims, and is the plugin.Handler for their drivers.
type Manager struct {
	server  Server // nil without one
	file    string
	wake    func(types.UID)
	drivers drivers

	saving sync.Mutex // keeps an older state from being written after a newer one

	mu     sync.Mutex
	claims map[types.UID]*claim
	uses   map[types.UID]map[string][]use // by pod and container
}

// claim is a claim that a driver may have prepared. Its JSON is the upstream kubelet's.
type claim struct {
	ClaimUID    types.UID
	ClaimName   string
	Namespace   string
	PodUIDs     map[types.UID]struct{}
	DriverState map[string]driverState

	// prepared is not stored: a reboot may have undone it, and drivers must bear being asked again.
	prepared bool
	// busy is set while drivers are being called about the claim, and closed after.
	busy chan struct{}
}

type driverState struct{ Devices []Device }

// Device is a device as its driver prepared it.
type Device struct {
	PoolName     string
	DeviceName   string
	ShareID      *string
	RequestNames []string
	CDIDeviceIDs []string
}

// New reads the claims of an earlier run, or of the upstream kubelet. It wakes a pod when a device's health changes.
func New(root string, server Server, wake func(types.UID)) (*Manager, error) {
	m := &Manager{server: server, wake: wake, claims: map[types.UID]*claim{}, uses: map[types.UID]map[string][]use{}}
	m.drivers = drivers{byName: map[string]*driver{}, changed: make(chan struct{}, 1)}
	return m, m.load(root)
}

// Needed reports whether the pod has claims.
func Needed(pod *v1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

// Prepare readies the pod's claims. For a live pod, those on record need neither the server nor a driver.
func (m *Manager) Prepare(ctx context.Context, pod *v1.Pod, live bool) error {
	references, err := referencesOf(pod)
	if err != nil {
		return podspec.Problemf(ReasonPrepare, "Failed to prepare dynamic resources: %v", err)
	}
	uids := map[string]types.UID{}
	for _, ref := range references {
		uid, recorded := m.recorded(pod, ref.claimName)
		if !recorded || !live {
			if uid, err = m.prepare(ctx, pod, ref); err != nil {
				return podspec.Problemf(ReasonPrepare, "Failed to prepare dynamic resources: ResourceClaim %s: %v", ref.claimName, err)
			}
		}
		uids[ref.alias] = uid
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.uses[pod.UID] = usesOf(pod, uids)
	return nil
}

func (m *Manager) recorded(pod *v1.Pod, name string) (types.UID, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for uid, c := range m.claims {
		if _, holds := c.PodUIDs[pod.UID]; holds && c.ClaimName == name {
			return uid, true
		}
	}
	return "", false
}

func (m *Manager) prepare(ctx context.Context, pod *v1.Pod, ref reference) (types.UID, error) {
	wanted, err := m.fetch(ctx, pod, ref)
	if err != nil {
		return "", err
	}
	if err := m.checkForerunner(wanted); err != nil {
		return "", err
	}
	for name := range wanted.DriverState {
		if _, err := m.drivers.instance(name); err != nil {
			return "", err // before anything is recorded, so that the pod can be deleted without the driver
		}
	}
	c, done, err := m.occupy(ctx, wanted)
	if err != nil {
		return "", err
	}
	defer done()
	// On record first: a driver that was asked must be asked to undo it, whatever happens to the agent.
	if err := m.change(func() { c.PodUIDs[pod.UID] = struct{}{} }); err != nil || c.prepared {
		return c.ClaimUID, err
	}
	state := map[string]driverState{}
	for _, name := range slices.Sorted(maps.Keys(c.DriverState)) {
		devices, err := m.drivers.prepare(ctx, name, c)
		if err != nil {
			return "", err
		}
		state[name] = driverState{devices}
	}
	return c.ClaimUID, m.change(func() { c.DriverState, c.prepared = state, true })
}

// checkForerunner waits out a claim that was deleted by force and made again, and may have been given the same devices.
func (m *Manager) checkForerunner(wanted *claim) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for uid, c := range m.claims {
		if uid != wanted.ClaimUID && c.Namespace == wanted.Namespace && c.ClaimName == wanted.ClaimName {
			return fmt.Errorf("old ResourceClaim with same name %s and different UID %s still exists on the node", c.ClaimName, uid)
		}
	}
	return nil
}

// fetch gets a claim, if the control plane has given it to this very pod.
func (m *Manager) fetch(ctx context.Context, pod *v1.Pod, ref reference) (*claim, error) {
	if m.server == nil {
		return nil, errors.New("this node has no API server")
	}
	object, err := m.server.Claim(ctx, pod.Namespace, ref.claimName)
	if err != nil {
		return nil, err
	}
	if err := checkClaim(object, pod, ref); err != nil {
		return nil, err
	}
	c := &claim{ClaimUID: object.UID, ClaimName: object.Name, Namespace: object.Namespace,
		PodUIDs: map[types.UID]struct{}{}, DriverState: map[string]driverState{}}
	for _, result := range object.Status.Allocation.Devices.Results {
		c.DriverState[result.Driver] = driverState{}
	}
	return c, nil
}

// occupy waits for the sole right to change a claim, and enters it if it is new.
func (m *Manager) occupy(ctx context.Context, wanted *claim) (c *claim, done func(), err error) {
	for {
		m.mu.Lock()
		c = cmp.Or(m.claims[wanted.ClaimUID], wanted)
		busy := c.busy
		if busy == nil {
			m.claims[c.ClaimUID], c.busy = c, make(chan struct{})
		}
		m.mu.Unlock()
		if busy == nil {
			return c, func() { m.vacate(c) }, nil
		}
		select {
		case <-busy:
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		}
	}
}

func (m *Manager) vacate(c *claim) {
	m.mu.Lock()
	defer m.mu.Unlock()
	close(c.busy)
	if c.busy = nil; len(c.PodUIDs) == 0 {
		delete(m.claims, c.ClaimUID)
	}
}

// Unprepare takes the pod off its claims. It fails, and keeps the record, until the drivers have agreed.
func (m *Manager) Unprepare(ctx context.Context, pod types.UID) error {
	m.mu.Lock()
	delete(m.uses, pod)
	var held []*claim
	for _, c := range m.claims {
		if _, holds := c.PodUIDs[pod]; holds {
			held = append(held, c)
		}
	}
	m.mu.Unlock()
	var failures []error
	for _, c := range held {
		if err := m.unprepare(ctx, pod, c); err != nil {
			failures = append(failures, fmt.Errorf("ResourceClaim %s: %w", c.ClaimName, err))
		}
	}
	if err := errors.Join(failures...); err != nil {
		return podspec.Problemf(ReasonUnprepare, "Failed to unprepare dynamic resources: %v", err)
	}
	return nil
}

func (m *Manager) unprepare(ctx context.Context, pod types.UID, held *claim) error {
	c, done, err := m.occupy(ctx, held)
	if err != nil {
		return err
	}
	defer done()
	if len(c.PodUIDs) == 1 {
		c.prepared = false
		for _, name := range slices.Sorted(maps.Keys(c.DriverState)) {
			if err := m.drivers.unprepare(ctx, name, c); err != nil {
				return err
			}
		}
	}
	// A record that outlives its pod is harmless, so a full disk need not keep the pod from going.
	_ = m.change(func() { delete(c.PodUIDs, pod) })
	return nil
}

// Holders lists the pods that are on record for a claim.
func (m *Manager) Holders() (pods []types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.claims {
		pods = slices.AppendSeq(pods, maps.Keys(c.PodUIDs))
	}
	return pods
}
