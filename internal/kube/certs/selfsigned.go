package certs

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"cleat/internal/base/dirwatch"
	"cleat/internal/base/store"
)

const selfSignedYears = 10

// selfSigned is the serving certificate of a node that has no other way to one.
type selfSigned struct{ node, certFile, keyFile string }

// open signs a new certificate unless the files hold a pair. If the disk refuses it, it is served all the same.
func (s *selfSigned) open(reload bool) (*reloading[tls.Certificate], error) {
	read := func() (*tls.Certificate, error) { return loadPair(s.certFile, s.keyFile) }
	served, unusable := newReloading(reload, read, s.certFile, s.keyFile)
	if unusable == nil {
		return served, nil
	}
	if !s.isGone() {
		slog.Warn("Setting the serving certificate aside, and signing a new one", "file", s.certFile, "err", unusable)
		_, _ = store.SetAside(s.certFile), store.SetAside(s.keyFile) // one may be missing
	}
	certPEM, keyPEM, err := sign(s.node)
	if err != nil {
		return nil, fmt.Errorf("making a serving certificate: %w", err)
	}
	if err := s.write(certPEM, keyPEM); err != nil {
		slog.Warn("Cannot store the serving certificate", "err", err)
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	served.latest.Store(&loaded[tls.Certificate]{&pair, served.stat()})
	return served, err
}

func (s *selfSigned) isGone() bool { return isMissing(s.certFile) && isMissing(s.keyFile) }

func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

func (s *selfSigned) write(certPEM, keyPEM []byte) error {
	if err := store.MakeDir(filepath.Dir(s.certFile), 0o700); err != nil {
		return err
	}
	if err := store.WriteFile(s.keyFile, keyPEM, 0o600); err != nil {
		return err
	}
	return store.WriteFile(s.certFile, certPEM, 0o644)
}

// KeepSelfSigned signs a new certificate whenever both files are removed, which is how operators ask for one.
// Less than that may be a replacement that is half done, and is judged at the next start.
func (s *Serving) KeepSelfSigned(ctx context.Context) {
	if s.own == nil {
		return
	}
	dirwatch.Keep(ctx, filepath.Dir(s.own.certFile), func() error {
		if !s.own.isGone() {
			return nil
		}
		certPEM, keyPEM, err := sign(s.own.node)
		if err != nil {
			return err
		}
		return s.own.write(certPEM, keyPEM)
	})
}

func sign(node string) (certPEM, keyPEM []byte, err error) {
	key, keyPEM, err := newKey()
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: node},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(selfSignedYears, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(node); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{node}
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	certPEM, err = certutil.EncodeCertificates(&x509.Certificate{Raw: signed})
	return certPEM, keyPEM, err
}
