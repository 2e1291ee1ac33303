package agent

import (
	"context"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/sched"
	"cleat/internal/kube"
	"cleat/internal/kube/offline"
	"cleat/internal/pod/podspec"
)

// recallDelay is the API server's chance to answer first, so that a node which is online starts no stale pod.
const recallDelay = 10 * time.Second

func (a *agent) openOffline(objects *kube.Objects) {
	if a.cfg.OfflineRecovery {
		a.offline = offline.Open(a.cfg.Layout, objects)
		a.background(a.offline.Run)
		a.background(a.offline.Mend)
	}
}

// eraseOffline is for when the API server has answered. Until then, what an earlier run kept may be the only copy.
func (a *agent) eraseOffline() {
	if err := offline.Erase(a.cfg.Layout); err != nil {
		slog.Warn("Cannot erase what offline recovery kept", "error", err)
	}
}

func (a *agent) recallPods() error {
	if a.offline == nil {
		return nil
	}
	a.background(func(ctx context.Context) {
		if !sched.Sleep(ctx, recallDelay) {
			return
		}
		// A pod that was never admitted waits: without the Node's labels it could be rejected wrongly.
		pods := slices.DeleteFunc(a.offline.Recall(), func(pod *v1.Pod) bool {
			return a.ledger.Grant(pod.UID).Allocation == nil && !podspec.HasStarted(pod)
		})
		if len(pods) > 0 {
			slog.Warn("The API server has not answered; running the pods that were kept on disk", "pods", len(pods))
			a.fleet.Recall(pods)
		}
	})
	return nil
}

// keeping has offline recovery hear of each pod too.
func (a *agent) keeping(next kube.Handler[*v1.Pod]) kube.Handler[*v1.Pod] {
	if a.offline == nil {
		listed := next.Listed
		next.Listed = func(pods []*v1.Pod) { listed(pods); a.eraseOffline() }
		return next
	}
	return kube.Handler[*v1.Pod]{
		Listed:  func(pods []*v1.Pod) { a.offline.SetPods(pods); next.Listed(pods) },
		Changed: func(pod *v1.Pod) { a.offline.PodChanged(pod); next.Changed(pod) },
		Deleted: func(pod *v1.Pod) { a.offline.PodDeleted(pod); next.Deleted(pod) },
		Failed:  next.Failed,
	}
}
