package certs

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"net"
	"slices"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

const (
	requests     = "certificatesigningrequests"
	sendTimeout  = 30 * time.Second
	approvalWait = 15 * time.Minute
	firstRetry   = 2 * time.Second
	slowestRetry = 2 * time.Minute
	// clockCheck bounds a sleep, because timers miss the time that a machine is suspended or its clock is moved.
	clockCheck = 10 * time.Minute
)

// request describes a certificate to ask for.
type request struct {
	node   string
	signer string
	usage  certificatesv1.KeyUsage
	names  []string
	ips    []net.IP
}

// obtain asks for a certificate on a new key, waits for it, and saves the two.
func (r request) obtain(ctx context.Context, client *kube.Client, into certStore) (*tls.Certificate, error) {
	key, keyPEM, err := newKey()
	if err != nil {
		return nil, err
	}
	csr := &certificatesv1.CertificateSigningRequest{}
	csr.GenerateName, csr.Spec.SignerName = "csr-", r.signer
	csr.Spec.Usages = []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, r.usage}
	subject := &pkix.Name{CommonName: "system:node:" + r.node, Organization: []string{"system:nodes"}}
	if csr.Spec.Request, err = certutil.MakeCSR(key, subject, r.names, r.ips); err != nil {
		return nil, err
	}
	if err := client.Certificates().Post().Resource(requests).Timeout(sendTimeout).Body(csr).Do(ctx).Into(csr); err != nil {
		return nil, fmt.Errorf("sending the request: %w", err)
	}
	slog.Info("Waiting for a certificate request to be approved", "request", csr.Name, "signer", r.signer)
	issued, err := awaitIssue(ctx, client, csr)
	if err != nil {
		return nil, fmt.Errorf("request %s: %w", csr.Name, err)
	}
	content := slices.Concat(issued, []byte("\n"), keyPEM)
	certificate, err := tls.X509KeyPair(content, content)
	if err != nil {
		return nil, fmt.Errorf("request %s: %w", csr.Name, err)
	}
	if expired(&certificate) {
		return nil, fmt.Errorf("request %s: the certificate has already expired; check this machine's clock", csr.Name)
	}
	return &certificate, into.save(content)
}

func newKey() (key *ecdsa.PrivateKey, encoded []byte, err error) {
	if key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err == nil {
		encoded, err = keyutil.MarshalPrivateKeyToPEM(key)
	}
	return key, encoded, err
}

func awaitIssue(ctx context.Context, client *kube.Client, sent *certificatesv1.CertificateSigningRequest) (issued []byte, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, approvalWait, errors.New("nobody approved it; see `kubectl certificate approve`"))
	defer cancel()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	examine := func(csr *certificatesv1.CertificateSigningRequest) {
		for _, condition := range csr.Status.Conditions {
			if condition.Type == certificatesv1.CertificateDenied || condition.Type == certificatesv1.CertificateFailed {
				end(fmt.Errorf("%s: %s %s", condition.Type, condition.Reason, condition.Message))
				return
			}
		}
		if len(csr.Status.Certificate) > 0 {
			issued = csr.Status.Certificate
			end(nil)
		}
	}
	deleted := func(*certificatesv1.CertificateSigningRequest) { end(errors.New("it was deleted")) }
	kube.Follow(ctx, client, kube.Selection{Group: client.Certificates(), Resource: requests, Name: sent.Name, Fresh: true},
		kube.Handler[*certificatesv1.CertificateSigningRequest]{
			Listed: func(all []*certificatesv1.CertificateSigningRequest) {
				if len(all) == 0 {
					deleted(sent)
				} else {
					examine(all[0])
				}
			},
			Changed: examine, Deleted: deleted,
		})
	if issued == nil {
		return nil, context.Cause(ctx)
	}
	return issued, nil
}

func expired(certificate *tls.Certificate) bool {
	return certificate == nil || time.Now().After(certificate.Leaf.NotAfter)
}

// renewalTime lies at 70 to 90% of the way from the given start to expiry, so that nodes do not all ask at once.
func renewalTime(start time.Time, leaf *x509.Certificate) time.Time {
	share := 0.7 + 0.2*mathrand.Float64() // jitter
	return start.Round(0).Add(time.Duration(share * float64(leaf.NotAfter.Sub(start))))
}

// keepFresh calls renew when it is due, and again for as long as it fails. It returns when the context ends.
func keepFresh(ctx context.Context, due time.Time, renew func(context.Context) (*tls.Certificate, error), failed func(error)) {
	for failures := 0; ctx.Err() == nil; {
		if wait := time.Until(due); wait > 0 {
			sched.Sleep(ctx, min(wait, clockCheck))
			continue
		}
		switch certificate, err := renew(ctx); {
		case err == nil:
			// From now rather than NotBefore, which signers set back: a short certificate would be due at once.
			due, failures = renewalTime(time.Now(), certificate.Leaf), 0
		case ctx.Err() == nil:
			failures++
			failed(err)
			sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, firstRetry, slowestRetry)))
		}
	}
}
