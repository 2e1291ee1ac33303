// Package deviceplugin speaks the device plugin API. It knows which devices there are and how they fare, but not who has them.
package deviceplugin

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/hardware/placement"
)

const (
	// returnTime is how long after the agent's start the devices of its last run are still offered. Plugins notice
	// a restart within seconds, and pods that arrive meanwhile should wait rather than be rejected.
	returnTime = 30 * time.Second
	// forgetTime is how long a resource without a plugin keeps its capacity, with nothing allocatable.
	forgetTime = 5 * time.Minute
)

// Offer is one resource at one moment. Nothing in it may be changed.
type Offer struct {
	Healthy, Unhealthy []placement.Device // in order of ID
	// Plugin is nil unless one is connected and has listed its devices.
	Plugin *Plugin
	// Expected means that the offer is from before the agent started, and its plugin should be back soon.
	Expected bool
}

// Health is how a device fares.
func (o *Offer) Health(id string) v1.ResourceHealthStatus {
	if o == nil || o.Plugin == nil && !o.Expected {
		return v1.ResourceHealthStatusUnknown
	}
	if _, found := slices.BinarySearchFunc(o.Healthy, id, func(d placement.Device, id string) int { return cmp.Compare(d.ID, id) }); found {
		return v1.ResourceHealthStatusHealthy
	}
	return v1.ResourceHealthStatusUnhealthy
}

// Offers holds the offers by resource.
type Offers map[v1.ResourceName]*Offer

// Totals is what the Node shows.
func (offers Offers) Totals() (capacity, allocatable v1.ResourceList) {
	capacity, allocatable = v1.ResourceList{}, v1.ResourceList{}
	for name, offer := range offers {
		capacity[name] = *resource.NewQuantity(int64(len(offer.Healthy)+len(offer.Unhealthy)), resource.DecimalSI)
		allocatable[name] = *resource.NewQuantity(int64(len(offer.Healthy)), resource.DecimalSI)
	}
	return capacity, allocatable
}

// Registry follows the node's device plugins.
type Registry struct {
	dir     string
	changed func()
	streams sync.WaitGroup

	mu     sync.Mutex
	offers Offers                      // replaced, never changed
	latest map[v1.ResourceName]*Plugin // the plugin whose word counts
	timers map[v1.ResourceName]*time.Timer
}

// NewRegistry starts from the healthy devices of an earlier run. It calls changed, which must not block, when the offers do.
func NewRegistry(dir string, earlier map[string][]string, changed func()) *Registry {
	r := &Registry{dir: dir, changed: changed, latest: map[v1.ResourceName]*Plugin{}, timers: map[v1.ResourceName]*time.Timer{}}
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, ids := range earlier {
		offer := &Offer{Expected: true}
		for _, id := range slices.Sorted(slices.Values(ids)) {
			offer.Healthy = append(offer.Healthy, placement.Device{ID: id})
		}
		r.set(v1.ResourceName(name), offer)
	}
	return r
}

// Offers returns the present offers.
func (r *Registry) Offers() Offers {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.offers
}

// edit runs a change under the lock, and then tells of it.
func (r *Registry) edit(change func()) {
	r.mu.Lock()
	change()
	r.mu.Unlock()
	r.changed()
}

// set replaces or, with nil, removes an offer. One without a plugin ages: first it is withdrawn, and then forgotten.
func (r *Registry) set(name v1.ResourceName, offer *Offer) {
	offers := Offers{}
	maps.Copy(offers, r.offers)
	r.offers, offers[name] = offers, offer
	if timer := r.timers[name]; timer != nil {
		timer.Stop()
		delete(r.timers, name)
	}
	later := func(delay time.Duration, next *Offer) {
		r.timers[name] = time.AfterFunc(delay, func() {
			r.edit(func() {
				if r.offers[name] == offer {
					r.set(name, next)
				}
			})
		})
	}
	switch {
	case offer == nil:
		delete(offers, name)
	case offer.Expected:
		later(returnTime, offer.withdrawn())
	case offer.Plugin == nil:
		later(forgetTime, nil)
	}
}

func (o *Offer) withdrawn() *Offer { return &Offer{Unhealthy: slices.Concat(o.Healthy, o.Unhealthy)} }
