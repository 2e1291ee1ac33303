package certs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/kube"
)

// ServingOptions say where the kubelet API's certificate comes from, and who signs its clients'.
type ServingOptions struct {
	NodeName string
	CertDir  string
	// ServerTLSBootstrap has Run ask the API server for certificates.
	ServerTLSBootstrap             bool
	TLSCertFile, TLSPrivateKeyFile string
	ClientCAFile                   string
	// These have a file read again when it changes.
	ReloadCertFile, ReloadClientCAFile bool
}

// Serving holds what the kubelet API needs for TLS.
type Serving struct {
	node      string
	rotated   *certStore  // nil unless certificates come from the API server
	own       *selfSigned // nil unless the node signs its own
	issued    atomic.Pointer[tls.Certificate]
	fixed     *reloading[tls.Certificate]
	clientCAs *reloading[x509.CertPool]
}

// NewServing reads the configured files. If the node has no other way to a certificate, it signs one itself.
func NewServing(options ServingOptions) (*Serving, error) { return readServing(options, true) }

// CheckServing says whether NewServing would fail, and writes nothing.
func CheckServing(options ServingOptions) error {
	_, err := readServing(options, false)
	return err
}

func readServing(options ServingOptions, maySign bool) (s *Serving, err error) {
	s = &Serving{node: options.NodeName}
	if path := options.ClientCAFile; path != "" {
		s.clientCAs, err = newReloading(options.ReloadClientCAFile, func() (*x509.CertPool, error) { return loadAuthorities(path) }, path)
		if err != nil {
			return nil, fmt.Errorf("authentication.x509.clientCAFile: %w", err)
		}
	}
	certFile, keyFile := options.TLSCertFile, options.TLSPrivateKeyFile
	if options.ServerTLSBootstrap {
		s.rotated = &certStore{options.CertDir, "kubelet-server"}
		if stored, err := s.rotated.load(); err == nil {
			s.adopt(stored)
		}
	} else if certFile == "" {
		s.own = &selfSigned{options.NodeName, filepath.Join(options.CertDir, "kubelet.crt"), filepath.Join(options.CertDir, "kubelet.key")}
		if maySign {
			s.fixed, err = s.own.open(options.ReloadCertFile)
		}
		return s, err
	}
	if certFile != "" {
		s.fixed, err = newReloading(options.ReloadCertFile,
			func() (*tls.Certificate, error) { return loadPair(certFile, keyFile) }, certFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("serving certificate %s with key %s: %w", certFile, keyFile, err)
		}
	}
	return s, nil
}

// GetCertificate is for tls.Config.
func (s *Serving) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if issued := s.issued.Load(); issued != nil {
		return issued, nil
	}
	if s.fixed != nil {
		return s.fixed.get(), nil
	}
	return nil, errors.New("no serving certificate yet: find this node's request with `kubectl get csr`, and approve it")
}

// ClientCAs is who may sign clients' certificates now. It is nil if nobody may.
func (s *Serving) ClientCAs() *x509.CertPool {
	if s.clientCAs == nil {
		return nil
	}
	return s.clientCAs.get()
}

func (s *Serving) adopt(certificate *tls.Certificate) {
	s.issued.Store(certificate)
	metrics.ServerExpiry.Set(certificate.Leaf.NotAfter)
}

// Run keeps a certificate for the Node's addresses until the context ends, if serverTLSBootstrap asks for one.
func (s *Serving) Run(ctx context.Context, client *kube.Client) {
	if s.rotated == nil {
		return
	}
	var current request
	stop := func() {}
	changed := func(node *v1.Node) {
		wanted := servingRequest(node)
		if len(wanted.names)+len(wanted.ips) == 0 || reflect.DeepEqual(wanted, current) {
			return
		}
		stop()
		ctx, cancel := context.WithCancel(ctx)
		done := make(chan struct{})
		current, stop = wanted, func() { cancel(); <-done }
		go func() {
			defer close(done)
			s.rotate(ctx, client, wanted)
		}()
	}
	kube.Follow(ctx, client, kube.Selection{Resource: "nodes", Name: s.node}, kube.Handler[*v1.Node]{
		Listed: func(all []*v1.Node) {
			for _, node := range all {
				changed(node)
			}
		},
		Changed: changed, Deleted: func(*v1.Node) {},
	})
	stop()
}

func servingRequest(node *v1.Node) request {
	r := request{node: node.Name, signer: certificatesv1.KubeletServingSignerName, usage: certificatesv1.UsageServerAuth}
	var addresses []string
	for _, address := range node.Status.Addresses {
		addresses = append(addresses, address.Address)
	}
	slices.Sort(addresses)
	for _, address := range slices.Compact(addresses) {
		if ip := net.ParseIP(address); ip != nil {
			r.ips = append(r.ips, ip)
		} else if address != "" {
			r.names = append(r.names, address)
		}
	}
	return r
}

func (r request) coveredBy(leaf *x509.Certificate) bool {
	return !slices.ContainsFunc(r.names, func(name string) bool { return leaf.VerifyHostname(name) != nil }) &&
		!slices.ContainsFunc(r.ips, func(ip net.IP) bool { return !slices.ContainsFunc(leaf.IPAddresses, ip.Equal) })
}

func (s *Serving) rotate(ctx context.Context, client *kube.Client, wanted request) {
	var due time.Time
	if held := s.issued.Load(); held != nil && wanted.coveredBy(held.Leaf) {
		due = renewalTime(held.Leaf.NotBefore, held.Leaf)
	}
	keepFresh(ctx, due, func(ctx context.Context) (*tls.Certificate, error) {
		certificate, err := wanted.obtain(ctx, client, *s.rotated)
		if err == nil {
			if old := s.issued.Load(); old != nil {
				metrics.ServerRotations.WithLabelValues().Observe(time.Since(old.Leaf.NotBefore).Seconds())
			}
			s.adopt(certificate)
			slog.Info("The serving certificate is in place", "expires", certificate.Leaf.NotAfter)
		}
		return certificate, err
	}, func(err error) {
		metrics.ServerRenewErrors.Inc()
		slog.Error("Could not get a serving certificate", "err", err)
	})
}
