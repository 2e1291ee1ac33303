package kube

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// GivenObjects takes the place of Objects on a node whose ConfigMaps, Secrets and Services come with its manifests.
// What it returns is shared and must not be changed. The zero value has none.
type GivenObjects struct {
	NoObjects

	mu       sync.Mutex
	objects  map[reference]Object
	services []*v1.Service
	pods     map[types.UID]givenHolder
}

type givenHolder struct {
	named   map[reference]bool
	changed func(podspec.Dependency)
}

// Replace sets all of the objects, and tells the pods that name one which has come, changed or gone.
func (g *GivenObjects) Replace(givenMaps []*v1.ConfigMap, givenSecrets []*v1.Secret, givenServices []*v1.Service) {
	objects := map[reference]Object{}
	for _, object := range givenMaps {
		objects[reference{configMaps, object.Namespace, object.Name}] = object
	}
	for _, object := range givenSecrets {
		objects[reference{secrets, object.Namespace, object.Name}] = object
	}
	g.mu.Lock()
	before, holders := g.objects, slices.Collect(maps.Values(g.pods))
	g.objects, g.services = objects, givenServices
	g.mu.Unlock()
	for _, holder := range holders {
		for ref := range holder.named {
			if !reflect.DeepEqual(before[ref], objects[ref]) {
				holder.changed(ref.dependency())
			}
		}
	}
}

// Hold has changed called, which must not block, when one of the pod's ConfigMaps or Secrets changes.
func (g *GivenObjects) Hold(pod *v1.Pod, changed func(podspec.Dependency)) {
	named := map[reference]bool{}
	contentReferences(pod, func(resource, name string) { named[reference{resource, pod.Namespace, name}] = true })
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.pods == nil {
		g.pods = map[types.UID]givenHolder{}
	}
	g.pods[pod.UID] = givenHolder{named, changed}
}

// Release undoes Hold.
func (g *GivenObjects) Release(uid types.UID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.pods, uid)
}

func given[T Object](g *GivenObjects, ref reference) (T, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	object, found := g.objects[ref].(T)
	if !found {
		return object, apierrors.NewNotFound(schema.GroupResource{Resource: ref.resource}, ref.name)
	}
	return object, nil
}

// ConfigMapFor returns an object of the pod's namespace, or the API's NotFound error.
func (g *GivenObjects) ConfigMapFor(_ context.Context, pod *v1.Pod, name string) (*v1.ConfigMap, error) {
	return given[*v1.ConfigMap](g, reference{configMaps, pod.Namespace, name})
}

// SecretFor is like ConfigMapFor.
func (g *GivenObjects) SecretFor(ctx context.Context, pod *v1.Pod, name string) (*v1.Secret, error) {
	return g.Secret(ctx, pod.Namespace, name)
}

// Secret is like ConfigMapFor.
func (g *GivenObjects) Secret(_ context.Context, namespace, name string) (*v1.Secret, error) {
	return given[*v1.Secret](g, reference{secrets, namespace, name})
}

// KnownSecret always has its answer.
func (g *GivenObjects) KnownSecret(namespace, name string) (secret *v1.Secret, answered bool) {
	secret, _ = given[*v1.Secret](g, reference{secrets, namespace, name})
	return secret, true
}

// AllServices has those of every namespace.
func (g *GivenObjects) AllServices() []*v1.Service {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.services
}

// KnownServices has those of one namespace.
func (g *GivenObjects) KnownServices(namespace string) []*v1.Service {
	return slices.DeleteFunc(slices.Clone(g.AllServices()), func(service *v1.Service) bool { return service.Namespace != namespace })
}
