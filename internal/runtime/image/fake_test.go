package image

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/image/credential"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// node stands for all that is around a Manager. In its registry, images named "private" want the password "right",
// and those named "slow" wait for release. A pull of one named "buggy" brings it, and then panics.
// One named "unsigned" is refused, and one named "damaged" cannot be inspected until it has been pulled.
// The runtime is away when asked about one named "unreachable". Every image takes 10 bytes of a disk of 100.
type node struct {
	runtimeapi.ImageServiceClient
	runtimeapi.RuntimeServiceClient
	credential.Objects
	podview.Lister
	options Options
	gc      CollectorOptions
	release chan struct{}

	mu                       sync.Mutex
	images                   map[string]*runtimeapi.Image
	containers               []*runtimeapi.Container
	pods                     []*podview.Pod
	events                   []string
	statuses, pulls, pulling int
}

func newNode(t *testing.T) *node {
	t.Setenv("HOME", t.TempDir())
	root := t.TempDir()
	return &node{
		options: Options{
			Root: root, Credentials: credential.Options{Root: root}, RegistryPullQPS: 5, RegistryBurst: 10,
			ImagePullCredentialsVerificationPolicy: v1beta1.NeverVerifyPreloadedImages,
		},
		gc:      CollectorOptions{ImageGCHighThresholdPercent: 85, ImageGCLowThresholdPercent: 80, ImageMinimumGCAge: 2 * time.Minute},
		release: make(chan struct{}), images: map[string]*runtimeapi.Image{},
	}
}

// start is the start of an agent on the node.
func (n *node) start(t *testing.T) *Collector {
	t.Helper()
	m, err := New(n.options, n, n, n, func() {})
	if err != nil {
		t.Fatal(err)
	}
	c := NewCollector(n.gc, m, n, n, func() bool { return true })
	c.diskUsage = func(string) (uint64, uint64, error) { return 100, uint64(100 - 10*len(n.images)), nil }
	return c
}

// try returns the reason of the failure, if there is one. A Secret holds the password that its name begins with.
func (m *Manager) try(ctx context.Context, image string, policy v1.PullPolicy, secrets ...string) string {
	pod := &v1.Pod{}
	for _, secret := range secrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
	}
	_, err := m.Ensure(ctx, pod, &v1.Container{Image: image, ImagePullPolicy: policy}, nil)
	if problem, ok := errors.AsType[*podspec.Problem](err); ok {
		return problem.Reason
	} else if err != nil {
		return err.Error()
	}
	return ""
}

func (n *node) add(given string) *runtimeapi.Image {
	parsed, _ := parseName(given)
	n.mu.Lock()
	defer n.mu.Unlock()
	image := &runtimeapi.Image{Id: parsed.short + "-id", RepoTags: []string{parsed.full}, Size: 10}
	n.images[image.Id] = image
	return image
}

func (n *node) held() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.ReplaceAll(strings.Join(slices.Sorted(maps.Keys(n.images)), " "), "-id", "")
}

func (n *node) ImageStatus(_ context.Context, r *runtimeapi.ImageStatusRequest, _ ...grpc.CallOption) (*runtimeapi.ImageStatusResponse, error) {
	parsed, _ := parseName(r.Image.Image)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.statuses++
	for id, image := range n.images {
		if id == parsed.short || image.RepoTags[0] == parsed.full {
			return &runtimeapi.ImageStatusResponse{Image: image}, nil
		}
	}
	if parsed.short == "unreachable" {
		return nil, status.Error(codes.Unavailable, "connection refused")
	}
	if parsed.short == "damaged" {
		return nil, status.Error(codes.Unknown, "a blob is missing")
	}
	return &runtimeapi.ImageStatusResponse{}, nil
}

func (n *node) PullImage(ctx context.Context, r *runtimeapi.PullImageRequest, _ ...grpc.CallOption) (*runtimeapi.PullImageResponse, error) {
	n.mu.Lock()
	n.pulls++
	n.pulling++
	n.mu.Unlock()
	defer func() { n.mu.Lock(); n.pulling--; n.mu.Unlock() }()
	if strings.Contains(r.Image.Image, "buggy") {
		n.add(r.Image.Image)
		panic("a bug")
	}
	if strings.Contains(r.Image.Image, "private") && r.Auth.GetPassword() != "right" {
		return nil, status.Error(codes.Unknown, "401 Unauthorized")
	}
	if strings.Contains(r.Image.Image, "unsigned") {
		return nil, status.Error(codes.Unknown, "SignatureValidationFailed: no signature")
	}
	if strings.Contains(r.Image.Image, "slow") {
		select {
		case <-n.release:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return &runtimeapi.PullImageResponse{ImageRef: n.add(r.Image.Image).Id}, nil
}

func (n *node) ListImages(context.Context, *runtimeapi.ListImagesRequest, ...grpc.CallOption) (*runtimeapi.ListImagesResponse, error) {
	return &runtimeapi.ListImagesResponse{Images: slices.Collect(maps.Values(n.images))}, nil
}

func (n *node) RemoveImage(_ context.Context, r *runtimeapi.RemoveImageRequest, _ ...grpc.CallOption) (*runtimeapi.RemoveImageResponse, error) {
	delete(n.images, r.Image.Image)
	return nil, nil
}

func (n *node) ImageFsInfo(context.Context, *runtimeapi.ImageFsInfoRequest, ...grpc.CallOption) (*runtimeapi.ImageFsInfoResponse, error) {
	return &runtimeapi.ImageFsInfoResponse{ImageFilesystems: []*runtimeapi.FilesystemUsage{{}}}, nil
}

func (n *node) ListContainers(context.Context, *runtimeapi.ListContainersRequest, ...grpc.CallOption) (*runtimeapi.ListContainersResponse, error) {
	return &runtimeapi.ListContainersResponse{Containers: n.containers}, nil
}

func (n *node) ContainerStatus(context.Context, *runtimeapi.ContainerStatusRequest, ...grpc.CallOption) (*runtimeapi.ContainerStatusResponse, error) {
	mounts := []*runtimeapi.Mount{{Image: &runtimeapi.ImageSpec{Image: "mounted-id"}}}
	return &runtimeapi.ContainerStatusResponse{Status: &runtimeapi.ContainerStatus{Mounts: mounts}}, nil
}

func (n *node) Status(context.Context, *runtimeapi.StatusRequest, ...grpc.CallOption) (*runtimeapi.StatusResponse, error) {
	return &runtimeapi.StatusResponse{Info: map[string]string{"config": `{"sandboxImage": "pause"}`}}, nil
}

func (n *node) Secret(_ context.Context, _, name string) (*v1.Secret, error) {
	if name == "missing" {
		return nil, errors.New("not found")
	}
	password, _, _ := strings.Cut(name, "-")
	secret := &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{v1.DockerConfigKey: []byte(`{"docker.io": {"password": "` + password + `"}}`)}}
	secret.Name, secret.UID = name, types.UID(name)
	return secret, nil
}

func (n *node) All() []*podview.Pod          { return n.pods }
func (n *node) ByUID(types.UID) *podview.Pod { return nil }
func (n *node) Node(_, reason, _ string)     { n.Pod(nil, "", "", reason, "") }

func (n *node) Pod(_ *v1.Pod, _, _, reason, _ string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.events = append(n.events, reason)
}
