package shadow

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
)

// Everything that the shadow has of the runtime and the API server comes through this file.

var readingCalls = []string{
	"Version", "Status", "RuntimeConfig", "ListPodSandbox", "ListContainers", "PodSandboxStatus", "ContainerStatus", "ImageStatus",
}

// readingConn has no streams either: some runtimes give each event to only one subscriber.
type readingConn struct{ conn grpc.ClientConnInterface }

func (r readingConn) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	if !slices.Contains(readingCalls, path.Base(method)) {
		return forbidden(method)
	}
	return r.conn.Invoke(ctx, method, request, reply, options...)
}

func (readingConn) NewStream(_ context.Context, _ *grpc.StreamDesc, method string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, forbidden(method)
}

func forbidden(call string) error { return fmt.Errorf("a shadow may not call %s", call) }

type readingTransport struct{ next http.RoundTripper }

func (r readingTransport) WrappedRoundTripper() http.RoundTripper { return r.next }

func (r readingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet {
		return nil, forbidden(request.Method + " " + request.URL.Path)
	}
	return r.next.RoundTrip(request)
}

func readingClient(given *rest.Config) (*kube.Client, error) {
	config := rest.CopyConfig(given)
	config.UserAgent = "cleat-shadow"
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return readingTransport{next} })
	return kube.New(config)
}

// issued is the content of a file that only the API server could give.
const issued = "\x00issued"

// unissued has the API's objects, and asks for no token or certificate.
type unissued struct{ *kube.Objects }

func (unissued) Token(context.Context, *v1.Pod, string, *int64) (string, time.Time, error) {
	return issued, time.Time{}, nil
}

func (unissued) Anchors(context.Context, *v1.Pod, *v1.ClusterTrustBundleProjection) ([]byte, error) {
	return []byte(issued), nil
}

func (unissued) Credential(context.Context, *v1.Pod, string, int, *v1.PodCertificateProjection) (key, chain []byte, err error) {
	return []byte(issued), []byte(issued), nil
}

func (unissued) Release(types.UID) {}

// unwritten collects the files that a launcher would write, by their paths.
type unwritten map[string][]byte

func (unwritten) MakeDir(string, fs.FileMode) error { return nil }
func (unwritten) Remove(string) error               { return nil }

func (u unwritten) Overwrite(path string, content []byte, _ fs.FileMode) error {
	u[path] = content
	return nil
}

// untold drops events.
type untold struct{}

func (untold) Pod(*v1.Pod, string, string, string, string) {}
func (untold) Node(string, string, string)                 {}
