package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	listTimeout = time.Minute
	watchLength = 45 * time.Minute
	// The first retries come quickly because the node authorizer learns of a new pod a moment after the node does.
	firstRetry = 25 * time.Millisecond
	// Retries slow to quickRetry. Patient ones go on to slowRetry once the server has refused for about a minute.
	quickRetry    = 3 * time.Second
	slowRetry     = 30 * time.Second
	quickFailures = 25
	// Patient watches that were cut off together come back about this far apart, and all within longestPause.
	patientGap   = time.Second
	longestPause = time.Minute
)

// Object is a pointer to an API object, such as *v1.Pod.
type Object interface {
	runtime.Object
	metav1.Object
}

// Selection names the objects to follow.
type Selection struct {
	Group     *rest.RESTClient // nil means Core
	Resource  string           // such as "pods"
	Namespace string           // empty for all, or for a resource that has none
	// Name selects one object. Otherwise Fields and Labels may hold selectors.
	Name, Fields, Labels string
	// Fresh makes the first list a consistent read: for callers that act on what is absent from it.
	Fresh bool

	// pause makes a watch patient, which is for those that a node has many of. After a break they come back one by
	// one, so that a server which has just started does not get all of every node's at once. It sleeps, and reports
	// whether it was woken because somebody needs a fresh list.
	pause func(time.Duration) (hurried bool)
}

// Handler hears of the selected objects, one call at a time. It may keep them. They have no managedFields.
type Handler[T Object] struct {
	// Listed gets the whole set: at first, and after each gap in the watch. What it lacks is gone.
	Listed  func(all []T)
	Changed func(object T) // added or modified
	Deleted func(object T)
	// Failed, if set, hears why a list or a watch failed. Follow tries again by itself.
	Failed func(err error)
}

// Follow lists and watches until the context ends. It keeps no objects.
func Follow[T Object](ctx context.Context, client *Client, what Selection, handler Handler[T]) {
	// The loop is not generic, so that it is linked once.
	f := follower{link: client.link, what: what, handler: Handler[Object]{Failed: handler.Failed}}
	f.accepts = func(object runtime.Object) bool { _, ok := object.(T); return ok }
	typed := func(object Object) T { t, _ := object.(T); return t }
	f.handler.Changed = func(object Object) { handler.Changed(typed(object)) }
	f.handler.Deleted = func(object Object) { handler.Deleted(typed(object)) }
	f.handler.Listed = func(objects []Object) {
		all := make([]T, len(objects))
		for i, object := range objects {
			all[i] = typed(object)
		}
		handler.Listed(all)
	}
	if what.Group == nil {
		f.what.Group = client.Core()
	}
	if what.Name != "" {
		f.what.Fields = fields.OneTermEqualSelector("metadata.name", what.Name).String()
	}
	if !what.Fresh {
		f.version = "0"
	}
	f.run(ctx)
}

type follower struct {
	link    *link
	what    Selection
	handler Handler[Object]
	accepts func(runtime.Object) bool
	version string // the newest seen; no list may be older
	listed  bool   // a watch can go on from version
	cutOff  bool   // the last watch ended before its time
	// present is whether the one object of a Selection with a Name was there when last heard of.
	present bool
}

func (f *follower) run(ctx context.Context) {
	patient := f.what.pause != nil
	if patient {
		f.link.patient.Add(1)
		defer f.link.patient.Add(-1)
	}
	for failures := 0; ; {
		began := time.Now()
		err := f.attempt(ctx)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > slowRetry {
			failures = 0
		}
		failures++ // a watch that keeps ending at once must not spin, even without an error
		if err != nil && f.handler.Failed != nil {
			f.handler.Failed(err)
		}
		away := f.link.awaitTurn(ctx)
		if patient && f.cutOff && (away || failures == 1) && f.link.snapshot().Reachable {
			window := min(longestPause, time.Duration(f.link.patient.Load())*patientGap)
			if f.what.pause(rand.N(window)) { //nolint:gosec // spreads load
				f.listed = false
			}
		}
		if away {
			failures = 0
			continue
		}
		if err != nil && failures%10 == 0 {
			slog.Warn("Cannot watch", "resource", f.what.Resource, "namespace", f.what.Namespace, "fields", f.what.Fields, "error", err)
		}
		delay := retry.Delay(failures, firstRetry, quickRetry)
		if patient && failures > quickFailures {
			delay = slowRetry
		}
		// An error that ends a watch has no header for the link to obey.
		seconds, _ := apierrors.SuggestsClientDelay(err)
		sched.Sleep(ctx, max(sched.Jitter(delay), min(time.Duration(seconds)*time.Second, longestHold)))
	}
}

func (f *follower) attempt(ctx context.Context) error {
	renewing := f.listed && f.isPatientForOne()
	if !f.listed {
		if err := f.list(ctx); err != nil {
			if outOfRange(err) {
				f.version = "" // the server's history no longer has our version, as after a restore of etcd
			}
			return err
		}
	}
	if ctx.Err() != nil {
		return nil // the handler has seen enough
	}
	err := f.watch(ctx, renewing)
	// The watch of one object gets no bookmarks to go on from.
	// A watch that was turned away has lost nothing, and a list would add to the server's load.
	needsList := outOfRange(err) || errors.Is(err, errNoSignOfLife)
	f.listed = (f.what.Name == "" || f.isPatientForOne()) && !needsList || apierrors.IsTooManyRequests(err)
	if needsList {
		return nil
	}
	return err
}

// isPatientForOne is true of the watches that a node has most of. Those are renewed without a list: a watch that names
// no version begins with the object as it is now. If that does not come, the object may have gone.
func (f *follower) isPatientForOne() bool { return f.what.Name != "" && f.what.pause != nil }

const signOfLifePatience = 5 * time.Second

var errNoSignOfLife = errors.New("the watch did not begin with its object")

func outOfRange(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
		apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}

func (f *follower) request(version string) *rest.Request {
	request := f.what.Group.Get().NamespaceIfScoped(f.what.Namespace, f.what.Namespace != "").Resource(f.what.Resource).MaxRetries(0)
	for name, value := range map[string]string{"fieldSelector": f.what.Fields, "labelSelector": f.what.Labels, "resourceVersion": version} {
		if value != "" {
			request.Param(name, value)
		}
	}
	return request
}

func (f *follower) list(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	list, err := f.request(f.version).Do(ctx).Get()
	if err != nil {
		return err
	}
	header, err := meta.ListAccessor(list)
	if err != nil {
		return err
	}
	var objects []Object
	// Each item gets memory of its own, so that keeping one does not keep the list.
	err = meta.EachListItemWithAlloc(list, func(item runtime.Object) error {
		object, err := f.trim(item)
		objects = append(objects, object)
		return err
	})
	if err != nil {
		return err
	}
	f.version, f.listed, f.present = header.GetResourceVersion(), true, len(objects) > 0
	f.handler.Listed(objects)
	return nil
}

func (f *follower) watch(ctx context.Context, fromNow bool) error {
	length, version := sched.Jitter(watchLength), f.version
	if fromNow {
		version = ""
	}
	ctx, cancel := context.WithTimeout(ctx, length+time.Minute)
	defer cancel()
	stream, err := f.request(version).Param("watch", "true").Param("timeoutSeconds", strconv.Itoa(int(length.Seconds()))).
		Param("allowWatchBookmarks", strconv.FormatBool(f.what.Name == "")).Watch(ctx)
	if err != nil {
		return err
	}
	defer stream.Stop()
	defer func(due time.Time) { f.cutOff = time.Now().Before(due) }(time.Now().Add(length - slowRetry))
	f.link.watches.Add(1)
	defer f.link.watches.Add(-1)

	silence := time.AfterFunc(signOfLifePatience, stream.Stop)
	defer silence.Stop()
	expected := fromNow && f.present
	if !expected {
		silence.Stop()
	}
	for event := range stream.ResultChan() {
		silence.Stop()
		if event.Type == watch.Error {
			return apierrors.FromObject(event.Object)
		}
		object, err := f.trim(event.Object)
		if err != nil {
			return err
		}
		f.version, f.present, expected = object.GetResourceVersion(), event.Type != watch.Deleted, false
		if event.Type == watch.Deleted {
			f.handler.Deleted(object)
		} else if event.Type != watch.Bookmark {
			f.handler.Changed(object)
		}
	}
	if expected {
		return errNoSignOfLife
	}
	return nil
}

var errWrongType = errors.New("the server sent an object of the wrong type")

func (f *follower) trim(item runtime.Object) (Object, error) {
	object, ok := item.(Object)
	if !ok || !f.accepts(item) {
		return nil, fmt.Errorf("%w: %T among %s", errWrongType, item, f.what.Resource)
	}
	object.SetManagedFields(nil)
	return object, nil
}
