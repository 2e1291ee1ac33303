package report

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/utils/lru"

	"cleat/internal/base/sched"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
)

const (
	// Each reason, for each container or object, may be written topicBurst times and then once a topicPeriod.
	// So a failing probe cannot use up the allowance that a later warning needs.
	topicBurst  = 12
	topicPeriod = 5 * time.Minute
	// Further messages of one reason are folded into a single event.
	topicMessages = 8
	maxTopics     = 2048
	maxQueued     = 1000
	maxMessage    = 4 << 10
	maxNameStem   = 200
)

// EventLog is a podspec.Recorder that only logs, for a node without an API server.
type EventLog struct {
	// NodeUID may be replaced before the first event. It is empty while the Node is not known.
	NodeUID func() types.UID

	nodeName string
	seed     maphash.Seed
	routine  slog.Level // of events that are not warnings
	// forward gets, under the lock, each event that is logged.
	forward func(s *series, message string)

	mu     sync.Mutex
	topics *lru.Cache // subject to *topic
	serial int64
}

// Events is an EventLog that also sends. Repeats of an event raise its count rather than make a new one.
type Events struct {
	*EventLog
	client  *kube.Client
	limiter flowcontrol.RateLimiter // nil for none
	wake    chan struct{}
	hurry   chan struct{} // also woken, for an event that should not wait for others
	unsent  chan struct{} // woken when the warnings that are yet to be sent have changed

	// Under the log's lock.
	queue   []*series
	sending *v1.Event
}

// subject is what an event is about, and why.
type subject struct {
	kind, namespace, name string
	uid                   types.UID
	fieldPath             string
	eventType, reason     string
}

type topic struct {
	subject
	allowance *rate.Limiter
	series    []*series
}

// series is one Event object.
type series struct {
	topic       *topic
	digest      uint64
	name        string // of the object
	count       int32
	first, last time.Time
	annotations map[string]string
	queued      bool
	message     string // kept only while queued
	created     bool   // Run's alone
}

// NewEventLog makes a recorder that needs no goroutine.
func NewEventLog(nodeName string) *EventLog {
	return &EventLog{
		nodeName: nodeName, seed: maphash.MakeSeed(), routine: slog.LevelInfo, forward: func(*series, string) {}, topics: lru.New(maxTopics),
		NodeUID: func() types.UID { return "" },
	}
}

// NewEvents makes a recorder that sends at most qps events a second, or any number if that is 0. That limit is
// apart from the client's, so events never delay other requests.
func NewEvents(client *kube.Client, nodeName string, qps float32, burst int) *Events {
	e := &Events{
		EventLog: NewEventLog(nodeName), client: client, wake: make(chan struct{}, 1), hurry: make(chan struct{}, 1), unsent: make(chan struct{}, 1),
	}
	e.routine, e.forward = slog.LevelDebug, e.enqueue
	if qps > 0 {
		e.limiter = flowcontrol.NewTokenBucketRateLimiter(qps, max(burst, 1))
	}
	return e
}

// Pod records an event about a pod or one of its containers. A static pod's events carry its own UID, not its
// mirror's: that is the one that kubectl describe looks for.
func (e *EventLog) Pod(pod *v1.Pod, container, eventType, reason, message string) {
	e.record(subject{"Pod", pod.Namespace, pod.Name, pod.UID, podspec.FieldPath(pod, container), eventType, reason}, message, nil)
}

// Annotated records an event about a pod, with annotations on the Event object.
func (e *EventLog) Annotated(pod *v1.Pod, annotations map[string]string, eventType, reason, message string) {
	e.record(subject{"Pod", pod.Namespace, pod.Name, pod.UID, "", eventType, reason}, message, annotations)
}

// Claim records an event about a PersistentVolumeClaim.
func (e *EventLog) Claim(claim *v1.PersistentVolumeClaim, eventType, reason, message string) {
	e.record(subject{"PersistentVolumeClaim", claim.Namespace, claim.Name, claim.UID, "", eventType, reason}, message, nil)
}

// Node records an event about the node. By convention its name stands for its UID until it has one.
func (e *EventLog) Node(eventType, reason, message string) {
	e.record(subject{"Node", "", e.nodeName, cmp.Or(e.NodeUID(), types.UID(e.nodeName)), "", eventType, reason}, message, nil)
}

func (e *EventLog) record(about subject, message string, annotations map[string]string) {
	if len(message) > maxMessage {
		message = message[:maxMessage] + "..."
	}
	message = strings.ToValidUTF8(message, "\uFFFD")
	if !e.admit(about, message, annotations, time.Now()) {
		return
	}
	level := e.routine
	if about.eventType == v1.EventTypeWarning {
		level = slog.LevelWarn
	}
	slog.Log(context.Background(), level, "Event", "object", strings.TrimPrefix(about.namespace+"/"+about.name, "/"),
		"reason", about.reason, "message", message)
}

func raise(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// admit counts the event, and forwards it if its topic's allowance permits. Otherwise a later write has the count.
func (e *EventLog) admit(about subject, message string, annotations map[string]string, now time.Time) bool {
	defer sched.Unrecoverable()
	e.mu.Lock()
	defer e.mu.Unlock()
	cached, _ := e.topics.Get(about)
	t, known := cached.(*topic)
	if !known {
		t = &topic{subject: about, allowance: rate.NewLimiter(rate.Every(topicPeriod), topicBurst)}
		e.topics.Add(about, t)
	}

	digest := maphash.String(e.seed, message)
	i := slices.IndexFunc(t.series, func(s *series) bool { return s.digest == digest })
	if i < 0 {
		i = min(len(t.series), topicMessages)
	}
	if i == len(t.series) {
		e.serial = max(e.serial+1, now.UnixNano())
		name := fmt.Sprintf("%s.%x", strings.TrimRight(about.name[:min(len(about.name), maxNameStem)], ".-"), e.serial)
		t.series = append(t.series, &series{topic: t, digest: digest, name: name, first: now, annotations: annotations})
	}
	if i == topicMessages {
		message = "(combined from similar events): " + message
	}
	s := t.series[i]
	s.count, s.last = s.count+1, now
	if !t.allowance.AllowN(now, 1) {
		return false
	}
	e.forward(s, message)
	return true
}

func (e *Events) enqueue(s *series, message string) {
	s.message = message
	if !s.queued {
		if len(e.queue) == maxQueued {
			e.pop(e.leastMissed())
		}
		s.queued, e.queue = true, append(e.queue, s)
	}
	raise(e.wake)
	if s.isWarning() || s.topic.kind == "Node" {
		raise(e.hurry)
	}
	if s.isWarning() {
		raise(e.unsent)
	}
}

func (s *series) isWarning() bool { return s.topic.eventType == v1.EventTypeWarning }

// leastMissed is the oldest routine event in the queue or, with none, the oldest warning that is not among the first.
func (e *Events) leastMissed() int {
	if i := slices.IndexFunc(e.queue, func(s *series) bool { return !s.isWarning() }); i >= 0 {
		return i
	}
	return maxBacklog / 2
}

func (e *Events) pop(i int) (s *series, message string) {
	s = e.queue[i]
	e.queue = slices.Delete(e.queue, i, i+1)
	message, s.message, s.queued = s.message, "", false
	return s, message
}

// take returns the oldest queued event, or nil. The one that it returned before is done with.
func (e *Events) take() (*series, *v1.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sending != nil && e.sending.Type == v1.EventTypeWarning {
		raise(e.unsent)
	}
	if e.sending = nil; len(e.queue) == 0 {
		e.queue = nil
		return nil, nil
	}
	s, message := e.pop(0)
	e.sending = e.eventOf(s, message)
	return s, e.sending.DeepCopy() // encoding writes to it
}

func (e *Events) eventOf(s *series, message string) *v1.Event {
	about := s.topic.subject
	event := &v1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: about.namespace, Name: s.name, Annotations: s.annotations},
		InvolvedObject: v1.ObjectReference{
			APIVersion: "v1", Kind: about.kind, Namespace: about.namespace, Name: about.name, UID: about.uid, FieldPath: about.fieldPath,
		},
		Type: about.eventType, Reason: about.reason, Message: message,
		Count: s.count, FirstTimestamp: metav1.NewTime(s.first), LastTimestamp: metav1.NewTime(s.last),
		// Alerts and tests select events by this name.
		Source: v1.EventSource{Component: "kubelet", Host: e.nodeName}, ReportingController: "kubelet", ReportingInstance: e.nodeName,
	}
	if event.Namespace == "" {
		event.Namespace = metav1.NamespaceDefault
	}
	return event
}
