package logs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// writer writes one log as a runtime does. Like containerd, it flushes to the old file after opening the new one.
type writer struct {
	runtimeapi.RuntimeServiceClient
	path string

	mu       sync.Mutex
	file     *os.File
	lines    int
	reopens  int
	refuse   bool
	flushing sync.WaitGroup
}

func (w *writer) ReopenContainerLog(context.Context, *runtimeapi.ReopenContainerLogRequest, ...grpc.CallOption) (*runtimeapi.ReopenContainerLogResponse, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reopens++; w.refuse {
		return nil, errors.New("container is not running")
	}
	old := w.file
	var err error
	if w.file, err = os.OpenFile(w.path, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o640); old != nil {
		late := w.nextLine()
		w.flushing.Go(func() {
			time.Sleep(2 * time.Millisecond)
			fmt.Fprint(old, late)
			_ = old.Close()
		})
	}
	return nil, err
}

func (w *writer) nextLine() string {
	w.lines++
	return fmt.Sprintf("%s stdout F %d\n", time.Now().Format(time.RFC3339Nano), w.lines)
}

// write adds lines, each in two writes so that a reader can meet half a record.
func (w *writer) write(lines int) {
	for range lines {
		w.mu.Lock()
		line := w.nextLine()
		fmt.Fprint(w.file, line[:len(line)-2])
		fmt.Fprint(w.file, line[len(line)-2:])
		w.mu.Unlock()
	}
}

func (w *writer) exit() {
	w.mu.Lock()
	w.refuse = true
	_ = w.file.Close()
	w.mu.Unlock()
	w.flushing.Wait()
}

func (w *writer) reopened() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.reopens
}

type node struct {
	*Manager
	options  Options
	writer   *writer
	pod      *v1.Pod
	instance *plan.Instance
}

func newNode(t testing.TB, maxFiles int32) *node {
	dir := t.TempDir()
	n := &node{pod: podNamed("web", "uid-1"), instance: &plan.Instance{ID: "abc", Name: "main", State: plan.Running}, writer: &writer{}}
	n.options = Options{Layout: paths.Layout{Root: dir, PodLogs: dir + "/pods", ContainerLogs: dir + "/containers"}}
	n.options.ContainerLogMaxSize, n.options.ContainerLogMaxFiles = "4Ki", maxFiles
	n.options.ContainerLogMonitorInterval = time.Millisecond
	n.restart(t)
	n.writer.path = n.Path(n.pod, n.instance)
	must(t, os.MkdirAll(filepath.Dir(n.writer.path), 0o755))
	must(t, n.reopen(t.Context(), "abc"))
	t.Cleanup(n.writer.exit)
	return n
}

func (n *node) restart(t testing.TB) {
	m, err := New(n.options, n.writer)
	must(t, err)
	n.Manager = m
	var running sync.WaitGroup
	running.Go(func() { m.Run(t.Context()) })
	t.Cleanup(running.Wait)
}

func podNamed(name string, uid types.UID) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: uid},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}, {Name: "other"}}},
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t testing.TB, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
}

func names(dir string) []string {
	entries, _ := os.ReadDir(dir)
	var found []string
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never happened: %s", what)
		}
	}
}

func TestLinksLastAsLongAsTheirLogs(t *testing.T) {
	n := newNode(t, 5)
	links := n.paths.ContainerLogs
	n.Track(n.pod, n.instance)
	if target, _ := os.Readlink(links + "/web_ns_main-abc.log"); target != n.writer.path {
		t.Fatalf("the link leads to %q", target)
	}
	second := &plan.Instance{ID: "def", Name: "main", Attempt: 10, State: plan.Exited}
	for _, suffix := range []string{"", ".20260101-000000", ".20250101-000000.gz"} {
		put(t, n.Path(n.pod, second)+suffix, "")
	}
	n.Track(n.pod, second)
	if got := n.Attempts(n.pod); len(got) != 1 || got["main"] != 10 {
		t.Errorf("attempts: %v", got)
	}
	must(t, n.RemoveInstance(n.pod, second))
	if got := append(names(filepath.Dir(n.writer.path)), names(links)...); !slices.Equal(got, []string{"0.log", "web_ns_main-abc.log"}) {
		t.Errorf("left %v", got)
	}

	neighbour := podNamed("web", "uid-2")
	put(t, n.Path(neighbour, second), "")
	n.Track(neighbour, second)
	n.Untrack("abc")
	n.restart(t)
	must(t, n.RemovePod("", "", "uid-1"))
	must(t, n.RemovePod("ns", "web", "uid-1"))
	if got, _ := n.Pods(); !slices.Equal(got, []Folder{{"ns", "web", "uid-2"}}) || !slices.Equal(names(links), []string{"web_ns_main-def.log"}) {
		t.Errorf("left %v and %v", got, names(links))
	}
}

func TestALinkWithACutNameStaysWithTheRunningInstance(t *testing.T) {
	n := newNode(t, 5)
	pod, old := podNamed(strings.Repeat("x", 200), "u"), &plan.Instance{ID: "old", Name: strings.Repeat("c", 60), State: plan.Exited}
	current := &plan.Instance{ID: "new", Name: old.Name, Attempt: 1, State: plan.Running}
	put(t, n.Path(pod, current), "")
	for _, instance := range []*plan.Instance{old, current, old} {
		n.Track(pod, instance)
	}
	must(t, n.RemoveInstance(pod, old))
	if target, err := os.Readlink(n.linkPath(pod, current)); target != n.Path(pod, current) {
		t.Errorf("the link leads to %q: %v", target, err)
	}
}

func TestDanglingLinksGoUnlessTheContainerRuns(t *testing.T) {
	n := newNode(t, 5)
	n.maxSize = -1
	n.Track(n.pod, n.instance)
	n.Track(n.pod, &plan.Instance{ID: "dead", Name: "other", State: plan.Exited})
	must(t, os.Symlink("/nowhere", n.paths.ContainerLogs+"/foreign.log"))
	must(t, os.Remove(n.writer.path))
	must(t, n.RemoveDanglingLinks())
	if got := names(n.paths.ContainerLogs); !slices.Equal(got, []string{"foreign.log", "web_ns_main-abc.log"}) {
		t.Errorf("left %v", got)
	}
}

func TestRemovePodStaysInItsFolder(t *testing.T) {
	n := newNode(t, 5)
	precious := n.paths.Root + "/precious/file"
	put(t, precious, "x")
	must(t, os.Symlink(filepath.Dir(precious), filepath.Dir(n.writer.path)+"/link"))
	if n.RemovePod("ns", "web", "uid-1/../../precious") == nil {
		t.Error("took a path for a UID")
	}
	must(t, n.RemovePod("ns", "web", "uid-1"))
	_, err := os.Stat(precious)
	must(t, err)
}

func TestRemovePodEntersNoMount(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	if os.Getenv("IN_MOUNT_NAMESPACE") == "" {
		self := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		self.Env, self.SysProcAttr = append(os.Environ(), "IN_MOUNT_NAMESPACE=1"), &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
		if output, err := self.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	n := newNode(t, 5)
	precious, mount := n.paths.Root+"/precious/file", filepath.Dir(n.writer.path)
	put(t, precious, "x")
	must(t, unix.Mount(filepath.Dir(precious), mount, "", unix.MS_BIND, ""))
	defer func() { must(t, unix.Unmount(mount, 0)) }()
	if err := n.RemovePod("ns", "web", "uid-1"); !errors.Is(err, unix.EBUSY) {
		t.Errorf("got %v", err)
	}
	_, err := os.Stat(precious)
	must(t, err)
}

func TestTerminationMessage(t *testing.T) {
	n := newNode(t, 5)
	n.writer.write(100)
	n.writer.exit()
	dir := t.TempDir()
	put(t, dir+"/empty", "")
	put(t, dir+"/short", "done")
	put(t, dir+"/long", strings.Repeat("x", 5000)+"é end")
	must(t, os.Symlink(dir+"/short", dir+"/link"))
	must(t, unix.Mkfifo(dir+"/fifo", 0o644))
	const file, fallback = v1.TerminationMessageReadFile, v1.TerminationMessageFallbackToLogsOnError
	for _, c := range []struct {
		file     string
		policy   v1.TerminationMessagePolicy
		exitCode int32
		limit    int
		want     string
	}{
		{"short", file, 0, 9999, "done"},
		{"short", fallback, 1, 9999, "done"},
		{"long", file, 0, 9999, strings.Repeat("x", 4090) + "é end"},
		{"long", file, 0, 5, "? end"},
		{"empty", file, 1, 9999, ""},
		{"empty", fallback, 0, 9999, ""},
		{"empty", fallback, 1, 9999, sequence(21, 100)},
		{"missing", fallback, 1, 7, "99\n100\n"},
		{"link", file, 0, 9999, ""},
		{"fifo", file, 0, 9999, ""},
	} {
		got := n.TerminationMessage(&runtimeapi.ContainerStatus{
			ExitCode: c.exitCode, LogPath: n.writer.path,
			Annotations: map[string]string{podspec.TerminationPathAnnotation: "/t", podspec.TerminationPolicyAnnotation: string(c.policy)},
			Mounts:      []*runtimeapi.Mount{{ContainerPath: "/t", HostPath: dir + "/" + c.file}, {ContainerPath: "/other", HostPath: dir + "/short"}},
		}, c.limit)
		if got != c.want {
			t.Errorf("%s, %s, exit %d, limit %d: got %.80q", c.file, c.policy, c.exitCode, c.limit, got)
		}
	}
}

func sequence(first, last int) string {
	var lines strings.Builder
	for i := first; i <= last; i++ {
		fmt.Fprintln(&lines, i)
	}
	return lines.String()
}
