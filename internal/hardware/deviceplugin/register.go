package deviceplugin

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/hardware/placement"
	"cleat/internal/plugin"
	"cleat/internal/pod/podspec"
)

// Dir is where plugins look for the agent, whatever its root folder.
const Dir = api.DevicePluginPath

// Run takes registrations on kubelet.sock until the context ends.
func (r *Registry) Run(ctx context.Context) error {
	defer r.streams.Wait()
	// Losing its socket is a plugin's cue to register again.
	entries, _ := os.ReadDir(r.dir) // Serve reports a folder that cannot be used
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket {
			_ = os.Remove(filepath.Join(r.dir, entry.Name()))
		}
	}
	return plugin.Serve(ctx, filepath.Join(r.dir, "kubelet.sock"), func(server grpc.ServiceRegistrar) {
		api.RegisterRegistrationServer(server, &registrar{registry: r, agent: ctx})
	})
}

type registrar struct {
	api.UnimplementedRegistrationServer
	registry *Registry
	agent    context.Context // a plugin outlasts its call to Register
}

func (s *registrar) Register(_ context.Context, request *api.RegisterRequest) (*api.Empty, error) {
	if !filepath.IsLocal(request.GetEndpoint()) {
		return nil, fmt.Errorf("the endpoint must be a socket in %s", s.registry.dir)
	}
	follow, err := s.registry.connect(s.agent, plugin.Info{
		Name: request.GetResourceName(), Versions: []string{request.GetVersion()}, Endpoint: filepath.Join(s.registry.dir, request.GetEndpoint()),
	})
	if err != nil {
		slog.Warn("Refused a device plugin", "err", err)
		return nil, err
	}
	s.registry.streams.Go(follow)
	return &api.Empty{}, nil
}

// Register takes a plugin that announces itself in plugins_registry.
func (r *Registry) Register(ctx context.Context, info plugin.Info) error {
	follow, err := r.connect(ctx, info)
	if err == nil {
		go follow()
	}
	return err
}

// Deregister has nothing to do: the plugin's stream ended with Register's context.
func (r *Registry) Deregister(context.Context, plugin.Info) {}

// connect makes a plugin the one for its resource. The function that it returns follows the plugin to its end.
func (r *Registry) connect(ctx context.Context, info plugin.Info) (follow func(), err error) {
	name := v1.ResourceName(info.Name)
	switch {
	case !podspec.IsExtended(name):
		return nil, fmt.Errorf("%.300q is not the name of an extended resource, such as example.com/gpu", name)
	case !slices.Contains(info.Versions, api.Version):
		return nil, fmt.Errorf("the plugin for %s does not speak %s", name, api.Version)
	}
	p, err := dial(ctx, name, info.Endpoint)
	if err != nil {
		return nil, err
	}
	metrics.DeviceRegistrations.WithLabelValues(info.Name).Inc()
	slog.Info("Registered a device plugin", "resource", name)

	r.mu.Lock()
	replaced := r.latest[name]
	r.latest[name] = p
	r.mu.Unlock()
	if replaced != nil {
		_ = replaced.conn.Close()
	}
	return func() { r.follow(ctx, p) }, nil
}

func (r *Registry) follow(ctx context.Context, p *Plugin) {
	defer p.conn.Close()
	stream, err := p.client.ListAndWatch(ctx, &api.Empty{})
	for err == nil {
		var list *api.ListAndWatchResponse
		if list, err = stream.Recv(); err == nil {
			r.edit(func() {
				if r.latest[p.resource] == p {
					r.set(p.resource, offerOf(p, list.GetDevices()))
				}
			})
		}
	}
	slog.Info("A device plugin has left", "resource", p.resource, "err", err)
	r.edit(func() {
		if r.latest[p.resource] != p {
			return
		}
		delete(r.latest, p.resource)
		if offer := r.offers[p.resource]; offer != nil {
			r.set(p.resource, offer.withdrawn())
		}
	})
}

func offerOf(p *Plugin, listed []*api.Device) *Offer {
	offer := &Offer{Plugin: p}
	slices.SortStableFunc(listed, func(a, b *api.Device) int { return cmp.Compare(a.GetID(), b.GetID()) })
	for _, entry := range slices.CompactFunc(listed, func(a, b *api.Device) bool { return a.GetID() == b.GetID() }) {
		device := placement.Device{ID: entry.GetID()}
		for _, node := range entry.GetTopology().GetNodes() {
			if node.GetID() >= 0 { // the kernel says -1 for "none", and some plugins pass that on
				device.Nodes = append(device.Nodes, int(node.GetID()))
			}
		}
		if entry.GetHealth() == api.Healthy {
			offer.Healthy = append(offer.Healthy, device)
		} else {
			offer.Unhealthy = append(offer.Unhealthy, device)
		}
	}
	return offer
}
