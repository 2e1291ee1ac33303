package inspect

import (
	"bufio"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
	"cleat/internal/server"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// node has one pod, until it leaves.
type node struct {
	root string
	view *podview.Pod
	left chan struct{}
	api  atomic.Pointer[server.Server]
}

func (n *node) hasLeft() bool {
	select {
	case <-n.left:
		return true
	default:
		return false
	}
}

func (n *node) ByUID(types.UID) *podview.Pod    { return n.view }
func (n *node) ByName(_, _ string) *podview.Pod { return n.view }

func (n *node) All() []*podview.Pod {
	if n.hasLeft() {
		return nil
	}
	return []*podview.Pod{n.view}
}

func (n *node) Ended() []*podview.Pod {
	if !n.hasLeft() {
		return nil
	}
	return []*podview.Pod{{Pod: n.view.Pod, GoneAt: time.Now()}}
}

func (n *node) Changed() <-chan struct{} {
	if n.hasLeft() {
		return nil
	}
	return n.left
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startNode(t *testing.T) *node {
	n := &node{root: filepath.Join(t.TempDir(), strings.Repeat("longer than a socket's address ", 4)), left: make(chan struct{})}
	n.view = &podview.Pod{
		Pod: &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "u", Annotations: map[string]string{"note": "\u009b"}},
			Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}, {Name: "proxy"}}},
			Status: v1.PodStatus{Phase: v1.PodRunning, PodIP: "10.0.0.1", ContainerStatuses: []v1.ContainerStatus{
				{Name: "main", ContainerID: "containerd://a", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}},
			}},
		},
		Runtime: plan.Runtime{Instances: []plan.Instance{{ID: "a", Name: "main", State: plan.Running, LogPath: n.root + "/0.log"}}},
		Waits:   []plan.Wait{{Cause: plan.WaitGate, Problem: podspec.Problem{Message: "gate a is closed"}}},
	}
	layout := paths.Layout{Root: n.root, PodLogs: n.root + "/pods", ContainerLogs: n.root + "/links"}
	reader, err := logs.New(logs.Options{Layout: layout, ContainerLogMaxSize: "10Mi"}, nil)
	must(t, err)
	must(t, os.WriteFile(n.root+"/0.log", []byte("2020-01-01T00:00:00Z stdout F one\n2020-01-01T00:00:00Z stdout F \x1b[2Jtwo\n"), 0o644))
	api, err := server.New(server.Options{Layout: layout}, server.Parts{Pods: n, Logs: reader})
	must(t, err)
	explainer := &server.Explainer{
		NodeName: "node1", Pods: n, Refusals: func() []explain.Refusal { return nil }, Awaiting: func(time.Time) string { return "" },
		Node: func(context.Context) explain.NodeFacts { return explain.NodeFacts{Name: "node1"} },
	}
	socket := server.SocketPath(layout)
	must(t, os.MkdirAll(filepath.Dir(socket), 0o777))
	must(t, os.WriteFile(socket, nil, 0o666)) // as an agent that was killed leaves it
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { reader.Run(t.Context()) })
	running.Go(func() { explainer.ServeLocal(t.Context(), socket, n.api.Load) })
	for n.run(t.Context(), Console{Out: io.Discard, Err: io.Discard}, "explain --node") != cmdline.OK {
		time.Sleep(time.Millisecond)
	}
	var out strings.Builder
	if code := n.run(t.Context(), Console{Out: &out, Err: &out}, "pods"); code != cmdline.NoAnswer || !strings.Contains(out.String(), "still starting") {
		t.Errorf("an agent that does not know its pods gives %d: %s", code, &out)
	}
	n.api.Store(api)
	return n
}

func (n *node) run(ctx context.Context, console Console, line string) int {
	words := strings.Fields(line)
	command := map[string]func(context.Context, []string) int{"pods": console.Pods, "explain": console.Explain, "logs": console.Logs}[words[0]]
	return command(ctx, append([]string{"--root-dir", n.root}, words[1:]...))
}

func TestCommands(t *testing.T) {
	n := startNode(t)
	for line, want := range map[string]struct {
		code int
		text string
	}{
		"pods -A":                   {cmdline.OK, "shop        web    0/2     Running   0 "},
		"pods -n shop -o wide":      {cmdline.OK, "10.0.0.1   <none>   <none>   its containers are ready, but a readiness gate"},
		"pods -n other":             {cmdline.OK, "No pods on this node in namespace other."},
		"pods -o json":              {cmdline.OK, `"note": "\u009b"`},
		"pods -o yaml":              {cmdline.OK, "kind: PodList"},
		"pods -o table":             {cmdline.Usage, "See 'cleat pods --help'"},
		"pods --root-dir /nowhere":  {cmdline.NoAnswer, "no agent listens at /nowhere/cleat/local/api.sock"},
		"explain web":               {cmdline.Trouble, "Pod shop/web (Running): its containers are ready"},
		"explain pod/web -o yaml":   {cmdline.Trouble, "settled: false"},
		"explain other/web":         {cmdline.NotFound, "Did you mean:\n  shop/web"},
		"explain shop/web -n other": {cmdline.Usage, "another namespace"},
		"explain ../..":             {cmdline.Usage, "not a pod's name"},
		"explain a/b/c?d":           {cmdline.NotFound, `"a/b/c?d"`},
		"explain --node":            {cmdline.OK, "Node node1: it is Ready"},
		"explain":                   {cmdline.Usage, "name one pod"},
		"explain --nod":             {cmdline.Usage, "unknown flag"},
		"explain --help":            {cmdline.OK, "Examples:"},
		"logs web":                  {cmdline.OK, "Defaulted container \"main\" out of: main, proxy\none\n\x1b[2Jtwo\n"},
		"logs web main --tail -2":   {cmdline.Usage, "at least 0"},
		"logs web prox":             {cmdline.NotFound, "it has: main, proxy"},
		"logs web -c main -p":       {cmdline.NotFound, "not found\nSee why: cleat explain shop/web"},
	} {
		var out strings.Builder
		if code := n.run(t.Context(), Console{Out: &out, Err: &out}, line); code != want.code || !strings.Contains(out.String(), want.text) {
			t.Errorf("%s: got %d:\n%s", line, code, &out)
		}
	}
}

func TestOnlyRootCanReachTheSocket(t *testing.T) {
	info, err := os.Stat(filepath.Dir(server.SocketPath(paths.Layout{Root: startNode(t).root})))
	must(t, err)
	if info.Mode().Perm() != 0o700 {
		t.Errorf("its folder has mode %s", info.Mode())
	}
}

func TestATerminalGetsColourAndNoOneElsesCodes(t *testing.T) {
	n := startNode(t)
	var out strings.Builder
	terminal := Console{Out: &out, Err: io.Discard, Terminal: true, Colour: true}
	n.run(t.Context(), terminal, "logs web --tail 1")
	n.run(t.Context(), terminal, "explain web")
	if !strings.HasPrefix(out.String(), `\x1b[2Jtwo`+"\n\x1b[1;31mPod") {
		t.Errorf("got %q", out.String())
	}
	out.Reset()
	must(t, copyEscaped(&out, iotest.OneByteReader(strings.NewReader("é\r\n\tb\rc\xe2\x82"))))
	if got := out.String(); got != "é\n\tb"+`\rc\xe2\x82` {
		t.Errorf("got %q", got)
	}
}

func TestAWatchShowsAPodLeave(t *testing.T) {
	n := startNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	from, to := io.Pipe()
	code := make(chan int)
	go func() { code <- n.run(ctx, Console{Out: to, Err: to}, "pods -w") }()
	lines := bufio.NewScanner(from)
	for _, want := range []string{"STATUS", "Running", "Gone"} {
		if lines.Scan(); !strings.Contains(lines.Text(), want) {
			t.Errorf("want %s, got %q", want, lines.Text())
		}
		if want == "Running" {
			close(n.left)
		}
	}
	if cancel(); <-code != cmdline.OK {
		t.Error("an interrupt is no failure")
	}
}
