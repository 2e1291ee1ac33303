package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/hardware"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

// A device plugin and a DRA driver, which the real hardware manager talks to.

const gpu v1.ResourceName = "example.com/gpu"

const draDriver = "dra.example.com"

// gpus are as many as the protected pods could ask for together, and one more.
var gpus = []string{"gpu0", "gpu1", "gpu2", "gpu3"}

// Faults of the plugin and the driver, besides those that strike any call.
const (
	pluginDown    Fault = "device plugin restarts"
	pluginDoubled Fault = "a second device plugin comes and goes"
	gpuSickens    Fault = "device turns unhealthy"
	draDriverDown Fault = "DRA driver restarts"
)

var errDisconnected = errors.New("the connection is closed")

// devices is the truth about the node's hardware.
type devices struct {
	staticCPU bool
	// prefers and preStarts are the plugin's options.
	prefers, preStarts bool
	sickUntil          map[string]time.Duration
	// allocated and prepared are what the plugin and the driver have set up. A reboot undoes both.
	allocated map[string]bool
	prepared  map[types.UID]bool
	refusals  int // of the plugin's
	stored    inventory.Checkpoint
}

func newDevices() devices {
	return devices{sickUntil: map[string]time.Duration{}, allocated: map[string]bool{}, prepared: map[types.UID]bool{}}
}

func (d *devices) powerOff() {
	clear(d.allocated)
	clear(d.prepared)
}

// pluginLink is one connection to the device plugin.
type pluginLink struct {
	*agent
	connection hardware.PluginConnection
	closed     bool
}

func (a *agent) connectPlugin() *pluginLink {
	l := &pluginLink{agent: a}
	l.connection, a.plugins = a.hardware.ConnectPlugin(gpu, l), append(a.plugins, l)
	a.w.note("plugin", "registers")
	a.w.After(a.w.Between(0, 200*time.Millisecond), l.list)
	return l
}

func (l *pluginLink) list() {
	if l.closed || l.Dead() {
		return
	}
	w := l.w
	listing := inventory.Listing{Prefers: w.devices.prefers, PreStarts: w.devices.preStarts}
	for _, id := range gpus {
		if w.Elapsed() < w.devices.sickUntil[id] {
			listing.Unhealthy = append(listing.Unhealthy, placement.Device{ID: id})
		} else {
			listing.Healthy = append(listing.Healthy, placement.Device{ID: id})
		}
	}
	w.note("plugin", "lists %v as healthy", placement.IDs(listing.Healthy))
	w.offerChanged()
	l.connection.Listed(listing)
}

func (w *world) offerChanged() {
	w.changed("", podspec.Dependency{Kind: podspec.OnDevicePlugin, Name: string(gpu)})
	w.changed("", onOtherHolders)
}

func (l *pluginLink) close() {
	if !l.closed {
		l.closed, l.plugins = true, slices.DeleteFunc(slices.Clone(l.plugins), func(other *pluginLink) bool { return other == l })
		l.w.offerChanged()
		l.connection.Left()
	}
}

// callSocket puts a call to the plugin or the driver through the faults. Its work may take long.
func (a *agent) callSocket(ctx context.Context, closed *bool, work func()) error {
	return a.send(ctx, call{changes: true}, func() error {
		a.w.effects++
		if err := a.pause(ctx, a.w.delay()); err != nil {
			return err
		}
		if *closed {
			return errDisconnected
		}
		work()
		return nil
	})
}

func (l *pluginLink) call(ctx context.Context, work func()) error {
	err := l.callSocket(ctx, &l.closed, work)
	if errors.Is(err, errInjected) && l.w.Chance(0.3) {
		l.w.devices.refusals++
		return inventory.RefusedError{Err: err}
	}
	return err
}

// Prefer is sometimes wrong, and names devices that are taken.
func (l *pluginLink) Prefer(ctx context.Context, question placement.Question) (ids []string, err error) {
	err = l.call(ctx, func() {
		if ids = question.Available[len(question.Available)-question.Count:]; l.w.Chance(0.2) {
			ids = gpus[:question.Count]
		}
	})
	return ids, err
}

func (l *pluginLink) Allocate(ctx context.Context, ids []string) ([]byte, error) {
	var answer deviceapi.ContainerAllocateResponse
	err := l.call(ctx, func() {
		l.w.note("plugin", "allocates %v", ids)
		for _, id := range ids {
			l.w.devices.allocated[id] = true
			answer.Devices = append(answer.Devices, &deviceapi.DeviceSpec{HostPath: id, ContainerPath: "/dev/" + id})
		}
	})
	if err != nil {
		return nil, err
	}
	return proto.Marshal(&answer)
}

// PreStart resets the devices, which would ruin the work of a container that uses one.
func (l *pluginLink) PreStart(ctx context.Context, ids []string) error {
	return l.call(ctx, func() { l.w.checkNotUsedByOthers(ids) })
}

// reconnect is what the plugin and the driver do some time after they or the agent have started.
func (w *world) reconnect() {
	a := w.agent
	if a == nil {
		return
	}
	if len(a.plugins) == 0 && !w.holds(pluginDown) {
		a.connectPlugin()
	}
	if a.driver == nil && !w.holds(draDriverDown) {
		w.note("driver", "registers")
		w.changed("", podspec.Dependency{Kind: podspec.OnDRADriver, Name: draDriver})
		a.driver = &draLink{agent: a}
		a.driver.connection = a.hardware.ConnectDriver(draDriver, a.driver)
		a.driver.connection.Reachable(true)
	}
}

func (w *world) restartPlugin() string {
	if w.agent != nil {
		for _, l := range w.agent.plugins {
			l.close()
		}
	}
	downtime := w.last(pluginDown, pick(w, time.Second, 20*time.Second, time.Minute, 10*time.Minute))
	w.After(downtime, w.reconnect)
	return "for " + downtime.String()
}

func (w *world) doublePlugin() string {
	if w.agent == nil || len(w.agent.plugins) != 1 {
		return nothing
	}
	older := w.agent.plugins[0]
	leaver := pick(w, older, w.agent.connectPlugin())
	w.After(w.last(pluginDoubled, 20*time.Second), func() {
		if len(leaver.plugins) > 1 {
			leaver.close()
		}
	})
	return ""
}

func (w *world) sickenGPU() string {
	id, length := pick(w, gpus...), w.last(gpuSickens, 40*time.Second)
	w.devices.sickUntil[id] = w.Elapsed() + length
	list := func() {
		if w.agent != nil {
			for _, l := range w.agent.plugins {
				l.list()
			}
		}
	}
	list()
	w.After(length, list)
	return fmt.Sprint(id, " for ", length)
}

// draLink is one connection to the DRA driver.
type draLink struct {
	*agent
	connection hardware.DriverConnection
	closed     bool
}

func cdiName(claim types.UID) string { return draDriver + "/device=" + string(claim) }

func (l *draLink) Prepare(ctx context.Context, claim inventory.Claim) ([]inventory.ClaimDevice, error) {
	err := l.callSocket(ctx, &l.closed, func() {
		l.w.note("driver", "prepares %s", claim.ClaimUID)
		l.w.devices.prepared[claim.ClaimUID] = true
	})
	return []inventory.ClaimDevice{{PoolName: "pool", DeviceName: claim.ClaimName, CDIDeviceIDs: []string{cdiName(claim.ClaimUID)}}}, err
}

func (l *draLink) Unprepare(ctx context.Context, claim inventory.Claim) error {
	return l.callSocket(ctx, &l.closed, func() {
		l.w.note("driver", "unprepares %s", claim.ClaimUID)
		l.w.checkClaimUnused(claim.ClaimUID)
		delete(l.w.devices.prepared, claim.ClaimUID)
	})
}

func (w *world) restartDRADriver() string {
	if a := w.agent; a != nil && a.driver != nil {
		a.driver.connection.Left()
		a.driver.closed, a.driver = true, nil
	}
	downtime := w.last(draDriverDown, time.Minute)
	w.After(downtime, w.reconnect)
	return "for " + downtime.String()
}

// claimServer has every claim allocated, and reserved for every pod. A claim's UID is its name.
type claimServer struct{ *agent }

func (s claimServer) Claim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	claim := &resourceapi.ResourceClaim{}
	_, err := apiLink(s).request(ctx, false, func() (*v1.Pod, error) {
		claim.Namespace, claim.Name, claim.UID = namespace, name, types.UID(name)
		claim.Status.Allocation = &resourceapi.AllocationResult{}
		claim.Status.Allocation.Devices.Results = []resourceapi.DeviceRequestAllocationResult{{Driver: draDriver}}
		for _, pod := range s.w.api.List() {
			claim.Status.ReservedFor = append(claim.Status.ReservedFor, resourceapi.ResourceClaimConsumerReference{UID: pod.UID})
		}
		return nil, nil
	})
	return claim, err
}

func (s claimServer) DeleteSlices(ctx context.Context, _ string) error {
	_, err := apiLink(s).request(ctx, true, func() (*v1.Pod, error) { return nil, nil })
	return err
}
