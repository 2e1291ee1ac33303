package report_test

import (
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/report"
)

func TestOneWritePerChangeAndNoneWhenSteady(t *testing.T) {
	w := apiWorld(t)
	for _, next := range []v1.PodStatus{pending(), running()} {
		w.want(next)
		w.must("something is owed", !w.r.Settled())
		w.expect(0, "patch")
		w.want(next)
		w.expect(time.Hour, "")
	}
	w.must("the old reason is gone", w.condition(v1.PodReady).Reason == "")
	w.must("nothing is owed", w.r.Settled())
}

func TestARestartedAgentWritesNothing(t *testing.T) {
	w := apiWorld(t)
	w.want(running())
	w.run(time.Minute)
	w.r = newReporter()
	w.r.Saw(w.pod)
	w.want(status(v1.PodRunning, v1.ConditionTrue, w.now))
	w.expect(time.Hour, "")
}

func TestAFlapInAnOutageMovesTheTransitionTime(t *testing.T) {
	w := apiWorld(t)
	w.want(running())
	w.run(time.Minute)
	w.before = func(report.Verb) error { return errDown }
	w.want(status(v1.PodRunning, v1.ConditionFalse, w.now))
	attempts := strings.Count(w.run(10*time.Minute), "patch")
	w.must("it backs off", attempts < 130)
	w.must("it says why", strings.Contains(w.r.Trouble(), "connection refused"))
	again := w.now
	w.want(status(v1.PodRunning, v1.ConditionTrue, again))
	w.before = nil
	w.expect(5*time.Second, "patch")
	w.must("the time is the flap's", w.condition(v1.PodReady).LastTransitionTime.Time.Equal(again) && w.r.Trouble() == "")
}

func TestBriefStatus(t *testing.T) {
	brief := func(w *world, ip string) {
		s := pending()
		s.PodIP = ip
		w.r.Want(w.now, report.Wish{Pod: w.own, Status: s, Brief: true})
	}
	t.Run("a quick start takes one write", func(t *testing.T) {
		w := apiWorld(t)
		brief(w, "")
		w.expect(900*time.Millisecond, "")
		w.want(running())
		w.expect(0, "patch")
	})
	t.Run("a slow start shows after a second, then every ten", func(t *testing.T) {
		w := apiWorld(t)
		brief(w, "")
		w.expect(900*time.Millisecond, "")
		brief(w, "")
		w.expect(100*time.Millisecond, "patch")
		w.expect(time.Minute, "")
		brief(w, "10.0.0.1")
		w.expect(9*time.Second, "")
		w.expect(time.Second, "patch")
	})
	t.Run("bad news that was not yet sent is not held back", func(t *testing.T) {
		w := apiWorld(t)
		w.want(running())
		w.run(0)
		w.want(pending())
		brief(w, "10.0.0.1")
		w.expect(0, "patch")
	})
	t.Run("a clock set back does not stretch the hold", func(t *testing.T) {
		w := apiWorld(t)
		brief(w, "")
		w.now = w.now.Add(-time.Hour)
		w.expect(time.Second, "patch")
	})
}

func TestConflicts(t *testing.T) {
	count := 0
	meddle := func(w *world) {
		count++
		w.edit(setCondition(v1.PodCondition{Type: "example.com/Count", Message: strconv.Itoa(count)}))
	}
	for name, c := range map[string]struct {
		deaf, busy bool
		want       string
	}{
		"with a stale watch":              {true, false, "patch get patch"},
		"with a writer that always races": {true, true, "patch get patch get patch get patch patch-phase"},
	} {
		t.Run(name, func(t *testing.T) {
			w := apiWorld(t)
			w.deaf = c.deaf
			meddle(w)
			if c.busy {
				w.before = func(report.Verb) error { meddle(w); return nil }
			}
			w.want(running())
			w.expect(0, c.want)
			w.must("both writes stand", w.pod.Status.Phase == v1.PodRunning && w.condition("example.com/Count").Message == strconv.Itoa(count))
		})
	}
	for _, last := range []int{7, 8} {
		t.Run("a phase that turns terminal just before request "+strconv.Itoa(last)+" stands", func(t *testing.T) {
			w := apiWorld(t)
			w.deaf = true
			requests := 0
			w.before = func(report.Verb) error {
				if requests++; requests == last {
					w.edit(func(p *v1.Pod) { p.Status.Phase, p.Status.Reason = v1.PodFailed, "NodeLost" })
				}
				meddle(w)
				return nil
			}
			w.want(running())
			w.run(time.Minute)
			w.must("still Failed", w.pod.Status.Phase == v1.PodFailed && w.pod.Status.Reason == "NodeLost")
			w.must("not Ready", w.condition(v1.PodReady).Status == v1.ConditionFalse)
		})
	}
	t.Run("drift just before the phase's own patch is repaired", func(t *testing.T) {
		w := apiWorld(t)
		w.deaf = true
		w.before = func(verb report.Verb) error {
			if meddle(w); verb == report.Phase {
				w.before = nil
				w.edit(setCondition(v1.PodCondition{Type: v1.PodReady, Status: v1.ConditionUnknown}))
			}
			return nil
		}
		w.want(running())
		w.run(time.Minute)
		w.must("Ready", w.condition(v1.PodReady).Status == v1.ConditionTrue)
	})
	t.Run("a newer watched copy saves the GET", func(t *testing.T) {
		w := apiWorld(t)
		w.before = func(report.Verb) error { w.before = nil; meddle(w); w.watch(); return nil }
		w.want(running())
		w.expect(0, "patch patch")
	})
}

func TestDriftIsRepairedButARivalIsNotRaced(t *testing.T) {
	w := apiWorld(t)
	w.want(running())
	w.run(time.Minute)
	unready := setCondition(v1.PodCondition{Type: v1.PodReady, Status: v1.ConditionFalse})
	w.edit(unready)
	w.expect(0, "patch")
	w.must("Ready again", w.condition(v1.PodReady).Status == v1.ConditionTrue)
	w.edit(unready)
	w.expect(900*time.Millisecond, "")
	w.expect(100*time.Millisecond, "patch")
}

func TestFieldsThatTheServerDropsAreNotSentForever(t *testing.T) {
	w := apiWorld(t)
	w.admit = func(pod *v1.Pod) {
		pod.Status.ObservedGeneration = 0
		for i := range pod.Status.ContainerStatuses {
			pod.Status.ContainerStatuses[i].User = nil
		}
	}
	s := running()
	s.ContainerStatuses[0].User = &v1.ContainerUser{}
	w.want(s)
	w.expect(time.Hour, "patch")
	w.edit(func(pod *v1.Pod) { pod.Labels = map[string]string{"a": "b"} })
	w.expect(time.Hour, "")
	w.edit(func(pod *v1.Pod) { pod.Status.ContainerStatuses[0].Ready = false })
	w.expect(time.Hour, "patch")
}

func TestWhatOthersOwnSurvives(t *testing.T) {
	w := apiWorld(t)
	scheduled := metav1.NewTime(epoch.Add(-time.Hour))
	w.edit(setCondition(v1.PodCondition{Type: v1.PodScheduled, Status: v1.ConditionTrue, LastTransitionTime: scheduled}))
	w.edit(setCondition(v1.PodCondition{Type: v1.DisruptionTarget, Status: v1.ConditionTrue, Reason: "PreemptionByScheduler"}))
	w.edit(func(pod *v1.Pod) { pod.Status.ObservedGeneration = 5 })
	s := running()
	s.QOSClass = v1.PodQOSGuaranteed
	w.want(s)
	w.expect(time.Hour, "patch")
	w.must("scheduled when it was", w.condition(v1.PodScheduled).LastTransitionTime.Time.Equal(scheduled.Time))
	w.must("still a target", w.condition(v1.DisruptionTarget).Reason == "PreemptionByScheduler")
	w.must("the server's class, and no lower generation", w.pod.Status.QOSClass == v1.PodQOSBurstable && w.pod.Status.ObservedGeneration == 5)
}

func TestATerminalPhaseIsNeverLeft(t *testing.T) {
	w := apiWorld(t)
	w.deaf = true
	w.edit(func(pod *v1.Pod) { pod.Status.Phase, pod.Status.Reason = v1.PodFailed, "NodeLost" })
	w.want(running())
	w.expect(time.Hour, "patch get patch")
	w.must("still Failed", w.pod.Status.Phase == v1.PodFailed && w.pod.Status.Reason == "NodeLost")
	w.must("not Ready", w.condition(v1.PodReady).Status == v1.ConditionFalse)
}

func TestDeletionFollowsTheFinalStatus(t *testing.T) {
	for _, finalizers := range [][]string{nil, {"example.com/hold"}} {
		w := apiWorld(t)
		w.r.Want(w.now, report.Wish{Pod: w.own, Status: running(), Cleared: true})
		w.edit(func(pod *v1.Pod) { pod.Finalizers = finalizers; terminate(pod) })
		w.expect(time.Hour, "patch")
		w.r.Want(w.now, report.Wish{Pod: w.own, Status: failed(), Cleared: true})
		w.expect(time.Hour, "patch delete")
		w.must("settled", w.r.Settled())
	}
}

func TestASuccessorOfTheSameNameIsLeftAlone(t *testing.T) {
	w := apiWorld(t)
	w.deaf = true
	w.remove()
	successor := w.add(w.own)
	w.want(running())
	w.expect(time.Hour, "patch get")
	w.deaf = false
	w.expect(time.Hour, "")
	w.must("untouched", w.pod.ResourceVersion == successor.ResourceVersion && w.r.Copy() == nil && w.r.Settled())
}

func TestAProxysNotFoundDoesNotEndReporting(t *testing.T) {
	w := apiWorld(t)
	w.before = func(report.Verb) error {
		w.before = nil
		return apierrors.NewGenericServerResponse(http.StatusNotFound, "patch", pods, "web", "no backend", 0, true)
	}
	w.want(running())
	w.expect(time.Second, "patch patch")
}

func TestReportingGoesOnAfterEtcdIsRestored(t *testing.T) {
	w := apiWorld(t)
	backup := w.pod
	w.want(pending())
	w.run(0)
	w.pod, w.version = backup, 1
	w.want(running())
	w.expect(time.Hour, "patch get patch")
	w.must("Running", w.pod.Status.Phase == v1.PodRunning)
}

func BenchmarkSteadyStep(b *testing.B) {
	w := apiWorld(b)
	w.want(running())
	w.run(0)
	for s := running(); b.Loop(); {
		w.want(s)
		w.r.Next(w.now)
	}
}
