package deviceplugin

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/plugin"
)

const (
	connectTimeout  = 10 * time.Second
	callTimeout     = api.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
	allocateTimeout = 2 * time.Minute // a plugin may reset or program the device
)

// Plugin is a connected device plugin. Its errors name the resource, and wrap gRPC's.
type Plugin struct {
	resource v1.ResourceName
	conn     *grpc.ClientConn
	client   api.DevicePluginClient
	options  *api.DevicePluginOptions
}

func dial(ctx context.Context, resource v1.ResourceName, socket string) (*Plugin, error) {
	conn, err := plugin.Dial(socket)
	if err != nil {
		return nil, err
	}
	p := &Plugin{resource: resource, conn: conn, client: api.NewDevicePluginClient(conn)}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if p.options, err = p.client.GetDevicePluginOptions(ctx, &api.Empty{}, grpc.WaitForReady(true)); err != nil {
		_ = conn.Close()
		return nil, p.failure("GetDevicePluginOptions", err)
	}
	return p, nil
}

func (p *Plugin) failure(call string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the device plugin for %s failed in %s: %w", p.resource, call, err)
}

// Prefer returns the devices that the plugin would give, or none if it has no preference.
func (p *Plugin) Prefer(ctx context.Context, available, must []string, count int) ([]string, error) {
	if !p.options.GetGetPreferredAllocationAvailable() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := p.client.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{
		{AvailableDeviceIDs: available, MustIncludeDeviceIDs: must, AllocationSize: int32(count)},
	}})
	if answers := reply.GetContainerResponses(); len(answers) > 0 {
		return answers[0].GetDeviceIDs(), nil
	}
	return nil, p.failure("GetPreferredAllocation", err)
}

// Allocate returns what a container needs in order to use the devices.
func (p *Plugin) Allocate(ctx context.Context, ids []string) (*api.ContainerAllocateResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, allocateTimeout)
	defer cancel()
	began := time.Now()
	reply, err := p.client.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	metrics.DeviceAllocations.WithLabelValues(string(p.resource)).Observe(time.Since(began).Seconds())
	if err == nil && len(reply.GetContainerResponses()) != 1 {
		err = fmt.Errorf("it answered for %d containers instead of one", len(reply.GetContainerResponses()))
	}
	if err != nil {
		return nil, p.failure("Allocate", err)
	}
	return reply.GetContainerResponses()[0], nil
}

// PreStart lets a plugin that asks for it prepare the devices, before each instance of a container.
func (p *Plugin) PreStart(ctx context.Context, ids []string) error {
	if !p.options.GetPreStartRequired() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := p.client.PreStartContainer(ctx, &api.PreStartContainerRequest{DevicesIds: ids})
	return p.failure("PreStartContainer", err)
}
