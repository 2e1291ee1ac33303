package kube

import (
	"context"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

// Polling has ConfigMaps and Secrets read rather than watched: the change detection strategies Get and Cache.
type Polling struct {
	// Period is how often an object is read again for the sake of the volumes that show it.
	Period time.Duration
	// TTL is for how long one read serves the pods that were there when it began. With zero, every use reads.
	TTL func() time.Duration
}

// CacheTTL is the TTL of the strategy Cache, which the control plane sets on each Node by the size of the cluster.
func CacheTTL(node *v1.Node) time.Duration {
	seconds, err := strconv.ParseInt(node.Annotations[v1.ObjectTTLAnnotationKey], 10, 32)
	if err != nil {
		return time.Minute
	}
	return time.Duration(max(seconds, 0)) * time.Second
}

// Poll takes the place of watching. Call it before the first Hold.
func (o *Objects) Poll(polling Polling) { o.polling = &polling }

func (o *Objects) polls(ref reference) bool {
	return o.polling != nil && (ref.resource == configMaps || ref.resource == secrets)
}

// polled is the part of an entry that only polling uses. Reads are numbered from 1 as they begin.
type polled struct {
	wake          chan struct{}
	begun, served int // the latest read, and the latest that succeeded
	needed        int // the first that is fresh enough for the newest pod
	servedAt      time.Time
	progress      chan struct{} // closed and replaced when a read succeeds
}

// want has a read made, unless that one or a later one has begun.
func (p *polled) want(read int) {
	if p.begun < read {
		select {
		case p.wake <- struct{}{}:
		default:
		}
	}
}

// poll makes all the reads of one object, so that they are in order and readers who come together share one.
func (o *Objects) poll(ctx context.Context, ref reference, e *entry) {
	p := e.polled
	for failures := 0; ctx.Err() == nil; {
		if err := o.read(ctx, ref, e); err != nil {
			o.mu.Lock()
			e.failure = err
			o.mu.Unlock()
			failures++
			delay := retry.Delay(failures, firstRetry, quickRetry)
			if failures > quickFailures {
				delay = slowRetry
			}
			if !o.client.link.awaitTurn(ctx) {
				pause(ctx, p.wake, time.After(sched.Jitter(delay)))
			}
			continue
		}
		failures = 0
		period := max(o.polling.Period, o.polling.TTL(), time.Second)
		var due <-chan time.Time
		if o.awaitsChange(ref, e) {
			due = time.After(period + sched.Jitter(period/4))
		}
		pause(ctx, p.wake, due)
	}
}

func pause(ctx context.Context, wake <-chan struct{}, due <-chan time.Time) {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-due:
	}
}

// awaitsChange reports whether a volume shows the object, or a pod may be waiting for it to be made.
func (o *Objects) awaitsChange(ref reference, e *entry) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for h := range e.holders {
		if h.mounted[ref] {
			return true
		}
	}
	return len(e.objects) == 0
}

func (o *Objects) read(ctx context.Context, ref reference, e *entry) error {
	p, cached := e.polled, o.polling.TTL() > 0
	request := o.request(ref).MaxRetries(0)
	o.mu.Lock()
	select {
	case <-p.wake: // this read serves whoever asked
	default:
	}
	// A mere refresh may come from the server's own cache, if that is no older than ours.
	if refresh := p.served >= p.needed && e.failure == nil; cached && refresh && len(e.objects) > 0 {
		request.Param("resourceVersion", e.objects[0].GetResourceVersion())
	}
	p.begun++
	o.mu.Unlock()

	limited, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	result, err := request.Do(limited).Get()
	object, isObject := result.(Object)
	switch {
	case apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err):
		o.update(ctx, ref, e, nil)
	case err != nil:
		return err
	case !isObject:
		return errWrongType
	default:
		object.SetManagedFields(nil)
		o.update(ctx, ref, e, []Object{o.shrink(object)})
	}
	return nil
}

// awaitRead is await for a polled object. If the read fails, what an earlier one gave will do only if that began
// after the newest pod came, or the node is to work offline.
func (o *Objects) awaitRead(ctx context.Context, ref reference, e *entry) ([]Object, error) {
	p, ttl, reachable := e.polled, o.polling.TTL(), o.client.State().Reachable
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()

	o.mu.Lock()
	defer o.mu.Unlock()
	needed := p.needed
	usable := func() bool { return p.served >= needed || e.known && o.keep != nil }
	wanted := needed
	if expired := time.Since(p.servedAt) >= ttl; e.stop != nil && (ttl == 0 || expired && p.served >= needed) {
		wanted = p.begun + 1
	}
	p.want(wanted)
	for p.served < wanted && ctx.Err() == nil && e.stop != nil && (reachable || !usable()) {
		progress := p.progress
		o.mu.Unlock()
		pause(ctx, progress, nil)
		o.mu.Lock()
	}
	if usable() {
		return e.objects, nil
	}
	return nil, e.miss(ref, nil)
}
