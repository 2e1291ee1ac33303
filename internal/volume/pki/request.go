package pki

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	certificates "k8s.io/api/certificates/v1beta1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
)

const (
	requests = "podcertificaterequests"
	// requestLife is how long a signer gets before a new request is made.
	requestLife = 30 * time.Minute
)

// refusal is a signer's no. Its type is Denied or Failed.
type refusal metav1.Condition

func (r *refusal) Error() string {
	return fmt.Sprintf("the signer refused (%s, %s): %s", r.Type, r.Reason, r.Message)
}

type certificateRequest = certificates.PodCertificateRequest

type credential struct {
	key, chain       []byte
	renewAt, expires time.Time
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
	private, err := newKey(source.KeyType)
	if err != nil {
		return nil, err
	}
	created, version, err := c.create(ctx, private, &certificateRequest{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, GenerateName: "req-",
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}},
		},
		Spec: certificates.PodCertificateRequestSpec{
			SignerName: source.SignerName, MaxExpirationSeconds: source.MaxExpirationSeconds,
			PodName: pod.Name, PodUID: pod.UID,
			ServiceAccountName: account.Name, ServiceAccountUID: account.UID,
			NodeName: types.NodeName(node.Name), NodeUID: node.UID,
			UnverifiedUserAnnotations: source.UserAnnotations,
		},
	})
	if err != nil {
		return nil, err
	}
	status, err := c.awaitSigner(ctx, version, created)
	if err != nil {
		return nil, fmt.Errorf("PodCertificateRequest %s: %w", created.Name, err)
	}
	der, err := x509.MarshalPKCS8PrivateKey(private)
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
	return &credential{key: key, chain: []byte(status.CertificateChain), renewAt: status.BeginRefreshAt.Time, expires: status.NotAfter.Time}, err
}

// create sends the request in the newest version that the server has, with a proof that the node holds the key.
func (c *Certificates) create(ctx context.Context, private crypto.Signer, request *certificateRequest) (created *certificateRequest, version *rest.RESTClient, err error) {
	post := func() error {
		created = &certificateRequest{}
		return version.Post().Namespace(request.Namespace).Resource(requests).Body(request).Do(ctx).Into(created)
	}
	if request.Spec.StubPKCS10Request, err = x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, private); err != nil {
		return nil, nil, err
	}
	for _, version = range c.client.CertificateVersions() {
		if err = post(); !apierrors.IsNotFound(err) {
			break
		}
	}
	if apierrors.IsInvalid(err) && version != c.client.Certificates() {
		if err = proveAsBefore(private, &request.Spec); err == nil {
			err = post()
		}
	}
	return created, version, err
}

// proveAsBefore is for servers before 1.36, which take a signature of the pod's UID in place of a signing request.
//
//nolint:staticcheck // they have only the deprecated fields
func proveAsBefore(private crypto.Signer, spec *certificates.PodCertificateRequestSpec) (err error) {
	digest := sha256.Sum256([]byte(spec.PodUID))
	message, options := digest[:], crypto.SignerOpts(crypto.SHA256)
	switch private.(type) {
	case ed25519.PrivateKey:
		message, options = []byte(spec.PodUID), crypto.Hash(0)
	case *rsa.PrivateKey:
		options = &rsa.PSSOptions{Hash: crypto.SHA256}
	}
	if spec.ProofOfPossession, err = private.Sign(rand.Reader, message, options); err != nil {
		return err
	}
	spec.StubPKCS10Request = nil
	spec.PKIXPublicKey, err = x509.MarshalPKIXPublicKey(private.Public())
	return err
}

func (c *Certificates) awaitSigner(ctx context.Context, version *rest.RESTClient, created *certificateRequest) (status *certificates.PodCertificateRequestStatus, err error) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	err = errors.New("the signer has not answered")
	judge := func(request *certificateRequest) {
		for _, condition := range request.Status.Conditions {
			switch condition.Type {
			case certificates.PodCertificateRequestConditionTypeIssued:
				if request.Status.BeginRefreshAt != nil && request.Status.NotAfter != nil {
					status, err = &request.Status, nil
					done()
				}
			case certificates.PodCertificateRequestConditionTypeDenied, certificates.PodCertificateRequestConditionTypeFailed:
				err = (*refusal)(&condition)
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
	what := kube.Selection{Group: version, Resource: requests, Namespace: created.Namespace, Fields: selector, Fresh: true}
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

func newKey(keyType string) (private crypto.Signer, err error) {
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
	return private, err
}
