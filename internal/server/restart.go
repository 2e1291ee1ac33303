package server

import (
	"encoding/json"
	"log/slog"
	"maps"
	"net/http"
	"slices"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Restart is what the local socket sends about a restart: at first, and whenever it has come further.
type Restart struct {
	// Pending and Done name containers. One is done once it has a new instance that has been started.
	Pending []string `json:"pending"`
	Done    []string `json:"done"`
	// Ended means that the pod has, so that nothing more will be done.
	Ended bool `json:"ended"`
}

func (s *Server) restart(w http.ResponseWriter, r *http.Request) error {
	view, err := s.findPod(r)
	if err != nil {
		return err
	}
	if view.Ending || !view.Active {
		return refuse(http.StatusConflict, "pod %q is not running", view.Pod.Name)
	}
	restarts, err := plan.RestartsFor(view.Pod, r.URL.Query().Get("container"))
	if err != nil {
		return refuse(http.StatusConflict, "pod %q: %v", view.Pod.Name, err)
	}
	slog.Info("Restarting containers on request", "pod", podspec.FullName(view.Pod), "containers", slices.Sorted(maps.Keys(restarts)))
	s.Restart(view.Pod.UID, restarts)

	w.Header().Set("Content-Type", "application/json")
	out := json.NewEncoder(&flushWriter{w: w})
	for told := -1; ; {
		changed := s.Pods.Changed()
		progress := progressOf(s.Pods.ByUID(view.Pod.UID), restarts)
		if len(progress.Done) != told || progress.Ended {
			told = len(progress.Done)
			if err := out.Encode(progress); err != nil || len(progress.Pending) == 0 || progress.Ended {
				return nil //nolint:nilerr // the caller has left
			}
		}
		select {
		case <-changed:
		case <-r.Context().Done():
			return nil
		}
	}
}

func progressOf(view *podview.Pod, restarts map[string]int32) (progress Restart) {
	progress.Ended = view == nil || view.Ending
	for _, name := range slices.Sorted(maps.Keys(restarts)) {
		if view != nil && slices.ContainsFunc(view.Runtime.Instances, func(i plan.Instance) bool {
			return i.Name == name && i.Attempt >= restarts[name] && !i.StartedAt.IsZero()
		}) {
			progress.Done = append(progress.Done, name)
		} else {
			progress.Pending = append(progress.Pending, name)
		}
	}
	return progress
}
