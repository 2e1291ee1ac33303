package run

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runtimeDir is where containerd's shims and runc keep state whatever the config says. The node has its own.
const (
	runtimeDir    = "/run/containerd"
	runtimeSocket = runtimeDir + "/containerd.sock"
)

// Version 2 of the format is the one that containerd 1.6 and 2 both read.
// The opt and NRI plugins, and the AppArmor profile that containerd would load, all reach outside the namespaces.
// From 2.4 on it would sample every container each second, which cleat does not need; older ones pass that setting over.
const containerdConfig = `version = 2
root = %q
imports = []
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %q
  disable_apparmor = true
  restrict_oom_score_adj = true
  netns_mounts_under_state_dir = true
  cni = { bin_dir = %q, conf_dir = %q }
  registry = { config_path = "/etc/containerd/certs.d" }
[plugins."io.containerd.cri.v1.runtime"]
  stats_collect_period = "5m"
`

// Routed links, unlike a bridge, need no kernel module for one pod to reach another's host port.
const networkConfig = `{"cniVersion": "0.4.0", "name": "cleat", "plugins": [
  {"type": "ptp", "ipMasq": %t, "ipam": {"type": "host-local", "subnet": "` + podSubnet + `", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}`

// checkMachine says what the machine lacks.
func checkMachine(outbound bool) error {
	if os.Geteuid() != 0 {
		return errors.New("containers need root: run this with sudo")
	}
	var missing []string
	for _, program := range []string{"containerd", "containerd-shim-runc-v2", "ctr", "runc"} {
		if _, err := exec.LookPath(program); err != nil {
			missing = append(missing, program)
		}
	}
	if pluginDir() == "" {
		missing = append(missing, "the CNI plugins")
	}
	if len(missing) > 0 {
		return fmt.Errorf("cannot find %s; on Debian or Ubuntu: apt-get install containerd runc containernetworking-plugins",
			strings.Join(missing, ", "))
	}
	for _, program := range []string{outboundProgram, "iptables"} {
		if _, err := exec.LookPath(program); err != nil && outbound {
			return fmt.Errorf("--outbound needs %[1]s; on Debian or Ubuntu: apt-get install %[1]s", program)
		}
	}
	return nil
}

func pluginDir() string {
	for _, dir := range []string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"} {
		if _, err := os.Stat(filepath.Join(dir, "ptp")); err == nil {
			return dir
		}
	}
	return ""
}

// startContainerd returns once containerd answers. It runs until the node ends; if it ends first, failed hears why.
func startContainerd(ctx context.Context, w workspace, outbound bool, out printer, failed func(error)) (*images, error) {
	config := fmt.Sprintf(containerdConfig, w.path("containerd"), pauseImage, pluginDir(), w.path("net.d"))
	if err := errors.Join(
		os.WriteFile(w.path("containerd.toml"), []byte(config), 0o600),
		os.Mkdir(w.path("net.d"), 0o700),
		os.WriteFile(w.path("net.d/cleat.conflist"), fmt.Appendf(nil, networkConfig, outbound), 0o600),
	); err != nil {
		return nil, err
	}
	log, err := os.Create(w.path("containerd.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	daemon := exec.Command("containerd", "--config", w.path("containerd.toml"), "--log-level", "error")
	daemon.Stdout, daemon.Stderr = log, log
	daemon.Env = []string{"PATH=" + os.Getenv("PATH"), "HTTP_PROXY=http://" + proxyAddress, "HTTPS_PROXY=http://" + proxyAddress}
	if err := daemon.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = daemon.Wait()
		said, _ := os.ReadFile(log.Name())
		failed(fmt.Errorf("containerd ended (%s): %s", daemon.ProcessState, said[max(0, len(said)-2000):]))
	}()

	conn, err := grpc.NewClient("unix://"+runtimeSocket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: pollPeriod, MaxDelay: pollPeriod, Multiplier: 1}, MinConnectTimeout: time.Minute,
		}))
	if err != nil {
		return nil, err
	}
	if err := await(ctx, func(ctx context.Context) error {
		_, err := runtimeapi.NewRuntimeServiceClient(conn).Status(ctx, &runtimeapi.StatusRequest{})
		return err
	}); err != nil {
		return nil, fmt.Errorf("starting containerd: %w", err)
	}
	return newImages(out, runtimeapi.NewImageServiceClient(conn)), nil
}

const pollPeriod = 20 * time.Millisecond

// await tries until it succeeds, for a minute at most.
func await(ctx context.Context, try func(context.Context) error) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(pollPeriod) {
		attempt, cancel := context.WithDeadline(ctx, deadline.Add(time.Second))
		err := try(attempt)
		cancel()
		if err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}
