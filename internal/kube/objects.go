package kube

import (
	"context"
	"maps"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
)

// patience is how long a reader waits for a first answer before it gets an error to show.
const patience = 5 * time.Second

// restartPatience is how long a container's start waits for a fresh list of Services, if there is an older one.
const restartPatience = time.Second

// Objects has what the node's pods refer to. Each object is watched once, for as long as some pod holds it.
// What it returns is shared and must not be changed.
type Objects struct {
	client  *Client
	keep    func(key string) // nil without Restore
	polling *Polling         // nil without Poll

	mu      sync.Mutex
	pods    map[types.UID]*holder
	entries map[reference]*entry
	past    map[string]Kept // restored, and not yet claimed
}

type holder struct {
	uid        types.UID
	named      map[reference]bool // by its spec
	bindings   map[string]Binding // only after Restore; replaced, never changed
	references map[reference]bool // of both
	mounted    map[reference]bool // those of its volumes; only with polling
	changed    func(podspec.Dependency)
	tokens     map[tokenKey]token
	immutable  map[reference]Object // as the pod first read them
}

// NewObjects does no I/O.
func NewObjects(client *Client) *Objects {
	return &Objects{client: client, pods: map[types.UID]*holder{}, entries: map[reference]*entry{}}
}

// Hold starts to watch what the pod names, and returns at once. Call it again when the spec changes.
// It calls changed, which must not block, when one of the pod's ConfigMaps or Secrets changes, and when an answer
// comes that a reader had given up on.
func (o *Objects) Hold(pod *v1.Pod, changed func(podspec.Dependency)) {
	named := references(pod)
	if o.keep != nil { // its neighbours may look for it by a Service's name
		named[servicesOf(pod.Namespace)] = true
	}
	defer sched.Unrecoverable()
	o.mu.Lock()
	defer o.mu.Unlock()
	h := o.pods[pod.UID]
	if h == nil {
		h = &holder{uid: pod.UID, tokens: map[tokenKey]token{}}
		o.restoreVolumes(h)
		kept, _ := o.claim(tokensPrefix + string(pod.UID))
		for _, t := range kept.Tokens {
			h.tokens[t.tokenKey] = t
		}
		o.pods[pod.UID] = h
	}
	if o.polling != nil {
		h.mounted = mounted(pod)
	}
	h.named, h.changed = named, changed
	o.hold(h)
}

// hold makes the pod's watches those that it needs. The caller holds the lock.
func (o *Objects) hold(h *holder) {
	wanted := h.named
	if len(h.bindings) > 0 {
		wanted = boundReferences(h.bindings)
		maps.Copy(wanted, h.named)
	}
	for ref := range wanted {
		if !h.references[ref] {
			o.join(ref, h)
		}
	}
	for ref := range h.references {
		if !wanted[ref] {
			o.leave(ref, h)
		}
	}
	h.references = wanted
}

// Release forgets the pod's tokens, and ends the watches that no other pod needs.
func (o *Objects) Release(uid types.UID) {
	defer sched.Unrecoverable()
	o.mu.Lock()
	defer o.mu.Unlock()
	if h := o.pods[uid]; h != nil {
		for ref := range h.references {
			o.leave(ref, h)
		}
		delete(o.pods, uid)
	}
}

// ConfigMapFor returns an object of the pod's namespace, or the API's NotFound error. One that no pod holds is read from
// the server. A pod keeps an immutable object that it has read, even if that is deleted and made anew for later pods.
func (o *Objects) ConfigMapFor(ctx context.Context, pod *v1.Pod, name string) (*v1.ConfigMap, error) {
	return getFor[*v1.ConfigMap](ctx, o, pod.UID, reference{configMaps, pod.Namespace, name})
}

// SecretFor is like ConfigMapFor.
func (o *Objects) SecretFor(ctx context.Context, pod *v1.Pod, name string) (*v1.Secret, error) {
	return getFor[*v1.Secret](ctx, o, pod.UID, reference{secrets, pod.Namespace, name})
}

func getFor[T Object](ctx context.Context, o *Objects, uid types.UID, ref reference) (object T, err error) {
	var pinned bool
	o.mu.Lock()
	h := o.pods[uid]
	if h != nil {
		object, pinned = h.immutable[ref].(T)
	}
	o.mu.Unlock()
	if pinned {
		return object, nil
	}
	if object, err = get[T](ctx, o, ref); err != nil || h == nil || !immutable(object) {
		return object, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if h.immutable == nil {
		h.immutable = map[reference]Object{}
	}
	h.immutable[ref] = object
	return object, nil
}

// Secret is SecretFor for credentials that the node uses itself, which are always the newest.
func (o *Objects) Secret(ctx context.Context, namespace, name string) (*v1.Secret, error) {
	return get[*v1.Secret](ctx, o, reference{secrets, namespace, name})
}

// KnownSecret is a held Secret as its watch has it, without a wait. It is nil if there is none, or no answer yet.
func (o *Objects) KnownSecret(namespace, name string) (secret *v1.Secret, answered bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	e := o.entries[reference{secrets, namespace, name}]
	if e == nil {
		return nil, false
	}
	if len(e.objects) > 0 {
		secret, _ = e.objects[0].(*v1.Secret)
	}
	return secret, e.known
}

// RuntimeClass is like Secret.
func (o *Objects) RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error) {
	return get[*nodev1.RuntimeClass](ctx, o, reference{runtimeClasses, "", name})
}

// ServiceAccount asks each time, because a node may not watch service accounts.
func (o *Objects) ServiceAccount(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error) {
	var account v1.ServiceAccount
	err := o.client.Core().Get().Namespace(namespace).Resource("serviceaccounts").Name(name).Do(ctx).Into(&account)
	return &account, err
}

func get[T Object](ctx context.Context, o *Objects, ref reference) (T, error) {
	object, err := o.get(ctx, ref)
	typed, ok := object.(T)
	if err == nil && !ok {
		err = errWrongType
	}
	return typed, err
}

func (o *Objects) get(ctx context.Context, ref reference) (Object, error) {
	if ref.name != "" {
		objects, held, err := o.await(ctx, ref)
		switch {
		case err != nil:
			return nil, err
		case !held:
			return o.fetch(ctx, ref)
		case len(objects) > 0:
			return objects[0], nil
		}
	}
	return nil, apierrors.NewNotFound(schema.GroupResource{Resource: ref.resource}, ref.name)
}

func (o *Objects) request(ref reference) *rest.Request {
	return o.selection(ref).Group.Get().NamespaceIfScoped(ref.namespace, ref.namespace != "").Resource(ref.resource).Name(ref.name)
}

func (o *Objects) fetch(ctx context.Context, ref reference) (Object, error) {
	result, err := o.request(ref).Do(ctx).Get()
	object, _ := result.(Object)
	return object, err
}

// Services returns default/kubernetes and, if the pod wants service links, its namespace's other Services.
// They have only their names, cluster IPs and ports. Headless ones are left out.
func (o *Objects) Services(ctx context.Context, pod *v1.Pod) ([]*v1.Service, error) {
	_, _, err := o.await(ctx, apiService)
	if err == nil && wantsLinks(pod) {
		_, _, err = o.await(ctx, servicesOf(pod.Namespace))
	}
	if err != nil {
		return nil, err
	}
	return o.KnownServices(pod.Namespace), nil
}

// KnownServices is Services without the wait, for static pods, which may have to start the API server.
func (o *Objects) KnownServices(namespace string) []*v1.Service {
	o.mu.Lock()
	defer o.mu.Unlock()
	var found []*v1.Service
	for _, ref := range []reference{apiService, servicesOf(namespace)} {
		e := o.entries[ref]
		if e == nil {
			continue
		}
		for _, object := range e.objects {
			service, ok := object.(*v1.Service)
			if !ok || service.Spec.ClusterIP == "" || service.Spec.ClusterIP == v1.ClusterIPNone {
				continue
			}
			if len(found) == 0 || found[0].Name != service.Name || found[0].Namespace != service.Namespace {
				found = append(found, service)
			}
		}
	}
	return found
}

// await returns what the watch has, once it has answered or, failing that, what was known before.
func (o *Objects) await(ctx context.Context, ref reference) (objects []Object, held bool, err error) {
	o.mu.Lock()
	e := o.entries[ref]
	if e == nil {
		o.mu.Unlock()
		return nil, false, nil
	}
	longest := patience
	if o.isOccasional(ref) {
		if o.refresh(ref, e); e.known {
			longest = restartPatience
		}
	}
	pending, known := e.pending, e.known
	o.mu.Unlock()
	if e.polled != nil {
		objects, err = o.awaitRead(ctx, ref, e)
		return objects, true, err
	}

	if pending != nil && (!known || o.client.State().Reachable) {
		timer := time.NewTimer(longest)
		defer timer.Stop()
		select {
		case <-ctx.Done():
		case <-pending:
		case <-timer.C:
		}
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	if e.known {
		return e.objects, true, nil
	}
	return nil, true, e.miss(ref, ctx.Err())
}
