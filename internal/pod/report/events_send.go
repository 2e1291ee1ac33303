package report

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

const (
	slowEventRetry = 15 * time.Second
	// eventAttempts bounds the tries of an event that the server answers with an error of its own.
	eventAttempts = 5
	// gathering is how long a pod's routine events wait. They then go together, and after the start or stop that they tell of.
	gathering = time.Second
	// lastCall is how long a stopping agent goes on sending what it has gathered.
	lastCall = time.Second
)

// Run sends events, one at a time and in order, until the context ends.
func (e *Events) Run(ctx context.Context) {
	sending, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lastCall, stop) })()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-e.wake:
		}
		select {
		case <-ctx.Done():
		case <-e.hurry:
		case <-time.After(gathering):
		}
		for s, event := e.take(); s != nil; s, event = e.take() {
			if e.deliver(sending, s, event); sending.Err() != nil {
				return
			}
		}
	}
}

// deliver outwaits an outage or an overload, but gives up on an event that the server refuses.
func (e *Events) deliver(ctx context.Context, s *series, event *v1.Event) {
	for failures, answers := 1, 0; ; failures++ {
		err := e.send(ctx, s, event)
		if err == nil {
			return
		}
		// None of these is about the event: a proxy with no server behind it, an overload, an expired certificate.
		outage := !e.client.State().Reachable || apierrors.IsTooManyRequests(err) || apierrors.IsUnauthorized(err)
		if status := apierrors.APIStatus(nil); errors.As(err, &status) && !outage {
			if answers++; status.Status().Code < http.StatusInternalServerError || answers == eventAttempts {
				slog.Debug("The API server refused an event", "event", event.Name, "error", err)
				return
			}
		}
		if !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, slowEventRetry))) {
			return
		}
	}
}

func (e *Events) send(ctx context.Context, s *series, event *v1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	do := func(request *rest.Request) error {
		return request.Namespace(event.Namespace).Resource("events").Throttle(e.limiter).MaxRetries(0).Do(ctx).Error()
	}
	if s.created {
		patch := kube.Patch{"count": event.Count, "lastTimestamp": event.LastTimestamp, "message": event.Message}
		if err := do(e.client.Core().Patch(types.MergePatchType).Name(event.Name).Body(patch.JSON())); !apierrors.IsNotFound(err) {
			return err
		}
		// The server lets events expire after an hour.
	}
	err := do(e.client.Core().Post().Body(event))
	if s.created = err == nil || apierrors.IsAlreadyExists(err); s.created {
		return nil
	}
	return err
}
