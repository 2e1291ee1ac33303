package fleet

import (
	"maps"
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/cri"
)

// idleWorkers steps only the first machine, which is the fleet, and at once.
type idleWorkers struct {
	sched.Scheduler
	driven bool
}

func (*idleWorkers) Now() time.Time { return time.Time{} }

func (s *idleWorkers) Drive(step sched.Step) (wake func()) {
	if s.driven {
		return func() {}
	}
	s.driven = true
	return func() { step() }
}

func cpu(n int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(n, resource.DecimalSI)}
}

// newFleet has ten CPUs. granted is the last agent's checkpoint.
func newFleet(records map[string]plan.Record, granted map[types.UID]int64) *Fleet {
	books, node := ledger.New(ledger.Options{Wake: func(types.UID) {}}), &v1.Node{Status: v1.NodeStatus{Allocatable: cpu(10)}}
	node.Status.Allocatable[v1.ResourcePods] = resource.MustParse("100")
	books.SetNode(admit.NodeInfo{Object: node})
	return New(&worker.Env{Scheduler: &idleWorkers{}}, NewIndex(), books, Past{
		Records: records, UserIDs: func(types.UID) *podspec.IDRange { return nil },
		Spared: func(uid types.UID) bool { return uid == "spared" },
		Admitted: func(pod *v1.Pod) *v1.Pod {
			if n, known := granted[pod.UID]; known {
				return asking(pod.UID, n)
			}
			return nil
		},
	})
}

func asking(uid types.UID, cpus int64) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: uid, Name: string(uid), Annotations: map[string]string{}},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "c", Resources: v1.ResourceRequirements{Requests: cpu(cpus)}}}},
	}
}

func fromFile(pod *v1.Pod) *v1.Pod {
	pod.Annotations[podspec.SourceAnnotation] = podspec.SourceFile
	return pod
}

func running(sources map[types.UID]string) cri.Listing {
	listing := cri.Listing{}
	for uid, source := range sources {
		listing[uid] = cri.Listed{Sandboxes: []*runtimeapi.PodSandbox{{Annotations: map[string]string{podspec.SourceAnnotation: source}}}}
	}
	return listing
}

func TestWithoutAnAPIServerOnlyStaticPodsAreCleared(t *testing.T) {
	const ofAServer, ofAManifest = "3f1c2a9e-0b7d-4c58-9a31-5e6f7a8b9c0d", "3f1c2a9e0b7d4c589a315e6f7a8b9c0d"
	f := newFleet(map[string]plan.Record{"api-record": {Source: podspec.SourceAPI}, "file-record": {Source: podspec.SourceFile}}, nil)
	f.Found([]Trace{{UID: ofAServer}, {UID: ofAManifest}})
	f.Listed(running(map[types.UID]string{"api-sandbox": podspec.SourceAPI, "file-sandbox": podspec.SourceFile}), true)
	f.DoWithoutAPI()
	f.SetPods(podspec.SourceFile, nil)
	f.SetPods(podspec.SourceHTTP, nil)
	if cleared := slices.Sorted(maps.Keys(f.members)); !slices.Equal(cleared, []types.UID{ofAManifest, "file-record", "file-sandbox"}) {
		t.Errorf("cleared %v", cleared)
	}
}

func TestTakingOverGrantsNoResizeThatLacksRoom(t *testing.T) {
	deferred := func() *v1.Pod {
		pod := asking("a-grower", 8)
		pod.Status.Conditions = []v1.PodCondition{{Type: v1.PodResizePending}}
		pod.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "c", Resources: &v1.ResourceRequirements{Requests: cpu(4)}}}
		return pod
	}
	podLevel := deferred()
	podLevel.Spec.Resources, podLevel.Status.Resources = &v1.ResourceRequirements{Requests: cpu(8)}, &v1.ResourceRequirements{Requests: cpu(4)}
	mirror := fromFile(asking("mirror", 4))
	mirror.Annotations[v1.MirrorPodAnnotationKey] = "spared"
	for name, c := range map[string]struct {
		api     []*v1.Pod
		files   []*v1.Pod
		other   types.UID // it has four CPUs
		source  string    // its sandbox's, if it has one
		records map[string]plan.Record
		granted map[types.UID]int64
	}{
		"a static pod's manifest is read late": {api: []*v1.Pod{deferred()}, files: []*v1.Pod{fromFile(asking("other", 4))}, other: "other", source: podspec.SourceFile},
		"a static pod's manifest is refused":   {api: []*v1.Pod{deferred(), mirror}, other: "spared", source: podspec.SourceFile},
		"a younger pod has not begun":          {api: []*v1.Pod{deferred(), asking("other", 4)}, other: "other"},
		"the resize is of the whole pod":       {api: []*v1.Pod{podLevel, asking("other", 4)}, other: "other", source: podspec.SourceAPI},
		"only the checkpoint tells": {
			api: []*v1.Pod{asking("a-grower", 8), asking("other", 4)}, other: "other", source: podspec.SourceAPI, granted: map[types.UID]int64{"a-grower": 4},
		},
		"the other agent grew a pod since its record": {
			api: []*v1.Pod{deferred(), asking("other", 4)}, other: "other", source: podspec.SourceAPI, granted: map[types.UID]int64{"other": 4},
			records: map[string]plan.Record{"other": {Source: podspec.SourceAPI, Allocation: plan.Allocate(asking("other", 1), nil)}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, sandboxes := newFleet(c.records, c.granted), map[types.UID]string{"a-grower": podspec.SourceAPI}
			if c.source != "" {
				sandboxes[c.other] = c.source
			}
			f.Listed(running(sandboxes), true)
			f.SetPods(podspec.SourceAPI, c.api)
			f.SetPods(podspec.SourceFile, c.files)
			f.SetPods(podspec.SourceHTTP, nil)
			expect := func(uid types.UID, want int64) {
				t.Helper()
				if grant := f.ledger.Grant(uid); grant.Allocation == nil || grant.Allocation.Claim.Requests.Cpu().Value() != want {
					t.Errorf("%s has %+v, want %d CPUs", uid, grant.Allocation, want)
				}
			}
			expect("a-grower", 4)
			expect(c.other, 4)
			f.ledger.Release(c.other)
			expect("a-grower", 8)
		})
	}
}

func TestResizesFromBeforeTheStartAreTakenInOrder(t *testing.T) {
	urgent, guaranteed := asking("z-wins", 6), asking("z-wins", 6)
	urgent.Spec.Priority, guaranteed.Status.QOSClass = new(int32(1)), v1.PodQOSGuaranteed
	for name, winner := range map[string]*v1.Pod{"by priority": urgent, "by class": guaranteed} {
		// Two CPUs are free, and two more once "shrinks" has had its turn.
		f := newFleet(nil, map[types.UID]int64{"grows": 2, "shrinks": 4, "z-wins": 2})
		f.SetPods(podspec.SourceAPI, []*v1.Pod{asking("grows", 4), asking("shrinks", 2), winner})
		if holdup := f.ledger.Grant("z-wins").Holdup; holdup.Kind != 0 {
			t.Errorf("%s: %v", name, holdup)
		}
	}
}
