package server

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/runtime/logs"
)

type logRequest struct {
	logs.ReadOptions
	follow, previous bool
}

func parseLogRequest(query url.Values, now time.Time) (logRequest, error) {
	var problems []string
	on := func(name string) bool {
		value := query.Get(name)
		return query.Has(name) && value != "0" && !strings.EqualFold(value, "false")
	}
	number := func(name string, least int64) *int64 {
		if !query.Has(name) {
			return nil
		}
		n, err := strconv.ParseInt(query.Get(name), 10, 64)
		if err != nil || n < least {
			problems = append(problems, name+" must be a whole number of at least "+strconv.FormatInt(least, 10))
			return nil
		}
		return &n
	}
	request := logRequest{follow: on("follow"), previous: on("previous")}
	request.Timestamps = on("timestamps")
	request.TailLines = number("tailLines", 0)
	if tail := query.Get("tail"); tail != "" && tail != "all" { // its name in old clients
		request.TailLines = number("tail", 0)
	}
	if limit := number("limitBytes", 1); limit != nil {
		request.LimitBytes = *limit
	}
	if seconds := number("sinceSeconds", 1); seconds != nil {
		request.Since = now.Add(-time.Duration(min(*seconds, math.MaxInt32)) * time.Second)
	}
	if query.Has("sinceTime") {
		var err error
		if request.Since, err = time.Parse(time.RFC3339, query.Get("sinceTime")); err != nil {
			problems = append(problems, "sinceTime must be an RFC 3339 time")
		} else if query.Has("sinceSeconds") {
			problems = append(problems, "sinceTime and sinceSeconds exclude each other")
		}
	}
	switch stream := query.Get("stream"); {
	case stream == "" || stream == v1.LogStreamAll:
	case stream != v1.LogStreamStdout && stream != v1.LogStreamStderr:
		problems = append(problems, "stream must be All, Stdout or Stderr")
	case request.TailLines != nil:
		problems = append(problems, "tailLines and a single stream exclude each other")
	default:
		request.Stream = strings.ToLower(stream)
	}
	if problems != nil {
		return logRequest{}, refuse(http.StatusUnprocessableEntity, "%s", strings.Join(problems, "; "))
	}
	return request, nil
}

// LogOptions reads a request's query, for a client that has to read the log itself.
func LogOptions(query url.Values) (logs.ReadOptions, error) {
	request, err := parseLogRequest(query, time.Now())
	return request.ReadOptions, err
}

func (s *Server) containerLogs(w http.ResponseWriter, r *http.Request) error {
	request, err := parseLogRequest(r.URL.Query(), time.Now())
	if err != nil {
		return err
	}
	view, c, err := s.findContainer(r)
	if err != nil {
		return err
	}
	id, err := loggedInstance(view.Pod, c.Name, request.previous)
	if err != nil {
		return err
	}
	gone := refuse(http.StatusBadRequest, "the log of container %q in pod %q is no longer on the node", c.Name, view.Pod.Name)
	instance := view.Runtime.Instance(id)
	if instance == nil {
		return gone
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	if request.follow {
		request.FollowUntil = s.exitOf(ctx, view.Pod.UID, id)
	}

	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	out := &flushWriter{w: w}
	path := s.Logs.Source(view.Pod, instance)
	if request.follow && instance.Live() {
		_, _ = out.Write(nil) // The client waits for the header, and the container may say nothing for a long time.
	}
	switch err := s.Logs.Read(ctx, out, path, request.ReadOptions); {
	case err == nil || ctx.Err() != nil:
		return nil
	case out.began:
		slog.Warn("Cannot read a container's log", "path", path, "err", err)
		panic(http.ErrAbortHandler) // Only a broken response tells the client that it does not have the whole log.
	case errors.Is(err, fs.ErrNotExist) && instance.StartedAt.IsZero():
		return nil // The runtime could not start it, so it has said nothing.
	case errors.Is(err, fs.ErrNotExist):
		return gone
	default:
		return err
	}
}

// loggedInstance picks the instance whose log a client means, by the status that the client sees.
func loggedInstance(pod *v1.Pod, name string, previous bool) (id string, err error) {
	unavailable := func(why string) (string, error) {
		return "", refuse(http.StatusBadRequest, "container %q in pod %q is %s", name, pod.Name, why)
	}
	statuses := slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses, pod.Status.EphemeralContainerStatuses)
	i := slices.IndexFunc(statuses, func(status v1.ContainerStatus) bool { return status.Name == name })
	if i < 0 {
		return unavailable("not available")
	}
	state, last := statuses[i].State, statuses[i].LastTerminationState.Terminated
	switch {
	case previous && (last == nil || last.ContainerID == ""):
		return "", refuse(http.StatusBadRequest, "previous terminated container %q in pod %q not found", name, pod.Name)
	case previous:
		id = last.ContainerID
	case state.Running != nil:
		id = statuses[i].ContainerID
	case state.Terminated != nil && state.Terminated.ContainerID != "":
		id = state.Terminated.ContainerID
	case last != nil && last.ContainerID != "":
		id = last.ContainerID
	case state.Waiting == nil:
		return unavailable("terminated")
	case state.Waiting.Reason == plan.ReasonPullError:
		return unavailable("waiting to start: image can't be pulled")
	case state.Waiting.Reason == plan.ReasonPullBackOff:
		return unavailable("waiting to start: trying and failing to pull image")
	default:
		return unavailable("waiting to start: " + state.Waiting.Reason)
	}
	_, id, _ = strings.Cut(id, "://")
	return id, nil
}

// exitOf returns a channel that is closed once the instance has exited or gone.
func (s *Server) exitOf(ctx context.Context, uid types.UID, id string) <-chan struct{} {
	exited := make(chan struct{})
	go func() {
		for {
			changed := s.Pods.Changed()
			var instance *plan.Instance
			if view := s.Pods.ByUID(uid); view != nil {
				instance = view.Runtime.Instance(id)
			}
			if instance == nil || instance.State == plan.Exited {
				close(exited)
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
		}
	}()
	return exited
}

type flushWriter struct {
	w     http.ResponseWriter
	began bool
}

func (f *flushWriter) Write(text []byte) (int, error) {
	f.began = true
	n, err := f.w.Write(text)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(f.w).Flush()
}
