package stats

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
	"cleat/internal/evict/pressure"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/podview/podtest"
	"cleat/internal/volume/mounttest"
)

func TestMain(m *testing.M) {
	mounttest.Isolate()
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func writeMebibyte(t *testing.T, path string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, make([]byte, 1<<20), 0o600))
}

func TestScanCountsEachBlockOnceAndFollowsNoLink(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	writeMebibyte(t, dir+"/a/file")
	writeMebibyte(t, outside+"/secret")
	must(t, os.Link(dir+"/a/file", dir+"/again"), os.Symlink(outside, dir+"/out"), unix.Mkfifo(dir+"/pipe", 0o600),
		os.WriteFile(dir+"/sparse", nil, 0o600), os.Truncate(dir+"/sparse", 1<<30))
	if size, err := scan(t.Context(), dir); err != nil || size.Bytes>>20 != 1 || size.Inodes != 6 {
		t.Errorf("got %+v, %v", size, err)
	}
	if size, err := scan(t.Context(), dir+"/missing"); err != nil || size != (pressure.Size{}) {
		t.Errorf("a missing tree: %+v, %v", size, err)
	}
}

func TestFilesCannotHideInDeepFolders(t *testing.T) {
	dir := t.TempDir()
	fd, err := unix.Open(dir, unix.O_DIRECTORY, 0)
	must(t, err)
	for range pressure.MaxDepth + 1 {
		must(t, unix.Mkdirat(fd, "d", 0o700))
		below, err := unix.Openat(fd, "d", unix.O_DIRECTORY, 0)
		must(t, err, unix.Close(fd))
		fd = below
	}
	must(t, unix.Close(fd))
	if _, err := scan(t.Context(), dir); !errors.Is(err, errTooDeep) {
		t.Errorf("got %v", err)
	}
}

func TestEveryFileThatAPodCanWriteCounts(t *testing.T) {
	paths := paths.Layout{Root: t.TempDir(), PodLogs: t.TempDir()}
	pod := podtest.Active("a", 0)
	pod.Pod.Spec.Volumes = []v1.Volume{
		{Name: "disk", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}},
		{Name: "memory", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}},
	}
	for _, path := range []string{
		paths.HostsFile("a"), paths.Container("a", "main") + "/message", paths.PodLog("default", "a", "a") + "/main/0.log",
		paths.Volume("a", "empty-dir", "disk") + "/file", paths.Volume("a", "empty-dir", "memory") + "/uncounted",
	} {
		writeMebibyte(t, path)
	}
	m := NewMeter(Options{Layout: paths}, nil, nil, nil, nil)
	if use := m.Use(t.Context(), pod, pressure.NodeFSAvailable); use.Total>>20 != 4 || use.Containers["main"]>>20 != 1 {
		t.Errorf("got %+v", use)
	}
}

type noLayers struct {
	runtimeapi.RuntimeServiceClient
}

func (noLayers) ListContainerStats(context.Context, *runtimeapi.ListContainerStatsRequest, ...grpc.CallOption) (*runtimeapi.ListContainerStatsResponse, error) {
	return &runtimeapi.ListContainerStatsResponse{}, nil
}

func TestAnEndedContainerFillsTheDiskButNotItsPodsLimit(t *testing.T) {
	layout := paths.Layout{Root: t.TempDir(), PodLogs: t.TempDir()}
	writeMebibyte(t, layout.PodLog("default", "a", "a")+"/main/0.log")
	m, pod := NewMeter(Options{Layout: layout}, nil, nil, noLayers{}, nil), podtest.Active("a", 0)
	for state, want := range map[plan.State]int64{plan.Running: 1, plan.Exited: 0} {
		pod.Runtime.Instances = []plan.Instance{{Name: "main", State: state}}
		charged, used := m.Storage(t.Context(), pod).Charged().Bytes>>20, m.Use(t.Context(), pod, pressure.NodeFSAvailable).Total>>20
		if charged != want || used != 1 {
			t.Errorf("%v: %d MiB are charged, and %d used", state, charged, used)
		}
	}
}

func TestAMeasurementThatHangsIsNotRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cache[string, int32]{lifetime: time.Minute}
		var calls atomic.Int32
		answer := make(chan struct{})
		get := func() (int32, bool) {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			return c.start("nfs", func(context.Context) (int32, error) { n := calls.Add(1); <-answer; return n, nil }).await(ctx)
		}
		for range 20 {
			if _, ok := get(); ok {
				t.Fatal("got a value before there was one")
			}
		}
		close(answer)
		if n, _ := get(); n != 1 || calls.Load() != 1 {
			t.Errorf("got the result of call %d, of %d", n, calls.Load())
		}
		time.Sleep(time.Hour)
		if n, _ := get(); n != 2 {
			t.Errorf("an hour later, got the result of call %d", n)
		}
	})
}

func TestAPanicFailsOnlyItsMeasurement(t *testing.T) {
	c := cache[string, int]{lifetime: time.Minute}
	if _, ok := c.start("buggy", func(context.Context) (int, error) { panic("a bug") }).await(t.Context()); ok {
		t.Error("it has a value")
	}
	if n, _ := c.start("other", func(context.Context) (int, error) { return 7, nil }).await(t.Context()); n != 7 {
		t.Errorf("the next one gave %d", n)
	}
}

type buggyRuntime struct {
	runtimeapi.RuntimeServiceClient
}

func (buggyRuntime) ListContainerStats(context.Context, *runtimeapi.ListContainerStatsRequest, ...grpc.CallOption) (*runtimeapi.ListContainerStatsResponse, error) {
	panic("a bug")
}

func TestAPanicInAScanLeavesThePodUnmeasured(t *testing.T) {
	m := NewMeter(Options{Layout: paths.Layout{Root: t.TempDir()}}, nil, nil, buggyRuntime{}, nil)
	view := &podview.Pod{Pod: &v1.Pod{}}
	view.Runtime.Instances = []plan.Instance{{Name: "main"}}
	if got := m.Storage(t.Context(), view); got.Containers != nil {
		t.Errorf("got %+v", got)
	}
}
