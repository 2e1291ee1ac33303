package launch

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/base/paths"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
)

// surroundings plays the API server, the volumes and the recorder.
type surroundings struct {
	outage error
	events []string
}

func answer[T any](s *surroundings, name string, object *T) (*T, error) {
	switch {
	case s.outage != nil:
		return nil, s.outage
	case name != "present":
		return nil, apierrors.NewNotFound(v1.Resource("objects"), name)
	}
	return object, nil
}

func (s *surroundings) ConfigMapFor(_ context.Context, _ *v1.Pod, name string) (*v1.ConfigMap, error) {
	return answer(s, name, &v1.ConfigMap{Data: map[string]string{"DIR": "logs"}})
}

func (s *surroundings) SecretFor(_ context.Context, _ *v1.Pod, name string) (*v1.Secret, error) {
	return answer(s, name, &v1.Secret{Data: map[string][]byte{"key": []byte("sesame")}})
}

func (s *surroundings) RuntimeClass(_ context.Context, name string) (*nodev1.RuntimeClass, error) {
	return answer(s, name, &nodev1.RuntimeClass{Handler: "kata"})
}

func (s *surroundings) Services(context.Context, *v1.Pod) ([]*v1.Service, error) {
	return nil, s.outage
}
func (s *surroundings) KnownServices(string) []*v1.Service { return nil }

func (s *surroundings) Source(_ context.Context, _ *v1.Pod, _ string, _ int, mount *v1.VolumeMount, subPath string) (crispec.VolumeSource, error) {
	return crispec.VolumeSource{HostPath: filepath.Join("/volumes", mount.Name, subPath), ReadOnly: true}, nil
}

func (s *surroundings) Device(_ *v1.Pod, name string) (string, error) { return "/block/" + name, nil }

func (s *surroundings) ReadFile(_ *v1.Pod, _, path string, _ int64) ([]byte, error) {
	if path != "present" {
		return nil, fs.ErrNotExist
	}
	return []byte("K='filed'"), nil
}

func (s *surroundings) Pod(_ *v1.Pod, _, _, reason, _ string) { s.events = append(s.events, reason) }
func (s *surroundings) Node(_, _, _ string)                   {}

func setUp(t *testing.T, spec string) (*Launcher, *surroundings, crispec.Pod) {
	t.Helper()
	dir, around := t.TempDir(), &surroundings{}
	settings := Settings{Layout: paths.Layout{Root: filepath.Join(dir, "root"), PodLogs: filepath.Join(dir, "logs")}}
	settings.ResolverConfig = write(t, filepath.Join(dir, "resolv.conf"), "nameserver 192.0.2.53\n")
	settings.CPUCFSQuota, settings.CPUCFSQuotaPeriod = true, 100*time.Millisecond
	l := New(Options{
		Files:    NodeFiles{},
		Settings: settings, Objects: around, Volumes: around, Recorder: around,
		Allocatable:   func() v1.ResourceList { return nil },
		HostIPs:       func() []string { return nil },
		CgroupParent:  func(*v1.Pod) string { return "/kubepods/podu1" },
		RuntimeStatus: func() *runtimeapi.StatusResponse { return nil },
	})
	l.nodeHosts = write(t, filepath.Join(dir, "hosts"), "192.0.2.1 node\n")
	pod := &v1.Pod{}
	must(t, yaml.UnmarshalStrict([]byte("{metadata: {name: web, namespace: shop, uid: u1}, spec: {"+spec+"}}"), pod))
	return l, around, crispec.Pod{Pod: pod, IPs: []string{"10.0.0.5"}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func create(t *testing.T, l *Launcher, pod crispec.Pod, attempt int32) (*runtimeapi.ContainerConfig, error) {
	return l.Container(t.Context(), pod, crispec.Instance{Container: &pod.Spec.Containers[0], Attempt: attempt})
}

func wantProblem(t *testing.T, err error, reason, text string) {
	t.Helper()
	if problem, ok := errors.AsType[*podspec.Problem](err); !ok || problem.Reason != reason || !strings.Contains(problem.Message, text) {
		t.Errorf("got %#v, want %s with %q", err, reason, text)
	}
}

func TestSandboxWarnsOnceAndMakesTheLogFolder(t *testing.T) {
	l, around, pod := setUp(t, "runtimeClassName: present")
	for range 3 {
		request, err := l.Sandbox(t.Context(), pod, 0)
		must(t, err)
		if request.RuntimeHandler != "kata" || !slices.Equal(request.Config.DnsConfig.Servers, []string{"192.0.2.53"}) {
			t.Errorf("got %v", request)
		}
		_, err = os.Stat(request.Config.LogDirectory)
		must(t, err)
	}
	if !slices.Equal(around.events, []string{"MissingClusterDNS"}) {
		t.Errorf("events: %v", around.events)
	}
}

func TestSandboxNamesWhatItLacks(t *testing.T) {
	l, _, pod := setUp(t, "runtimeClassName: absent")
	_, err := l.Sandbox(t.Context(), pod, 0)
	wantProblem(t, err, crispec.ReasonSandbox, `RuntimeClass "absent"`)

	pod.Spec.RuntimeClassName = nil
	must(t, os.Truncate(l.options.Settings.ResolverConfig, maxNodeFile+1))
	_, err = l.Sandbox(t.Context(), pod, 0)
	wantProblem(t, err, crispec.ReasonSandbox, "resolv.conf is larger than")
}

func TestContainerGathersItsSources(t *testing.T) {
	l, _, pod := setUp(t, `volumes: [{name: v}], containers: [{name: app, args: [$(A), $(B), $(C)], envFrom: [{configMapRef: {name: present}}],
		env: [{name: A, valueFrom: {secretKeyRef: {name: present, key: key}}}, {name: B, valueFrom: {fileKeyRef: {volumeName: v, path: present, key: K}}},
			{name: C, valueFrom: {fileKeyRef: {volumeName: v, path: absent, key: K, optional: true}}}],
		volumeMounts: [{name: v, mountPath: /v, subPathExpr: $(DIR)}], volumeDevices: [{name: raw, devicePath: /raw}]}]`)
	config, err := create(t, l, pod, 0)
	must(t, err)
	if !slices.Equal(config.Args, []string{"sesame", "filed", "$(C)"}) || config.Devices[0].HostPath != "/block/raw" ||
		config.Mounts[0].HostPath != "/volumes/v/logs" || !config.Mounts[0].Readonly {
		t.Errorf("got %v", config)
	}
	_, err = os.Stat(filepath.Join(l.options.Settings.Layout.PodLog("shop", "web", "u1"), "app"))
	must(t, err)
}

func TestAnOutageIsNotTakenForAbsence(t *testing.T) {
	l, around, pod := setUp(t, "containers: [{name: app, envFrom: [{secretRef: {name: absent, optional: true}}]}]")
	_, err := create(t, l, pod, 0)
	must(t, err)
	around.outage = errors.New("connection refused")
	_, err = create(t, l, pod, 0)
	wantProblem(t, err, crispec.ReasonContainer, "Secret shop/absent: connection refused")
}

func TestOnlyAStaticPodStartsWithoutServices(t *testing.T) {
	l, around, pod := setUp(t, "containers: [{name: app}]")
	around.outage = errors.New("connection refused")
	_, err := create(t, l, pod, 0)
	wantProblem(t, err, crispec.ReasonContainer, "service variables")
	pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	_, err = create(t, l, pod, 0)
	must(t, err)
}

func TestHostsFileIsRewrittenInPlaceAndNeverThroughALink(t *testing.T) {
	l, _, pod := setUp(t, "hostNetwork: true, containers: [{name: app}]")
	path := write(t, l.options.Settings.Layout.HostsFile("u1"), strings.Repeat("scribble\n", 100))
	mounted := path + ".mounted"
	must(t, os.Link(path, mounted))
	_, err := create(t, l, pod, 0)
	must(t, err)
	if got, _ := os.ReadFile(mounted); string(got) != "# Kubernetes-managed hosts file (host network).\n192.0.2.1 node\n" {
		t.Errorf("a running container sees %q", got)
	}

	must(t, os.Remove(path))
	must(t, os.Symlink(l.nodeHosts, path))
	_, err = create(t, l, pod, 0)
	wantProblem(t, err, crispec.ReasonContainer, "etc-hosts")
}

func TestTerminationLogsAreWritableAndDoNotPileUp(t *testing.T) {
	l, _, pod := setUp(t, "containers: [{name: app, terminationMessagePath: /dev/termination-log}]")
	for try := range int32(40) {
		config, err := create(t, l, pod, try/2)
		must(t, err)
		path := config.Mounts[len(config.Mounts)-1].HostPath
		if info, err := os.Stat(path); err != nil || info.Mode() != 0o666 || info.Size() != 0 {
			t.Fatalf("%s: %v, %v", path, info, err)
		}
		write(t, path, "last words")
	}
	if files, _ := os.ReadDir(l.options.Settings.Layout.Container("u1", "app")); len(files) != keptTerminationLogs {
		t.Errorf("%d files are left", len(files))
	}
}

func TestDescribeNode(t *testing.T) {
	for _, tc := range []struct {
		files    []string
		v2, swap bool
	}{
		{files: []string{"memory/memory.limit_in_bytes"}},
		{files: []string{"memory/memory.memsw.limit_in_bytes"}, swap: true},
		{files: []string{"cgroup.controllers"}, v2: true},
		{files: []string{"cgroup.controllers", "kubepods.slice/memory.swap.max"}, v2: true, swap: true},
	} {
		sys := t.TempDir()
		write(t, filepath.Join(sys, "devices/system/cpu/cpu1/thermal_throttle/count"), "")
		for _, file := range tc.files {
			write(t, filepath.Join(sys, "fs/cgroup", file), "")
		}
		node := describeNode(Options{SwapBytes: 1 << 30}, sys)
		if node.CgroupV2 != tc.v2 || node.SwapAccounting != tc.swap || node.PodSwap != 0 ||
			!slices.Equal(node.MaskedPaths, []string{"/sys/devices/system/cpu/cpu1/thermal_throttle"}) {
			t.Errorf("%v: got %+v", tc.files, node)
		}
	}
}
