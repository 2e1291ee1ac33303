package devices

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"cleat/internal/plugin"
	"cleat/test/cluster"
)

const deviceDir = "/var/lib/kubelet/device-plugins"

// vendor is a device plugin that tells a container its own name, as $VENDOR.
type vendor struct {
	api.UnimplementedDevicePluginServer
	name    string
	devices int
}

// register returns a function that stops the plugin.
func (v vendor) register(t *testing.T, c *cluster.Cluster) (stop func()) {
	t.Helper()
	listener, err := net.Listen("unix", c.Path(deviceDir, v.name))
	cluster.Must(t, err)
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, v)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := plugin.Dial(c.Path(deviceDir, "kubelet.sock"))
	cluster.Must(t, err)
	defer conn.Close()
	_, err = api.NewRegistrationClient(conn).Register(t.Context(), &api.RegisterRequest{Version: api.Version, Endpoint: v.name, ResourceName: string(Resource)})
	cluster.Must(t, err)
	c.Nodes.Wait(t, c.Name, "offers the devices of "+v.name, offering(Resource, int64(v.devices)))
	return server.Stop
}

func (vendor) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

func (v vendor) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	var list api.ListAndWatchResponse
	for i := range v.devices {
		list.Devices = append(list.Devices, &api.Device{ID: fmt.Sprint("d", i), Health: api.Healthy})
	}
	err := stream.Send(&list)
	<-stream.Context().Done()
	return err
}

func (v vendor) Allocate(context.Context, *api.AllocateRequest) (*api.AllocateResponse, error) {
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{Envs: map[string]string{"VENDOR": v.name}}}}, nil
}

func offering(name v1.ResourceName, count int64) func(*v1.Node) bool {
	return func(n *v1.Node) bool {
		amount, listed := n.Status.Allocatable[name]
		return listed && amount.Value() == count
	}
}

func TestPluginsThatComeAndGo(t *testing.T) {
	c := cluster.Start(t, cluster.Options{})
	user := func(name string, edits ...func(*v1.Pod)) *v1.Pod {
		return cluster.Pod(name, "echo vendor=$VENDOR >/m/"+name+"; while :; do sleep 1; done", append(edits, Asking(1), cluster.HostNetwork)...)
	}

	t.Run("the older of two plugins takes over again", func(t *testing.T) {
		vendor{name: "older", devices: 2}.register(t, c)
		stop := vendor{name: "newer", devices: 3}.register(t, c)
		stop()
		c.Nodes.Wait(t, c.Name, "offers the older plugin's devices", offering(Resource, 2))
		c.Run(t, user("served", cluster.Grace(1)))
		c.WaitMarks(t, "served", "vendor=older")
		c.Delete(t, "served")
	})

	t.Run("a pod that is gone from the API is not listed beside its successor", func(t *testing.T) {
		vendor{name: "steady", devices: 4}.register(t, c)
		c.Run(t, user("twin"))
		twins := func() []string {
			lines, _ := assignments(t, c.Node)
			return slices.DeleteFunc(lines, func(line string) bool { return !strings.HasPrefix(line, "twin:") })
		}
		old := twins()[0]
		c.Signal(t, cluster.Containerd, syscall.SIGSTOP) // so that it cannot finish stopping
		defer c.Signal(t, cluster.Containerd, syscall.SIGCONT)
		c.Kubectl(t, "delete", "pod", "twin", "--force", "--grace-period=0")
		c.Create(t, user("twin", cluster.Grace(1)))
		cluster.Eventually(t, "the successor is listed", func() bool {
			return slices.ContainsFunc(twins(), func(line string) bool { return line != old })
		})
		if got := twins(); len(got) > 1 {
			t.Errorf("the list has %v", got)
		}
	})

	t.Run("a re-made machine offers nothing of the old one's", func(t *testing.T) {
		const licence = "example.com/licence"
		c.Kubectl(t, "patch", "node", c.Name, "--subresource=status", "-p", `{"status":{"capacity":{"`+licence+`":"5"}}}`)
		node := c.Nodes.Wait(t, c.Name, "offers licences", offering(licence, 5))
		c.RestartAgent(t)
		vendor{name: "last", devices: 6}.register(t, c)
		c.Nodes.AlwaysSince(t, node, "kept its licences through an ordinary restart", offering(licence, 5))

		c.Kill(t, cluster.Agent)
		c.Exec(t, "rm", "-r", deviceDir)
		c.Create(t, user("early"))
		c.StartAgent(t)
		early := c.Pods.Wait(t, "early", "runs or is rejected", func(p *v1.Pod) bool { return cluster.Ready(p) || cluster.Failed(p) })
		if early.Status.Reason != "OutOf"+string(Resource) {
			t.Fatalf("the pod is %s with %q", early.Status.Phase, c.Marks("early"))
		}
		c.Nodes.Wait(t, c.Name, "offers no devices", offering(Resource, 0))
		vendor{name: "fresh", devices: 2}.register(t, c)
	})
}
