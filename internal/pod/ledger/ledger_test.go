package ledger

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

const cores = 10

func cpu(n int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(n, resource.DecimalSI)}
}

func nodeWith(labels map[string]string) admit.NodeInfo {
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", Labels: labels}}
	node.Status.Allocatable = cpu(cores)
	node.Status.Allocatable[v1.ResourcePods] = resource.MustParse("100")
	return admit.NodeInfo{Object: node}
}

func newLedger(options Options) *Ledger {
	options.Wake = func(types.UID) {}
	l := New(options)
	l.SetNode(nodeWith(nil))
	return l
}

func pod(name string, n int64, edits ...func(*v1.Pod)) *v1.Pod {
	p := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: v1.PodSpec{
		NodeName: "node", Containers: []v1.Container{{Name: "c", Resources: v1.ResourceRequirements{Requests: cpu(n)}}},
	}}
	for _, edit := range edits {
		edit(p)
	}
	return p
}

func static(p *v1.Pod) {
	p.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
}

func expect(t *testing.T, l *Ledger, want map[types.UID]string) {
	t.Helper()
	for uid, state := range want {
		got := "waiting"
		switch grant := l.Grant(uid); {
		case grant.Verdict != nil:
			got = grant.Verdict.Reason
		case grant.Allocation != nil:
			got = fmt.Sprint(grant.Allocation.Claim.Requests.Cpu(), grant.Holdup.ResizeReason())
		}
		if got != state {
			t.Errorf("%s: got %s, want %s", uid, got, state)
		}
	}
}

func TestPodWaitsForRoomThatIsBeingGivenUp(t *testing.T) {
	l := newLedger(Options{})
	l.Update(pod("old", 8))
	l.Update(pod("early", 4))
	l.End("old")
	l.Update(pod("late", 4))
	l.Update(pod("small", 2))
	expect(t, l, map[types.UID]string{"early": "OutOfcpu", "late": "waiting", "small": "2"})
	l.Release("old")
	expect(t, l, map[types.UID]string{"late": "4"})
}

func TestStaticPodPreemptsAndKeepsTheRoom(t *testing.T) {
	l := newLedger(Options{})
	l.Update(pod("etcd", 4, static))
	l.Update(pod("big", 4))
	l.Update(pod("small", 1))
	l.Update(pod("needy", 5, static))
	l.Update(pod("sneak", 1))
	expect(t, l, map[types.UID]string{"etcd": "4", "big": "Preempting", "small": "1", "needy": "waiting", "sneak": "OutOfcpu"})
	l.Release("big")
	l.Update(pod("hopeless", 2, static))
	expect(t, l, map[types.UID]string{"needy": "5", "small": "1", "hopeless": "waiting"})
	if l.Evict("etcd", podspec.Verdict{Reason: podspec.ReasonEvicted}) {
		t.Error("a static pod was evicted")
	}
}

func TestEditedStaticPodWaitsForItsOldSelf(t *testing.T) {
	l := newLedger(Options{})
	old := pod("web", 1, static)
	l.Restore("v1", plan.Record{Name: "web", Source: podspec.SourceFile, Allocation: plan.Allocate(old, nil)})
	l.Update(old)
	if l.Grant("web").Holdup.Kind != plan.BehindOlderSelf {
		t.Errorf("got %+v", l.Grant("web"))
	}
	l.Release("v1")
	expect(t, l, map[types.UID]string{"web": "1"})
}

func TestRunningPodsAreNeverRejected(t *testing.T) {
	l := newLedger(Options{})
	found := pod("found", cores+1, func(p *v1.Pod) { p.Spec.NodeSelector = map[string]string{"lost": "label"} })
	l.Adopt(found, nil)
	l.Update(found)
	expect(t, l, map[types.UID]string{"found": "11"})
}

func TestResize(t *testing.T) {
	l := newLedger(Options{})
	l.Update(pod("a", 4))
	l.Update(pod("b", 4))
	l.Update(pod("a", 11))
	expect(t, l, map[types.UID]string{"a": "4Infeasible"})
	l.Update(pod("a", 7))
	expect(t, l, map[types.UID]string{"a": "4Deferred"})
	l.Update(pod("b", 3))
	expect(t, l, map[types.UID]string{"a": "7", "b": "3"})
}

func TestDeferredResizesGoByPriorityThenClassThenAge(t *testing.T) {
	l := newLedger(Options{})
	edits := map[string]func(*v1.Pod){
		"old": func(*v1.Pod) {}, "young": func(*v1.Pod) {},
		"guaranteed": func(p *v1.Pod) { p.Status.QOSClass = v1.PodQOSGuaranteed },
		"urgent":     func(p *v1.Pod) { p.Spec.Priority = new(int32(1)) },
	}
	l.Update(pod("large", 6))
	for _, size := range []int64{1, 2} {
		for _, name := range []string{"old", "young", "guaranteed", "urgent"} {
			l.Update(pod(name, size, edits[name]))
		}
	}
	for i, next := range []types.UID{"urgent", "guaranteed", "old", "young"} {
		expect(t, l, map[types.UID]string{next: "1Deferred"})
		l.Update(pod("large", int64(5-i)))
		expect(t, l, map[types.UID]string{next: "2"})
	}
}

func TestAProtectedPodPreemptsInOrderToGrow(t *testing.T) {
	l := newLedger(Options{})
	critical := func(p *v1.Pod) { p.Spec.PriorityClassName = podspec.NodeCriticalClass }
	l.Update(pod("dns", 2, critical))
	l.Update(pod("big", 4))
	l.Update(pod("small", 2))
	l.Update(pod("dns", 8, critical))
	l.Update(pod("sneak", 2))
	expect(t, l, map[types.UID]string{"dns": "2Deferred", "big": "Preempting", "small": "2", "sneak": "OutOfcpu"})
	l.Release("big")
	expect(t, l, map[types.UID]string{"dns": "8", "small": "2"})
}

func TestAResizeThatIsTakenBackStopsWaiting(t *testing.T) {
	l := newLedger(Options{})
	l.Update(pod("a", 4))
	l.Update(pod("b", 4))
	l.Update(pod("a", 7))
	l.Update(pod("a", 4))
	l.Release("b")
	expect(t, l, map[types.UID]string{"a": "4"})
}

func TestEditsOfAStaticPodStartOneAtATime(t *testing.T) {
	l := newLedger(Options{})
	named := func(p *v1.Pod) { p.Name = "web" }
	for _, uid := range []string{"v1", "v2", "v3", "v4"} {
		l.Update(pod(uid, 1, static, named))
	}
	l.Update(pod("of-the-api", 1, named))
	expect(t, l, map[types.UID]string{"v1": "1", "v2": "waiting", "v3": "waiting", "of-the-api": "1"})
	l.End("v2")
	l.End("v1")
	expect(t, l, map[types.UID]string{"v3": "waiting"})
	l.Release("v1")
	expect(t, l, map[types.UID]string{"v2": "waiting", "v3": "1", "v4": "waiting"})
}

func TestNodeIsReadAgainBeforeRejectingOnLabels(t *testing.T) {
	var answers []func()
	l := newLedger(Options{Refresh: func(done func()) { answers = append(answers, done) }})
	for _, disk := range []string{"fast", "slow"} {
		l.Update(pod(disk, 1, func(p *v1.Pod) { p.Spec.NodeSelector = map[string]string{"disk": disk} }))
	}
	expect(t, l, map[types.UID]string{"fast": "waiting", "slow": "waiting"})
	l.SetNode(nodeWith(map[string]string{"disk": "fast"}))
	for _, done := range answers {
		done()
	}
	expect(t, l, map[types.UID]string{"fast": "1", "slow": "NodeAffinity"})
}

func TestOnlyAHastierVerdictFollowsAnother(t *testing.T) {
	l := newLedger(Options{})
	l.Update(pod("a", 1))
	for i, c := range []struct {
		grace int64
		want  bool
	}{{30, true}, {30, false}, {0, true}, {5, false}} {
		if got := l.Evict("a", podspec.Verdict{Grace: &c.grace}); got != c.want {
			t.Errorf("eviction %d: got %t", i, got)
		}
	}
}

func TestNothingIsGivenTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := newLedger(Options{UserIDs: UserIDPool{First: 100, PerPod: 10, Ranges: 2}})
		released := map[types.UID]bool{}
		uids := []types.UID{"static", "own-users-1", "own-users-2", "own-users-3", "a", "b"}
		some := rapid.SampledFrom(uids)
		t.Repeat(map[string]func(*rapid.T){
			"update": func(t *rapid.T) {
				p := pod(string(some.Draw(t, "pod")), rapid.Int64Range(1, cores+1).Draw(t, "cpu"))
				if p.Name == "static" {
					static(p)
				} else if len(p.Name) > 1 {
					p.Spec.HostUsers = new(false)
				}
				l.Update(p)
			},
			"end":     func(t *rapid.T) { l.End(some.Draw(t, "pod")) },
			"release": func(t *rapid.T) { uid := some.Draw(t, "pod"); l.Release(uid); released[uid] = true },
			"forget":  func(t *rapid.T) { uid := some.Draw(t, "pod"); l.Forget(uid); delete(released, uid) },
			"": func(t *rapid.T) {
				var granted int64
				ranges := map[podspec.IDRange]bool{}
				for _, uid := range uids {
					if allocation := l.Grant(uid).Allocation; allocation != nil && !released[uid] {
						granted += allocation.Claim.Requests.Cpu().Value()
						if ids := allocation.UserIDs; ids != nil {
							if ranges[*ids] {
								t.Fatalf("user IDs %v were given twice", ids)
							}
							ranges[*ids] = true
						}
					}
				}
				if requested, _ := l.Usage(); granted > cores || granted != requested.Cpu().Value() {
					t.Fatalf("granted %d of %d cores, and the books say %s", granted, cores, requested.Cpu())
				}
				if verdict := l.Grant("static").Verdict; verdict != nil {
					t.Fatalf("the static pod got %+v", verdict)
				}
			},
		})
	})
}

func TestAPodWhoseSpecIsLostIsNotEvicted(t *testing.T) {
	l := newLedger(Options{})
	l.Adopt(pod("known", 1), nil)
	l.AdoptSketch(pod("sketch", 0), nil)
	for uid, want := range map[types.UID]bool{"known": true, "sketch": false} {
		if got := l.Evict(uid, podspec.Verdict{Reason: podspec.ReasonEvicted}); got != want {
			t.Errorf("%s was evicted: %t", uid, got)
		}
	}
}
