package kubetest

import (
	"context"
	"encoding/json"
	"io"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"cleat/internal/kube"
)

type change struct {
	at   key
	line []byte
}

// stream is the body of a watch.
type stream struct {
	selector key
	lines    chan []byte
	rest     []byte
	done     <-chan struct{}
	end      context.CancelFunc
}

func (w *stream) Read(buffer []byte) (int, error) {
	if len(w.rest) == 0 {
		select {
		case w.rest = <-w.lines:
		case <-w.done:
			return 0, io.EOF
		}
	}
	n := copy(buffer, w.rest)
	w.rest = w.rest[n:]
	return n, nil
}

func (w *stream) Close() error {
	w.end()
	return nil
}

func (s *Server) watch(ctx context.Context, call Call) (io.ReadCloser, error) {
	from, _ := strconv.Atoi(call.Version)
	if call.Version != "" && from < s.oldest {
		return nil, apierrors.NewResourceExpired("too old resource version")
	}
	ctx, end := context.WithCancel(ctx)
	w := &stream{selector: key{call.Resource, call.Namespace, call.Name}, lines: make(chan []byte, 4096), done: ctx.Done(), end: end}
	if call.Version == "" {
		from = len(s.history)
		for _, object := range s.selected(w.selector) {
			line, err := json.Marshal(kube.Patch{"type": "ADDED", "object": object})
			s.check(err)
			w.lines <- line
		}
	}
	for _, past := range s.history[from:] {
		if w.selector.selects(past.at) {
			w.lines <- past.line
		}
	}
	s.watches[w] = true
	return w, nil
}

func (s *Server) publish(at key, kind string, object *unstructured.Unstructured) {
	object.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
	line, err := json.Marshal(kube.Patch{"type": kind, "object": object.Object})
	s.check(err)
	s.history = append(s.history, change{at, line})
	for w := range s.watches {
		if w.selector.selects(at) {
			w.lines <- line
		}
	}
}

// EndWatches closes every watch, as a server does from time to time.
func (s *Server) EndWatches() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for w := range s.watches {
		w.end()
	}
	clear(s.watches)
}
