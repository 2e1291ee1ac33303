// Package shadow_test runs cleat shadow beside the real upstream kubelet.
package shadow_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/emptypb"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/shadow/judge"
	. "cleat/test/cluster"
)

const secret = "MARK-of-the-secret"

// run is one cleat shadow.
type run struct {
	*Cluster
	name   string
	cmd    *exec.Cmd
	output bytes.Buffer
}

func (r *run) folder() string { return filepath.Join(r.Dir, r.name) }

func startShadow(t *testing.T, c *Cluster, name, binary string, args ...string) *run {
	t.Helper()
	r := &run{Cluster: c, name: name}
	line := []string{"sh", "-c", `echo $$ >"$0.pid"; exec "$@" 2>"$0.log"`, r.folder(), binary, "shadow", "-o", "json", "--save", r.folder()}
	r.cmd = c.Command(t.Context(), append(line, args...)...)
	r.cmd.Stdout = &r.output
	Must(t, r.cmd.Start())
	r.await(t, "Shadowing node node1")
	return r
}

func (r *run) await(t *testing.T, lines ...string) {
	t.Helper()
	for _, line := range lines {
		Eventually(t, r.name+" says "+line, func() bool { return strings.Contains(r.Log(r.name), line) })
	}
}

func (r *run) report(t *testing.T, wantCode int) (report judge.Report) {
	t.Helper()
	_ = r.cmd.Wait()
	Must(t, json.Unmarshal(r.output.Bytes(), &report))
	if t.Log(report.Text(false)); r.cmd.ProcessState.ExitCode() != wantCode {
		t.Errorf("%s exits with %d, not %d", r.name, r.cmd.ProcessState.ExitCode(), wantCode)
	}
	saved, _ := r.Try(nil, "sh", "-c", "cat "+r.folder()+"/* "+r.folder()+".log")
	if all := r.output.String() + saved; strings.Contains(all, secret) {
		t.Errorf("%s shows a Secret's value", r.name)
	}
	return report
}

// workload has a little of everything that the shadow compares. It leaves one pod running, which is named as given.
func workload(t *testing.T, c *Cluster, name string) {
	t.Helper()
	settings, login := v1.LocalObjectReference{Name: "settings"}, v1.LocalObjectReference{Name: "login"}
	c.Create(t, Pod(name+"-job", "echo done >/dev/termination-log; exit 3", Never, WithInit("first", "true")))
	c.Create(t, Pod(name+"-retry", "[ -e /m/"+name+" ] || { touch /m/"+name+"; exit 1; }", OnFailure))
	c.Run(t, Pod(name, Idle,
		WithVolume("settings", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: settings}}),
		WithVolume("login", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: login.Name}}),
		func(p *v1.Pod) {
			main := &p.Spec.Containers[0]
			p.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
			main.Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("500m"), v1.ResourceMemory: resource.MustParse("64Mi")}
			main.EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: login}}}
			main.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}, TimeoutSeconds: 30}
		}))
	c.Pods.Wait(t, name+"-job", "has failed", Failed)
	c.Pods.Wait(t, name+"-retry", "has succeeded", Succeeded)
}

// logCalls passes calls on to the runtime, and returns its socket and the names of those that it has seen.
func logCalls(t *testing.T, c *Cluster) (socket string, calls func() []string) {
	t.Helper()
	runtime, err := grpc.NewClient("unix://"+c.Path(RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	Must(t, err)
	var mu sync.Mutex
	seen := map[string]bool{}
	proxy := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		mu.Lock()
		seen[path.Base(method)] = true
		mu.Unlock()
		var request, reply emptypb.Empty // which keep the fields that they do not know
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		if err := runtime.Invoke(stream.Context(), method, &request, &reply); err != nil {
			return err
		}
		return stream.SendMsg(&reply)
	}))
	socket = filepath.Join(c.Dir, "calls.sock")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	Must(t, err)
	go func() { _ = proxy.Serve(listener) }()
	t.Cleanup(func() { proxy.Stop(); _ = runtime.Close() })
	return socket, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Sorted(maps.Keys(seen))
	}
}

// faults are planted in one build: in each file, the first text is replaced by the second.
var faults = map[string][2]string{
	"internal/pod/plan/restart.go":           {"podspec.Init && !c.failed():", "podspec.Init && !c.failed(), p.policy(c) == v1.RestartPolicyOnFailure:"},
	"internal/pod/plan/tend.go":              {"c.last.Hash != podspec", "c.ReadinessProbe != nil && c.last.Hash == podspec"},
	"internal/pod/plan/conditions.go":        {`PodReadyToStartContainers, true,`, `PodReadyToStartContainers, false,`},
	"internal/runtime/crispec/security.go":   {"cmp.Or(own.RunAsUser, shared.RunAsUser, instance.Images.UID)", "cmp.Or(own.RunAsUser, instance.Images.UID)"},
	"internal/runtime/crispec/env.go":        {"values[key] = string(value)", `values[key] = string(value) + "\n"`},
	"internal/volume/atomicdir/atomicdir.go": {"| 0o440", "| 0o660"},
	"internal/host/cgroup/pod.go":            {"sharesFor(envelope.CPURequest)", "sharesFor(2 * envelope.CPURequest)"},
}

func buildFaulty(t *testing.T) string {
	t.Helper()
	work, replaced := t.TempDir(), map[string]string{}
	for file, fault := range faults {
		file = filepath.Join(Repository(), file)
		source, err := os.ReadFile(file)
		if Must(t, err); strings.Count(string(source), fault[0]) != 1 {
			t.Fatalf("%s no longer has %q once: plant another fault", file, fault[0])
		}
		replaced[file] = filepath.Join(work, fmt.Sprint(len(replaced), ".go"))
		Must(t, os.WriteFile(replaced[file], []byte(strings.Replace(string(source), fault[0], fault[1], 1)), 0o644))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replaced})
	Must(t, err)
	Must(t, os.WriteFile(work+"/overlay.json", overlay, 0o644))
	build := exec.CommandContext(t.Context(), "go", "build", "-overlay", work+"/overlay.json", "-ldflags", "-s -w", "-o", work+"/faulty", "./cmd/cleat")
	build.Dir = Repository()
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return work + "/faulty"
}

func TestShadow(t *testing.T) {
	faulty := buildFaulty(t)
	c := Start(t, Options{Agent: Tool("kubelet"), Config: "{syncFrequency: 2s}"})
	c.Kubectl(t, "create", "configmap", "settings", "--from-literal=size=1")
	c.Kubectl(t, "create", "secret", "generic", "login", "--from-literal=password="+secret)
	c.Pods.Wait(t, c.Static(t, Pod("static", Idle)), "is Ready", Ready)
	workload(t, c, "before")

	socket, calls := logCalls(t, c)
	kubelets := []string{"--", "--config", ConfigFile, "--kubeconfig", "/etc/kubernetes/kubelet.conf", "--container-runtime-endpoint", socket}
	sound := startShadow(t, c, "sound", Cleat(), append([]string{"--patience", "20s"}, kubelets...)...)
	broken := startShadow(t, c, "broken", faulty, "--patience", "3s")
	workload(t, c, "during")
	c.Kubectl(t, "patch", "configmap", "settings", "-p", `{"data": {"size": "2"}}`)
	c.Run(t, Pod("brief", Idle))
	c.Delete(t, "brief")
	c.Pods.WaitGone(t, "brief")

	t.Run("planted faults are reported", func(t *testing.T) {
		broken.await(t, "during-retry main: decision, run 2", "status, condition PodReadyToStartContainers",
			"request, linux.security_context.run_as_user", "request, envs[password].value", "file, volume ", "cgroup, cpu.")
		c.Signal(t, "broken", syscall.SIGINT)
		report := broken.report(t, 1)
		if !slices.Contains(report.WouldRestart, "default/before") || !strings.Contains(report.Verdict, "would restart 2 pods") {
			t.Errorf("a swap would restart %q", report.WouldRestart)
		}
		// The sound build decides otherwise than the recording of the faulty one.
		i := slices.IndexFunc(report.Differences, func(e judge.Entry) bool { return e.Field == "run 2" })
		if story, err := c.Try(nil, Cleat(), "replay", report.Differences[i].Recording); err == nil || !strings.Contains(story+err.Error(), "this build decides") {
			t.Errorf("%v:\n%s", err, story)
		}
	})

	t.Run("a sound build finds nothing", func(t *testing.T) {
		c.Signal(t, "sound", syscall.SIGTERM)
		report := sound.report(t, 0)
		if report.Pods != 8 || report.Requests < 13 || report.Waits[judge.WaitStartShown].Times == 0 || report.Upstream == nil {
			t.Errorf("it has compared too little: %+v", report)
		}
	})

	t.Run("it changes nothing", func(t *testing.T) {
		snapshot := func() string {
			return c.Exec(t, "sh", "-c", `find /var/lib/kubelet /var/log /etc/kubernetes -printf '%p %i %s %C@ %m\n' | sort
				find /sys/fs/cgroup -type d | sort; cat /proc/self/mountinfo`)
		}
		c.Signal(t, Agent, syscall.SIGSTOP) // so that whatever changes is the shadow's doing
		defer c.Signal(t, Agent, syscall.SIGCONT)
		before := snapshot()
		still := startShadow(t, c, "still", Cleat(), append([]string{"--for", "6s"}, kubelets...)...)
		if listening := c.Exec(t, "ss", "-lnp"); strings.Contains(listening, "pid="+c.PID(t, "still")+",") {
			t.Errorf("it listens:\n%s", listening)
		}
		if report := still.report(t, 0); report.Requests < 6 || snapshot() != before {
			t.Errorf("after %d requests compared, the files are\n%s\nand were\n%s", report.Requests, snapshot(), before)
		}
		reading := strings.Fields("ContainerStatus ImageStatus ListContainers ListPodSandbox PodSandboxStatus RuntimeConfig Status Version")
		if !slices.Equal(calls(), reading) {
			t.Errorf("it has called %q", calls())
		}
		requests := slices.DeleteFunc(c.Requests(), func(r Request) bool { return r.UserAgent != "cleat-shadow" })
		if len(requests) == 0 || slices.ContainsFunc(requests, func(r Request) bool { return !slices.Contains([]string{"get", "list", "watch"}, r.Verb) }) {
			t.Errorf("it has asked the API server for %+v", requests)
		}
	})

	t.Run("as a DaemonSet", func(t *testing.T) {
		out := filepath.Join(c.Dir, "dist")
		c.Exec(t, filepath.Join(Repository(), "packaging/image"), runtime.GOARCH, Cleat(), out)
		c.Exec(t, "sh", "-c", "ctr -n k8s.io images import "+out+"/*.tar")
		manifest, err := os.ReadFile(out + "/cleat-shadow.yaml")
		Must(t, err)
		c.Apply(t, strings.Replace(string(manifest), "{path: /var/lib/cleat-shadow", "{path: "+out+"/saved", 1)) // the box has the machine's /var/lib
		scrape := func() string {
			reply, err := c.HTTP().Get("http://" + net.JoinHostPort(c.IP, "9270") + "/metrics")
			if err != nil {
				return ""
			}
			defer reply.Body.Close()
			body, _ := io.ReadAll(reply.Body)
			return string(body)
		}
		Eventually(t, "it has seen the pods", func() bool { return strings.Contains(scrape(), "cleat_shadow_pods_total 8") })
		workload(t, c, "later")
		Throughout(t, time.Second, "it finds no difference", func() bool {
			return strings.Contains(scrape(), `cleat_shadow_differences_total{area="request",intended="false"} 0`)
		})
		c.Kubectl(t, "delete", "-f", out+"/cleat-shadow.yaml", "--cascade=foreground")
		var report judge.Report
		saved, err := os.ReadFile(out + "/saved/report.json")
		Must(t, err)
		Must(t, json.Unmarshal(saved, &report))
		// A volume that it could not read would be a mismatch that is still waited for.
		if t.Log(report.Text(false)); !report.Clean() || report.Requests < 15 || report.NotJudged[judge.GapPending(judge.File)] > 0 || report.Upstream == nil {
			t.Errorf("its report is %s", saved)
		}
	})
}
