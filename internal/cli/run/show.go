package run

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/agent"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
	"cleat/internal/services/routing"
	"cleat/internal/staticpod/workload"
)

// printer keeps lines whole.
type printer struct{ lines *log.Logger }

func newPrinter(out io.Writer) printer { return printer{log.New(out, "", 0)} }

// say prints a line of cleat's own, in which what came from a manifest cannot steer the terminal.
func (p printer) say(format string, args ...any) {
	p.lines.Print(explain.Escape(fmt.Sprintf(format, args...)))
}

// show prints what pods do and what their containers write.
type show struct {
	out  printer
	node *agent.Private
	// stopping is why all pods are being stopped, once they are.
	stopping error

	stories map[string]*story // by the digest of the pod's manifest
	reading sync.WaitGroup
}

// story is what has been told of one life of a pod.
type story struct {
	view    *podview.Pod
	ended   bool
	said    map[topic]string      // the last thing said
	readers map[string]*logReader // by instance
}

// topic is one aspect of a container, or of the pod.
type topic struct{ container, aspect string }

// logReader follows one instance's log.
type logReader struct {
	exited  chan struct{}
	drained chan struct{}
	done    bool
}

func newShow(out printer, node *agent.Private) *show {
	return &show{out: out, node: node, stories: map[string]*story{}}
}

func label(pod *v1.Pod) string { return workload.Label(pod.Namespace, pod.Name) }

func digestOf(pod *v1.Pod) string { return pod.Annotations[podspec.ManifestAnnotation] }

// viewOf is the latest snapshot that was shown of the pod, or nil. An edit that was undone leaves an earlier life of
// the same pod, which does not count.
func (s *show) viewOf(pod *v1.Pod) *podview.Pod {
	if t := s.stories[digestOf(pod)]; t != nil && (!t.view.Withdrawn || s.stopping != nil) {
		return t.view
	}
	return nil
}

func (s *show) allEnded() bool {
	for _, t := range s.stories {
		if !t.ended {
			return false
		}
	}
	return true
}

// tell prints a line about a pod, or one of its containers.
func (s *show) tell(view *podview.Pod, container, text string) {
	s.out.say("%s: %s", strings.TrimSuffix(label(view.Pod)+"/"+container, "/"), view.Mask.Apply(view.Pod, text))
}

func (s *show) explain(view *podview.Pod) {
	s.out.say("%s", s.node.Explain(view).Text(false))
}

// update prints what has changed.
func (s *show) update(ctx context.Context, view *podview.Pod) {
	pod, t := view.Pod, s.stories[digestOf(view.Pod)]
	switch {
	case t == nil || view.SeenAt.After(t.view.SeenAt):
		t = &story{said: map[topic]string{}, readers: map[string]*logReader{}}
		s.stories[digestOf(pod)] = t
	case view == t.view, view.SeenAt.Before(t.view.SeenAt), !t.view.GoneAt.IsZero():
		return
	}
	if t.view = view; t.ended {
		return
	}
	// What was last said on a topic is not repeated.
	news := func(container, aspect, text string) (isNew bool) {
		if isNew = t.said[topic{container, aspect}] != text; isNew {
			t.said[topic{container, aspect}] = text
			s.tell(view, container, text)
		}
		return isNew
	}
	if !slices.ContainsFunc(view.Waits, func(wait plan.Wait) bool { return wait.Holdup.Kind == plan.BehindOlderSelf }) {
		news("", "seen", "starting")
	}
	if pod.Status.PodIP != "" {
		news("", "address", "has the address "+pod.Status.PodIP)
	}
	s.followInstances(ctx, t)
	for _, wait := range view.Waits {
		if wait.Cause == plan.WaitRetry || wait.Cause == plan.WaitBackOff || wait.Holdup.Kind == plan.NodeUnfit {
			news(wait.Container, string(wait.Cause)+wait.Volume, "waiting: "+wait.Message())
		}
	}
	if cannotStart(view) && news("", "vain", "cannot start") {
		s.explain(view)
	}
	for _, entry := range view.Doing {
		if entry.Kind == plan.StopContainer {
			news(entry.Container, "stop", "stopping: "+s.whyStopping(entry.Why))
		}
	}
	switch {
	case routing.IsReady(pod):
		news("", "ready", "ready")
	case t.said[topic{"", "ready"}] != "" && !view.Ending:
		news("", "ready", "not ready")
	}
	if t.ended = hasEnded(view); t.ended {
		s.tell(view, "", withMessage(string(pod.Status.Phase), pod.Status.Message))
	}
}

// whyStopping knows better than the agent, to which the end of a run looks like the end of its manifests.
func (s *show) whyStopping(why plan.Why) string {
	if why.Motive == plan.ManifestWithdrawn && s.stopping != nil {
		return s.stopping.Error()
	}
	if !why.Motive.LiesInContainer() {
		why.Stops = "" // the line names the container already
	}
	return why.String()
}

func withMessage(news, message string) string {
	return podspec.Complaint{Words: news, Output: strings.TrimSpace(message)}.String()
}

// followInstances prints each instance's start, its log and its exit, in that order.
func (s *show) followInstances(ctx context.Context, t *story) {
	view := t.view
	instances := slices.SortedFunc(slices.Values(view.Runtime.Instances), func(a, b plan.Instance) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, instance := range instances {
		if instance.State != plan.Running && instance.State != plan.Exited {
			continue
		}
		reader := t.readers[instance.ID]
		if reader == nil {
			if !instance.StartedAt.IsZero() {
				s.tell(view, instance.Name, "started")
			}
			reader = s.read(ctx, view.Pod, &instance)
			t.readers[instance.ID] = reader
		}
		if instance.State == plan.Exited && reader.finish() {
			s.tell(view, instance.Name, withMessage(fmt.Sprintf("exited with %d (%s)", instance.ExitCode, instance.Reason), instance.Message))
		}
	}
	for id, reader := range t.readers {
		if view.Runtime.Instance(id) == nil {
			reader.finish()
			delete(t.readers, id)
		}
	}
}

func (s *show) read(ctx context.Context, pod *v1.Pod, instance *plan.Instance) *logReader {
	reader := &logReader{exited: make(chan struct{}), drained: make(chan struct{})}
	subject, path := label(pod)+"/"+instance.Name, s.node.Logs.Source(pod, instance)
	from, to := io.Pipe()
	s.reading.Go(func() {
		to.CloseWithError(s.node.Logs.Read(ctx, to, path, logs.ReadOptions{FollowUntil: reader.exited}))
	})
	s.reading.Go(func() {
		defer close(reader.drained)
		for lines := bufio.NewReaderSize(from, 64<<10); ; {
			line, _, err := lines.ReadLine() // a longer line comes in pieces
			if err != nil {
				if !errors.Is(err, io.EOF) && !errors.Is(err, fs.ErrNotExist) && ctx.Err() == nil {
					s.out.say("%s: cannot read its log: %v", subject, err)
				}
				return
			}
			s.out.lines.Printf("%s | %s", subject, line)
		}
	})
	return reader
}

// finish waits for the rest of the log. It reports whether this was the first call.
func (r *logReader) finish() bool {
	if r.done {
		return false
	}
	r.done = true
	close(r.exited)
	<-r.drained
	return true
}
