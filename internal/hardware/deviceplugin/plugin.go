package deviceplugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/plugin"
)

const (
	connectTimeout  = 10 * time.Second
	callTimeout     = api.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
	allocateTimeout = 2 * time.Minute // a plugin may reset or program the device
)

// client is a hardware.DevicePlugin. Its errors name the resource.
type client struct {
	resource v1.ResourceName
	conn     *grpc.ClientConn
	api      api.DevicePluginClient
	options  *api.DevicePluginOptions
}

func dial(ctx context.Context, resource v1.ResourceName, socket string) (*client, error) {
	conn, err := plugin.Dial(socket)
	if err != nil {
		return nil, err
	}
	c := &client{resource: resource, conn: conn, api: api.NewDevicePluginClient(conn)}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if c.options, err = c.api.GetDevicePluginOptions(ctx, &api.Empty{}, grpc.WaitForReady(true)); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("failed to get device plugin options for %s: %w", resource, err)
	}
	return c, nil
}

// failure tells a plugin's refusal from its absence.
func (c *client) failure(call string, err error) error {
	if err == nil {
		return nil
	}
	described := fmt.Errorf("the device plugin for %s failed in %s: %w", c.resource, call, err)
	switch status.Code(err) {
	case codes.Unavailable, codes.Canceled, codes.DeadlineExceeded:
		return described
	default:
		return inventory.RefusedError{Err: described}
	}
}

func (c *client) Prefer(ctx context.Context, question placement.Question) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := c.api.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{
		{AvailableDeviceIDs: question.Available, MustIncludeDeviceIDs: question.Must, AllocationSize: int32(question.Count)},
	}})
	if answers := reply.GetContainerResponses(); len(answers) > 0 {
		return answers[0].GetDeviceIDs(), nil
	}
	return nil, c.failure("GetPreferredAllocation", err)
}

func (c *client) Allocate(ctx context.Context, ids []string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, allocateTimeout)
	defer cancel()
	began := time.Now()
	reply, err := c.api.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
	metrics.DeviceAllocations.WithLabelValues(string(c.resource)).Observe(time.Since(began).Seconds())
	if err == nil && len(reply.GetContainerResponses()) != 1 {
		err = fmt.Errorf("it answered for %d containers instead of one", len(reply.GetContainerResponses()))
	}
	if err != nil {
		return nil, c.failure("Allocate", err)
	}
	return proto.Marshal(reply.GetContainerResponses()[0])
}

func (c *client) PreStart(ctx context.Context, ids []string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := c.api.PreStartContainer(ctx, &api.PreStartContainerRequest{DevicesIds: ids})
	return c.failure("PreStartContainer", err)
}

// watch passes on each list of devices until the stream ends.
func (c *client) watch(ctx context.Context, listed func(inventory.Listing)) error {
	stream, err := c.api.ListAndWatch(ctx, &api.Empty{})
	for err == nil {
		var list *api.ListAndWatchResponse
		if list, err = stream.Recv(); err == nil {
			listed(c.listingOf(list.GetDevices()))
		}
	}
	return err
}

func (c *client) listingOf(listed []*api.Device) inventory.Listing {
	listing := inventory.Listing{Prefers: c.options.GetGetPreferredAllocationAvailable(), PreStarts: c.options.GetPreStartRequired()}
	slices.SortStableFunc(listed, func(a, b *api.Device) int { return cmp.Compare(a.GetID(), b.GetID()) })
	for _, entry := range slices.CompactFunc(listed, func(a, b *api.Device) bool { return a.GetID() == b.GetID() }) {
		device := placement.Device{ID: entry.GetID()}
		for _, node := range entry.GetTopology().GetNodes() {
			if node.GetID() >= 0 { // the kernel says -1 for "none", and some plugins pass that on
				device.Nodes = append(device.Nodes, int(node.GetID()))
			}
		}
		if entry.GetHealth() == api.Healthy {
			listing.Healthy = append(listing.Healthy, device)
		} else {
			listing.Unhealthy = append(listing.Unhealthy, device)
		}
	}
	return listing
}
