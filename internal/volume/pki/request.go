package pki

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube"
)

const (
	requests = "podcertificaterequests"
	// requestLife is how long a signer gets before a new request is made.
	requestLife = 30 * time.Minute
)

var errRefused = errors.New("the signer refused")

type certificateRequest = certificatesv1.PodCertificateRequest

type credential struct {
	key, chain []byte
	renewAt    time.Time
}

// request makes a new key and waits for its certificate.
func (c *Certificates) request(ctx context.Context, pod *v1.Pod, source *v1.PodCertificateProjection) (*credential, error) {
	ctx, cancel := context.WithTimeout(ctx, requestLife)
	defer cancel()
	var account v1.ServiceAccount
	err := c.client.Core().Get().Namespace(pod.Namespace).Resource("serviceaccounts").Name(pod.Spec.ServiceAccountName).Do(ctx).Into(&account)
	if err != nil {
		return nil, err
	}
	var node v1.Node
	if err := c.client.Core().Get().Resource("nodes").Name(c.nodeName).Do(ctx).Into(&node); err != nil {
		return nil, err
	}
	key, proof, err := newKey(source.KeyType)
	if err != nil {
		return nil, err
	}
	var created certificateRequest
	err = c.client.Certificates().Post().Namespace(pod.Namespace).Resource(requests).Body(&certificateRequest{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, GenerateName: "req-",
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}},
		},
		Spec: certificatesv1.PodCertificateRequestSpec{
			SignerName: source.SignerName, MaxExpirationSeconds: source.MaxExpirationSeconds,
			PodName: pod.Name, PodUID: pod.UID,
			ServiceAccountName: account.Name, ServiceAccountUID: account.UID,
			NodeName: types.NodeName(node.Name), NodeUID: node.UID,
			StubPKCS10Request: proof, UnverifiedUserAnnotations: source.UserAnnotations,
		},
	}).Do(ctx).Into(&created)
	if err != nil {
		return nil, err
	}
	status, err := c.awaitSigner(ctx, &created)
	if err != nil {
		return nil, fmt.Errorf("PodCertificateRequest %s: %w", created.Name, err)
	}
	return &credential{key: key, chain: []byte(status.CertificateChain), renewAt: status.BeginRefreshAt.Time}, nil
}

func (c *Certificates) awaitSigner(ctx context.Context, created *certificateRequest) (status *certificatesv1.PodCertificateRequestStatus, err error) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	err = errors.New("the signer has not answered")
	judge := func(request *certificateRequest) {
		for _, condition := range request.Status.Conditions {
			switch condition.Type {
			case certificatesv1.PodCertificateRequestConditionTypeIssued:
				if request.Status.BeginRefreshAt != nil {
					status, err = &request.Status, nil
					done()
				}
			case certificatesv1.PodCertificateRequestConditionTypeDenied, certificatesv1.PodCertificateRequestConditionTypeFailed:
				err = fmt.Errorf("%w (%s, %s): %s", errRefused, condition.Type, condition.Reason, condition.Message)
				done()
			}
		}
	}
	gone := func(*certificateRequest) {
		if ctx.Err() == nil {
			err = errors.New("it was deleted")
			done()
		}
	}
	// A node may only watch requests by its own name.
	selector := fields.Set{"spec.nodeName": c.nodeName, "metadata.name": created.Name}.String()
	what := kube.Selection{Group: c.client.Certificates(), Resource: requests, Namespace: created.Namespace, Fields: selector, Fresh: true}
	kube.Follow(ctx, c.client, what, kube.Handler[*certificateRequest]{
		Changed: judge,
		Deleted: gone,
		Listed: func(all []*certificateRequest) {
			if len(all) == 0 {
				gone(nil)
			} else {
				judge(all[0])
			}
		},
	})
	return status, err
}

// newKey returns a private key as PEM, and the empty signing request that proves to the server that we hold it.
func newKey(keyType string) (key, proof []byte, err error) {
	var private crypto.Signer
	switch keyType {
	case "RSA3072":
		private, err = rsa.GenerateKey(rand.Reader, 3072)
	case "RSA4096":
		private, err = rsa.GenerateKey(rand.Reader, 4096)
	case "ECDSAP256":
		private, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case "ECDSAP384":
		private, err = ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case "ECDSAP521":
		private, err = ecdsa.GenerateKey(elliptic.P521(), rand.Reader)
	case "ED25519":
		_, private, err = ed25519.GenerateKey(rand.Reader)
	default:
		err = fmt.Errorf("unknown key type %q", keyType)
	}
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		return nil, nil, err
	}
	proof, err = x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, private)
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), proof, err
}
