package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"
)

// The programs that Stop, Kill, Start and Signal know.
const (
	Agent       = "agent"
	Containerd  = "containerd"
	APIServer   = "apiserver"
	Controllers = "controllers"
	Registry    = "registry"
)

// Paths as a node sees them. Node.Path gives the test a way to them.
const (
	ConfigFile    = "/var/lib/kubelet/config.yaml"
	ManifestDir   = "/etc/kubernetes/manifests"
	RuntimeSocket = "/run/containerd/containerd.sock"
	RecordingDir  = "/var/lib/kubelet/cleat/recording"
	marksDir      = "/run/marks"
)

// Options says how a node differs from the usual one.
type Options struct {
	Agent  string   // the agent's binary; by default Cleat()
	Flags  []string // added to --config, --kubeconfig and --node-ip
	Config string   // YAML, merged into the KubeletConfiguration
	// NoAgent leaves it to the test to call StartAgent.
	NoAgent bool
	// Runtime is one that the harness's setup can install, or one of the Parts. $RUNTIME is the default.
	Runtime string
	// APIFlags are added to the API server's.
	APIFlags string
	// Lean spares CPU in a long run. There is no audit log, and so there are no Requests.
	Lean bool
	// Services adds kube-proxy and DNS to the control plane.
	Services bool
	// Memory, in bytes, and PIDs limit the whole box. On node1 that includes the control plane.
	Memory, PIDs int64
	// Disk puts the agent's files, the runtime's and the logs on one tmpfs of that many bytes.
	Disk int64
}

// Node is one box.
type Node struct {
	Name string // node1 or node2
	IP   string
	// Dir holds the box's logs and containerd's config. It has the same path inside.
	Dir     string
	Runtime runtimeapi.RuntimeServiceClient
	Images  runtimeapi.ImageServiceClient

	options Options
	pid     string // of the box's first process
}

// Repository is the root of the checkout.
func Repository() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(file, "../../..")
}

func cache() string { return cmp.Or(os.Getenv("CLEAT_CACHE"), "/var/cache/cleat") }

// Cleat is the binary under test: $CLEAT_AGENT, or bin/cleat.
func Cleat() string {
	return cmp.Or(os.Getenv("CLEAT_AGENT"), filepath.Join(Repository(), "bin/cleat"))
}

// Tool is a program that setup installed, such as "kubelet" for the upstream one.
func Tool(name string) string { return filepath.Join(cache(), "bin", name) }

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// StartNode starts a node with no control plane. Its agent runs static pods alone.
func StartNode(t testing.TB, options Options) *Node {
	t.Helper()
	n := newNode(t, 1, options, "create")
	if !options.NoAgent {
		n.StartAgent(t)
	}
	return n
}

var boxes atomic.Int32

func newNode(t testing.TB, number int, options Options, verb string, args ...string) *Node {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("cluster tests need root: run `sudo make cluster-test`")
	}
	n := &Node{
		Name:    fmt.Sprint("node", number),
		IP:      fmt.Sprint("192.0.2.", 9+number),
		Dir:     filepath.Join(cache(), "boxes", fmt.Sprintf("test-%d-%d", os.Getpid(), boxes.Add(1))),
		options: options,
	}
	t.Cleanup(func() {
		if n.replay(t); t.Failed() {
			n.keepLogs(t)
		}
		n.box(t, "down")
	})
	n.box(t, verb, args...)
	pid, err := os.ReadFile(filepath.Join(n.Dir, "ready"))
	Must(t, err)
	n.pid = strings.TrimSpace(string(pid))

	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = pollPeriod, pollPeriod
	conn, err := grpc.NewClient("unix://"+n.Path(RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: Patience}))
	Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	n.Runtime, n.Images = runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(conn)
	n.awaitRuntime(t)
	if n.IsPlayed() {
		n.play(t, n.RuntimeName(), conn)
	}
	if options.Config != "" {
		n.Configure(t, options.Config)
	}
	return n
}

// RuntimeName is empty for the usual runtime.
func (n *Node) RuntimeName() string { return cmp.Or(n.options.Runtime, os.Getenv("RUNTIME")) }

// IsPlayed reports whether a proxy in front of containerd plays the runtime.
func (n *Node) IsPlayed() bool { return slices.Contains(Parts, n.RuntimeName()) }

func (n *Node) boxCommand(ctx context.Context, verb string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(Repository(), "test/harness/box"),
		slices.Concat([]string{verb, filepath.Base(n.Dir)}, args)...)
	cmd.Env = append(os.Environ(), "AUDIT=1", fmt.Sprint("BOX_OWNER=", os.Getpid()))
	if n.options.Lean {
		cmd.Env = append(cmd.Env, "LEAN=1", "AUDIT=")
	}
	cmd.Env = append(cmd.Env, "API_FLAGS="+n.options.APIFlags, "RUNTIME=")
	if !n.IsPlayed() {
		cmd.Env = append(cmd.Env, "RUNTIME="+n.RuntimeName())
	}
	for name, limit := range map[string]int64{"MEMORY": n.options.Memory, "PIDS": n.options.PIDs, "DISK": n.options.Disk} {
		if limit > 0 {
			cmd.Env = append(cmd.Env, fmt.Sprint(name, "=", limit))
		}
	}
	// The command proper is a child of nsenter, so the whole group has to go.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

func (n *Node) box(t testing.TB, verb string, args ...string) {
	t.Helper()
	if out, err := n.boxCommand(context.Background(), verb, args...).CombinedOutput(); err != nil {
		t.Fatalf("box %s %s: %v\n%s", verb, strings.Join(args, " "), err, out)
	}
}

// replay holds every test to the promise that a recording has all that the planner went by.
func (n *Node) replay(t testing.TB) {
	if _, err := os.Stat(n.Path(RecordingDir)); n.pid == "" || err != nil {
		return
	}
	// Only a difference gives exit code 1. A test may have filled the disk, or run no pod.
	replay := exec.CommandContext(context.Background(), Cleat(), "replay", "--quiet", n.Path(RecordingDir))
	if out, _ := replay.CombinedOutput(); replay.ProcessState.ExitCode() == 1 {
		t.Errorf("the recording of %s does not replay as it was made:\n%s", n.Name, out)
	}
}

// keepLogs saves the logs that are about to go with the box, and shows the end of the agent's.
func (n *Node) keepLogs(t testing.TB) {
	kept := filepath.Join(cache(), "logs", filepath.Base(n.Dir))
	Must(t, os.MkdirAll(kept, 0o755))
	logs, _ := filepath.Glob(filepath.Join(n.Dir, "*.log"))
	for _, log := range logs {
		Must(t, os.Link(log, filepath.Join(kept, filepath.Base(log))))
	}
	lines := strings.Split(n.Log(Agent), "\n")
	t.Logf("The logs of %s are in %s. Its agent's ends:\n%s", n.Name, kept, strings.Join(lines[max(0, len(lines)-25):], "\n"))
}

// Log is all that a program has written, over all its runs.
func (n *Node) Log(program string) string {
	log, _ := os.ReadFile(filepath.Join(n.Dir, program+".log"))
	return string(log)
}

// Path leads from the test to a path as the node sees it, mounts included.
func (n *Node) Path(path ...string) string {
	return filepath.Join("/proc", n.pid, "root", filepath.Join(path...))
}

// Command prepares a command that runs on the node. kubectl and ctr are on its PATH.
func (n *Node) Command(ctx context.Context, argv ...string) *exec.Cmd {
	return n.boxCommand(ctx, "in", argv...)
}

// Exec runs a command on the node and returns its trimmed standard output.
func (n *Node) Exec(t testing.TB, argv ...string) string {
	t.Helper()
	out, err := n.Try(nil, argv...)
	Must(t, err)
	return out
}

// Try is Exec for a command that may fail, or that reads input. The error holds its standard error.
func (n *Node) Try(input io.Reader, argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var stderr strings.Builder
	cmd := n.Command(ctx, argv...)
	cmd.Stdin, cmd.Stderr = input, &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, stderr.String())
	}
	return strings.TrimSpace(string(out)), err
}

// Configure merges YAML into the agent's config file, for its next start.
func (n *Node) Configure(t testing.TB, edit string) {
	t.Helper()
	config, err := os.ReadFile(n.Path(ConfigFile))
	Must(t, err)
	config, err = yaml.YAMLToJSON(config)
	Must(t, err)
	patch, err := yaml.YAMLToJSON([]byte(edit))
	Must(t, err)
	config, err = jsonpatch.MergePatch(config, patch)
	Must(t, err)
	Must(t, os.WriteFile(n.Path(ConfigFile), config, 0o644))
}

// StartAgent starts the agent of the node's options, stopping any that runs. It does not wait for it.
func (n *Node) StartAgent(t testing.TB) {
	t.Helper()
	n.SwapAgent(t, cmp.Or(n.options.Agent, Cleat()), n.options.Flags...)
}

// SwapAgent is StartAgent with another binary or other flags.
func (n *Node) SwapAgent(t testing.TB, binary string, flags ...string) {
	t.Helper()
	_, err := os.Stat(binary)
	Must(t, err)
	n.box(t, "agent", append([]string{binary}, flags...)...)
}

// Stop ends a program with SIGTERM, and waits until it has gone.
func (n *Node) Stop(t testing.TB, program string) { t.Helper(); n.box(t, "stop", program) }

// Kill ends a program with SIGKILL, and waits until it has gone.
func (n *Node) Kill(t testing.TB, program string) { t.Helper(); n.box(t, "stop", program, "KILL") }

// Start runs a stopped program as it last ran. It waits for containerd and the API server to answer.
func (n *Node) Start(t testing.TB, program string) {
	t.Helper()
	n.box(t, "start", program)
	switch program {
	case Containerd:
		n.awaitRuntime(t)
	case APIServer:
		n.Exec(t, "curl", "-fsS", "--retry", "90", "--retry-delay", "1", "--retry-all-errors",
			"--cacert", "/etc/kubernetes/pki/ca.crt", "https://"+n.IP+":6443/readyz")
	}
}

// PID is a program's process ID on the node: Path("/proc", PID) describes it.
func (n *Node) PID(t testing.TB, program string) string {
	t.Helper()
	pid, err := os.ReadFile(filepath.Join(n.Dir, program+".pid"))
	Must(t, err)
	return strings.TrimSpace(string(pid))
}

// Signal sends a program a signal, such as SIGSTOP.
func (n *Node) Signal(t testing.TB, program string, signal syscall.Signal) {
	t.Helper()
	n.Exec(t, "kill", "-s", strconv.Itoa(int(signal)), n.PID(t, program))
}

// Listen opens a TCP port in the node's network, for a server that the test runs.
func (n *Node) Listen(t testing.TB, address string) net.Listener {
	t.Helper()
	listener, err := inNetwork(n.pid, func() (net.Listener, error) { return net.Listen("tcp", address) })
	Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}
