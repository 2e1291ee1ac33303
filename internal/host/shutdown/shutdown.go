// Package shutdown holds off a power-off or reboot, through systemd-logind, while pods stop in order of priority.
// Without it they would be killed all at once, and would look alive until the control plane missed the node.
package shutdown

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Parts is what a shutdown acts on.
type Parts struct {
	Pods     podview.Lister
	Recorder podspec.Recorder
	// ShuttingDown makes the node NotReady and refuses new pods, or undoes that when a shutdown is called off.
	ShuttingDown func(bool)
	// End stops a pod for good.
	End func(uid types.UID, verdict podspec.Verdict)
	// TimesFile keeps when the last shutdown began and ended.
	TimesFile string
}

// session is a connection to whatever shuts the machine down.
type session interface {
	io.Closer
	// hold delays any shutdown until the result is closed.
	hold(ctx context.Context) (io.Closer, error)
	// next waits for a shutdown to begin, or to be called off.
	next(ctx context.Context) (beginning bool, err error)
}

type watcher struct {
	Parts
	stages stages
}

// Run watches for a shutdown until the context ends. It returns at once if no grace period is configured.
func Run(ctx context.Context, options Options, parts Parts) {
	w := watcher{parts, stagesOf(options)}
	if len(w.stages) == 0 {
		return
	}
	showTimes(parts.TimesFile)
	for failures := 1; ; failures++ {
		s, err := connect(ctx, w.stages.longest(), busPolicyFile)
		if err == nil {
			err = w.watch(ctx, s)
			_ = s.Close()
		}
		if ctx.Err() != nil {
			return
		}
		slog.Warn("Pods will not be stopped gracefully at shutdown until logind answers", "error", err)
		sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, 2*time.Minute)))
	}
}

// watch follows shutdowns until the session fails.
func (w watcher) watch(ctx context.Context, s session) error {
	for {
		lock, holdErr := s.hold(ctx)
		if holdErr != nil {
			return holdErr
		}
		if err := await(ctx, s, true); err != nil {
			_ = lock.Close()
			return err
		}
		slog.Info("The machine is shutting down; stopping pods")
		w.Recorder.Node(v1.EventTypeNormal, "Shutdown", "Shutdown manager detected shutdown event")
		w.ShuttingDown(true)
		stopping, callOff := context.WithCancel(ctx)
		var task sync.WaitGroup
		task.Go(func() {
			began := time.Now()
			times{Start: began}.keep(w.TimesFile)
			w.stopPods(stopping, began)
			times{began, time.Now()}.keep(w.TimesFile)
			slog.Info("No longer holding off the shutdown")
			_ = lock.Close()
		})
		err := await(ctx, s, false)
		if err != nil {
			task.Wait() // losing the bus is no sign that the shutdown is off
		}
		callOff()
		if task.Wait(); err != nil {
			return err
		}
		slog.Info("The shutdown was called off")
		w.Recorder.Node(v1.EventTypeNormal, "Shutdown", "Shutdown manager detected shutdown cancellation")
		w.ShuttingDown(false)
	}
}

func await(ctx context.Context, s session, wanted bool) error {
	for {
		if beginning, err := s.next(ctx); err != nil || beginning == wanted {
			return err
		}
	}
}

func (w watcher) stopPods(ctx context.Context, began time.Time) {
	for index := range w.stages {
		grace := w.stages.graceOf(index, time.Since(began))
		var stopping []types.UID
		for _, pod := range w.Pods.All() {
			if pod.Active && w.stages.of(pod.Pod) == index && ctx.Err() == nil {
				stopping = append(stopping, pod.Pod.UID)
				w.End(pod.Pod.UID, podspec.Verdict{
					Reason: podspec.ReasonShutdown, Message: "Pod was terminated in response to imminent node shutdown.",
					Grace: new(int64(grace / time.Second)), Disruption: true,
				})
			}
		}
		w.awaitEnd(ctx, stopping, grace+settleTime)
	}
}

// awaitEnd waits for the pods to stop and give up their volumes, whose drivers may be pods of the next stage.
func (w watcher) awaitEnd(ctx context.Context, uids []types.UID, patience time.Duration) {
	for timeout := time.After(patience); ; {
		changed := w.Pods.Changed()
		uids = slices.DeleteFunc(uids, func(uid types.UID) bool {
			pod := w.Pods.ByUID(uid)
			return pod == nil || (!pod.Active && len(pod.Doing) == 0)
		})
		if len(uids) == 0 {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-timeout:
			slog.Warn("Pods did not stop within their stage of the shutdown", "uids", uids)
			return
		case <-changed:
		}
	}
}
