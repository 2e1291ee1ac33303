package report

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
)

const requestTimeout = 15 * time.Second

// API is what a node may do to pods. Errors are those of k8s.io/apimachinery/pkg/api/errors.
type API interface {
	// PatchStatus sends a strategic merge patch to the status subresource. Its metadata.uid, and its
	// metadata.resourceVersion if it has one, are preconditions.
	PatchStatus(ctx context.Context, namespace, name string, patch []byte) (*v1.Pod, error)
	// PatchPhase sends a JSON patch there. If one of its tests fails, the error is Invalid.
	PatchPhase(ctx context.Context, namespace, name string, patch []byte) (*v1.Pod, error)
	Get(ctx context.Context, namespace, name string) (*v1.Pod, error)
	Create(ctx context.Context, pod *v1.Pod) (*v1.Pod, error)
	// Delete gives no grace period. It fails with a conflict if the pod has another UID.
	Delete(ctx context.Context, namespace, name string, uid types.UID) error
}

// Verb says which method of API a request calls.
type Verb string

// The verbs.
const (
	Patch  Verb = "patch"
	Phase  Verb = "patch-phase"
	Get    Verb = "get"
	Create Verb = "create"
	Delete Verb = "delete"
)

// Request is one call to the API server. It may be sent from any goroutine.
type Request struct {
	Verb            Verb
	Namespace, Name string

	uid     types.UID     // of the object meant, if one is known
	patch   []byte        // for Patch and Phase
	status  *v1.PodStatus // what the patch should lead to
	partial bool          // a Phase has to follow
	mirror  *v1.Pod       // for Create
	news    int           // Pod.news when it was made
	unsent  *v1.PodStatus // Pod.unsent when it was made
}

// Reply is the outcome of a Request.
type Reply struct {
	Pod *v1.Pod // nil after a deletion or an error
	Err error
}

// Send makes the call. Hand the reply to Pod.Done.
func (q *Request) Send(ctx context.Context, api API) (reply Reply) {
	switch q.Verb {
	case Patch:
		reply.Pod, reply.Err = api.PatchStatus(ctx, q.Namespace, q.Name, q.patch)
	case Phase:
		reply.Pod, reply.Err = api.PatchPhase(ctx, q.Namespace, q.Name, q.patch)
	case Get:
		reply.Pod, reply.Err = api.Get(ctx, q.Namespace, q.Name)
	case Create:
		reply.Pod, reply.Err = api.Create(ctx, q.mirror)
	case Delete:
		reply.Err = api.Delete(ctx, q.Namespace, q.Name, q.uid)
	}
	return reply
}

func (q *Request) String() string {
	return string(q.Verb) + " " + q.Namespace + "/" + q.Name + " " + string(q.patch)
}

// NewAPI returns the real server's API.
func NewAPI(client *kube.Client) API { return server{client} }

type server struct{ client *kube.Client }

func (s server) PatchStatus(ctx context.Context, namespace, name string, patch []byte) (*v1.Pod, error) {
	return s.call(ctx, namespace, func(core *rest.RESTClient) *rest.Request {
		return core.Patch(types.StrategicMergePatchType).Name(name).SubResource("status").Body(patch)
	})
}

func (s server) PatchPhase(ctx context.Context, namespace, name string, patch []byte) (*v1.Pod, error) {
	return s.call(ctx, namespace, func(core *rest.RESTClient) *rest.Request {
		return core.Patch(types.JSONPatchType).Name(name).SubResource("status").Body(patch)
	})
}

func (s server) Get(ctx context.Context, namespace, name string) (*v1.Pod, error) {
	return s.call(ctx, namespace, func(core *rest.RESTClient) *rest.Request { return core.Get().Name(name) })
}

func (s server) Create(ctx context.Context, pod *v1.Pod) (*v1.Pod, error) {
	return s.call(ctx, pod.Namespace, func(core *rest.RESTClient) *rest.Request { return core.Post().Body(pod) })
}

func (s server) Delete(ctx context.Context, namespace, name string, uid types.UID) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	options := &metav1.DeleteOptions{GracePeriodSeconds: new(int64), Preconditions: &metav1.Preconditions{UID: &uid}}
	return s.client.Core().Delete().Namespace(namespace).Resource("pods").Name(name).Body(options).Do(ctx).Error()
}

func (s server) call(ctx context.Context, namespace string, build func(*rest.RESTClient) *rest.Request) (*v1.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// No retries down here: by the time of the next attempt there may be a newer status to send.
	pod := &v1.Pod{}
	if err := build(s.client.Core()).Namespace(namespace).Resource("pods").MaxRetries(0).Do(ctx).Into(pod); err != nil {
		return nil, err
	}
	pod.ManagedFields = nil
	return pod, nil
}
