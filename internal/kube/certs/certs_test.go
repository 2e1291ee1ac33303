package certs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/rest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func servingOptions(t *testing.T) ServingOptions {
	return ServingOptions{NodeName: "node1", CertDir: filepath.Join(t.TempDir(), "pki"), ReloadCertFile: true, ReloadClientCAFile: true}
}

func clientOptions(t *testing.T) ClientOptions {
	return ClientOptions{NodeName: "node1", CertDir: filepath.Join(t.TempDir(), "pki")}
}

// signed returns a certificate for the name together with its key.
func signed(t *testing.T, name string) []byte {
	t.Helper()
	certificate, key, err := sign(name)
	must(t, err)
	return append(certificate, key...)
}

func served(t *testing.T, s *Serving) *x509.Certificate {
	t.Helper()
	certificate, err := s.GetCertificate(nil)
	must(t, err)
	return certificate.Leaf
}

func TestASelfSignedCertificateIsMadeOnceAndNeverByACheck(t *testing.T) {
	options := servingOptions(t)
	must(t, CheckServing(options))
	if _, err := os.Stat(options.CertDir); err == nil {
		t.Error("the check wrote files")
	}
	first, err := NewServing(options)
	must(t, err)
	second, err := NewServing(options)
	must(t, err)
	must(t, served(t, first).VerifyHostname("node1"))
	if key, err := os.Stat(filepath.Join(options.CertDir, "kubelet.key")); err != nil || key.Mode() != 0o600 || !served(t, first).Equal(served(t, second)) {
		t.Errorf("the key is not private, or was made again: %v", err)
	}
}

func TestChangedFilesAreReloadedAndBrokenOnesAreNot(t *testing.T) {
	options, path := servingOptions(t), filepath.Join(t.TempDir(), "both.pem")
	options.TLSCertFile, options.TLSPrivateKeyFile, options.ClientCAFile = path, path, path
	must(t, os.WriteFile(path, signed(t, "old"), 0o600))
	s, err := NewServing(options)
	must(t, err)
	for _, step := range []struct {
		content []byte
		want    string
	}{{[]byte("half writ"), "old"}, {signed(t, "the-new-one"), "the-new-one"}, {nil, "the-new-one"}} {
		must(t, os.WriteFile(path, step.content, 0o600))
		_, err := served(t, s).Verify(x509.VerifyOptions{Roots: s.ClientCAs(), DNSName: step.want})
		must(t, err)
	}
}

func TestTheNewestSavedCertificateIsPresented(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Name", r.TLS.PeerCertificates[0].Subject.CommonName)
	}))
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()

	options := clientOptions(t)
	options.RotateCertificates, options.Kubeconfig = true, filepath.Join(t.TempDir(), "kubelet.conf")
	files := certStore{options.CertDir, "kubelet-client"}
	must(t, errors.Join(files.save(signed(t, "old")), files.save(signed(t, "new"))))
	must(t, writeKubeconfig(options.Kubeconfig, &rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}, files.current()))
	content, err := os.ReadFile(options.Kubeconfig)
	must(t, err)
	must(t, os.WriteFile(options.Kubeconfig, []byte("\ufeff# mine\r\n---\r\n"+strings.ReplaceAll(string(content), "\n", "\r\n")), 0o600))

	identity, err := NewClient(options)
	must(t, err)
	client, err := rest.HTTPClientFor(identity.Config())
	must(t, err)
	reply, err := client.Get(server.URL)
	must(t, err)
	defer reply.Body.Close()
	if name := reply.Header.Get("Name"); name != "new" || identity.due.Before(time.Now()) {
		t.Errorf("presented %q, which is due at %v", name, identity.due)
	}
}

func TestWithoutEitherKubeconfigTheErrorNamesBoth(t *testing.T) {
	options := clientOptions(t)
	options.Kubeconfig, options.BootstrapKubeconfig = filepath.Join(t.TempDir(), "own.conf"), filepath.Join(t.TempDir(), "bootstrap.conf")
	if _, err := NewClient(options); err == nil || !strings.Contains(err.Error(), "own.conf") || !strings.Contains(err.Error(), "bootstrap.conf") {
		t.Errorf("got %v", err)
	}
}

func TestRenewalComesLateInALifetimeAndIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lifetime = 100 * time.Hour
		ctx, stop := context.WithCancel(t.Context())
		var issued time.Time
		attempts, failures := 0, 0
		keepFresh(ctx, time.Time{}, func(context.Context) (*tls.Certificate, error) {
			if age := time.Since(issued); !issued.IsZero() && (age < 70*time.Hour || age > 91*time.Hour) {
				t.Errorf("asked at an age of %v", age)
			}
			if attempts++; attempts == 30 {
				stop()
			}
			if attempts%3 != 0 {
				return nil, errors.New("the server is away")
			}
			issued = time.Now()
			return &tls.Certificate{Leaf: &x509.Certificate{NotBefore: issued.Add(-10 * lifetime), NotAfter: issued.Add(lifetime)}}, nil
		}, func(error) { failures++ })
		if failures != 20 {
			t.Errorf("%d of 20 failures were reported", failures)
		}
	})
}
