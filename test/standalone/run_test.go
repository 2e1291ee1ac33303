// Package standalone tests the binary by itself: its size, a node without an API server, and `cleat run`.
package standalone

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"debug/elf"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

const demoImage = "localhost/busybox:demo"

// run is one `cleat run`. The box that it runs in stands for the user's machine.
type run struct {
	t     *testing.T
	n     *Node
	dir   string
	ended chan struct{}
	code  int
}

// start runs cleat with the distribution's containerd and runc, unless it is to take the newest.
func start(t *testing.T, n *Node, newest bool, args ...string) *run {
	return launch{newest: newest}.start(t, n, args...)
}

// launch is how a run is started.
type launch struct {
	newest         bool
	program, cache string // the one under test, and an empty one, unless they are set
	input          io.Reader
}

func (l launch) start(t *testing.T, n *Node, args ...string) *run {
	r := &run{t: t, n: n, dir: t.TempDir(), ended: make(chan struct{})}
	// Socket paths are short, and a test's folder is not.
	scratch, err := os.MkdirTemp(n.Dir, "")
	Must(t, err)
	path := "/usr/sbin:/usr/bin"
	if l.newest {
		path = Tool("") + ":" + path
	}
	out, err := os.Create(filepath.Join(r.dir, "out"))
	Must(t, err)
	defer out.Close()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	cmd := n.Command(ctx, slices.Concat([]string{"env", "PATH=" + path, "TMPDIR=" + scratch, "CLEAT_CACHE=" + cmp.Or(l.cache, r.dir),
		"sh", "-c", `cd "$0" && echo $$ >pid && exec "$@"`, r.dir, cmp.Or(l.program, Cleat()), "run"}, args)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = l.input, out, out
	Must(t, cmd.Start())
	go func() {
		_ = cmd.Wait()
		r.code = cmd.ProcessState.ExitCode()
		close(r.ended)
	}()
	t.Cleanup(func() {
		cancel()
		<-r.ended
		if left, _ := os.ReadDir(scratch); len(left) > 0 {
			t.Errorf("it left %v", left)
		}
		if t.Failed() {
			t.Log(r.output())
		}
	})
	return r
}

func (r *run) output() string {
	out, _ := os.ReadFile(filepath.Join(r.dir, "out"))
	return string(out)
}

func (r *run) await(text string) {
	r.t.Helper()
	Eventually(r.t, "it prints "+text, func() bool { return strings.Contains(r.output(), text) })
}

func (r *run) interrupt() {
	pid, err := os.ReadFile(filepath.Join(r.dir, "pid"))
	Must(r.t, err)
	r.n.Exec(r.t, "kill", "-INT", strings.TrimSpace(string(pid)))
}

// expect waits for the end, and for these texts in this order.
func (r *run) expect(code int, texts ...string) {
	r.t.Helper()
	if <-r.ended; r.code != code {
		r.t.Errorf("it exited with %d, not %d", r.code, code)
	}
	rest := r.output()
	for _, text := range texts {
		var found bool
		if _, rest, found = strings.Cut(rest, text); !found {
			r.t.Fatalf("it did not go on to print %q", text)
		}
	}
}

func file(t *testing.T, name string, content []byte) string {
	path := filepath.Join(t.TempDir(), name)
	Must(t, os.WriteFile(path, content, 0o644))
	return path
}

func manifest(t *testing.T, name, script string, edits ...func(*v1.Pod)) string {
	pod := Pod(name, script, append([]func(*v1.Pod){func(p *v1.Pod) { p.Spec.Containers[0].Image = demoImage }}, edits...)...)
	content, err := json.Marshal(pod)
	Must(t, err)
	return file(t, name+".yaml", content)
}

// machine describes what a run could leave behind or change.
func machine(t *testing.T, n *Node) string {
	return n.Exec(t, "sh", "-c", `cat /proc/mounts; find /sys/fs/cgroup/ /run /var/lib/cni /var/lib/kubelet /var/log | sort
		ip -brief address; iptables-save | grep -v '^#'; hostname; ps -e -o comm= | grep -E 'cleat|containerd|exe|slirp'
		nft list ruleset; ip route; ss -Hltun | sort; cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/all/route_localnet`)
}

func unchanged(t *testing.T, n *Node, before string) {
	t.Helper()
	after := strings.Split(machine(t, n), "\n")
	if added := slices.DeleteFunc(slices.Clone(after), func(line string) bool { return strings.Contains(before, line) }); len(added) > 0 {
		t.Errorf("the machine gained %q", added)
	} else if strings.Join(after, "\n") != before {
		t.Errorf("the machine was:\n%s\nand is:\n%s", before, strings.Join(after, "\n"))
	}
}

const indexType = "application/vnd.oci.image.index.v1+json"

// indexOfBusybox makes it an image for two platforms, as most are. A pull leaves the other's parts out.
func indexOfBusybox(t *testing.T, n *Node) (index []byte, digest string) {
	path, tag, _ := strings.Cut(strings.TrimPrefix(Busybox, "registry.k8s.io/"), ":")
	own := fetch(n, "127.0.0.1:5080/v2/"+path+"/manifests/"+tag)
	var head struct{ MediaType string }
	Must(t, json.Unmarshal([]byte(own), &head))
	entry := func(content, architecture string) string {
		return fmt.Sprintf(`{"mediaType": %q, "digest": "sha256:%x", "size": %d, "platform": {"os": "linux", "architecture": %q}}`,
			head.MediaType, sha256.Sum256([]byte(content)), len(content), architecture)
	}
	index = fmt.Appendf(nil, `{"schemaVersion": 2, "mediaType": %q, "manifests": [%s, %s]}`, indexType, entry("other", "s390x"), entry(own, runtime.GOARCH))
	return index, fmt.Sprintf("sha256:%x", sha256.Sum256(index))
}

func TestRun(t *testing.T) {
	n := StartNode(t, Options{NoAgent: true})
	examples := t.TempDir()
	archive := filepath.Join(examples, "images/busybox.tar")
	if out, err := exec.Command(filepath.Join(Repository(), "examples/make-image"), archive).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	n.Exec(t, "cp", filepath.Join(Repository(), "examples/hello.yaml"), examples)
	n.Exec(t, "mount", "-t", "tmpfs", "tmpfs", "/etc/containerd")
	before := machine(t, n)

	cases := map[string]func(*testing.T){
		"two pods meet at a host port, and the failure's code is the result": func(t *testing.T) {
			server := manifest(t, "server", "echo pong | nc -l -p 80", Never, func(p *v1.Pod) {
				p.Spec.Containers[0].Ports = []v1.ContainerPort{{ContainerPort: 80, HostPort: 8080}}
			})
			client := manifest(t, "client", "until nc $NODE 8080 -e sh -c 'head -1 >&2' </dev/null; do sleep 0.2; done; exit 42", Never, func(p *v1.Pod) {
				p.Spec.Containers[0].Env = []v1.EnvVar{{Name: "NODE", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.hostIP"}}}}
			})
			start(t, n, true, "--image", archive, server, client).expect(42, "client/main | pong", "exited with 42", "client: Failed")
		},
		"an interrupt stops pods gracefully": func(t *testing.T) {
			r := start(t, n, false, "--image", archive, manifest(t, "calm", `trap "echo bye; exit 0" TERM; echo up; sleep 999 & wait`))
			r.await("| up")
			r.interrupt()
			r.expect(0, "Interrupted", "calm/main: stopping: the run was interrupted", "calm: Succeeded")
			r.await("calm/main | bye")
		},
		"a second interrupt kills them": func(t *testing.T) {
			r := start(t, n, true, "--image", archive, manifest(t, "deaf", "echo up; "+Deaf, Grace(3600)))
			r.await("| up")
			r.interrupt()
			r.await("Stopping")
			r.interrupt()
			r.expect(137)
		},
		"other images are pulled over the machine's network, and kept": func(t *testing.T) {
			relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "127.0.0.1:5080"})
			relay.Transport = n.HTTP().Transport
			var requests atomic.Int32
			var locked atomic.Bool
			index, digest := indexOfBusybox(t, n)
			registry := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if user, password, _ := r.BasicAuth(); locked.Load() && user+":"+password != "me:sesame" {
					w.Header().Set("WWW-Authenticate", `Basic realm="registry"`)
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				if requests.Add(1); !strings.HasSuffix(r.URL.Path, "/manifests/multi") && !strings.HasSuffix(r.URL.Path, digest) {
					relay.ServeHTTP(w, r)
					return
				}
				w.Header().Set("Content-Type", indexType)
				w.Header().Set("Docker-Content-Digest", digest)
				http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(index))
			}))
			Must(t, registry.Listener.Close())
			registry.Listener = n.Listen(t, n.IP+":0")
			registry.StartTLS()
			defer registry.Close()
			hosts := n.Path("/etc/containerd/certs.d/registry.k8s.io")
			Must(t, os.MkdirAll(hosts, 0o755))
			Must(t, os.WriteFile(hosts+"/hosts.toml", fmt.Appendf(nil, "server = %[1]q\nskip_verify = true\n[host.%[1]q]\nskip_verify = true\n", registry.URL), 0o644))
			repository, _, _ := strings.Cut(Busybox, ":")
			pulled := manifest(t, "pulled", "echo arrived", Never, WithInit("tagged", "true"), WithInit("pinned", "true"), func(p *v1.Pod) {
				p.Spec.Containers[0].Image = Busybox
				p.Spec.InitContainers[0].Image, p.Spec.InitContainers[1].Image = repository+":multi", repository+"@"+digest
			})
			cache := t.TempDir()
			pulls := func(newest bool) bool {
				requests.Store(0)
				launch{newest: newest, cache: cache}.start(t, n, pulled).expect(0, "pulled/main | arrived")
				return requests.Load() > 0
			}
			if !pulls(false) || pulls(true) {
				t.Error("only the first run should pull")
			}
			launch{cache: cache}.start(t, n, "--clear-cache").expect(0, "Removed")
			if !pulls(true) || pulls(false) {
				t.Error("only the first run after the cache was cleared should pull")
			}
			kept, _ := filepath.Glob(cache + "/pulled/*")
			for _, archive := range kept {
				Must(t, os.Truncate(archive, 1000))
			}
			if !pulls(false) || pulls(false) {
				t.Error("a damaged archive should be replaced")
			}
			missing := manifest(t, "missing", "true", Never, func(p *v1.Pod) { p.Spec.Containers[0].Image = "registry.k8s.io/nothing:1" })
			start(t, n, false, missing).expect(1, "missing: cannot start", "the registry has no such image or tag")

			locked.Store(true)
			private := manifest(t, "private", "echo let in", Never, func(p *v1.Pod) {
				p.Spec.Containers[0].Image, p.Spec.ImagePullSecrets = Busybox, []v1.LocalObjectReference{{Name: "login"}}
			})
			login := file(t, "login.yaml", []byte(`{apiVersion: v1, kind: Secret, metadata: {name: login}, type: kubernetes.io/dockerconfigjson,
  stringData: {.dockerconfigjson: '{"auths": {"registry.k8s.io": {"username": "me", "password": "sesame"}}}'}}`))
			start(t, n, false, private).expect(1, "private: cannot start")
			start(t, n, false, private, login).expect(0, "private/main | let in")
		},
		"a pod that runs once and cannot start fails at once": func(t *testing.T) {
			unset := manifest(t, "unset", "true", Never, func(p *v1.Pod) {
				p.Spec.Containers[0].EnvFrom = []v1.EnvFromSource{{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "absent"}}}}
			})
			root := manifest(t, "root", "true", OnFailure, func(p *v1.Pod) { p.Spec.SecurityContext = &v1.PodSecurityContext{RunAsNonRoot: new(true)} })
			windows := manifest(t, "windows", "true", Never, func(p *v1.Pod) { p.Spec.OS = &v1.PodOS{Name: v1.Windows} })
			r := start(t, n, false, unset, root, windows)
			r.expect(1, "unset: cannot start", `configmap "absent" not found`)
			r.expect(1, "root: cannot start", "runAsNonRoot")
			r.expect(1, "windows: cannot start", "this node runs Linux")
		},
		"the time is up": func(t *testing.T) {
			unready := manifest(t, "unready", Idle, func(p *v1.Pod) {
				p.Spec.Containers[0].ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"false"}}}}
			})
			start(t, n, true, "--timeout", "20s", unready).expect(124, "The time is up.", "Pod default/unready", "readiness probe", "stopping: the time is up")
		},
		"standard input is read, and a host port is published": func(t *testing.T) {
			r := launch{input: strings.NewReader("\ufeff# Source: a chart\r\n---\r\n" + `{apiVersion: v1, kind: ServiceAccount, metadata: {name: agent}}
---
{apiVersion: v1, kind: Service, metadata: {name: agent, namespace: ops}, spec: {selector: {app: agent}, ports: [{port: 81, targetPort: 80}]}}
---
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent, namespace: ops}, spec: {template: {metadata: {labels: {app: agent}}, spec: {
  terminationGracePeriodSeconds: 1, containers: [{name: main, image: "` + demoImage + `", ports: [{containerPort: 80, hostPort: 8181}],
  command: [sh, -c, "echo here >/tmp/index.html; httpd -h /tmp; until wget -qO- agent:81 && wget -qO- agent-0; do sleep 1; done; echo found; sleep 999"]}]}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: host}, spec: {restartPolicy: Never, hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet,
  containers: [{name: main, image: "` + demoImage + `", command: [sh, -c, "until wget -qO- agent.ops:81; do sleep 1; done"]}]}}
`)}.start(t, n, "-")
			r.await("ops/agent-0/main | found")
			r.await("host: Succeeded")
			if page := fetch(n, "127.0.0.1:8181"); page != "here\n" {
				t.Errorf("the host port gave %q", page)
			}
			if page := fetch(n, n.IP+":8181"); page != "" {
				t.Errorf("beyond the loopback, the host port gave %q", page)
			}
			start(t, n, false, "-p", "8181:80", manifest(t, "late", "true")).expect(1, "-p 8181:80", "address already in use")
			r.interrupt()
			r.expect(137, "Skipped, as they mean nothing on one node: ServiceAccount agent.")
		},
		"pods get a route out only on request": func(t *testing.T) {
			serve := func(address string) string {
				server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "outside") }))
				Must(t, server.Listener.Close())
				server.Listener = n.Listen(t, address)
				server.Start()
				t.Cleanup(server.Close)
				return server.URL
			}
			// The second address is the one at which the relay would offer the machine's loopback.
			script := fmt.Sprintf("timeout 3 wget -qO- %s || exit 7; timeout 3 wget -qO- %s && exit 8; true",
				serve(n.IP+":0"), strings.Replace(serve("127.0.0.1:0"), "127.0.0.1", "198.51.100.2", 1))
			start(t, n, false, manifest(t, "shut", script, Never)).expect(7)
			start(t, n, false, "--outbound", manifest(t, "open", script, Never)).expect(0, "open/main | outside")
		},
		"bad input is named": func(t *testing.T) {
			good := manifest(t, "good", "true", Never)
			broken := file(t, "broken.yaml", []byte("apiVersion: v1\nkind: Pod\nmetadata: {name: broken}\nspec: {containers: 7}\n"))
			start(t, n, false, good, broken).expect(1, broken, "spec.containers")
			start(t, n, false, good, good).expect(1, good, "Pod good is also in")
			pinned := func(p *v1.Pod) { p.UID = "same" }
			start(t, n, false, manifest(t, "one", "true", pinned), manifest(t, "two", "true", pinned)).expect(1, "two.yaml", "metadata.uid")
			start(t, n, false, "--image", broken, good).expect(1, broken, "not loaded as an image archive")
			start(t, n, false).expect(1, "name a manifest")
		},
	}
	for name, newest := range map[string]bool{"the distribution's containerd": false, "containerd 2": true} {
		cases["the example runs on "+name] = func(t *testing.T) {
			start(t, n, newest, filepath.Join(examples, "hello.yaml")).
				expect(0, "hello/server: started", "hello/client | Hello from the pod at 10.88.", "hello/server: exited with 0", "hello: Succeeded")
		}
	}
	t.Run("together", func(t *testing.T) {
		for name, test := range cases {
			t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
		}
	})
	unchanged(t, n, before)
}

// Linked code is most of an idle agent's memory, and one careless import can double it.
func TestBinaryIsSmallAndStatic(t *testing.T) {
	const limit = 36 << 20
	program, err := elf.Open(Cleat())
	Must(t, err)
	defer program.Close()
	var loaded uint64
	for _, segment := range program.Progs {
		switch segment.Type {
		case elf.PT_LOAD:
			loaded += segment.Filesz
		case elf.PT_INTERP:
			t.Error("it is dynamically linked")
		}
	}
	if loaded > limit {
		t.Errorf("it loads %d MiB, over the limit of %d; `go list -deps ./cmd/cleat` shows what it links", loaded>>20, limit>>20)
	}
}
