package kube

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
)

const tokensPrefix = "tokens/"

// Kept is one watch's answer, or one pod's tokens or volumes, in a form that can be stored. Without any content it says that
// the object did not exist, which is what lets a pod start without an optional one.
type Kept struct {
	Key            string                 `json:"key"`
	ConfigMaps     []*v1.ConfigMap        `json:"configMaps,omitempty"`
	Secrets        []*v1.Secret           `json:"secrets,omitempty"`
	Services       []*v1.Service          `json:"services,omitempty"`
	RuntimeClasses []*nodev1.RuntimeClass `json:"runtimeClasses,omitempty"`
	Tokens         []token                `json:"tokens,omitempty"`
	Bindings       map[string]Binding     `json:"bindings,omitempty"` // by the pod's name for the volume
	Drivers        []*storagev1.CSIDriver `json:"csiDrivers,omitempty"`
}

// Keys names all that Objects may come to have for the pod.
func Keys(pod *v1.Pod) []string {
	keys := append(Needs(pod), tokensPrefix+string(pod.UID), volumesPrefix+string(pod.UID))
	if !wantsLinks(pod) {
		keys = append(keys, servicesOf(pod.Namespace).String())
	}
	return keys
}

// Needs is the part of Keys that the pod's spec names, and that it cannot start without.
func Needs(pod *v1.Pod) (keys []string) {
	for ref := range references(pod) {
		keys = append(keys, ref.String())
	}
	slices.Sort(keys)
	return keys
}

// HeldServices lists the Services of the held pods' namespaces, as far as they are known.
func (o *Objects) HeldServices() (found []*v1.Service) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for ref, e := range o.entries {
		if ref == servicesOf(ref.namespace) {
			found = append(found, ofType[*v1.Service](e.objects)...)
		}
	}
	return found
}

// Restore takes what an earlier agent kept, to answer with until the server does. From now on changed, which must
// not block, hears of each key whose content changes. Call it before the first Hold.
func (o *Objects) Restore(past []Kept, changed func(key string)) {
	o.past, o.keep = map[string]Kept{}, changed
	for _, kept := range past {
		o.past[kept.Key] = kept
	}
}

// Forget drops restored content that no pod has claimed.
func (o *Objects) Forget(key string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.past, key)
}

// Export returns the content of a key, if it is known.
func (o *Objects) Export(key string) (kept Kept, known bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	kept.Key = key
	if uid, ok := strings.CutPrefix(key, tokensPrefix); ok {
		if h := o.pods[types.UID(uid)]; h != nil {
			kept.Tokens = slices.Collect(maps.Values(h.tokens))
		}
		return kept, len(kept.Tokens) > 0
	}
	if uid, ok := strings.CutPrefix(key, volumesPrefix); ok {
		if h := o.pods[types.UID(uid)]; h != nil {
			o.exportVolumes(h, &kept)
		}
		return kept, len(kept.Bindings) > 0
	}
	e := o.entries[parseReference(key)]
	if e == nil || !e.known {
		return kept, false
	}
	kept.ConfigMaps, kept.Secrets = ofType[*v1.ConfigMap](e.objects), ofType[*v1.Secret](e.objects)
	kept.Services, kept.RuntimeClasses = ofType[*v1.Service](e.objects), ofType[*nodev1.RuntimeClass](e.objects)
	return kept, true
}

// claim hands over restored content. The caller holds the lock.
func (o *Objects) claim(key string) (Kept, bool) {
	kept, found := o.past[key]
	delete(o.past, key)
	return kept, found
}

func (k *Kept) objects() []Object {
	return slices.Concat(asObjects(k.ConfigMaps), asObjects(k.Secrets), asObjects(k.Services), asObjects(k.RuntimeClasses), asObjects(k.Drivers))
}

func ofType[T Object](objects []Object) (typed []T) {
	for _, object := range objects {
		if t, ok := object.(T); ok {
			typed = append(typed, t)
		}
	}
	return typed
}

func asObjects[T Object](typed []T) (objects []Object) {
	for _, t := range typed {
		objects = append(objects, t)
	}
	return objects
}
