package server

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
)

// reviewer stands in for the API server. A token "ok:<verb>/<subresource>" is a user who may do just that.
type reviewer struct {
	reviews atomic.Int32
	broken  atomic.Bool
}

func (api *reviewer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	api.reviews.Add(1)
	w.Header().Set("Content-Type", "application/json")
	switch {
	case api.broken.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case strings.HasSuffix(r.URL.Path, "/tokenreviews"):
		var review authenticationv1.TokenReview
		_ = json.NewDecoder(r.Body).Decode(&review)
		review.Status.User.Username, review.Status.Authenticated = strings.CutPrefix(review.Spec.Token, "ok:")
		_, _ = w.Write(must(json.Marshal(review)))
	default:
		var review authorizationv1.SubjectAccessReview
		_ = json.NewDecoder(r.Body).Decode(&review)
		asked := review.Spec.ResourceAttributes
		review.Status.Allowed = asked.Resource == "nodes" && asked.Name == "node-1" && slices.Contains(review.Spec.Groups, authenticatedGroup) &&
			(review.Spec.User == asked.Verb+"/"+asked.Subresource || slices.Contains(review.Spec.Groups, "admins"))
		_, _ = w.Write(must(json.Marshal(review)))
	}
}

func trusting(ca *tls.Certificate) func() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.Leaf)
	return func() *x509.CertPool { return pool }
}

func guardedServer(t *testing.T, ca *tls.Certificate) (*Server, *reviewer) {
	api := &reviewer{}
	remote := httptest.NewServer(api)
	t.Cleanup(remote.Close)
	return openServer(t, func(options *Options, parts *Parts) {
		options.Auth.AlwaysAllow = false
		parts.Reviewer = APIReviewer{must(kube.New(&rest.Config{Host: remote.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}}))}
		if ca != nil {
			parts.ClientCAs = trusting(ca)
		}
	}), api
}

func bearer(token string) func(*http.Request) {
	return func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+token) }
}

func TestEachRouteNeedsItsSubresource(t *testing.T) {
	s, _ := guardedServer(t, nil)
	handler := s.auth.guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	s.auth.permissions.strangers.limit = rate.NewLimiter(rate.Inf, 0)
	rights := strings.Fields("get/proxy create/proxy update/proxy get/pods get/healthz get/configz get/stats get/metrics get/log get/statusz create/checkpoint")
	for request, want := range map[string]string{
		"GET /pods": "get/proxy get/pods", "GET /runningpods/": "get/proxy get/pods", "GET /podsx": "get/proxy",
		"GET /healthz/ping": "get/proxy get/healthz", "GET /configz": "get/proxy get/configz", "GET /flagz": "get/configz",
		"GET /stats/summary": "get/stats", "GET /metrics/probes": "get/metrics", "GET /logs/syslog": "get/log",
		"GET /statusz": "get/statusz", "POST /checkpoint/a/b/c": "create/checkpoint", "POST /exec/a/b/c": "create/proxy",
		"GET /containerLogs/a/b/c": "get/proxy", "PUT /debug/flags/v": "update/proxy", "GET /explain": "get/proxy", "TRACE /pods": "",
	} {
		allowed := slices.DeleteFunc(slices.Clone(rights), func(right string) bool {
			return call(handler, request, bearer("ok:"+right)) != "200 "
		})
		if got := strings.Join(allowed, " "); got != want {
			t.Errorf("%s is allowed by %q, want %q", request, got, want)
		}
	}
}

func TestAPathCannotBorrowAnotherRoutesPermission(t *testing.T) {
	s, _ := guardedServer(t, nil)
	expect(t, s.secureHandler(), map[string]string{
		"GET /metrics": "200", "GET /metrics/../pods": "307", "GET /metrics%2F..%2Fpods": "404",
		"GET /metrics/%2e%2e/pods": "404", "GET //metrics": "403", "GET /nowhere": "403",
	}, bearer("ok:get/metrics"))
}

func TestWhoIsCalling(t *testing.T) {
	ca, admins := certify(nil, pkix.Name{CommonName: "ca"}), pkix.Name{CommonName: "ann", Organization: []string{"admins"}}
	s, _ := guardedServer(t, ca)
	showing := func(certificate *tls.Certificate) func(*http.Request) {
		return func(r *http.Request) {
			r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{certificate.Leaf}}
		}
	}
	for name, c := range map[string]struct {
		credentials func(*http.Request)
		want        string
	}{
		"nobody":      {func(*http.Request) {}, "403 Forbidden (user=system:anonymous, verb=get, resource=nodes, subresource(s)=[pods proxy])"},
		"bad token":   {bearer("guess"), "401"},
		"certificate": {showing(certify(ca, admins)), "200"},
		"no group":    {showing(certify(ca, pkix.Name{CommonName: "bob"})), "403 Forbidden (user=bob"},
		"no name":     {showing(certify(ca, pkix.Name{Organization: admins.Organization})), "401"},
		"other CA":    {showing(certify(certify(nil, ca.Leaf.Subject), admins)), "401"},
		"expired":     {showing(certify(ca, admins, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) })), "401"},
		"for servers": {showing(certify(ca, admins, func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} })), "401"},
	} {
		if got := call(s.secureHandler(), "GET /pods", c.credentials); !strings.HasPrefix(got, c.want) {
			t.Errorf("%s: got %.100q", name, got)
		}
	}
}

func TestReviewsAreRememberedAndFailClosed(t *testing.T) {
	s, api := guardedServer(t, nil)
	handler := s.secureHandler()
	for range 3 {
		expect(t, handler, map[string]string{"GET /metrics": "200", "GET /statusz": "403"}, bearer("ok:get/metrics"))
		expect(t, handler, map[string]string{"GET /metrics": "401"}, bearer("guess"))
	}
	if got := api.reviews.Load(); got != 4 {
		t.Errorf("%d reviews", got)
	}
	api.broken.Store(true)
	expect(t, handler, map[string]string{"GET /metrics": "200", "GET /pods": "500 Authorization error"}, bearer("ok:get/metrics"))
	expect(t, handler, map[string]string{"GET /pods": "500 Authentication error"}, bearer("ok:get/pods"))
	api.broken.Store(false)
	expect(t, handler, map[string]string{"GET /pods": "200"}, bearer("ok:get/pods"))

	s.auth.reviewer = NoReviewer{}
	expect(t, handler, map[string]string{"GET /pods": "500 no kubeconfig"})
}
