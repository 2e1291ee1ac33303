package stats

import (
	"context"
	"net"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/prometheus/procfs/blockdevice"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/volume/mounttest"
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

func TestTheNodesFileSystems(t *testing.T) {
	dir := t.TempDir()
	list := fileSystems([]*procfs.MountInfo{
		{MajorMinorVer: "8:1", Source: "/dev/sda1", MountPoint: dir},
		{MajorMinorVer: "8:1", Source: "/dev/root", MountPoint: "/bound/elsewhere"},
	}, []blockdevice.Diskstats{{
		Info: blockdevice.Info{MajorNumber: 8, MinorNumber: 1}, IOStats: blockdevice.IOStats{ReadTicks: 1500, WriteSectors: 7},
	}})
	body := get(scrape(func(ctx context.Context, page *samples) { new(reporter).addSizesAndTraffic(ctx, page.row(), list) }), "/").Body.String()
	for name, value := range map[string]string{"limit_bytes": `[1-9].*`, "read_seconds_total": `1\.5`, "sector_writes_total": "7"} {
		found := regexp.MustCompile(`(?m)^container_fs_`+name+`(.*)$`).FindAllStringSubmatch(body, -1)
		if len(found) != 1 || !regexp.MustCompile(`^\{device="/dev/sda1"\} `+value+`$`).MatchString(found[0][1]) {
			t.Errorf("%s: got %q", name, found)
		}
	}
}

func TestADiskShowsFromItsMountToItsUnmount(t *testing.T) {
	dir := mounttest.Dir(t)
	var known diskMounts
	expect := func(want bool) {
		t.Helper()
		for range 2 { // read, then remembered
			if got := slices.ContainsFunc(known.list(), func(m *procfs.MountInfo) bool { return m.MountPoint == dir }); got != want {
				t.Fatalf("listed: %t, want %t", got, want)
			}
		}
	}
	expect(false) // its source is no device
	must(t, unix.Mount("/dev/played", dir, "tmpfs", 0, ""))
	expect(true)
	must(t, unix.Unmount(dir, 0))
	expect(false)
}
