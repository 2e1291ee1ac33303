package shadow

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"k8s.io/client-go/rest"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type countingConn struct {
	grpc.ClientConnInterface
	calls []string
}

func (c *countingConn) Invoke(_ context.Context, method string, _, _ any, _ ...grpc.CallOption) error {
	c.calls = append(c.calls, method)
	return nil
}

func TestOnlyReadingReachesTheRuntime(t *testing.T) {
	behind := &countingConn{}
	for _, service := range []grpc.ServiceDesc{runtimeapi.RuntimeService_ServiceDesc, runtimeapi.ImageService_ServiceDesc} {
		for _, method := range service.Methods {
			_ = readingConn{behind}.Invoke(t.Context(), "/"+service.ServiceName+"/"+method.MethodName, nil, nil)
		}
	}
	reads := regexp.MustCompile(`/(List\w+|\w*Status|Version|RuntimeConfig)$`)
	for _, call := range behind.calls {
		if !reads.MatchString(call) {
			t.Errorf("%s got through", call)
		}
	}
	if _, err := runtimeapi.NewRuntimeServiceClient(readingConn{behind}).GetContainerEvents(t.Context(), nil); err == nil || len(behind.calls) != len(readingCalls) {
		t.Errorf("events: %v; calls: %q", err, behind.calls)
	}
}

func TestOnlyReadingReachesTheAPIServer(t *testing.T) {
	var methods []string
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { methods = append(methods, r.Method) }))
	defer server.Close()
	client, err := readingClient(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	for _, method := range []string{"GET", "POST", "PUT", "PATCH", "DELETE"} {
		_, _ = client.Core().Verb(method).Resource("pods").Name("web").DoRaw(t.Context())
	}
	if strings.Join(methods, " ") != "GET" {
		t.Errorf("%q got through", methods)
	}
}

func TestThePackageNamesNothingThatWritesAFile(t *testing.T) {
	files, _ := filepath.Glob("*.go")
	for _, file := range files {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, use := range regexp.MustCompile(`\b(?:os|root|unix|syscall|store|safefs|atomicdir|userns)\.[A-Z]\w*|NodeFiles`).FindAllString(string(source), -1) {
			const reading = " os.OpenRoot os.DirFS root.FS root.Close syscall.Stat_t safefs.ReadFile atomicdir.Current userns.Read "
			if !strings.HasSuffix(file, "_test.go") && !strings.Contains(reading, " "+use+" ") {
				t.Errorf("%s uses %s", file, use)
			}
		}
	}
}
