package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/util/validation"
	api "k8s.io/kubelet/pkg/apis/dra/v1"

	"cleat/internal/plugin"
)

const callTimeout = 45 * time.Second

// The versions of each service, the newest first. Their messages are alike on the wire.
var (
	pluginServices = []string{api.DRAPluginService, "v1beta1.DRAPlugin"}
	healthServices = []string{"v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"}
)

// drivers holds the drivers that are registered, or have left something to clean up.
type drivers struct {
	changed chan struct{} // wakes Run

	mu     sync.Mutex
	byName map[string]*driver
}

type driver struct {
	instances []*instance // the oldest first; two overlap during an upgrade
	// wipeAt is when the driver's ResourceSlices go. It is zero while an instance is connected.
	wipeAt time.Time
	wiped  bool
	health map[deviceID]report
}

type instance struct {
	conn      *grpc.ClientConn
	service   string
	connected bool
}

// edit changes a driver, entering it if need be, and has Run look at it.
func (d *drivers) edit(name string, change func(*driver)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byName[name] == nil {
		d.byName[name] = &driver{health: map[deviceID]report{}}
	}
	entry := d.byName[name]
	change(entry)
	if slices.ContainsFunc(entry.instances, func(i *instance) bool { return i.connected }) {
		entry.wipeAt, entry.wiped = time.Time{}, false
	} else if entry.wipeAt.IsZero() {
		entry.wipeAt = time.Now().Add(wipeDelay)
	}
	select {
	case d.changed <- struct{}{}:
	default:
	}
}

// instance prefers the newest that is connected.
func (d *drivers) instance(name string) (*instance, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	entry := d.byName[name]
	if entry == nil || len(entry.instances) == 0 {
		return nil, fmt.Errorf("DRA driver %s is not registered", name)
	}
	for _, i := range slices.Backward(entry.instances) {
		if i.connected {
			return i, nil
		}
	}
	return entry.instances[len(entry.instances)-1], nil
}

func firstOf(known, offered []string) (string, bool) {
	if i := slices.IndexFunc(known, func(service string) bool { return slices.Contains(offered, service) }); i >= 0 {
		return known[i], true
	}
	return "", false
}

// Register follows a driver until the context ends.
func (m *Manager) Register(ctx context.Context, info plugin.Info) error {
	service, speaks := firstOf(pluginServices, info.Versions)
	switch {
	case len(validation.IsDNS1123Subdomain(strings.ToLower(info.Name))) > 0:
		return fmt.Errorf("%.300q is not the name of a DRA driver", info.Name)
	case !speaks:
		return fmt.Errorf("DRA driver %s offers none of %v", info.Name, pluginServices)
	}
	conn, err := plugin.Dial(info.Endpoint)
	if err != nil {
		return err
	}
	i := &instance{conn: conn, service: service}
	m.drivers.edit(info.Name, func(d *driver) { d.instances = append(d.instances, i) })
	go m.monitor(ctx, info.Name, i)
	if service, reports := firstOf(healthServices, info.Versions); reports {
		go m.followHealth(ctx, info.Name, i, service)
	}
	return nil
}

// Deregister has nothing to do: the driver left with Register's context.
func (m *Manager) Deregister(context.Context, plugin.Info) {}

// monitor keeps a connection up, because a driver that crashes leaves its socket behind.
func (m *Manager) monitor(ctx context.Context, name string, i *instance) {
	defer i.conn.Close()
	for watching := true; watching; {
		state := i.conn.GetState()
		if state == connectivity.Idle {
			i.conn.Connect()
		}
		m.drivers.edit(name, func(*driver) { i.connected = state == connectivity.Ready })
		watching = i.conn.WaitForStateChange(ctx, state)
	}
	m.drivers.edit(name, func(d *driver) {
		d.instances = slices.DeleteFunc(d.instances, func(other *instance) bool { return other == i })
	})
}

// call is for one claim, so that a claim that hangs holds up no other.
func call[Result interface{ GetError() string }](ctx context.Context, d *drivers, name, method string,
	request proto.Message, reply interface{ GetClaims() map[string]Result }, c *claim,
) (result Result, err error) {
	i, err := d.instance(name)
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err = i.conn.Invoke(ctx, "/k8s.io.kubelet.pkg.apis.dra."+i.service+"/"+method, request, reply); err == nil {
		var answered bool
		if result, answered = reply.GetClaims()[string(c.ClaimUID)]; !answered {
			err = errors.New("it skipped the claim")
		} else if result.GetError() != "" {
			err = errors.New(result.GetError())
		}
	}
	if err != nil {
		return result, fmt.Errorf("DRA driver %s failed in %s: %w", name, method, err)
	}
	return result, nil
}

func (c *claim) onWire() []*api.Claim {
	return []*api.Claim{{Namespace: c.Namespace, Name: c.ClaimName, Uid: string(c.ClaimUID)}}
}

func (d *drivers) prepare(ctx context.Context, name string, c *claim) (devices []Device, err error) {
	result, err := call(ctx, d, name, "NodePrepareResources", &api.NodePrepareResourcesRequest{Claims: c.onWire()}, &api.NodePrepareResourcesResponse{}, c)
	for _, device := range result.GetDevices() {
		devices = append(devices, Device{device.GetPoolName(), device.GetDeviceName(), device.ShareId, device.GetRequestNames(), device.GetCdiDeviceIds()})
	}
	return devices, err
}

func (d *drivers) unprepare(ctx context.Context, name string, c *claim) error {
	_, err := call(ctx, d, name, "NodeUnprepareResources", &api.NodeUnprepareResourcesRequest{Claims: c.onWire()}, &api.NodeUnprepareResourcesResponse{}, c)
	return err
}
