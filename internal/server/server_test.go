package server

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/paths"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
)

func TestMain(m *testing.M) {
	// net/http lets a refused request's connection linger for half a second.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("net/http.(*conn).closeWriteAndWait"))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// onePod lists a single pod.
type onePod struct {
	mu      sync.Mutex
	view    *podview.Pod
	changed chan struct{}
}

func (o *onePod) set(view *podview.Pod) {
	o.mu.Lock()
	defer o.mu.Unlock()
	close(o.changed)
	o.view, o.changed = view, make(chan struct{})
}

func (o *onePod) get() *podview.Pod {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.view
}

func (o *onePod) Changed() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.changed
}

func (o *onePod) All() []*podview.Pod             { return []*podview.Pod{o.get()} }
func (o *onePod) ByUID(types.UID) *podview.Pod    { return o.get() }
func (o *onePod) ByName(_, _ string) *podview.Pod { return o.get() }
func (o *onePod) Ended() []*podview.Pod           { return nil }

// staticPod has one container that has restarted, and one that waits for its image.
func staticPod(state plan.State) *podview.Pod {
	return &podview.Pod{
		APIUID: "mirror",
		Pod: &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web", UID: "own"},
			Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main", TTY: true}, {Name: "late"}}},
			Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{
				{
					Name: "main", ContainerID: "containerd://new", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}},
					LastTerminationState: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ContainerID: "containerd://old"}},
				},
				{Name: "late", State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ImagePullBackOff"}}},
			}},
		},
		Runtime: plan.Runtime{
			Sandboxes: []plan.Sandbox{{ID: "box", Ready: true}},
			Instances: []plan.Instance{{ID: "new", Name: "main", Attempt: 1, State: state}, {ID: "old", Name: "main", State: plan.Exited}},
		},
	}
}

// openServer lets anyone do anything, unless change says otherwise.
func openServer(t *testing.T, change func(*Options, *Parts)) *Server {
	dir := t.TempDir()
	options := &Options{
		Layout: paths.Layout{Root: dir, PodLogs: dir + "/pods", ContainerLogs: dir + "/containers"},
		Auth: AuthOptions{
			NodeName: "node-1", Anonymous: true, Tokens: true, AlwaysAllow: true,
			TokenTTL: 2 * time.Minute, AuthorizedTTL: 5 * time.Minute, UnauthorizedTTL: 30 * time.Second,
		},
		EnableDebuggingHandlers: true, EnableSystemLogHandler: true, EnableProfilingHandler: true,
		EnableDebugFlagsHandler: true, EnableCheckpoints: true, Configz: &v1beta1.KubeletConfiguration{},
	}
	extra := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "extra") })
	parts := Parts{
		Pods: &onePod{view: staticPod(plan.Running), changed: make(chan struct{})}, Reviewer: NoReviewer{},
		Logs:   must(logs.New(logs.Options{Layout: options.Layout, ContainerLogMaxSize: "10Mi"}, nil)),
		Routes: map[string]http.Handler{"/metrics": extra, "GET /stats/summary": extra, "GET /explain": extra},
	}
	var running sync.WaitGroup
	running.Go(func() { parts.Logs.Run(t.Context()) })
	t.Cleanup(running.Wait)
	if change != nil {
		change(options, &parts)
	}
	return must(New(*options, parts))
}

// call takes a request such as "GET /pods", and returns the status and the body.
func call(handler http.Handler, request string, prepare ...func(*http.Request)) string {
	method, target, _ := strings.Cut(request, " ")
	r, w := httptest.NewRequest(method, target, nil), httptest.NewRecorder()
	for _, change := range prepare {
		change(r)
	}
	handler.ServeHTTP(w, r)
	return fmt.Sprint(w.Code, " ", w.Body)
}

// expect checks each answer's status, and that its body holds the text after that.
func expect(t *testing.T, handler http.Handler, answers map[string]string, prepare ...func(*http.Request)) {
	t.Helper()
	for request, want := range answers {
		if got := call(handler, request, prepare...); got[:3] != want[:3] || !strings.Contains(got, strings.TrimSpace(want[3:])) {
			t.Errorf("%s: got %.300q, want %q", request, got, want)
		}
	}
}

// certify makes a client certificate or, without an issuer, a CA.
func certify(issuer *tls.Certificate, subject pkix.Name, change ...func(*x509.Certificate)) *tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{Subject: subject, NotAfter: time.Now().Add(time.Hour), IsCA: issuer == nil, BasicConstraintsValid: true}
	for _, each := range change {
		each(template)
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func listen(t *testing.T, security *tls.Config, handler http.Handler) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	var running sync.WaitGroup
	running.Go(func() {
		if err := serve(t.Context(), listener, security, handler); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
	return listener.Addr().String()
}

func TestTLSAndLimits(t *testing.T) {
	ca := certify(nil, pkix.Name{CommonName: "ca"})
	s := openServer(t, func(options *Options, parts *Parts) {
		options.TLS.MinVersion, options.Auth.Anonymous = "VersionTLS13", false
		parts.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return ca, nil }
		parts.ClientCAs = trusting(ca)
	})
	address := listen(t, s.tls, s.secureHandler())
	admin := []tls.Certificate{*certify(ca, pkix.Name{CommonName: "admin"})}
	for name, c := range map[string]struct {
		security *tls.Config
		want     string
	}{
		"certificate":         {&tls.Config{Certificates: admin}, "200"},
		"loopback is no help": {&tls.Config{}, "401"},
		"old TLS":             {&tls.Config{Certificates: admin, MaxVersion: tls.VersionTLS12}, "protocol version"},
	} {
		c.security.InsecureSkipVerify = true
		client := http.Client{Transport: &http.Transport{TLSClientConfig: c.security, DisableKeepAlives: true}}
		response, err := client.Get("https://" + address + "/healthz")
		got := fmt.Sprint(err)
		if err == nil {
			got = response.Status
			_ = response.Body.Close()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s", name, got)
		}
	}

	for want, request := range map[int]string{
		http.StatusRequestHeaderFieldsTooLarge: "GET /" + strings.Repeat("x", 2*maxHeaderBytes),
		http.StatusRequestEntityTooLarge:       "GET /healthz HTTP/1.1\r\nHost: node\r\nContent-Length: 1000000\r\n\r\n",
	} {
		conn := must(net.Dial("tcp", listen(t, nil, s.healthHandler())))
		go fmt.Fprint(conn, request)
		if got := must(http.ReadResponse(bufio.NewReader(conn), nil)); got.StatusCode != want {
			t.Errorf("got %s, want %d", got.Status, want)
		}
		_ = conn.Close()
	}
}

func TestBadTLSSettingsAreNamed(t *testing.T) {
	for want, settings := range map[string]TLSOptions{
		"tlsMinVersion":       {MinVersion: "1.2"},
		"tlsCipherSuites":     {CipherSuites: []string{"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "ROT13"}},
		"tlsCurvePreferences": {CurvePreferences: []int32{29, 1<<16 + 29}},
		"<nil>":               {CipherSuites: []string{"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305"}, CurvePreferences: []int32{29}},
	} {
		if _, err := tlsConfig(settings, nil); !strings.HasPrefix(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestATakenPortIsAnError(t *testing.T) {
	taken := must(net.Listen("tcp", "127.0.0.1:0"))
	defer taken.Close()
	s := openServer(t, func(options *Options, _ *Parts) {
		options.HealthzBindAddress, options.HealthzPort = "127.0.0.1", int32(taken.Addr().(*net.TCPAddr).Port)
	})
	if err := s.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "healthzPort") {
		t.Errorf("got %v", err)
	}
}
