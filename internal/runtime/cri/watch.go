package cri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/retry"
)

// Hint says that something may have happened. Events come late, twice, out of order or never, so a hint is
// only ever a reason to read.
type Hint struct {
	UID       types.UID
	SandboxID string
	ID        string // of the instance, or of the sandbox itself
	Event     runtimeapi.ContainerEventType
}

// HintOf returns the hint in an event. Its UID is empty if the event does not name its pod.
func HintOf(event *runtimeapi.ContainerEventResponse) Hint {
	sandbox := event.GetPodSandboxStatus()
	return Hint{UID: uidOf(sandbox.GetLabels()), SandboxID: sandbox.GetId(), ID: event.ContainerId, Event: event.ContainerEventType}
}

// Health is what the runtime says of itself, or why it says nothing.
type Health struct {
	Version *runtimeapi.VersionResponse
	Status  *runtimeapi.StatusResponse
	Err     error
	// Since is when the question that failed was asked.
	Since time.Time
}

// Trouble says why the runtime cannot run every pod, as the Node's Ready condition words it, or is empty.
func (h Health) Trouble() string {
	if h.Err != nil {
		return "container runtime is down: " + h.Err.Error()
	}
	// Other conditions, such as containerd's on deprecations, may be false on a healthy node.
	for _, required := range []struct{ kind, failure string }{
		{runtimeapi.RuntimeReady, "container runtime not ready"},
		{runtimeapi.NetworkReady, "container runtime network not ready"},
	} {
		var found *runtimeapi.RuntimeCondition
		for _, c := range h.Status.GetStatus().GetConditions() {
			if c.GetType() == required.kind {
				found = c
			}
		}
		if !found.GetStatus() {
			return fmt.Sprintf("%s: %s=false reason:%s message:%s", required.failure, required.kind, found.GetReason(), found.GetMessage())
		}
	}
	return ""
}

// LacksCDI reports whether the runtime would silently drop a device that is named by CDI.
func (h Health) LacksCDI() bool {
	return h.Version.GetRuntimeName() == "containerd" && strings.HasPrefix(strings.TrimPrefix(h.Version.GetRuntimeVersion(), "v"), "1.6.")
}

// HasRecursiveReadOnly reports whether the default handler can make such mounts.
func (h Health) HasRecursiveReadOnly() bool {
	return slices.ContainsFunc(h.Status.GetRuntimeHandlers(), func(handler *runtimeapi.RuntimeHandler) bool {
		return handler.Name == "" && handler.GetFeatures().GetRecursiveReadOnlyMounts()
	})
}

// NetworkError says why pods cannot get a network, or is empty.
func (h Health) NetworkError() string {
	for _, condition := range h.Status.GetStatus().GetConditions() {
		if condition.Type == runtimeapi.NetworkReady && !condition.Status {
			return condition.Reason + ": " + condition.Message
		}
	}
	return ""
}

// Watcher tells what goes on in the runtime. Its functions must not block: an event stream that is not
// drained holds up the runtime for the whole node.
type Watcher struct {
	Client runtimeapi.RuntimeServiceClient
	Hinted func(Hint)
	// Listed gets everything: after each reconnection, which it is told of, and now and then.
	Listed func(listing Listing, reconnected bool)
	// Health has no good news before the first listing.
	Health func(Health)

	mu         sync.Mutex
	everListed bool
	lastBegan  time.Time
	owedSince  time.Time // when the first listing that has not succeeded began
	unlisted   error     // why the last one failed
}

const (
	relistPeriod = time.Minute
	healthPeriod = 10 * time.Second
	// pollPeriod is for a runtime that is unwell, or that has no events to rely on.
	pollPeriod = time.Second
	// eagerPeriod is for one that has just become unwell. It grows to pollPeriod in a few minutes.
	eagerPeriod = 50 * time.Millisecond
	// patience is how long the runtime may take over a simple question before it counts as hung.
	patience = 30 * time.Second
	// listingPatience is longer, because a listing is slow on a busy node whose pods are well.
	listingPatience = 3 * time.Minute
)

// Run returns when the context ends.
func (w *Watcher) Run(ctx context.Context) {
	polling := false
	for {
		began := time.Now()
		failed := w.follow(ctx, polling)
		if ctx.Err() != nil {
			return
		}
		endedAtOnce := errors.Is(failed.Err, io.EOF) && time.Since(began) < pollPeriod // as CRI-O's stream does
		if !polling && (endedAtOnce || status.Code(failed.Err) == codes.Unimplemented) {
			slog.Warn("The container runtime has no events, so cleat polls it every second")
			polling = true
			continue
		}
		polling = false // it may come back upgraded
		w.Health(failed)
		select {
		case <-ctx.Done():
		case <-time.After(pollPeriod/4 + rand.N(pollPeriod/4)):
		}
	}
}

// follow lasts as long as one connection works, and returns why it does not.
func (w *Watcher) follow(ctx context.Context, polling bool) Health {
	var listing sync.WaitGroup
	defer listing.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	asked := time.Now()
	version, err := within(ctx, func(ctx context.Context) (*runtimeapi.VersionResponse, error) {
		return w.Client.Version(ctx, &runtimeapi.VersionRequest{})
	})
	if err != nil {
		return Health{Err: err, Since: asked}
	}
	unplaced, firstListed := make(chan struct{}, 1), make(chan struct{}, 1)
	var events *trust // nil without any
	if !polling {
		events = newTrust(w.isRecent(ctx))
		go func() { cancel(w.drain(ctx, events, unplaced)) }()
	}
	listing.Go(func() { cancel(w.keepListing(ctx, events, unplaced, firstListed)) })
	for lastWell := asked; ; {
		asked = time.Now()
		state, err := within(ctx, func(ctx context.Context) (*runtimeapi.StatusResponse, error) {
			return w.Client.Status(ctx, &runtimeapi.StatusRequest{})
		})
		if err != nil {
			return Health{Err: cmp.Or(context.Cause(ctx), err), Since: asked}
		}
		health, known := w.withListing(Health{Version: version, Status: state})
		if known {
			w.Health(health)
		}
		period := healthPeriod
		if !known || health.Trouble() != "" {
			// A new node waits for its network plugin, and an autoscaler for the node.
			period = min(max(eagerPeriod, time.Since(lastWell)/200), pollPeriod)
		} else {
			lastWell = time.Now()
		}
		select {
		case <-ctx.Done():
			return Health{Err: context.Cause(ctx), Since: time.Now()}
		case <-firstListed:
		case <-time.After(period):
		}
	}
}

// isRecent reports whether the runtime's events may be trusted before they have proved true. The runtimes from before
// RuntimeConfig include one whose subscribers, dead ones too, each take a share of them.
func (w *Watcher) isRecent(ctx context.Context) bool {
	_, err := within(ctx, func(ctx context.Context) (*runtimeapi.RuntimeConfigResponse, error) {
		return w.Client.RuntimeConfig(ctx, &runtimeapi.RuntimeConfigRequest{})
	})
	return FaultOf(err) != Unsupported
}

// withListing qualifies what the runtime says of itself by how its listings fare.
func (w *Watcher) withListing(said Health) (health Health, known bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	overdue := !w.owedSince.IsZero() && time.Since(w.owedSince) >= listingPatience
	if overdue || !w.everListed && w.unlisted != nil {
		return Health{Err: fmt.Errorf("cannot list its containers: %w", cmp.Or(w.unlisted, context.DeadlineExceeded)), Since: w.owedSince}, true
	}
	return said, w.everListed
}

// keepListing runs apart from the health calls, so that a slow listing does not pass for a hung runtime.
// It returns when the connection is lost.
func (w *Watcher) keepListing(ctx context.Context, events *trust, unplaced <-chan struct{}, firstListed chan<- struct{}) error {
	warned := false
	for listings, failures := 0, 0; ; {
		listing, err := w.list(ctx, listings == 0)
		period := relistPeriod
		switch {
		case ctx.Err() != nil || FaultOf(err) == Unreachable:
			return err
		case err != nil:
			if failures++; failures == 1 {
				slog.Warn("Cannot list the runtime's containers", "error", Describe(err))
			}
			period = retry.Delay(failures, pollPeriod, healthPeriod)
		case listings == 0:
			firstListed <- struct{}{}
			fallthrough // there is no sign that a subscription is live, so the second listing comes soon
		case events == nil:
			period = pollPeriod
		default:
			reliable, lost := events.listed(listing, time.Now())
			if lost && !warned {
				warned = true
				slog.Warn("The container runtime has lost an event, so cleat polls it every second until its events prove true")
			}
			if !reliable {
				period = pollPeriod
			}
		}
		if err == nil {
			listings, failures = listings+1, 0
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-unplaced:
		case <-time.After(period):
		}
	}
}

func (w *Watcher) list(ctx context.Context, reconnected bool) (Listing, error) {
	began := time.Now()
	w.mu.Lock()
	if w.owedSince.IsZero() {
		w.owedSince = began
	}
	if !w.lastBegan.IsZero() {
		metrics.ListingInterval.Observe(began.Sub(w.lastBegan).Seconds())
	}
	w.lastBegan = began
	w.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, listingPatience)
	defer cancel()
	listing, err := List(ctx, w.Client)
	if metrics.ListingDuration.Observe(time.Since(began).Seconds()); err == nil {
		metrics.LastListing.Set(float64(began.Unix()))
		w.Listed(listing, reconnected)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unlisted = err; err == nil {
		w.everListed, w.owedSince = true, time.Time{}
	}
	return listing, err
}

func within[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return call(ctx)
}

// drain passes events on. For one that names no pod, it asks for a listing.
func (w *Watcher) drain(ctx context.Context, trust *trust, unplaced chan<- struct{}) error {
	events, err := w.Client.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	if err != nil {
		return err
	}
	for {
		event, err := events.Recv()
		if err != nil {
			return err
		}
		hint := HintOf(event)
		switch trust.heard(hint, time.Now()); {
		case hint.UID != "":
			w.Hinted(hint)
		case hint.SandboxID == "" && hint.Event != runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT:
			select {
			case unplaced <- struct{}{}:
			default:
			}
		}
	}
}
