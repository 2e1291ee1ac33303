package cluster

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"
)

// Patience is how long any wait lasts before it fails. It is generous: tests assert order, not speed.
// Set CLEAT_PATIENCE, to 20s for example, to see a failure sooner.
var Patience = func() time.Duration {
	patience, _ := time.ParseDuration(os.Getenv("CLEAT_PATIENCE"))
	return cmp.Or(patience, 2*time.Minute)
}()

const pollPeriod = 100 * time.Millisecond

// Eventually polls until the condition holds. It is for what cannot be watched: files, the runtime, logs.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(pollPeriod) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for this: %s", what)
		}
	}
}

// Throughout polls for a while, and fails if the condition ever does not hold.
func Throughout(t testing.TB, period time.Duration, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(pollPeriod) {
		if !holds() {
			t.Fatalf("this stopped holding: %s", what)
		}
	}
}

// Object is a pointer to an API type.
type Object interface {
	metav1.Object
	runtime.Object
}

// Record keeps every version of every object of one kind. Its objects are shared: copy one before changing it.
// A name is "namespace/name", or just the name in the default namespace or for a kind that has none.
type Record[T Object] struct {
	mu       sync.Mutex
	versions map[string][]T
	present  map[string]bool
	changed  chan struct{}
}

func keyOf(object metav1.Object) string {
	if namespace := object.GetNamespace(); namespace != "" && namespace != metav1.NamespaceDefault {
		return namespace + "/" + object.GetName()
	}
	return object.GetName()
}

// Follow records a resource until the test ends. Only an outage of the API server can make it miss a version.
func Follow[T Object](t testing.TB, client rest.Interface, resource string) *Record[T] {
	r := &Record[T]{versions: map[string][]T{}, present: map[string]bool{}, changed: make(chan struct{})}
	ctx, cancel := context.WithCancel(context.Background())
	var group sync.WaitGroup
	group.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(pollPeriod) {
			r.listAndWatch(ctx, client, resource)
		}
	})
	t.Cleanup(func() { cancel(); group.Wait() })
	return r
}

func (r *Record[T]) listAndWatch(ctx context.Context, client rest.Interface, resource string) {
	list, err := client.Get().Resource(resource).Do(ctx).Get()
	if err != nil {
		return
	}
	items, _ := meta.ExtractList(list)
	r.update(func() {
		clear(r.present)
		for _, item := range items {
			r.add(item.(T), true)
		}
	})
	watcher, err := client.Get().Resource(resource).Param("watch", "true").
		Param("resourceVersion", list.(metav1.ListInterface).GetResourceVersion()).Watch(ctx)
	if err != nil {
		return
	}
	defer watcher.Stop()
	for event := range watcher.ResultChan() {
		if event.Type == watch.Error {
			return
		}
		r.update(func() { r.add(event.Object.(T), event.Type != watch.Deleted) })
	}
}

func (r *Record[T]) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *Record[T]) add(object T, present bool) {
	object.SetManagedFields(nil)
	key := keyOf(object)
	r.present[key] = present
	if seen := r.versions[key]; len(seen) == 0 || seen[len(seen)-1].GetResourceVersion() != object.GetResourceVersion() {
		r.versions[key] = append(seen, object)
	}
}

func (r *Record[T]) look(name string) (versions []T, present bool, changed <-chan struct{}) {
	name = strings.TrimPrefix(name, metav1.NamespaceDefault+"/")
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.versions[name]), r.present[name], r.changed
}

// History is every version seen under the name, oldest first.
func (r *Record[T]) History(name string) []T {
	versions, _, _ := r.look(name)
	return versions
}

// Forget drops the history of a deleted object, so that a long test does not grow.
func (r *Record[T]) Forget(name string) {
	r.update(func() { delete(r.versions, name); delete(r.present, name) })
}

// Wait returns the first version, from the newest one seen so far on, of which the condition holds.
func (r *Record[T]) Wait(t testing.TB, name, what string, holds func(T) bool) (found T) {
	t.Helper()
	versions, present, _ := r.look(name)
	next := len(versions)
	if present {
		next--
	}
	r.until(t, name, what, func(versions []T, _ bool) bool {
		for ; next < len(versions); next++ {
			if found = versions[next]; holds(found) {
				return true
			}
		}
		return false
	})
	return found
}

// WaitGone waits until an object has been seen and then deleted, and returns its last version.
func (r *Record[T]) WaitGone(t testing.TB, name string) (last T) {
	t.Helper()
	r.until(t, name, "is gone", func(versions []T, present bool) bool {
		if len(versions) == 0 || present {
			return false
		}
		last = versions[len(versions)-1]
		return true
	})
	return last
}

func (r *Record[T]) until(t testing.TB, name, what string, done func(versions []T, present bool) bool) {
	t.Helper()
	for deadline := time.After(Patience); ; {
		versions, present, changed := r.look(name)
		if done(versions, present) {
			return
		}
		select {
		case <-changed:
		case <-deadline:
			if len(versions) == 0 {
				t.Fatalf("gave up waiting until %s %s: it never existed", name, what)
			}
			t.Fatalf("gave up waiting until %s %s. It last was:\n%s", name, what, describe(versions[len(versions)-1]))
		}
	}
}

// Always fails unless the condition holds of every version seen so far. Wait for the last that matters first.
func (r *Record[T]) Always(t testing.TB, name, what string, holds func(T) bool) {
	t.Helper()
	versions := r.History(name)
	if len(versions) == 0 {
		t.Fatalf("%s was never seen", name)
	}
	r.AlwaysSince(t, versions[0], what, holds)
}

// AlwaysSince is Always from a version that Wait returned.
func (r *Record[T]) AlwaysSince(t testing.TB, since T, what string, holds func(T) bool) {
	t.Helper()
	versions := r.History(keyOf(since))
	first := slices.IndexFunc(versions, func(v T) bool { return v.GetResourceVersion() == since.GetResourceVersion() })
	if first < 0 {
		t.Fatalf("version %s of %s is not on record", since.GetResourceVersion(), keyOf(since))
	}
	for _, version := range versions[first:] {
		if !holds(version) {
			t.Fatalf("it is not true that %s always %s. It once was:\n%s", keyOf(since), what, describe(version))
		}
	}
}

func describe(object runtime.Object) []byte {
	fields, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	delete(fields, "spec") // the test wrote that
	text, _ := yaml.Marshal(fields)
	return text
}
