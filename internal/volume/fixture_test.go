package volume

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/pki"
	"cleat/internal/volume/projection"
)

func TestMain(m *testing.M) {
	mt.Isolate()
	goleak.VerifyTestMain(m)
}

var tokenRefresh = time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)

// node is a Manager with objects that a test can change between calls.
type node struct {
	*Manager
	t      testing.TB
	layout paths.Layout
	data   map[string]map[string]string // of ConfigMaps and Secrets, by name

	mu     sync.Mutex
	events []string
}

func newNode(t testing.TB) *node {
	n := &node{t: t, layout: paths.Layout{Root: mt.Dir(t)}, data: map[string]map[string]string{}}
	n.restart()
	return n
}

func (n *node) restart() {
	n.Manager = New(Options{
		Layout: n.layout, Objects: n, Recorder: n, Bundles: pki.NoServer{}, Certificates: pki.NoServer{},
		Allocatable: v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")},
	})
}

func (n *node) ConfigMapFor(_ context.Context, _ *v1.Pod, name string) (*v1.ConfigMap, error) {
	if n.data[name] == nil {
		return nil, apierrors.NewNotFound(v1.Resource("objects"), name)
	}
	return &v1.ConfigMap{Data: n.data[name]}, nil
}

func (n *node) SecretFor(ctx context.Context, pod *v1.Pod, name string) (*v1.Secret, error) {
	_, err := n.ConfigMapFor(ctx, pod, name)
	secret := &v1.Secret{Data: map[string][]byte{}}
	for key, value := range n.data[name] {
		secret.Data[key] = []byte(value)
	}
	return secret, err
}

func (n *node) Token(_ context.Context, _ *v1.Pod, audience string, _ *int64) (string, time.Time, error) {
	return "token for " + audience, tokenRefresh, nil
}

func (n *node) Pod(_ *v1.Pod, _, _, reason, message string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.events = append(n.events, reason+": "+message)
}

func (*node) Node(_, _, _ string) {}

// setUp takes each volume as far as it goes, as the pod's plan would.
func (n *node) setUp(pod *v1.Pod) (refreshAt time.Time, failures error) {
	for volume := range podspec.UsedVolumes(pod) {
		var at time.Time
		var err error
		if volume.Class.HasSource() {
			_, err = n.Acquire(n.t.Context(), pod, volume.Volume)
		}
		if err == nil {
			at, err = n.SetUp(n.t.Context(), pod, volume.Volume)
		}
		refreshAt, failures = projection.Earlier(refreshAt, at), errors.Join(failures, err)
	}
	return refreshAt, failures
}

func (n *node) start(pod *v1.Pod) time.Time {
	n.t.Helper()
	refreshAt, err := n.setUp(pod)
	mt.Must(n.t, err)
	return refreshAt
}

func (n *node) unmount(uid types.UID) error {
	volumes, err := n.OnDisk(uid)
	for _, volume := range volumes {
		err = errors.Join(err, n.TearDown(n.t.Context(), uid, volume))
	}
	n.Release(uid)
	return err
}

// path is where the runtime would find the volume.
func (n *node) path(pod *v1.Pod, volume, subPath string) string {
	n.t.Helper()
	source, err := n.Source(n.t.Context(), pod, "main", len(subPath), &v1.VolumeMount{Name: volume}, subPath)
	mt.Must(n.t, err)
	return source.HostPath
}

type sources = map[string]v1.VolumeSource

func podWith(volumes sources) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "space", Name: "pod", UID: "uid"}}
	main := v1.Container{Name: "main"}
	for name, source := range volumes {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
	}
	pod.Spec.Containers = []v1.Container{main}
	return pod
}

func emptyDir(medium v1.StorageMedium) v1.VolumeSource {
	return v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: medium}}
}

func configMap(name string, items ...v1.KeyToPath) v1.VolumeSource {
	return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: name}, Items: items}}
}

func secret(name string, items ...v1.KeyToPath) v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: name, Items: items}}
}

func hostPath(path string, pathType v1.HostPathType) v1.VolumeSource {
	return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path, Type: &pathType}}
}

func wantProblem(t *testing.T, err error, text string) {
	t.Helper()
	if problem, ok := errors.AsType[*podspec.Problem](err); !ok || problem.Reason != plan.ReasonFailedMount || !strings.Contains(problem.Message, text) {
		t.Errorf("got %v, want a FailedMount problem with %q", err, text)
	}
}
