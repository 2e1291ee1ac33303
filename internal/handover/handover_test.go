package handover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/yaml"

	"cleat/internal/base/paths"
	"cleat/internal/base/store"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyOneAgentRuns(t *testing.T) {
	other, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	options := Options{EnableServer: true, Address: "127.0.0.1", Port: int32(other.Addr().(*net.TCPAddr).Port)}
	if err := Take(t.Context(), options); err == nil || !strings.Contains(err.Error(), "stop it first") {
		t.Errorf("beside another agent: got %v", err)
	}
	must(t, other.Close())
	must(t, Take(t.Context(), options))
}

func sized(t *testing.T, uid, cpu, status string) *v1.Pod {
	var pod v1.Pod
	must(t, yaml.Unmarshal(fmt.Appendf(nil, `
metadata: {uid: %s, resourceVersion: "1"}
spec: {containers: [{name: c, resources: {limits: {cpu: %s}, claims: [{name: gpu}]}}]}
status: {%s}`, uid, cpu, status), &pod))
	return &pod
}

// expectCPUs compares the limit that the files give the pod, as allocated and as actuated.
func expectCPUs(t *testing.T, root string, uid types.UID, want string) {
	t.Helper()
	var got []string
	for _, file := range []string{allocatedFile, actuatedFile} {
		if entry, known := readCheckpoint(filepath.Join(root, file))[uid]; known {
			resources := entry.ContainerResources["c"]
			if got = append(got, resources.Limits.Cpu().String()); len(resources.Claims) != 1 {
				t.Errorf("%s has lost the claim", file)
			}
		}
	}
	if strings.Join(got, " ") != want {
		t.Errorf("pod %s has %v, want %s", uid, got, want)
	}
}

func TestTheCheckpointsAreTrueWheneverTheAgentCrashes(t *testing.T) {
	layout := paths.Layout{Root: t.TempDir()}
	first := OpenSizes(layout)
	for _, uid := range []string{"old", "unheard"} {
		must(t, os.MkdirAll(layout.Pod(types.UID(uid)), 0o700))
		first.Saw(&podview.Pod{Pod: sized(t, uid, "1", ""), Active: true})
	}
	first.Saw(&podview.Pod{Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "old"}}, Active: true}) // a sketch
	must(t, first.Flush())

	s := OpenSizes(layout)
	expectCPUs(t, layout.Root, "old", "1 1")
	if granted := s.Admitted(sized(t, "old", "9", "")); granted.Spec.Containers[0].Resources.Limits.Cpu().String() != "1" {
		t.Errorf("admitted as %v", granted.Spec)
	}

	fresh := sized(t, "new", "1", "")
	s.Saw(&podview.Pod{Pod: fresh, Active: true})
	s.Granted("new", plan.Allocate(fresh, nil))
	expectCPUs(t, layout.Root, "new", "") // a start waits for no write

	s.Granted("old", plan.Allocate(sized(t, "old", "2", ""), nil))
	expectCPUs(t, layout.Root, "old", "2 1")
	s.Saw(&podview.Pod{Pod: sized(t, "old", "2", "conditions: [{type: PodResizeInProgress}], containerStatuses: [{name: c, resources: {limits: {cpu: 1}}}]"), Active: true})
	must(t, s.Flush())
	expectCPUs(t, layout.Root, "old", "2 1")

	var running sync.WaitGroup
	running.Go(func() { s.Run(t.Context()) })
	t.Cleanup(running.Wait)
	await := func(pods int) {
		t.Helper()
		must(t, wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
			return len(readCheckpoint(filepath.Join(layout.Root, actuatedFile))) == pods, nil
		}))
	}
	s.Saw(&podview.Pod{Pod: sized(t, "old", "2", ""), Active: true})
	s.Saw(&podview.Pod{Pod: fresh, GoneAt: time.Now()})
	await(2)
	must(t, errors.Join(os.Remove(filepath.Join(layout.Root, allocatedFile)), os.Remove(filepath.Join(layout.Root, actuatedFile))))
	await(2)
	expectCPUs(t, layout.Root, "old", "2 2")
	expectCPUs(t, layout.Root, "unheard", "1 1")
}

func TestACheckpointThatIsLostAsItIsWrittenComesBack(t *testing.T) {
	root := t.TempDir()
	s := OpenSizes(paths.Layout{Root: root})
	s.Saw(&podview.Pod{Pod: sized(t, "pod", "1", ""), Active: true})
	must(t, s.Flush())
	must(t, os.Remove(s.actuated.path))
	s.actuated.written = store.StampOf(s.actuated.path) // the writer looked only now
	must(t, s.Flush())
	expectCPUs(t, root, "pod", "1 1")
}
