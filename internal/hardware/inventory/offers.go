package inventory

import (
	"cmp"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

const (
	// returnTime is how long after the agent's start the devices of its last run are still offered. Plugins notice
	// a restart within seconds, and pods that arrive meanwhile should wait rather than be rejected.
	returnTime = 30 * time.Second
	// forgetTime is how long a resource without a plugin keeps its capacity, with nothing allocatable.
	forgetTime = 5 * time.Minute
)

// Connection identifies one registration of a device plugin or a DRA driver. A later one has a higher number.
type Connection uint64

// Listing is a device plugin's word on its devices.
type Listing struct {
	Plugin             Connection
	Resource           v1.ResourceName
	Healthy, Unhealthy []placement.Device // in order of ID
	// Prefers and PreStarts say which of the optional calls the plugin wants.
	Prefers, PreStarts bool
}

// offer is one resource.
type offer struct {
	// listings has one for each plugin that is connected, the oldest first. Only the last counts.
	listings           []Listing
	healthy, unhealthy []placement.Device
	// expected means that the offer is from before the agent started, and its plugin should be back soon.
	expected bool
	until    time.Time // without a plugin: when the offer is withdrawn or, if it has been, forgotten
}

func expectedOffer(ids []string, now time.Time) offer {
	o := offer{expected: true, until: now.Add(returnTime)}
	for _, id := range slices.Sorted(slices.Values(ids)) {
		o.healthy = append(o.healthy, placement.Device{ID: id})
	}
	return o
}

func listedOffer(listings []Listing) offer {
	newest := listings[len(listings)-1]
	return offer{listings: listings, healthy: newest.Healthy, unhealthy: newest.Unhealthy}
}

func (o offer) withdrawn(now time.Time) offer {
	return offer{unhealthy: slices.Concat(o.healthy, o.unhealthy), until: now.Add(forgetTime)}
}

func (o offer) connected() bool { return len(o.listings) > 0 }

// plugin is the one to call, or zero.
func (o offer) plugin() Listing {
	if !o.connected() {
		return Listing{}
	}
	return o.listings[len(o.listings)-1]
}

func (o offer) except(plugin Connection) []Listing {
	return slices.DeleteFunc(slices.Clone(o.listings), func(l Listing) bool { return l.Plugin == plugin })
}

func (o offer) health(id string) v1.ResourceHealthStatus {
	if !o.connected() && !o.expected {
		return v1.ResourceHealthStatusUnknown
	}
	if _, found := slices.BinarySearchFunc(o.healthy, id, func(d placement.Device, id string) int { return cmp.Compare(d.ID, id) }); found {
		return v1.ResourceHealthStatusHealthy
	}
	return v1.ResourceHealthStatusUnhealthy
}

// sameAs tells news from a plugin that only repeats itself, as some do every few seconds.
func (o offer) sameAs(other offer) bool {
	same := func(a, b placement.Device) bool { return a.ID == b.ID && slices.Equal(a.Nodes, b.Nodes) }
	sameDevices := slices.EqualFunc(o.healthy, other.healthy, same) && slices.EqualFunc(o.unhealthy, other.unhealthy, same)
	return sameDevices && o.plugin().Plugin == other.plugin().Plugin
}

// PluginListed takes a plugin's latest list.
func (inv *Inventory) PluginListed(listing Listing) {
	listings := append(inv.offers[listing.Resource].except(listing.Plugin), listing)
	slices.SortFunc(listings, func(a, b Listing) int { return cmp.Compare(a.Plugin, b.Plugin) })
	inv.setListings(listing.Resource, listings)
}

// PluginLeft falls back to an older plugin for the same resource, if one is still there. One that leaves before its
// first list still shows in the Node, with no devices.
func (inv *Inventory) PluginLeft(name v1.ResourceName, plugin Connection, now time.Time) {
	o, known := inv.offers[name]
	if rest := o.except(plugin); len(rest) > 0 {
		inv.setListings(name, rest)
	} else if o.connected() || !known {
		inv.offers[name] = o.withdrawn(now)
		inv.offerChanged(name)
	}
}

func (inv *Inventory) setListings(name v1.ResourceName, listings []Listing) {
	before := inv.offers[name]
	if inv.offers[name] = listedOffer(listings); !before.sameAs(inv.offers[name]) {
		inv.offerChanged(name)
		inv.callQueue()
	}
}

func (inv *Inventory) offerChanged(name v1.ResourceName) {
	inv.news.Totals = true
	inv.disk.latest++
	if _, remembered := inv.offers[name]; remembered {
		inv.announce(onPlugin(name))
	}
}

func (inv *Inventory) ageOffers(clock *deadlines) {
	for _, name := range slices.Sorted(maps.Keys(inv.offers)) {
		switch o := inv.offers[name]; {
		case o.connected() || !clock.passed(o.until):
			continue
		case o.expected: // no plugin has vouched for these devices in this run, so they are no capacity either
			inv.offers[name] = offer{}.withdrawn(clock.now)
			clock.passed(inv.offers[name].until)
		default:
			delete(inv.offers, name)
		}
		inv.offerChanged(name)
	}
}

func onPlugin(name v1.ResourceName) podspec.Dependency {
	return podspec.Dependency{Kind: podspec.OnDevicePlugin, Name: string(name)}
}

func awaitPlugin(name v1.ResourceName) *podspec.Problem {
	return podspec.Awaiting(onPlugin(name), podspec.DevicePluginAbsent, "waiting for the device plugin for %s", name)
}

// isDevice tells a plugin's resource from one that is only counted, such as a licence. One that the Node lists with
// nothing to allocate is taken for that of a plugin which has been forgotten, or has yet to come to a re-made machine.
func (inv *Inventory) isDevice(name v1.ResourceName, allocatable v1.ResourceList) bool {
	_, offered := inv.offers[name]
	amount, listed := allocatable[name]
	return offered || listed && amount.IsZero()
}

// Totals is what the Node shows.
func (inv *Inventory) Totals() (capacity, allocatable v1.ResourceList) {
	capacity, allocatable = v1.ResourceList{}, v1.ResourceList{}
	for name, o := range inv.offers {
		capacity[name] = *resource.NewQuantity(int64(len(o.healthy)+len(o.unhealthy)), resource.DecimalSI)
		allocatable[name] = *resource.NewQuantity(int64(len(o.healthy)), resource.DecimalSI)
	}
	return capacity, allocatable
}

// Installed lists the healthy devices, free or not.
func (inv *Inventory) Installed() map[v1.ResourceName][]placement.Device {
	installed := map[v1.ResourceName][]placement.Device{}
	for name, o := range inv.offers {
		installed[name] = o.healthy
	}
	return installed
}
