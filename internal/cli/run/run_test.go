package run

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestDelegatingAncestor(t *testing.T) {
	for _, test := range []struct{ root, slice, want string }{
		{"cpu memory pids", "cpu memory", "user.slice"},
		{"cpuset cpu memory", "cpuset memory pids", "."},
		{"memory pids", "memory", ""},
	} {
		root := t.TempDir()
		for _, group := range [][2]string{{".", test.root}, {"user.slice", test.slice}, {"user.slice/session.scope", ""}} {
			dir := filepath.Join(root, group[0])
			if err := os.MkdirAll(dir, 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(dir+"/cgroup.subtree_control", []byte(group[1]+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		got, err := delegatingAncestor(root, "/user.slice/session.scope")
		if (err != nil) != (test.want == "") || err == nil && got != filepath.Join(root, test.want) {
			t.Errorf("%+v: got %q, %v", test, got, err)
		}
	}
}

func TestResultOf(t *testing.T) {
	exited := func(name string, code int32) []v1.ContainerStatus {
		return []v1.ContainerStatus{{Name: name, State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: code}}}}
	}
	spec := v1.PodSpec{
		InitContainers: []v1.Container{{Name: "init"}, {Name: "sidecar", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
		Containers:     []v1.Container{{Name: "main"}},
	}
	for name, test := range map[string]struct {
		phase      v1.PodPhase
		init, main []v1.ContainerStatus
		want       int
	}{
		"a killed sidecar spoils no success": {v1.PodSucceeded, exited("sidecar", 137), exited("main", 0), 0},
		"nor hides a failure's code":         {v1.PodFailed, exited("sidecar", 137), exited("main", 3), 3},
		"an init container failed":           {v1.PodFailed, exited("init", 4), exited("main", 137), 4},
		"rejected":                           {v1.PodFailed, nil, nil, 1},
		"a code that would wrap to success":  {v1.PodFailed, nil, exited("main", 256), 1},
	} {
		pod := &v1.Pod{Spec: spec, Status: v1.PodStatus{Phase: test.phase, InitContainerStatuses: test.init, ContainerStatuses: test.main}}
		if got := resultOf(pod); got != test.want {
			t.Errorf("%s: got %d, want %d", name, got, test.want)
		}
	}
}

func TestPullProxy(t *testing.T) {
	serve := func(start func(http.Handler) *httptest.Server, handler http.Handler) (*httptest.Server, *url.URL) {
		server := start(handler)
		t.Cleanup(server.Close)
		address, _ := url.Parse(server.URL)
		return server, address
	}
	blob := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.URL.Path) })
	plain, _ := serve(httptest.NewServer, blob)
	secure, _ := serve(httptest.NewTLSServer, blob)
	direct := pullProxy{upstream: http.ProxyURL(nil)}
	_, office := serve(httptest.NewServer, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Proxy-Authorization") != "Basic bWU6c2VjcmV0" {
			http.Error(w, "", http.StatusProxyAuthRequired)
			return
		}
		direct.ServeHTTP(w, r)
	}))
	through := func(scheme, password string) pullProxy {
		return pullProxy{upstream: http.ProxyURL(&url.URL{Scheme: scheme, Host: office.Host, User: url.UserPassword("me", password)})}
	}
	for name, test := range map[string]struct {
		proxy     pullProxy
		url, want string
	}{
		"plain":                         {direct, plain.URL, "/blob"},
		"TLS":                           {direct, secure.URL, "/blob"},
		"plain, by the machine's proxy": {through("http", "secret"), plain.URL, "/blob"},
		"TLS, by the machine's proxy":   {through("http", "secret"), secure.URL, "/blob"},
		"which refuses":                 {through("http", "wrong"), secure.URL, "Proxy Authentication Required"},
		"which is of another kind":      {through("socks5", "secret"), secure.URL, "HTTPS_PROXY must have the form"},
	} {
		_, proxy := serve(httptest.NewServer, test.proxy)
		transport := secure.Client().Transport.(*http.Transport).Clone()
		transport.Proxy, transport.DisableKeepAlives = http.ProxyURL(proxy), true
		var got string
		if reply, err := (&http.Client{Transport: transport}).Get(test.url + "/blob"); err != nil {
			got = strings.TrimPrefix(err.Error(), `Get "`+test.url+`/blob"`)
		} else {
			body, _ := io.ReadAll(reply.Body)
			got, _ = string(body), reply.Body.Close()
		}
		if !strings.Contains(got, test.want) || strings.Contains(got, "secret") {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
