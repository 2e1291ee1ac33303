// Package kube is the agent's side of the API server: REST clients for the few groups that a node uses, watches,
// and the objects that pods refer to. It exists because client-go's typed clients and informers link every API
// group, which would double the agent's size.
package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
)

// The defaults of kubeAPIQPS and kubeAPIBurst.
const (
	defaultQPS   = 50
	defaultBurst = 100
)

// Client talks to one API server. All its REST clients share one connection and one rate limit.
// A request that must not queue behind others, or make others queue, opts out with Throttle.
type Client struct {
	link   *link
	groups map[schema.GroupVersion]*rest.RESTClient
	minor  atomic.Uint64
}

// New makes a client, without contacting the server. It prefers protobuf unless the config names a content type.
func New(given *rest.Config) (*Client, error) {
	groups := map[schema.GroupVersion]func(*runtime.Scheme) error{
		v1.SchemeGroupVersion:               v1.AddToScheme,
		storagev1.SchemeGroupVersion:        storagev1.AddToScheme,
		coordinationv1.SchemeGroupVersion:   coordinationv1.AddToScheme,
		authenticationv1.SchemeGroupVersion: authenticationv1.AddToScheme,
		authorizationv1.SchemeGroupVersion:  authorizationv1.AddToScheme,
		nodev1.SchemeGroupVersion:           nodev1.AddToScheme,
		resourcev1.SchemeGroupVersion:       resourcev1.AddToScheme,
	}
	for _, version := range certificateVersions {
		groups[version] = addCertificates(version)
	}
	scheme := runtime.NewScheme()
	for version, register := range groups {
		if err := register(scheme); err != nil {
			return nil, fmt.Errorf("registering %s: %w", version, err)
		}
	}

	client := &Client{link: newLink(given.Host, given.Dial), groups: map[schema.GroupVersion]*rest.RESTClient{}}
	config := rest.CopyConfig(given)
	config.Dial = client.link.dial
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent = cmp.Or(config.UserAgent, "cleat")
	config.ContentType = cmp.Or(config.ContentType, runtime.ContentTypeProtobuf)
	config.AcceptContentTypes = config.ContentType + "," + runtime.ContentTypeJSON
	if config.RateLimiter == nil && config.QPS >= 0 {
		config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(cmp.Or(config.QPS, defaultQPS), cmp.Or(config.Burst, defaultBurst))
	}
	var err error
	if client.link.transport, err = rest.TransportFor(config); err != nil {
		return nil, err
	}
	spare := rest.CopyConfig(config)
	spare.Dial = client.link.dialer
	client.link.spare = sync.OnceValues(func() (http.RoundTripper, error) { return rest.TransportFor(spare) })
	shared := &http.Client{Transport: client.link} // no timeout, which would cut watches short
	for version := range groups {
		config.GroupVersion, config.APIPath = &version, "/apis"
		if version.Group == v1.GroupName {
			config.APIPath = "/api"
		}
		if client.groups[version], err = rest.RESTClientForConfigAndClient(config, shared); err != nil {
			return nil, err
		}
	}
	return client, nil
}

// Core is the client of the core group, v1.
func (c *Client) Core() *rest.RESTClient { return c.groups[v1.SchemeGroupVersion] }

// Storage is the client of storage.k8s.io/v1.
func (c *Client) Storage() *rest.RESTClient { return c.groups[storagev1.SchemeGroupVersion] }

// Coordination is the client of coordination.k8s.io/v1.
func (c *Client) Coordination() *rest.RESTClient { return c.groups[coordinationv1.SchemeGroupVersion] }

// Authentication is the client of authentication.k8s.io/v1.
func (c *Client) Authentication() *rest.RESTClient {
	return c.groups[authenticationv1.SchemeGroupVersion]
}

// Authorization is the client of authorization.k8s.io/v1.
func (c *Client) Authorization() *rest.RESTClient {
	return c.groups[authorizationv1.SchemeGroupVersion]
}

// Certificates is the client of certificates.k8s.io/v1.
func (c *Client) Certificates() *rest.RESTClient { return c.groups[certificatesv1.SchemeGroupVersion] }

// Node is the client of node.k8s.io/v1, which has RuntimeClasses. Nodes are in Core.
func (c *Client) Node() *rest.RESTClient { return c.groups[nodev1.SchemeGroupVersion] }

// Resource is the client of resource.k8s.io/v1.
func (c *Client) Resource() *rest.RESTClient { return c.groups[resourcev1.SchemeGroupVersion] }

// State says how the connection fares.
func (c *Client) State() State { return c.link.snapshot() }

// Refused is closed once the server's machine has said that nothing listens there.
func (c *Client) Refused() <-chan struct{} { return c.link.refused }

// Reconnect closes the connection, so that the next request presents the current client certificate.
func (c *Client) Reconnect() { c.link.hangUp() }

// Pod reads a pod from the server.
func (c *Client) Pod(ctx context.Context, namespace, name string) (*v1.Pod, error) {
	pod := &v1.Pod{}
	return pod, c.Core().Get().Namespace(namespace).Resource("pods").Name(name).Do(ctx).Into(pod)
}

// Observe has changed called, under a lock, when the server first answers or fails to, and whenever that changes.
func (c *Client) Observe(changed func(State)) {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	c.link.changed = changed
}
