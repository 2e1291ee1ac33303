package stats

import (
	"context"
	"net"
	"os"
	"regexp"
	"testing"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type oneLayer struct {
	runtimeapi.RuntimeServiceClient
}

func (oneLayer) ListContainerStats(context.Context, *runtimeapi.ListContainerStatsRequest, ...grpc.CallOption) (*runtimeapi.ListContainerStatsResponse, error) {
	return &runtimeapi.ListContainerStatsResponse{Stats: []*runtimeapi.ContainerStats{{
		Attributes:    &runtimeapi.ContainerAttributes{Id: "measured"},
		WritableLayer: &runtimeapi.FilesystemUsage{UsedBytes: &runtimeapi.UInt64Value{Value: 4096}},
	}}}, nil
}

func TestAContainersProcessesAndLayer(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	r := &reporter{Meter: &Meter{runtime: oneLayer{}}}
	r.runtimeDirs.Store(&runtimeDirs{layers: t.TempDir()})
	body := get(scrape(func(ctx context.Context, page *samples) {
		addProcesses(page.row(), []int{os.Getpid()})
		r.addLayers(ctx, map[string]row{"measured": page.row("name", "measured"), "new": page.row("name", "new")})
	}), "/").Body.String()
	for _, line := range []string{
		`container_processes 1`, `container_sockets [1-9]\d*`, `container_file_descriptors [1-9]\d*`,
		`container_ulimits_soft\{ulimit="max_open_files"\} [1-9].*`, `container_fs_usage_bytes\{device=".+",name="measured"\} 4096`,
	} {
		if found := regexp.MustCompile(`(?m)^`+line+`$`).FindAllString(body, -1); len(found) != 1 {
			t.Errorf("%d lines match %s:\n%s", len(found), line, body)
		}
	}
}
