package dropin

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	device "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"cleat/test/cluster"
)

const (
	driverName   = "disk.example.com"
	driverSocket = "/var/lib/kubelet/plugins_registry/disk.sock"
	widget       = "example.com/widget"
	deviceDir    = "/var/lib/kubelet/device-plugins"
)

// disks is a CSI driver whose volumes are tmpfs mounts.
type disks struct {
	csi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	node *cluster.Node
}

func serveDisks(t *testing.T, n *cluster.Node) {
	t.Helper()
	listener, err := net.Listen("unix", n.Path(driverSocket))
	cluster.Must(t, err)
	server, driver := grpc.NewServer(), &disks{node: n}
	csi.RegisterNodeServer(server, driver)
	registration.RegisterRegistrationServer(server, driver)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
}

func (d *disks) run(script string, args ...string) error {
	_, err := d.node.Try(nil, append([]string{"sh", "-ec", script, "-"}, args...)...)
	return err
}

func (*disks) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: driverName, Endpoint: driverSocket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (*disks) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (*disks) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: "node1"}, nil
}

func (*disks) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	stages := &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME}}
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{{Type: stages}}}, nil
}

func (d *disks) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	return &csi.NodeStageVolumeResponse{}, d.run(`mountpoint -q "$1" || mount -t tmpfs "$2" "$1"`, r.StagingTargetPath, r.VolumeId)
}

func (d *disks) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	return &csi.NodePublishVolumeResponse{}, d.run(`mkdir -p "$2"; mountpoint -q "$2" || mount --bind "$1" "$2"`, r.StagingTargetPath, r.TargetPath)
}

func (d *disks) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, d.run(`! mountpoint -q "$1" || umount "$1"; [ ! -e "$1" ] || rmdir "$1"`, r.TargetPath)
}

func (d *disks) NodeUnstageVolume(_ context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	return &csi.NodeUnstageVolumeResponse{}, d.run(`! mountpoint -q "$1" || umount "$1"`, r.StagingTargetPath)
}

// widgets is a device plugin with four devices, which containers see as $WIDGET.
type widgets struct {
	device.UnimplementedDevicePluginServer
}

// serveWidgets registers again whenever a starting agent has removed its socket.
func serveWidgets(t *testing.T, n *cluster.Node) {
	server, done := grpc.NewServer(), make(chan struct{})
	device.RegisterDevicePluginServer(server, widgets{})
	t.Cleanup(func() { <-done; server.Stop() })
	go func() {
		defer close(done)
		for socket, registered := n.Path(deviceDir, "widget.sock"), false; t.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
			if _, err := os.Stat(socket); err != nil {
				if listener, err := net.Listen("unix", socket); err == nil {
					go func() { _ = server.Serve(listener) }()
				}
				registered = false
			}
			registered = registered || registerWidgets(t.Context(), n) == nil
		}
	}()
}

func registerWidgets(ctx context.Context, n *cluster.Node) error {
	conn, err := grpc.NewClient("unix://"+n.Path(deviceDir, "kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = device.NewRegistrationClient(conn).Register(ctx, &device.RegisterRequest{Version: device.Version, Endpoint: "widget.sock", ResourceName: widget})
	return err
}

func (widgets) GetDevicePluginOptions(context.Context, *device.Empty) (*device.DevicePluginOptions, error) {
	return &device.DevicePluginOptions{}, nil
}

func (widgets) ListAndWatch(_ *device.Empty, stream device.DevicePlugin_ListAndWatchServer) error {
	var list device.ListAndWatchResponse
	for i := range 4 {
		list.Devices = append(list.Devices, &device.Device{ID: fmt.Sprint("w", i), Health: device.Healthy})
	}
	if err := stream.Send(&list); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (widgets) Allocate(_ context.Context, r *device.AllocateRequest) (*device.AllocateResponse, error) {
	var reply device.AllocateResponse
	for _, wanted := range r.ContainerRequests {
		reply.ContainerResponses = append(reply.ContainerResponses, &device.ContainerAllocateResponse{Envs: map[string]string{"WIDGET": strings.Join(wanted.DevicesIds, ",")}})
	}
	return &reply, nil
}
