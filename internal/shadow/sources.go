package shadow

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/host/userns"
	"cleat/internal/kube"
	"cleat/internal/pod/fleet"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/shadow/judge"
	"cleat/internal/staticpod"
)

// sources is what says which pods there are.
type sources struct {
	sync.Mutex
	listed    bool // the API server has answered
	static    map[types.UID]*v1.Pod
	mirrors   map[string]*v1.Pod // by namespace and name
	readAt    time.Time
	strangers map[types.UID]bool // in the runtime, and in no source, at the last survey
}

func (s *Shadow) followPods(ctx context.Context) {
	handle := func(deleted bool) func(*v1.Pod) {
		return func(pod *v1.Pod) {
			s.sources.Lock()
			defer s.sources.Unlock()
			if s.saw(ctx, pod, deleted); podspec.IsMirror(pod) {
				s.readManifests(ctx)
			}
		}
	}
	bound := kube.Selection{Resource: "pods", Fields: fields.OneTermEqualSelector("spec.nodeName", s.NodeName).String(), Fresh: true}
	kube.Follow(ctx, s.client, bound, kube.Handler[*v1.Pod]{
		Listed: func(pods []*v1.Pod) { s.setPods(ctx, pods) }, Changed: handle(false), Deleted: handle(true),
	})
}

func (s *Shadow) setPods(ctx context.Context, pods []*v1.Pod) {
	s.sources.Lock()
	defer s.sources.Unlock()
	s.sources.mirrors = map[string]*v1.Pod{}
	for each := range s.each {
		if pod := each.current().pod; !podspec.IsStatic(pod) && !slices.ContainsFunc(pods, func(p *v1.Pod) bool { return p.UID == pod.UID }) {
			s.put(ctx, news{pod: pod, withdrawn: true})
		}
	}
	// As in the agent, those that run are booked before any other asks for room.
	slices.SortStableFunc(pods, func(a, b *v1.Pod) int { return podspec.TrueFirst(podspec.HasStarted(a), podspec.HasStarted(b)) })
	for _, pod := range pods {
		s.saw(ctx, pod, false)
	}
	s.readManifests(ctx)
	s.sources.listed = true
}

func (s *Shadow) saw(ctx context.Context, pod *v1.Pod, deleted bool) {
	switch name := podspec.FullName(pod); {
	case !podspec.IsMirror(pod):
		s.put(ctx, news{pod: fleet.Stamp(podspec.SourceAPI, pod), reported: true, withdrawn: deleted})
	case deleted:
		delete(s.sources.mirrors, name)
	default:
		s.sources.mirrors[name] = pod
	}
}

// readManifests gives each static pod the UID under which cleat would run it.
func (s *Shadow) readManifests(ctx context.Context) {
	pods, _, err := staticpod.Preview(ctx, s.Static, staticpod.Previous{
		Mirror: s.client.Pod,
		Sandboxes: func(ctx context.Context) ([]*runtimeapi.PodSandbox, error) {
			reply, err := s.runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
			return reply.GetItems(), err
		},
	})
	if err != nil {
		return // the next survey tries again, and tells of a runtime that is away
	}
	gone := s.sources.static
	s.sources.static, s.sources.readAt = map[types.UID]*v1.Pod{}, time.Now()
	for _, pod := range pods {
		delete(gone, pod.UID)
		s.sources.static[pod.UID] = pod
		mirror := s.sources.mirrors[podspec.FullName(pod)]
		reported := mirror != nil && mirror.Annotations[v1.MirrorPodAnnotationKey] == string(pod.UID)
		if reported {
			pod.Status = mirror.Status
		}
		s.put(ctx, news{pod: pod, reported: reported})
	}
	for _, pod := range gone {
		s.put(ctx, news{pod: pod, withdrawn: true})
	}
}

// put tells the ledger first, as the fleet does.
func (s *Shadow) put(ctx context.Context, latest news) {
	pod := latest.pod
	each := s.subject(pod.UID)
	isNew := s.sources.listed && !podspec.IsStatic(pod) && !latest.withdrawn
	if each == nil && !isNew && !podspec.IsTerminal(pod.Status.Phase) && (podspec.HasStarted(pod) || podspec.IsStatic(pod)) {
		s.ledger.Adopt(pod, userns.Read(s.Launch.Layout, pod.UID))
	}
	if latest.withdrawn {
		s.ledger.End(pod.UID)
	} else {
		s.ledger.Update(pod)
	}
	if each != nil && each.tell(latest) {
		return
	}
	each = newSubject(s, latest, isNew)
	s.subjects.Store(pod.UID, each)
	s.count(func(r *judge.Report) { r.Pods++ })
	s.running.Go(func() { each.follow(ctx) })
}

// manifestPeriod is how soon an edit shows that upstream has not acted on.
const manifestPeriod = time.Minute

// survey finds what has changed in the runtime without a word in any status.
func (s *Shadow) survey(ctx context.Context) error {
	listing, err := cri.List(ctx, s.runtime)
	if err == nil {
		err = s.askRuntime(ctx)
	}
	if err != nil {
		return err
	}
	s.sources.Lock()
	defer s.sources.Unlock()
	if !s.sources.listed || !s.client.State().Reachable {
		return nil
	}
	unsettled := false
	for each := range s.each {
		latest := each.latest.Load()
		if latest != nil && !listing[each.uid].Matches(latest.runtime) {
			each.wake()
		}
		unsettled = unsettled || latest != nil && len(latest.Doubts) > 0 && s.sources.static[each.uid] != nil
	}
	maps.DeleteFunc(listing, func(uid types.UID, listed cri.Listed) bool {
		isReady := func(sandbox *runtimeapi.PodSandbox) bool {
			return sandbox.State == runtimeapi.PodSandboxState_SANDBOX_READY
		}
		return s.subject(uid) != nil || !slices.ContainsFunc(listed.Sandboxes, isReady)
	})
	if unsettled || len(listing) > 0 || time.Since(s.sources.readAt) > manifestPeriod {
		s.readManifests(ctx)
	}
	// cleat would stop a pod that no source has. The first time, its source may only be late.
	strangers := map[types.UID]bool{}
	for uid, listed := range listing {
		if strangers[uid] = true; s.sources.strangers[uid] && s.subject(uid) == nil {
			sketch := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Annotations: map[string]string{}}}
			listed.Sketch(sketch)
			s.put(ctx, news{pod: sketch, withdrawn: true, stranger: true})
		}
	}
	s.sources.strangers = strangers
	return nil
}
