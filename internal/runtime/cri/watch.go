package cri

import (
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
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
}

// LacksCDI reports whether the runtime would silently drop a device that is named by CDI.
func (h Health) LacksCDI() bool {
	return h.Version.GetRuntimeName() == "containerd" && strings.HasPrefix(strings.TrimPrefix(h.Version.GetRuntimeVersion(), "v"), "1.6.")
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
	Health func(Health)
}

const (
	relistPeriod = time.Minute
	healthPeriod = 10 * time.Second
	// pollPeriod is for a runtime that is unwell, or that has no events.
	pollPeriod = time.Second
	// patience is how long the runtime may take over a simple question before it counts as hung.
	patience = 30 * time.Second
)

// Run returns when the context ends.
func (w *Watcher) Run(ctx context.Context) {
	polling := false
	for {
		err := w.follow(ctx, polling)
		if ctx.Err() != nil {
			return
		}
		if status.Code(err) == codes.Unimplemented && !polling {
			slog.Warn("The container runtime has no events, so cleat polls it every second")
			polling = true
			continue
		}
		polling = false // it may come back upgraded
		w.Health(Health{Err: err})
		select {
		case <-ctx.Done():
		case <-time.After(pollPeriod/4 + rand.N(pollPeriod/4)):
		}
	}
}

// follow lasts as long as one connection works.
func (w *Watcher) follow(ctx context.Context, polling bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	version, err := within(ctx, func(ctx context.Context) (*runtimeapi.VersionResponse, error) {
		return w.Client.Version(ctx, &runtimeapi.VersionRequest{})
	})
	if err != nil {
		return err
	}
	unplaced := make(chan struct{}, 1)
	if !polling {
		go func() { cancel(w.drain(ctx, unplaced)) }()
	}
	var listedAt time.Time
	for round := 0; ; round++ {
		state, err := within(ctx, func(ctx context.Context) (*runtimeapi.StatusResponse, error) {
			return w.Client.Status(ctx, &runtimeapi.StatusRequest{})
		})
		// There is no sign that a subscription is live, so the second round lists again, soon.
		if err == nil && (polling || round <= 1 || time.Since(listedAt) >= relistPeriod) {
			var listing Listing
			if listing, err = within(ctx, func(ctx context.Context) (Listing, error) { return List(ctx, w.Client) }); err == nil {
				listedAt = time.Now()
				w.Listed(listing, round == 0)
			}
		}
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		health := Health{Version: version, Status: state}
		w.Health(health)
		period := healthPeriod
		if polling || round == 0 || health.NetworkError() != "" {
			period = pollPeriod
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-unplaced:
			listedAt = time.Time{}
		case <-time.After(period):
		}
	}
}

func within[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return call(ctx)
}

// drain passes events on. For one that names no pod, it asks for a listing.
func (w *Watcher) drain(ctx context.Context, unplaced chan<- struct{}) error {
	events, err := w.Client.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	if err != nil {
		return err
	}
	for {
		event, err := events.Recv()
		if err != nil {
			return err
		}
		switch hint := HintOf(event); {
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
