// Package deviceplugin speaks the device plugin API, and hands each plugin to the hardware manager.
package deviceplugin

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/hardware"
	"cleat/internal/hardware/inventory"
	"cleat/internal/plugin"
	"cleat/internal/pod/podspec"
)

// Dir is where plugins look for the agent, whatever its root folder.
const Dir = api.DevicePluginPath

// Serve takes registrations on kubelet.sock in the folder until the context ends.
func Serve(ctx context.Context, dir string, manager *hardware.Manager) {
	// Losing its socket is a plugin's cue to register again.
	entries, _ := os.ReadDir(dir) // plugin.Serve reports a folder that cannot be used
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	s := &registrar{dir: dir, manager: manager, agent: ctx, latest: map[string]registration{}}
	defer s.streams.Wait()
	plugin.Serve(ctx, filepath.Join(dir, "kubelet.sock"), func(server grpc.ServiceRegistrar) { api.RegisterRegistrationServer(server, s) })
}

type registrar struct {
	api.UnimplementedRegistrationServer
	dir     string
	manager *hardware.Manager
	agent   context.Context // a plugin outlasts its call to Register
	streams sync.WaitGroup

	mu     sync.Mutex
	latest map[string]registration // by resource
}

type registration struct {
	socket fs.FileInfo
	end    context.CancelFunc
}

func (s *registrar) Register(_ context.Context, request *api.RegisterRequest) (*api.Empty, error) {
	if !filepath.IsLocal(request.GetEndpoint()) {
		return nil, fmt.Errorf("the endpoint must be a socket in %s", s.dir)
	}
	endpoint := filepath.Join(s.dir, request.GetEndpoint())
	ctx, end := context.WithCancel(s.agent)
	follow, err := connect(ctx, s.manager, plugin.Info{Name: request.GetResourceName(), Versions: []string{request.GetVersion()}, Endpoint: endpoint})
	if err != nil {
		end()
		slog.Warn("Refused a device plugin", "err", err)
		return nil, err
	}
	endRepeated := s.replace(request.GetResourceName(), endpoint, end)
	s.streams.Go(func() {
		defer end()
		follow(endRepeated)
	})
	return &api.Empty{}, nil
}

// replace returns a function that ends the same plugin's earlier registration, since a plugin may send each update
// down only one of its streams. Another plugin, which has put its own socket in that place, is left connected.
func (s *registrar) replace(resource, endpoint string, end context.CancelFunc) (endRepeated func()) {
	socket, _ := os.Stat(endpoint) // nil is the same as no other
	s.mu.Lock()
	defer s.mu.Unlock()
	earlier := s.latest[resource]
	if s.latest[resource] = (registration{socket, end}); os.SameFile(earlier.socket, socket) {
		return earlier.end
	}
	return func() {}
}

// Handler takes the plugins that announce themselves in plugins_registry.
type Handler struct{ Manager *hardware.Manager }

// Register implements plugin.Handler.
func (h Handler) Register(ctx context.Context, info plugin.Info) error {
	follow, err := connect(ctx, h.Manager, info)
	if err == nil {
		go follow(func() {})
	}
	return err
}

// Deregister has nothing to do: the plugin's stream ended with Register's context.
func (Handler) Deregister(context.Context, plugin.Info) {}

// connect returns a function that follows the plugin to its end, and calls listed after each list of devices.
func connect(ctx context.Context, manager *hardware.Manager, info plugin.Info) (follow func(listed func()), err error) {
	name := v1.ResourceName(info.Name)
	switch {
	case !podspec.IsExtended(name):
		return nil, fmt.Errorf("%.300q is not the name of an extended resource, such as example.com/gpu", name)
	case !slices.Contains(info.Versions, api.Version):
		return nil, fmt.Errorf("the plugin for %s does not speak %s", name, api.Version)
	}
	c, err := dial(ctx, name, info.Endpoint)
	if err != nil {
		return nil, err
	}
	metrics.DeviceRegistrations.WithLabelValues(info.Name).Inc()
	slog.Info("Registered a device plugin", "resource", name)
	connection := manager.ConnectPlugin(name, c)
	return func(listed func()) {
		defer c.conn.Close()
		defer connection.Left()
		err := c.watch(ctx, func(listing inventory.Listing) {
			connection.Listed(listing)
			listed()
		})
		slog.Info("A device plugin has left", "resource", name, "err", err)
	}, nil
}
