package kube

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/base/sched"
)

// entry is one counted watch, or what takes its place. The lock of Objects guards it.
type entry struct {
	holders map[*holder]struct{}
	stop    context.CancelFunc // nil while no watch runs
	pending chan struct{}      // closed, and then nil, at the watch's first answer
	hurry   context.CancelFunc // ends a pause of the watch; nil outside one
	failure error
	missed  bool    // a reader left with an error
	polled  *polled // nil for a watch
	// lull ends the watch of a namespace's Services once nobody has asked for a while.
	lull *time.Timer

	known    bool
	restored bool     // objects is from the disk, where an earlier release may have kept less of them
	objects  []Object // sorted by name; replaced, never changed
}

func (o *Objects) join(ref reference, h *holder) {
	e := o.entries[ref]
	if e == nil {
		e = &entry{holders: map[*holder]struct{}{}}
		if kept, found := o.claim(ref.String()); found {
			e.objects, e.known, e.restored = kept.objects(), true, true
		}
		if o.polls(ref) {
			e.polled = &polled{wake: make(chan struct{}, 1), progress: make(chan struct{})}
		}
		o.entries[ref] = e
	}
	e.holders[h] = struct{}{}
	if p := e.polled; p != nil {
		p.needed = p.begun + 1
		p.want(p.needed)
	}
	o.refresh(ref, e)
}

// servicesLinger covers the containers of a rollout, and the first restarts of one that crashes.
const servicesLinger = time.Minute

// isOccasional is true of a namespace's Services. Only a container that starts reads them, unless the node may have to
// route for them.
func (o *Objects) isOccasional(ref reference) bool {
	return ref.resource == services && ref.name == "" && o.keep == nil
}

// linger keeps a watch for a while from now.
func (o *Objects) linger(e *entry) {
	if e.lull != nil {
		e.lull.Stop()
	}
	var lull *time.Timer
	lull = time.AfterFunc(servicesLinger, func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		switch {
		case e.lull != lull || len(e.holders) == 0:
		case e.pending != nil: // somebody may wait to hear of the answer
			o.linger(e)
		default:
			e.stop()
			e.stop, e.hurry = nil, nil
		}
	})
	e.lull = lull
}

// refresh sees to it that the entry is, or will soon be, up to date.
func (o *Objects) refresh(ref reference, e *entry) {
	if o.isOccasional(ref) {
		o.linger(e)
	}
	if e.hurry != nil && e.pending == nil {
		e.hurry() // a new pod must not start from what was true before the break
		e.pending = make(chan struct{})
	}
	// An immutable object has no watch, but may have been deleted and made anew: each new pod reads it again.
	if e.stop == nil {
		var ctx context.Context
		ctx, e.stop = context.WithCancel(context.Background())
		if e.polled != nil {
			go o.poll(ctx, ref, e)
			return
		}
		e.pending = make(chan struct{})
		go o.follow(ctx, ref, e)
	}
}

func (o *Objects) leave(ref reference, h *holder) {
	e := o.entries[ref]
	if delete(e.holders, h); len(e.holders) > 0 {
		return
	}
	if e.stop != nil {
		e.stop()
	}
	if e.lull != nil {
		e.lull.Stop()
	}
	delete(o.entries, ref)
}

func (o *Objects) selection(ref reference) Selection {
	what := Selection{Group: o.client.Core(), Resource: ref.resource, Namespace: ref.namespace, Name: ref.name}
	switch ref.resource {
	case runtimeClasses:
		what.Group = o.client.Node()
	case csiDrivers:
		what.Group = o.client.Storage()
	}
	return what
}

func (o *Objects) follow(ctx context.Context, ref reference, e *entry) {
	var current []Object
	publish := func(objects []Object) {
		slices.SortFunc(objects, func(a, b Object) int { return strings.Compare(a.GetName(), b.GetName()) })
		current = objects
		o.update(ctx, ref, e, objects)
	}
	without := func(gone Object) []Object {
		return slices.DeleteFunc(slices.Clone(current), func(object Object) bool { return object.GetName() == gone.GetName() })
	}
	what := o.selection(ref)
	what.pause = func(d time.Duration) bool { return o.pause(ctx, e, d) }
	Follow(ctx, o.client, what, Handler[Object]{
		Listed: func(all []Object) {
			for i := range all {
				all[i] = o.shrink(all[i])
			}
			publish(all)
		},
		Changed: func(object Object) { publish(append(without(object), o.shrink(object))) },
		Deleted: func(object Object) { publish(without(object)) },
		Failed: func(err error) {
			o.mu.Lock()
			defer o.mu.Unlock()
			e.failure = err
		},
	})
}

func (o *Objects) pause(watching context.Context, e *entry, d time.Duration) (hurried bool) {
	ctx, hurry := context.WithCancel(watching)
	defer hurry()
	o.mu.Lock()
	if e.hurry = hurry; e.pending != nil {
		hurry()
	}
	o.mu.Unlock()
	sched.Sleep(ctx, d)

	o.mu.Lock()
	defer o.mu.Unlock()
	if watching.Err() == nil { // or the entry may have another watch by now
		e.hurry = nil
	}
	return e.pending != nil
}

func (o *Objects) update(ctx context.Context, ref reference, e *entry, objects []Object) {
	var notify []func()
	o.mu.Lock()
	if ctx.Err() != nil {
		o.mu.Unlock()
		return
	}
	differs := !slices.EqualFunc(e.objects, objects, func(a, b Object) bool {
		return a.GetUID() == b.GetUID() && a.GetResourceVersion() == b.GetResourceVersion()
	})
	// Services change often, and only a container that starts reads them.
	if news := e.known && differs && ref.resource != services; news || e.missed {
		for h := range e.holders {
			changed := h.changed
			notify = append(notify, func() { changed(ref.dependency()) })
		}
	}
	if o.keep != nil && (differs || !e.known || e.restored && ref.resource == services) {
		notify = append(notify, func() { o.keep(ref.String()) })
		for h := range e.holders {
			if boundReferences(h.bindings)[ref] {
				notify = append(notify, func() { o.keep(volumesPrefix + string(h.uid)) })
			}
		}
	}
	e.objects, e.known, e.restored, e.missed, e.failure = objects, true, false, false, nil
	if e.pending != nil {
		close(e.pending)
		e.pending = nil
	}
	final := len(objects) == 1 && immutable(objects[0])
	if p := e.polled; p != nil {
		close(p.progress)
		p.served, p.servedAt, p.progress = p.begun, time.Now(), make(chan struct{})
		final = final && p.served >= p.needed
	}
	if final {
		e.stop()
		e.stop = nil
	}
	o.mu.Unlock()

	for _, changed := range notify {
		changed()
	}
}

// miss says why a reader gets nothing, and has it told when there is something. gaveUp is its context's error.
func (e *entry) miss(ref reference, gaveUp error) error {
	e.missed = true
	if why := cmp.Or(e.failure, gaveUp); why != nil {
		// Not wrapped: a 404 for the request must not pass for the absence of an optional object.
		return ref.unreadable(why.Error())
	}
	return ref.unreadable("the API server has not answered yet")
}

func immutable(object Object) bool {
	switch object := object.(type) {
	case *v1.ConfigMap:
		return object.Immutable != nil && *object.Immutable
	case *v1.Secret:
		return object.Immutable != nil && *object.Immutable
	}
	return false
}

// shrink drops what no pod can see. kubectl's last-applied annotation alone repeats the whole object.
func (o *Objects) shrink(object Object) Object {
	object.SetAnnotations(nil)
	object.SetLabels(nil)
	object.SetOwnerReferences(nil)
	service, ok := object.(*v1.Service)
	if !ok {
		return object
	}
	small := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: service.Name, Namespace: service.Namespace, ResourceVersion: service.ResourceVersion},
		Spec:       v1.ServiceSpec{ClusterIP: service.Spec.ClusterIP},
	}
	if o.keep != nil { // the node may have to route for them
		small.Spec = service.Spec
		return small
	}
	for _, port := range service.Spec.Ports {
		small.Spec.Ports = append(small.Spec.Ports, v1.ServicePort{Name: port.Name, Protocol: port.Protocol, Port: port.Port})
	}
	return small
}
