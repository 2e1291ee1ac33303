// Package csi is the agent's side of CSI drivers: it takes their registrations, describes them in the CSINode
// object, and makes calls to their node service. What to call when is package persistent's business.
package csi

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"cleat/internal/kube"
	"cleat/internal/plugin"
)

// registrationPatience covers the moment after the agent's start in which drivers have not registered again.
const registrationPatience = 5 * time.Second

// NodeObject is the agent's Node object.
type NodeObject interface {
	// Current has no UID until the API server's copy is known.
	Current() *v1.Node
	Changed() <-chan struct{}
	SetMetadata(labels, annotations map[string]string)
}

// Drivers knows the drivers that have registered. It is a plugin.Handler.
type Drivers struct {
	client   *kube.Client
	node     NodeObject
	nodeName string

	mu sync.Mutex
	// instances holds each driver's registrations, newest last. They overlap while a driver is upgraded.
	// A driver that has left has an empty list.
	instances map[string][]*instance
	changed   chan struct{}
}

type instance struct {
	name, socket string
	service      csipb.NodeClient

	// Guarded by Drivers.mu.
	entry storagev1.CSINodeDriver
	// expands is from its latest list of capabilities, and true before there is one.
	expands bool
	known   bool                     // the API server has said whether there is a CSIDriver object
	spec    *storagev1.CSIDriverSpec // nil if there is none
}

// NewDrivers takes a nil client for a node without an API server.
func NewDrivers(client *kube.Client, node NodeObject, nodeName string) *Drivers {
	return &Drivers{client: client, node: node, nodeName: nodeName, instances: map[string][]*instance{}, changed: make(chan struct{})}
}

// Changed returns a channel that is closed when a driver next comes, goes or changes.
func (d *Drivers) Changed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.changed
}

func (d *Drivers) edit(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	close(d.changed)
	d.changed = make(chan struct{})
}

// CheckName refuses a name that the API would, and that could lead out of a folder.
func CheckName(name string) error {
	if len(name) > 63 || len(validation.IsDNS1123Subdomain(strings.ToLower(name))) > 0 {
		return fmt.Errorf("%.80q is not a valid name for a CSI driver", name)
	}
	return nil
}

// Register accepts a driver. It does not wait for the API server: Run brings that up to date.
func (d *Drivers) Register(ctx context.Context, info plugin.Info) error {
	if err := CheckName(info.Name); err != nil {
		return err
	}
	if !slices.ContainsFunc(info.Versions, func(version string) bool { return strings.HasPrefix(strings.TrimPrefix(version, "v"), "1.") }) {
		return fmt.Errorf("CSI driver %s does not speak version 1 of CSI", info.Name)
	}
	connection, err := plugin.Dial(info.Endpoint)
	if err != nil {
		return err
	}
	in := &instance{name: info.Name, socket: info.Socket, service: csipb.NewNodeClient(connection), known: d.client == nil, expands: true}
	if err := d.describe(ctx, in); err != nil {
		_ = connection.Close()
		return err
	}
	context.AfterFunc(ctx, func() { _ = connection.Close() })
	d.edit(func() { d.instances[in.name] = append(d.instances[in.name], in) })
	if d.client != nil {
		go d.followObject(ctx, in)
		go d.refreshLimit(ctx, in)
	}
	return nil
}

// Deregister forgets one registration of a driver.
func (d *Drivers) Deregister(_ context.Context, info plugin.Info) {
	d.edit(func() {
		d.instances[info.Name] = slices.DeleteFunc(d.instances[info.Name], func(in *instance) bool { return in.socket == info.Socket })
	})
}

func (d *Drivers) followObject(ctx context.Context, in *instance) {
	set := func(spec *storagev1.CSIDriverSpec) { d.edit(func() { in.known, in.spec = true, spec }) }
	what := kube.Selection{Group: d.client.Storage(), Resource: "csidrivers", Name: in.name, Fresh: true}
	kube.Follow(ctx, d.client, what, kube.Handler[*storagev1.CSIDriver]{
		Changed: func(object *storagev1.CSIDriver) { set(&object.Spec) },
		Deleted: func(*storagev1.CSIDriver) { set(nil) },
		Listed: func(all []*storagev1.CSIDriver) {
			if len(all) == 0 {
				set(nil)
			} else {
				set(&all[0].Spec)
			}
		},
	})
}

// refreshLimit asks the driver for its attach limit as often as its CSIDriver object says, if it does.
func (d *Drivers) refreshLimit(ctx context.Context, in *instance) {
	for last := time.Now(); ; {
		d.mu.Lock()
		changed, seconds := d.changed, ptr.Deref(in.spec, storagev1.CSIDriverSpec{}).NodeAllocatableUpdatePeriodSeconds
		d.mu.Unlock()
		var due <-chan time.Time
		if seconds != nil {
			due = time.After(time.Until(last.Add(time.Duration(*seconds) * time.Second)))
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case last = <-due:
			if err := d.describe(ctx, in); err != nil && ctx.Err() == nil {
				slog.Warn("Cannot refresh a CSI driver's attach limit", "error", err)
			}
		}
	}
}

// Get returns a driver as it is now. It waits a moment for one that has not registered.
func (d *Drivers) Get(ctx context.Context, name string) (*Driver, error) {
	patience := time.NewTimer(registrationPatience)
	defer patience.Stop()
	for {
		driver, changed, err := d.find(name)
		if err == nil {
			if err := driver.askCapabilities(ctx); err != nil {
				return nil, err
			}
			d.mu.Lock()
			defer d.mu.Unlock()
			driver.instance.expands = driver.Expands
			return driver, nil
		}
		select {
		case <-changed:
		case <-patience.C:
			return nil, err
		case <-ctx.Done():
			return nil, err
		}
	}
}

// NeedsTending reports whether the driver's volumes may have to be published again, or expanded, while in use.
func (d *Drivers) NeedsTending(name string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.ContainsFunc(d.instances[name], func(in *instance) bool {
		return in.expands || in.spec != nil && ptr.Deref(in.spec.RequiresRepublish, false)
	})
}

func (d *Drivers) find(name string) (*Driver, <-chan struct{}, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	instances := d.instances[name]
	if len(instances) == 0 {
		return nil, d.changed, fmt.Errorf("driver name %s not found in the list of registered CSI drivers", name)
	}
	in := instances[len(instances)-1]
	if !in.known {
		return nil, d.changed, fmt.Errorf("the API server has not said whether CSI driver %s has a CSIDriver object", name)
	}
	return &Driver{Name: name, Spec: ptr.Deref(in.spec, storagev1.CSIDriverSpec{}), drivers: d, instance: in}, d.changed, nil
}
