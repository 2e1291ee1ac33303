package report_test

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"cleat/internal/pod/report"
)

var (
	pods    = schema.GroupResource{Resource: "pods"}
	epoch   = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	errDown = errors.New("connection refused")
)

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// server models the API server for one pod name, with the real patch algorithm.
type server struct {
	t       tester
	pod     *v1.Pod
	version int
	unseen  []func(*report.Pod) // what the watch has yet to deliver
	calls   []string
	before  func(verb report.Verb) error // runs ahead of each request
	admit   func(*v1.Pod)                // changes what is written, like an old server or a webhook
}

func (s *server) store(pod *v1.Pod) *v1.Pod {
	if s.admit != nil {
		s.admit(pod)
	}
	if s.pod == nil || !equality.Semantic.DeepEqual(pod, s.pod) {
		s.version++
		pod.ResourceVersion, s.pod = strconv.Itoa(s.version), pod
		s.unseen = append(s.unseen, func(r *report.Pod) { r.Saw(pod.DeepCopy()) })
	}
	return s.pod.DeepCopy()
}

// edit is another writer.
func (s *server) edit(change func(*v1.Pod)) {
	if s.pod != nil {
		pod := s.pod.DeepCopy()
		change(pod)
		s.store(pod)
	}
}

func (s *server) remove() {
	if s.pod != nil {
		uid := s.pod.UID
		s.pod, s.unseen = nil, append(s.unseen, func(r *report.Pod) { r.Lost(uid) })
	}
}

func (s *server) begin(verb report.Verb) error {
	s.calls = append(s.calls, string(verb))
	if s.before != nil {
		if err := s.before(verb); err != nil {
			return err
		}
	}
	if s.pod == nil && verb == report.Get {
		return apierrors.NewForbidden(pods, "web", errors.New("no relationship found between node and this object"))
	}
	if s.pod == nil && verb != report.Create {
		return apierrors.NewNotFound(pods, "web")
	}
	return nil
}

func (s *server) PatchStatus(_ context.Context, _, name string, patch []byte) (*v1.Pod, error) {
	if err := s.begin(report.Patch); err != nil {
		return nil, err
	}
	old, encodeErr := json.Marshal(s.pod)
	merged, err := strategicpatch.StrategicMergePatch(old, patch, v1.Pod{})
	decoder, pod := json.NewDecoder(strings.NewReader(string(merged))), &v1.Pod{}
	decoder.DisallowUnknownFields()
	if err = errors.Join(encodeErr, err, decoder.Decode(pod)); err != nil {
		s.t.Fatalf("patch %s: %v", patch, err)
	}
	switch {
	case pod.ResourceVersion != s.pod.ResourceVersion:
		return nil, apierrors.NewConflict(pods, name, errors.New("the object has been modified"))
	case pod.UID != s.pod.UID:
		return nil, apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, name, nil)
	case len(pod.Status.PodIPs) > 0 && pod.Status.PodIPs[0].IP != pod.Status.PodIP:
		s.t.Fatalf("podIP is not the first of podIPs after %s", patch)
	}
	return s.store(pod), nil
}

func (s *server) PatchPhase(_ context.Context, _, name string, patch []byte) (*v1.Pod, error) {
	if err := s.begin(report.Phase); err != nil {
		return nil, err
	}
	old, encodeErr := json.Marshal(s.pod)
	operations, err := jsonpatch.DecodePatch(patch)
	if err = errors.Join(encodeErr, err); err != nil {
		s.t.Fatalf("patch %s: %v", patch, err)
	}
	pod := &v1.Pod{}
	if merged, err := operations.Apply(old); err != nil || json.Unmarshal(merged, pod) != nil {
		return nil, apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, name, nil)
	}
	return s.store(pod), nil
}

func (s *server) Get(context.Context, string, string) (*v1.Pod, error) {
	if err := s.begin(report.Get); err != nil {
		return nil, err
	}
	return s.pod.DeepCopy(), nil
}

func (s *server) Create(_ context.Context, pod *v1.Pod) (*v1.Pod, error) {
	if err := s.begin(report.Create); err != nil {
		return nil, err
	}
	if s.pod != nil {
		return nil, apierrors.NewAlreadyExists(pods, pod.Name)
	}
	return s.add(pod), nil
}

func (s *server) add(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.UID, pod.Generation = types.UID("api-"+strconv.Itoa(s.version)), 1
	pod.Status = v1.PodStatus{Phase: v1.PodPending, QOSClass: v1.PodQOSBurstable}
	return s.store(pod)
}

func (s *server) Delete(_ context.Context, _, name string, uid types.UID) error {
	switch err := s.begin(report.Delete); {
	case err != nil:
		return err
	case uid != s.pod.UID:
		return apierrors.NewConflict(pods, name, errors.New("precondition failed: UID"))
	case len(s.pod.Finalizers) > 0:
		s.edit(terminate)
	default:
		s.remove()
	}
	return nil
}

func terminate(pod *v1.Pod) { pod.DeletionTimestamp = new(metav1.NewTime(epoch)) }

// world is one reporter and its server.
type world struct {
	server
	r    *report.Pod
	own  *v1.Pod // the node's copy
	now  time.Time
	deaf bool // the watch delivers nothing
}

func newReporter() *report.Pod {
	return report.NewPod(func(d time.Duration) time.Duration { return d })
}

func apiWorld(t tester) *world {
	w := &world{server: server{t: t}, r: newReporter(), now: epoch}
	w.own = w.add(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web"}, Spec: v1.PodSpec{NodeName: "node"}})
	w.watch()
	return w
}

func staticWorld(t tester) *world {
	w := &world{server: server{t: t}, r: newReporter(), now: epoch, own: staticPod("hash-1")}
	w.r.Synced("node-uid")
	return w
}

func staticPod(hash types.UID) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web", UID: hash, Annotations: map[string]string{"kubernetes.io/config.source": "file"}},
		Spec:       v1.PodSpec{NodeName: "node"},
	}
}

func (w *world) watch() {
	for ; len(w.unseen) > 0 && !w.deaf; w.unseen = w.unseen[1:] {
		w.unseen[0](w.r)
	}
}

func (w *world) want(status v1.PodStatus) { w.r.Want(w.now, report.Wish{Pod: w.own, Status: status}) }

// run lets time pass, and returns the verbs of the requests made.
func (w *world) run(d time.Duration) string {
	w.t.Helper()
	w.calls = nil
	for end := w.now.Add(d); len(w.calls) < 5000; {
		w.watch()
		request, wakeAt := w.r.Next(w.now)
		switch {
		case request != nil:
			w.r.Done(w.now, request.Send(context.Background(), w))
		case wakeAt.IsZero() || wakeAt.After(end):
			w.now = end
			return strings.Join(w.calls, " ")
		case !wakeAt.After(w.now):
			w.t.Fatalf("asked to be woken at %v, which has passed", wakeAt)
		default:
			w.now = wakeAt
		}
	}
	w.t.Fatalf("endless requests: %v", w.calls[:20])
	return ""
}

func (w *world) expect(d time.Duration, verbs string) {
	w.t.Helper()
	if got := w.run(d); got != verbs {
		w.t.Fatalf("requests: got %q, want %q", got, verbs)
	}
}

func (w *world) must(what string, holds bool) {
	w.t.Helper()
	if !holds {
		w.t.Fatalf("not so: %s\n%v", what, w.pod)
	}
}

func (w *world) condition(kind v1.PodConditionType) v1.PodCondition {
	for _, c := range w.pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return v1.PodCondition{}
}

func setCondition(c v1.PodCondition) func(*v1.Pod) {
	return func(pod *v1.Pod) {
		for i := range pod.Status.Conditions {
			if pod.Status.Conditions[i].Type == c.Type {
				pod.Status.Conditions[i] = c
				return
			}
		}
		pod.Status.Conditions = append(pod.Status.Conditions, c)
	}
}

func status(phase v1.PodPhase, ready v1.ConditionStatus, since time.Time) v1.PodStatus {
	at := metav1.NewTime(since)
	s := v1.PodStatus{
		Phase: phase, StartTime: &at, ObservedGeneration: 1,
		ContainerStatuses: []v1.ContainerStatus{{Name: "main", Ready: ready == v1.ConditionTrue}},
		Conditions: []v1.PodCondition{
			{Type: v1.PodReady, Status: ready, LastTransitionTime: at, ObservedGeneration: 1},
			{Type: v1.PodScheduled, Status: v1.ConditionTrue, LastTransitionTime: at, ObservedGeneration: 1},
		},
	}
	if ready != v1.ConditionTrue {
		s.Conditions[0].Reason = "ContainersNotReady"
	}
	return s
}

func pending() v1.PodStatus { return status(v1.PodPending, v1.ConditionFalse, epoch) }
func running() v1.PodStatus { return status(v1.PodRunning, v1.ConditionTrue, epoch) }
func failed() v1.PodStatus  { return status(v1.PodFailed, v1.ConditionFalse, epoch) }
