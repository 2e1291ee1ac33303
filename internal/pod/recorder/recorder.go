// Package recorder keeps what package flight writes in a ring on disk, and reads it back.
package recorder

import (
	"context"
	"log/slog"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/host/machine"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

// Options are the recorder's settings.
type Options struct {
	Dir Folder
	// Size bounds the folder, in bytes. With zero, nothing is recorded.
	Size           int64
	KeepFailedLogs bool
}

const (
	// gathering is how long entries wait for others, and so the most that a kill loses.
	gathering = 250 * time.Millisecond
	// mostWaiting bounds what a disk that hangs costs in memory. More is dropped, and later moments are whole all the same.
	mostWaiting = 4096
	// TailSize is how much is kept of a failed container's log.
	TailSize = 32 << 10
)

// Recorder takes entries from any goroutine, and writes them from its own.
type Recorder struct {
	// Pods and ReadTail must be set before the first pod runs.
	Pods     podview.Lister
	ReadTail func(pod *v1.Pod, instance *plan.Instance, size int64) ([]byte, error)

	options Options
	header  flight.Header
	wake    chan struct{}

	mu      sync.Mutex
	waiting batch
	states  map[string]string // of the node's subjects

	writing sync.Mutex
	ring    ring
	pods    map[types.UID]*chapter
	node    chapter
	buffer  []byte
}

type batch struct {
	moments []*flight.Moment
	events  []explain.NodeEvent
	tails   []tail
}

type tail struct {
	name    name
	content []byte
}

// New does no I/O.
func New(options Options, header flight.Header) *Recorder {
	return &Recorder{
		options: options, header: header, wake: make(chan struct{}, 1), states: map[string]string{},
		ring: ring{Options: options, statDisk: machine.StatDisk}, pods: map[types.UID]*chapter{},
	}
}

// Record takes one of a pod's moments.
func (r *Recorder) Record(moment *flight.Moment) {
	r.add(func(b *batch) { b.moments = append(b.moments, moment) })
}

// Note takes the state of one of the node's subjects, if that is new.
func (r *Recorder) Note(event explain.NodeEvent) {
	r.mu.Lock()
	news := r.states[event.Subject] != event.State
	r.states[event.Subject] = event.State
	r.mu.Unlock()
	if news {
		r.add(func(b *batch) { b.events = append(b.events, event) })
	}
}

// Parting keeps the end of an instance's log, if it has failed and its pod is on its way out.
func (r *Recorder) Parting(uid types.UID, instance *plan.Instance) {
	view := r.Pods.ByUID(uid)
	if !r.options.KeepFailedLogs || view == nil || !view.Ending || !explain.HasFailed(view, instance) {
		return
	}
	if content, _ := r.ReadTail(view.Pod, instance, TailSize); len(content) > 0 { // a log that cannot be read has no tail
		r.add(func(b *batch) { b.tails = append(b.tails, tail{tailName(view.Pod, instance), content}) })
	}
}

func (r *Recorder) add(to func(*batch)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	const momentsPerTail = 16
	if b := &r.waiting; r.options.Size > 0 && len(b.moments)+len(b.events)+momentsPerTail*len(b.tails) < mostWaiting {
		to(b)
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
}

// Run writes until the context ends. Call FlushWithin for what comes after that.
func (r *Recorder) Run(ctx context.Context) {
	for r.Flush(); ; r.Flush() {
		select {
		case <-r.wake:
			sched.Sleep(ctx, gathering)
		case <-ctx.Done():
			return
		}
	}
}

// FlushWithin does not wait for a disk that hangs.
func (r *Recorder) FlushWithin(patience time.Duration) {
	flushed := make(chan struct{})
	go func() {
		r.Flush()
		close(flushed)
	}()
	select {
	case <-flushed:
	case <-time.After(patience):
	}
}

// Flush writes what is waiting. A bug in that costs only the entries.
func (r *Recorder) Flush() {
	r.writing.Lock()
	defer r.writing.Unlock()
	r.mu.Lock()
	b := r.waiting
	r.waiting = batch{}
	select {
	case <-r.wake:
	default:
	}
	r.mu.Unlock()
	if sched.Isolate(slog.Default(), func() error { r.write(b); return nil }) != nil {
		clear(r.pods)
	}
}

func (r *Recorder) write(b batch) {
	r.ring.prepare(r.isOpen)
	var order []types.UID
	byPod := map[types.UID][]*flight.Moment{}
	for _, moment := range b.moments {
		uid := moment.Pod.UID
		if byPod[uid] == nil {
			order = append(order, uid)
		}
		byPod[uid] = append(byPod[uid], moment)
	}
	for _, uid := range order {
		r.writeMoments(byPod[uid])
	}
	if len(b.events) > 0 {
		r.writeEvents(b.events)
	}
	for _, each := range b.tails {
		r.ring.begin(each.name, each.content)
	}
	r.ring.trim(r.isOpen)
	if cap(r.buffer) > chapterSize {
		r.buffer = nil
	}
}

func (r *Recorder) isOpen(n name) bool {
	for _, c := range r.pods {
		if c.name == n {
			return true
		}
	}
	return n == r.node.name
}
