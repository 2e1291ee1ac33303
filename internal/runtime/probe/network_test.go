package probe

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func portOf(listener net.Listener) intstr.IntOrString {
	return intstr.FromInt(listener.Addr().(*net.TCPAddr).Port)
}

func site(t testing.TB, start func(*httptest.Server)) intstr.IntOrString {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/ok":
		case "/echo": // A redirect without a location is the only way to have the body reported.
			w.WriteHeader(http.StatusMultipleChoices)
			fmt.Fprint(w, r.Proto, " ", r.RequestURI, " ", strings.Split(r.Host, ":")[0], " ", r.Header)
		case "/local":
			http.Redirect(w, r, "/broken", http.StatusFound)
		case "/away":
			w.Header().Set("Location", "http://"+strings.Replace(r.Host, "127.0.0.1", "localhost", 1)+"/broken")
			w.WriteHeader(http.StatusFound)
			fmt.Fprint(w, "moved")
		case "/login":
			http.Redirect(w, r, "/hang?token=sesame", http.StatusFound)
		case "/garbage", "/length":
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, map[string]string{"/garbage": "sesame", "/length": "HTTP/1.1 200 OK\r\nContent-Length: sesame"}[r.URL.Path], "\r\n\r\n")
		case "/echo-elsewhere":
			http.Redirect(w, r, "/echo", http.StatusFound)
		case "/other-port":
			http.Redirect(w, r, "http://127.0.0.1:"+r.URL.RawQuery+"/broken", http.StatusFound)
		case "/cut":
			w.Header().Set("Content-Length", "100")
			w.WriteHeader(http.StatusInternalServerError)
		case "/loop":
			http.Redirect(w, r, "/loop", http.StatusFound)
		case "/endless":
			for err := error(nil); err == nil; _, err = w.Write(make([]byte, 1024)) {
			}
		case "/hang":
			<-r.Context().Done()
		case "/upgrade":
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n")
			_, _ = io.Copy(io.Discard, conn)
		default:
			http.Error(w, "a secret", http.StatusInternalServerError)
		}
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	start(server)
	t.Cleanup(server.Close)
	return portOf(server.Listener)
}

func TestNetworkProbes(t *testing.T) {
	plain, secure := site(t, (*httptest.Server).Start), site(t, (*httptest.Server).StartTLS)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	rpc, statuses := grpc.NewServer(), health.NewServer()
	statuses.SetServingStatus("sick", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	grpc_health_v1.RegisterHealthServer(rpc, statuses)
	go func() { _ = rpc.Serve(listener) }()
	defer rpc.Stop()
	closed := site(t, func(s *httptest.Server) { s.Close() })
	late, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		if first, err := late.Accept(); err == nil {
			_ = first.Close()
		}
		_ = rpc.Serve(late)
	}()

	get := func(path string, headers ...v1.HTTPHeader) v1.ProbeHandler {
		return v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: path, Port: intstr.FromString("web"), HTTPHeaders: headers}}
	}
	for name, c := range map[string]struct {
		handler v1.ProbeHandler
		outcome Outcome
		says    string
	}{
		"ok":            {get("ok"), Passed, ""},
		"unknown CA":    {v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ok", Port: secure, Scheme: v1.URISchemeHTTPS}}, Passed, ""},
		"body withheld": {get("/broken"), Failed, "HTTP probe failed with statuscode: 500"},
		"usual headers": {get("/echo?a=%20"), Warned, "HTTP/1.1 /echo?a=%20 127.0.0.1 map[Accept:[*/*] Connection:[close] User-Agent:[kube-probe/1.37]]"},
		"own headers": {
			get("/echo", v1.HTTPHeader{Name: "host", Value: "shop"}, v1.HTTPHeader{Name: "accept"}, v1.HTTPHeader{Name: "user-agent", Value: "me"}),
			Warned, "/echo shop map[Connection:[close] User-Agent:[me]]",
		},
		"h2c": {
			v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/echo", Port: plain, Protocol: new(v1.HTTPProtocolHTTP2)}},
			Warned, "HTTP/2.0 /echo 127.0.0.1 map[Accept:[*/*] User-Agent:[kube-probe/1.37]]",
		},
		"no host or user from the path": {get("//me:pw@localhost:1/echo"), Warned, "127.0.0.1 map[Accept:[*/*] Connection:[close] User-Agent:[kube-probe/1.37]]"},
		"no header from a value":        {get("/ok", v1.HTTPHeader{Name: "A", Value: "b\r\nC: d"}), Failed, `invalid header field value for "A"`},
		"no user from the host":         {v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Host: "me@127.0.0.1", Port: plain}}, Impossible, `"%40"`},
		"empty query":                   {get("/echo?"), Warned, "/echo? 127.0.0.1 map[Accept:[*/*] Connection:[close] User-Agent:[kube-probe/1.37]]"},
		"no fragment":                   {get("/echo#part"), Warned, " /echo 127.0.0.1 map[Accept:[*/*] Connection:[close] User-Agent:[kube-probe/1.37]]"},
		"repeated header, and no agent": {
			get("/echo", v1.HTTPHeader{Name: "x-a", Value: "1"}, v1.HTTPHeader{Name: "X-A", Value: "2"}, v1.HTTPHeader{Name: "User-Agent"}),
			Warned, "map[Accept:[*/*] Connection:[close] X-A:[1 2]]",
		},
		"host outlives a redirect": {get("/echo-elsewhere", v1.HTTPHeader{Name: "Host", Value: "shop"}), Warned, "/echo shop map["},
		"redirect to another port": {get("/other-port?" + new(site(t, (*httptest.Server).Start)).String()), Failed, "500"},
		"body cut short":           {get("/cut"), Impossible, "unexpected EOF"},
		"local redirect":           {get("/local"), Failed, "500"},
		"redirect to another host": {get("/away"), Warned, "Probe terminated redirects, Response body: moved"},
		"redirect loop":            {get("/loop"), Failed, "stopped after 10 redirects"},
		"endless body":             {get("/endless"), Passed, ""},
		"no answer":                {get("/hang"), Failed, "deadline exceeded"},
		"upgrade":                  {get("/upgrade"), Failed, "101"},
		"tcp":                      {v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: plain}}, Passed, ""},
		"tcp refused":              {v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: closed}}, Failed, "connection refused"},
		"unknown port":             {v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromString("db")}}, Impossible, `no port named "db"`},
		"grpc":                     {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(listener).IntVal}}, Passed, ""},
		"grpc sick":                {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(listener).IntVal, Service: new("sick")}}, Failed, `"NOT_SERVING")`},
		"grpc refused":             {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: closed.IntVal}}, Failed, "timeout: failed to connect service"},
		"grpc comes up in time":    {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(late).IntVal}}, Passed, ""},
		"grpc unknown service":     {v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: portOf(listener).IntVal, Service: new("other")}}, Failed, "NotFound: unknown service"},
	} {
		target, spec := targetWith(t, nil), &v1.Probe{ProbeHandler: c.handler, TimeoutSeconds: 60}
		target.Container.Ports = []v1.ContainerPort{{Name: "web", ContainerPort: plain.IntVal}}
		if name == "no answer" || name == "grpc refused" {
			spec.TimeoutSeconds = 1
		}
		if got := New(nil, nil).attempt(t.Context(), target, spec); got.Outcome != c.outcome || !strings.Contains(got.Complaint.String(), c.says) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestWhatThePodWroteIsKeptApart(t *testing.T) {
	open, closed := site(t, (*httptest.Server).Start), site(t, func(s *httptest.Server) { s.Close() })
	for _, c := range []struct {
		path   string
		port   intstr.IntOrString
		quotes bool
	}{{"/login", open, true}, {"/garbage", open, true}, {"/length", open, true}, {"/hang", open, false}, {"/", closed, false}} {
		spec := &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: c.path, Port: c.port}}, TimeoutSeconds: 2}
		got := New(nil, nil).attempt(t.Context(), targetWith(t, nil), spec).Failure()
		if strings.Contains(got.Words, "sesame") || strings.Contains(got.Output, "sesame") != c.quotes || !c.quotes && (got.Output != "" || got.Words == "") {
			t.Errorf("%s: got %#v", c.path, got)
		}
	}
}

func TestAPodWithoutAnAddressDoesNotProbeTheNode(t *testing.T) {
	target := targetWith(t, nil)
	target.IP = ""
	if got := tcpProbe(t.Context(), target, &v1.TCPSocketAction{Port: site(t, (*httptest.Server).Start)}); got.Outcome != Impossible {
		t.Errorf("got %+v", got)
	}
}

// Go never proxies loopback, so no request of a test could show this.
func TestNoProxyAndNoClientCertificate(t *testing.T) {
	transport := New(nil, nil).http.Transport.(*http.Transport)
	if security := transport.TLSClientConfig; transport.Proxy != nil || security.Certificates != nil || security.GetClientCertificate != nil {
		t.Errorf("got %+v", transport)
	}
}

func TestHTTPHooks(t *testing.T) {
	plain, events := site(t, (*httptest.Server).Start), &recorder{}
	run := func(action v1.HTTPGetAction) error {
		return New(nil, events).Hook(t.Context(), targetWith(t, nil), &v1.LifecycleHandler{HTTPGet: &action})
	}
	if err := run(v1.HTTPGetAction{Port: plain, Path: "/broken"}); err != nil {
		t.Errorf("any response is success, but: %v", err)
	}
	if err := run(v1.HTTPGetAction{Port: plain, Path: "/ok", Scheme: v1.URISchemeHTTPS}); err != nil || len(events.events) != 1 {
		t.Errorf("falling back to HTTP: %v, %q", err, events.events)
	}
	if run(v1.HTTPGetAction{Port: site(t, func(s *httptest.Server) { s.Close() })}) == nil {
		t.Error("a refused connection passed")
	}
}

func BenchmarkHTTPProbe(b *testing.B) {
	prober, target := New(nil, nil), targetWith(b, nil)
	spec := &v1.Probe{ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/ok", Port: site(b, (*httptest.Server).Start)}}}
	b.ReportAllocs()
	for b.Loop() {
		if got := prober.attempt(b.Context(), target, spec); got.Outcome != Passed {
			b.Fatal(got)
		}
	}
}
