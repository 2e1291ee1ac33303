package report

import (
	"context"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	// maxBacklog bounds the warnings on disk. The first and the latest of an outage tell most, so each get half.
	maxBacklog = 200
	// backlogPause is how long a warning has to be sent in before it is worth a write, and the least time between two.
	backlogPause = time.Second
	backlogKey   = "warnings"
)

// Shelf is a table on disk.
type Shelf interface {
	Put(key string, events []*v1.Event) error
	Delete(key string) error
}

// Resume queues the warnings that an earlier agent could not send. Call it before Run.
func (e *Events) Resume(backlog []*v1.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, event := range backlog {
		about := event.InvolvedObject
		e.enqueue(&series{
			topic: &topic{subject: subject{about.Kind, about.Namespace, about.Name, about.UID, about.FieldPath, event.Type, event.Reason}},
			name:  event.Name, count: event.Count, first: event.FirstTimestamp.Time, last: event.LastTimestamp.Time, annotations: event.Annotations,
			created: true, // it may have been, with a lower count
		}, event.Message)
	}
}

// KeepBacklog has the disk hold the warnings that are yet to be sent, until the context ends and once more then.
func (e *Events) KeepBacklog(ctx context.Context, shelf Shelf) {
	for failures, empty := 0, false; ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-e.unsent:
			sched.Sleep(ctx, retry.Delay(failures+1, backlogPause, 30*time.Second))
		}
		var err error
		switch backlog := e.backlog(); {
		case len(backlog) > 0:
			empty, err = false, shelf.Put(backlogKey, backlog)
		case !empty:
			err = shelf.Delete(backlogKey)
			empty = err == nil
		}
		if err == nil {
			failures = 0
			continue
		}
		if failures++; failures == 1 {
			slog.Warn("Cannot keep warning events on disk; trying on", "error", err)
		}
		raise(e.unsent)
	}
}

func (e *Events) backlog() (warnings []*v1.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sending != nil && e.sending.Type == v1.EventTypeWarning {
		warnings = append(warnings, e.sending)
	}
	for _, s := range e.queue {
		if s.isWarning() {
			warnings = append(warnings, e.eventOf(s, s.message))
		}
	}
	if len(warnings) > maxBacklog {
		warnings = slices.Delete(warnings, maxBacklog/2, len(warnings)-maxBacklog/2)
	}
	return warnings
}
