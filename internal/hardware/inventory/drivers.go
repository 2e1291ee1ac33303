package inventory

import (
	"cmp"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// wipeDelay lets a DRA driver restart without its ResourceSlices going and coming.
const wipeDelay = 30 * time.Second

// driver is a DRA driver that is registered, or has left something to clean up.
type driver struct {
	instances []instance // the oldest first; two overlap during an upgrade
	// wipeAt is when the driver's ResourceSlices go. It is zero while an instance is connected.
	wipeAt time.Time
	wiped  bool
	health map[DeviceName]report
}

type instance struct {
	id        Connection
	connected bool
}

// DeviceName names one of a driver's devices.
type DeviceName struct{ Pool, Device string }

// Report is a driver's word on a device.
type Report struct {
	DeviceName
	Health  v1.ResourceHealthStatus
	Message string
	Lasts   time.Duration
}

type report struct {
	health  v1.ResourceHealthStatus
	message string
	until   time.Time
}

// current prefers the newest instance that is connected. It is zero if there is none.
func (d driver) current() (newest instance) {
	for _, i := range d.instances {
		if i.connected || !newest.connected {
			newest = i
		}
	}
	return newest
}

func (d driver) except(id Connection) []instance {
	return slices.DeleteFunc(slices.Clone(d.instances), func(i instance) bool { return i.id == id })
}

func onDriver(name string) podspec.Dependency {
	return podspec.Dependency{Kind: podspec.OnDRADriver, Name: name}
}

func (inv *Inventory) instanceOf(name string) (Connection, error) {
	if d := inv.drivers[name]; len(d.instances) > 0 {
		return d.current().id, nil
	}
	return 0, podspec.Awaiting(onDriver(name), podspec.DRADriverAbsent, "DRA driver %s is not registered", name)
}

func driverFailure(name string, err error) error {
	return podspec.Awaiting(onDriver(name), podspec.DRADriverFailed, "%v", err)
}

// DriverChanged takes an instance of a driver that has registered, or whose connection has come or gone.
func (inv *Inventory) DriverChanged(name string, id Connection, connected bool, now time.Time) {
	instances := append(inv.drivers[name].except(id), instance{id, connected})
	slices.SortFunc(instances, func(a, b instance) int { return cmp.Compare(a.id, b.id) })
	inv.setInstances(name, instances, now)
}

// DriverLeft drops an instance whose socket has gone.
func (inv *Inventory) DriverLeft(name string, id Connection, now time.Time) {
	inv.setInstances(name, inv.drivers[name].except(id), now)
}

// SlicesFound notes that a driver has ResourceSlices for this node: from before the agent started, or because
// deleting them has failed. They go unless the driver comes, so that the scheduler sends no pods for them.
func (inv *Inventory) SlicesFound(name string, now time.Time) {
	d := inv.drivers[name]
	if d.wiped {
		d.wiped, d.wipeAt = false, time.Time{}
	}
	inv.drivers[name] = d
	inv.setInstances(name, d.instances, now)
}

func (inv *Inventory) setInstances(name string, instances []instance, now time.Time) {
	d := inv.drivers[name]
	before := d.current()
	d.instances = instances
	if current := d.current(); current.connected {
		d.wipeAt, d.wiped = time.Time{}, false
		if current != before {
			inv.announce(onDriver(name))
		}
	} else if d.wipeAt.IsZero() {
		d.wipeAt = now.Add(wipeDelay)
	}
	inv.drivers[name] = d
}

// HealthReported takes a driver's reports.
func (inv *Inventory) HealthReported(name string, reports []Report, now time.Time) {
	d, known := inv.drivers[name]
	if !known {
		return
	}
	health, news := map[DeviceName]report{}, false
	maps.Copy(health, d.health)
	for _, latest := range reports {
		earlier := health[latest.DeviceName]
		news = news || latest.Health != earlier.health || latest.Message != earlier.message
		health[latest.DeviceName] = report{latest.Health, latest.Message, now.Add(latest.Lasts)}
	}
	d.health = health
	if inv.drivers[name] = d; news {
		inv.healthChanged(name)
	}
}

// HealthLost drops the reports of an instance whose stream has ended. During an upgrade the other instance's stand.
func (inv *Inventory) HealthLost(name string, id Connection) {
	d := inv.drivers[name]
	if superseded := len(d.instances) > 0 && d.current().id != id; !superseded && len(d.health) > 0 {
		d.health = nil
		inv.drivers[name] = d
		inv.healthChanged(name)
	}
}

func (inv *Inventory) healthChanged(driver string) {
	for _, uid := range slices.Sorted(maps.Keys(inv.claims)) {
		if _, uses := inv.claims[uid].DriverState[driver]; uses {
			inv.news.Health = append(inv.news.Health, slices.Sorted(maps.Keys(inv.claims[uid].PodUIDs))...)
		}
	}
}

func (inv *Inventory) ageDrivers(clock *deadlines) {
	for _, name := range slices.Sorted(maps.Keys(inv.drivers)) {
		d := inv.drivers[name]
		fresh := maps.Clone(d.health)
		if maps.DeleteFunc(fresh, func(_ DeviceName, r report) bool { return clock.passed(r.until) }); len(fresh) < len(d.health) {
			d.health = fresh
			inv.healthChanged(name)
		}
		if absent := !d.wipeAt.IsZero() && !d.wiped; absent && clock.passed(d.wipeAt) {
			d.wiped, inv.news.StaleSlices = true, append(inv.news.StaleSlices, name)
		}
		if inv.drivers[name] = d; d.wiped && len(d.instances)+len(d.health) == 0 {
			delete(inv.drivers, name)
		}
	}
}

func (inv *Inventory) claimHealth(device DriverDevice) v1.ResourceHealth {
	id := device.Driver + "/" + device.PoolName + "/" + device.DeviceName
	if len(device.CDIDeviceIDs) > 0 {
		id = device.CDIDeviceIDs[0]
	}
	latest := inv.drivers[device.Driver].health[DeviceName{device.PoolName, device.DeviceName}]
	health := v1.ResourceHealth{ResourceID: v1.ResourceID(id), Health: cmp.Or(latest.health, v1.ResourceHealthStatusUnknown)}
	if latest.message != "" {
		health.Message = &latest.message
	}
	return health
}
