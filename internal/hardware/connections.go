package hardware

import (
	"sync"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/hardware/inventory"
)

// What plugins and drivers tell the manager. No method blocks.

// connections numbers the peers, since the inventory can only name them. One is added before the inventory hears of
// it, and removed by the machine, so the machine finds every peer that the inventory names.
type connections[Peer any] struct {
	mu    sync.Mutex
	last  inventory.Connection
	peers map[inventory.Connection]Peer
}

func (c *connections[Peer]) add(peer Peer) inventory.Connection {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.peers == nil {
		c.peers = map[inventory.Connection]Peer{}
	}
	c.last++
	c.peers[c.last] = peer
	return c.last
}

func (c *connections[Peer]) get(id inventory.Connection) (peer Peer, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	peer, connected = c.peers[id]
	return peer, connected
}

func (c *connections[Peer]) remove(id inventory.Connection) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.peers, id)
}

// PluginConnection is one registration of a device plugin.
type PluginConnection struct {
	m        *Manager
	id       inventory.Connection
	resource v1.ResourceName
}

// ConnectPlugin enters a plugin. It counts from its first listing.
func (m *Manager) ConnectPlugin(resource v1.ResourceName, plugin DevicePlugin) PluginConnection {
	return PluginConnection{m, m.plugins.add(plugin), resource}
}

// Listed takes the plugin's devices and options.
func (c PluginConnection) Listed(listing inventory.Listing) {
	listing.Plugin, listing.Resource = c.id, c.resource
	c.m.send(func(inv *inventory.Inventory) { inv.PluginListed(listing) })
}

// Left must be the last call.
func (c PluginConnection) Left() {
	c.m.send(func(inv *inventory.Inventory) {
		c.m.plugins.remove(c.id)
		inv.PluginLeft(c.resource, c.id, c.m.now())
	})
}

// DriverConnection is one registration of a DRA driver.
type DriverConnection struct {
	m    *Manager
	id   inventory.Connection
	name string
}

// ConnectDriver enters an instance of a driver, as not yet reachable.
func (m *Manager) ConnectDriver(name string, driver Driver) DriverConnection {
	c := DriverConnection{m, m.drivers.add(driver), name}
	c.Reachable(false)
	return c
}

// Reachable says whether the connection is up. It may not follow Left.
func (c DriverConnection) Reachable(reachable bool) {
	c.m.send(func(inv *inventory.Inventory) { inv.DriverChanged(c.name, c.id, reachable, c.m.now()) })
}

// Reported takes the health of some devices.
func (c DriverConnection) Reported(reports []inventory.Report) {
	c.m.send(func(inv *inventory.Inventory) { inv.HealthReported(c.name, reports, c.m.now()) })
}

// FellSilent says that the stream of reports has ended.
func (c DriverConnection) FellSilent() {
	c.m.send(func(inv *inventory.Inventory) { inv.HealthLost(c.name, c.id) })
}

// Left says that the instance's socket has gone.
func (c DriverConnection) Left() {
	c.m.send(func(inv *inventory.Inventory) {
		c.m.drivers.remove(c.id)
		inv.DriverLeft(c.name, c.id, c.m.now())
	})
}

// SlicesFound says that a driver has ResourceSlices for this node, which go unless it is here or comes soon.
func (m *Manager) SlicesFound(driver string) {
	m.send(func(inv *inventory.Inventory) { inv.SlicesFound(driver, m.now()) })
}
