package certs

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"

	"cleat/internal/base/metrics"
	"cleat/internal/base/version"
	"cleat/internal/kube"
)

// ClientOptions say where the node's credentials are, and how to use the API server.
type ClientOptions struct {
	NodeName                        string
	Kubeconfig, BootstrapKubeconfig string
	CertDir                         string
	RotateCertificates              bool

	ContentType              string
	KubeAPIQPS, KubeAPIBurst int32
}

// Client is the node's identity at the API server.
type Client struct {
	options ClientOptions
	files   certStore
	base    *rest.Config
	// managed means that certificates come through this Client. Otherwise the kubeconfig is used as it is.
	managed bool
	due     time.Time

	certificate atomic.Pointer[tls.Certificate]
	identified  chan struct{} // closed once there are credentials to show
	identify    func()
}

// NewClient reads the kubeconfig or, where that will not do, the bootstrap kubeconfig. It writes nothing and
// contacts nobody. An expired certificate is no error: static pods must run, since they may be the control plane.
func NewClient(options ClientOptions) (*Client, error) {
	c := &Client{options: options, files: clientStore(options), managed: options.RotateCertificates, identified: make(chan struct{})}
	c.identify = sync.OnceFunc(func() { close(c.identified) })

	base, given, err := readKubeconfig(options.Kubeconfig)
	if err != nil {
		var bootstrapErr error
		if base, bootstrapErr = c.readBootstrap(); bootstrapErr != nil {
			return nil, errors.Join(err, bootstrapErr)
		}
		base = rest.AnonymousClientConfig(base)
	}
	usable := err == nil && (given == nil || !expired(given))
	c.base, c.managed = base, c.managed || !usable
	if usable {
		c.identify()
	}
	if stored, _ := c.files.load(); c.managed && !expired(stored) {
		given = stored
		if err == nil { // otherwise Run has a kubeconfig to write at once
			c.due = renewalTime(stored.Leaf.NotBefore, stored.Leaf)
		}
	}
	if given != nil {
		c.adopt(given)
	}
	return c, nil
}

func (c *Client) readBootstrap() (*rest.Config, error) {
	if c.options.BootstrapKubeconfig == "" {
		return nil, errors.New("there is no --bootstrap-kubeconfig to get a certificate with")
	}
	bootstrap, _, err := readKubeconfig(c.options.BootstrapKubeconfig)
	return bootstrap, err
}

func (c *Client) adopt(certificate *tls.Certificate) {
	c.certificate.Store(certificate)
	metrics.ClientExpiry.Set(certificate.Leaf.NotAfter)
	if !expired(certificate) {
		c.identify()
	}
}

// Identified reports whether the node has credentials to show.
func (c *Client) Identified() bool {
	select {
	case <-c.identified:
		return true
	default:
		return false
	}
}

// Problem says why the node cannot identify itself, and what to do about it. It is nil if it can, or soon may.
func (c *Client) Problem() error {
	certificate := c.certificate.Load()
	if certificate == nil || !expired(certificate) {
		return nil
	}
	if _, err := c.readBootstrap(); err == nil {
		return nil
	}
	return fmt.Errorf("the node's client certificate expired at %s. On a control plane node run `kubeadm kubeconfig user "+
		"--org system:nodes --client-name system:node:%s`, and save its output here as %s; cleat will notice",
		certificate.Leaf.NotAfter.Format(time.RFC3339), c.options.NodeName, c.options.Kubeconfig)
}

// Config is for kube.New. Requests made with it wait until the node has credentials.
func (c *Client) Config() *rest.Config {
	api := rest.CopyConfig(c.base)
	api.UserAgent = "kubelet/" + version.Kubernetes // the API server names field managers after its first word
	api.ContentType, api.QPS, api.Burst = c.options.ContentType, float32(c.options.KubeAPIQPS), int(c.options.KubeAPIBurst)
	if c.managed {
		api.CertFile, api.KeyFile, api.CertData, api.KeyData = "", "", nil, nil
		api.Wrap(c.presentCertificate)
	}
	return api
}

// presentCertificate exists because a rest.Config can only name a certificate that is already there.
func (c *Client) presentCertificate(transport http.RoundTripper) http.RoundTripper {
	if settings, err := utilnet.TLSClientConfig(transport); err == nil && settings != nil {
		fallback := settings.GetClientCertificate // a credential plugin's
		settings.GetClientCertificate = func(asked *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			if certificate := c.certificate.Load(); certificate != nil {
				return certificate, nil
			}
			if fallback != nil {
				return fallback(asked)
			}
			return &tls.Certificate{}, nil
		}
	}
	return awaitingCredentials{transport, c.identified}
}

type awaitingCredentials struct {
	next http.RoundTripper
	open <-chan struct{}
}

func (a awaitingCredentials) WrappedRoundTripper() http.RoundTripper { return a.next }

func (a awaitingCredentials) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-a.open:
		return a.next.RoundTrip(request)
	case <-request.Context().Done():
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, fmt.Errorf("the node has no valid client certificate: %w", request.Context().Err())
	}
}

// Run gets and renews the certificate until the context ends. The client is the one made from Config.
func (c *Client) Run(ctx context.Context, client *kube.Client) {
	if !c.managed {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	keepFresh(ctx, c.due, func(ctx context.Context) (*tls.Certificate, error) {
		certificate, err := c.renew(ctx, client)
		if err != nil {
			return nil, err
		}
		previous := c.certificate.Load()
		c.adopt(certificate)
		if previous != nil && previous != certificate {
			client.Reconnect() // the server would refuse the old connection once its certificate expires
		}
		slog.Info("The client certificate is in place", "expires", certificate.Leaf.NotAfter)
		if !c.options.RotateCertificates {
			stop()
		}
		return certificate, nil
	}, func(err error) {
		metrics.ClientRenewErrors.Inc()
		slog.Error("Could not get a client certificate", "err", err)
	})
}

// renew asks as the node while it can, and else with the bootstrap credentials. It reads both kubeconfigs anew,
// so that an administrator's repair needs no restart.
func (c *Client) renew(ctx context.Context, own *kube.Client) (*tls.Certificate, error) {
	wanted := request{node: c.options.NodeName, signer: certificatesv1.KubeAPIServerClientKubeletSignerName, usage: certificatesv1.UsageClientAuth}
	current := c.certificate.Load()
	_, given, unreadable := readKubeconfig(c.options.Kubeconfig)
	if expired(current) && !expired(given) {
		c.adopt(given)
		own.Reconnect()
		current = given
		if !c.options.RotateCertificates {
			return given, nil
		}
	}
	bootstrap, noBootstrap := c.readBootstrap()
	switch {
	case unreadable != nil && noBootstrap == nil && !expired(current):
		return current, writeKubeconfig(c.options.Kubeconfig, bootstrap, c.files.current())
	case !expired(current):
		ctx, cancel := context.WithDeadline(ctx, current.Leaf.NotAfter)
		defer cancel()
		return wanted.obtain(ctx, own, c.files)
	case current == nil && unreadable == nil: // the kubeconfig has a token or a plugin
		return wanted.obtain(ctx, own, c.files)
	case noBootstrap != nil:
		return nil, errors.Join(c.Problem(), noBootstrap)
	}
	guest, err := kube.New(bootstrap)
	if err != nil {
		return nil, err
	}
	defer guest.Reconnect()
	certificate, err := wanted.obtain(ctx, guest, c.files)
	if err != nil {
		return nil, fmt.Errorf("with the credentials of %s (if its token has expired, `kubeadm token create` makes another): %w", c.options.BootstrapKubeconfig, err)
	}
	if err := writeKubeconfig(c.options.Kubeconfig, bootstrap, c.files.current()); err != nil {
		return nil, err
	}
	return certificate, nil
}
