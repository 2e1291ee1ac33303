package report_test

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"cleat/internal/kube/kubetest"
	"cleat/internal/pod/report"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

func withEvents(t *testing.T, test func(t *testing.T, server *kubetest.Server, events *report.Events, stored func() []*v1.Event)) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		events := report.NewEvents(server.Client(), "node", 0, 0)
		go events.Run(t.Context())
		test(t, server, events, func() []*v1.Event { synctest.Wait(); return kubetest.All[v1.Event](server, "events") })
	})
}

func TestRepeatsAreCountedAndLimitedWithoutHidingOtherReasons(t *testing.T) {
	withEvents(t, func(t *testing.T, server *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		pod := staticPod("hash")
		pod.Spec.Containers = []v1.Container{{Name: "main"}}
		for range 3600 {
			events.Pod(pod, "main", v1.EventTypeWarning, "Unhealthy", "probe failed")
			time.Sleep(time.Second)
		}
		events.Pod(pod, "main", v1.EventTypeWarning, "BackOff", "restarting")
		all := stored()
		if writes := len(server.Calls()); writes > 25 || len(all) != 2 || all[0].Count < 3300 {
			t.Fatalf("%d writes made %v", writes, all)
		}
		if about := all[0].InvolvedObject; about.UID != "hash" || about.FieldPath != "spec.containers{main}" {
			t.Errorf("about %v", about)
		}

		server.Delete("events", "ns", all[1].Name) // expired
		events.Pod(pod, "main", v1.EventTypeWarning, "BackOff", "restarting")
		if all = stored(); len(all) != 2 || all[1].Count != 2 {
			t.Errorf("after expiry: %v", all)
		}
	})
}

func TestAnEventKeepsItsAnnotations(t *testing.T) {
	withEvents(t, func(t *testing.T, _ *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		events.Annotated(staticPod("hash"), map[string]string{"starved_resource": "memory"}, v1.EventTypeWarning, "Evicted", "low")
		if all := stored(); len(all) != 1 || all[0].Annotations["starved_resource"] != "memory" {
			t.Errorf("got %v", all)
		}
	})
}

func TestRoutineEventsAreGatheredButNotLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, pod := kubetest.New(t), staticPod("hash")
		events := report.NewEvents(server.Client(), "node", 0, 0)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go events.Run(ctx)
		expect := func(when string, want int) {
			t.Helper()
			if synctest.Wait(); len(kubetest.All[v1.Event](server, "events")) != want {
				t.Fatalf("%s: want %d events, have %v", when, want, kubetest.All[v1.Event](server, "events"))
			}
		}
		events.Pod(pod, "", v1.EventTypeNormal, "Pulled", "")
		expect("at once", 0)
		time.Sleep(time.Second)
		expect("a second later", 1)
		events.Pod(pod, "", v1.EventTypeNormal, "Created", "")
		events.Pod(pod, "", v1.EventTypeWarning, "Failed", "")
		expect("with a warning", 3)
		time.Sleep(time.Minute)
		events.Pod(pod, "", v1.EventTypeNormal, "Started", "")
		stop()
		expect("when the agent stops", 4)
	})
}

func TestVaryingMessagesAreFolded(t *testing.T) {
	withEvents(t, func(t *testing.T, _ *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		for i := range 100 {
			events.Node(v1.EventTypeWarning, "SystemOOM", strconv.Itoa(i))
			time.Sleep(5 * time.Minute)
		}
		all := stored()
		if last := all[len(all)-1]; len(all) != 9 || last.Count != 92 || last.Message != "(combined from similar events): 99" {
			t.Errorf("%d events, the last %v", len(all), last)
		}
	})
}

func TestAnOutageKeepsTheLatestEvents(t *testing.T) {
	withEvents(t, func(t *testing.T, server *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		server.Stop()
		for i := range 5000 {
			events.Node(v1.EventTypeNormal, "Reason"+strconv.Itoa(i), "")
			synctest.Wait()
		}
		time.Sleep(time.Hour)
		server.Start()
		time.Sleep(time.Minute)
		if all := stored(); len(all) != 1001 || all[1000].Reason != "Reason4999" {
			t.Errorf("%d events", len(all))
		}
	})
}

func TestARefusedOrOutsizedEventHoldsNothingUp(t *testing.T) {
	withEvents(t, func(t *testing.T, server *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		server.Refuse(func(call kubetest.Call) error {
			if call.Namespace == "default" {
				return apierrors.NewForbidden(pods, "", errors.New("the namespace is being terminated"))
			}
			return nil
		})
		events.Node(v1.EventTypeNormal, "Refused", "")
		pod := staticPod("hash")
		pod.Name = strings.Repeat("a.", 126) + "a"
		events.Pod(pod, "", v1.EventTypeWarning, "Unhealthy", "x"+strings.Repeat("é", 1<<20))
		all := stored()
		if len(all) != 1 || len(all[0].Message) > 5000 || !utf8.ValidString(all[0].Message) || validation.IsDNS1123Subdomain(all[0].Name) != nil {
			t.Errorf("stored %v", all)
		}
	})
}

func TestANodesEventsCarryItsUIDOnceItHasOne(t *testing.T) {
	withEvents(t, func(t *testing.T, _ *kubetest.Server, events *report.Events, stored func() []*v1.Event) {
		events.Node(v1.EventTypeNormal, "Starting", "")
		events.NodeUID = func() types.UID { return "uid" }
		events.Node(v1.EventTypeNormal, "NodeReady", "")
		if all := stored(); len(all) != 2 || all[0].InvolvedObject.UID != "node" || all[1].InvolvedObject.UID != "uid" {
			t.Errorf("got %v", all)
		}
	})
}

// shelf is a disk that may be full.
type shelf struct {
	events []*v1.Event
	full   bool
	writes int
}

func (s *shelf) Put(_ string, events []*v1.Event) error {
	if s.writes++; s.full {
		return errors.New("no space left on device")
	}
	s.events = events
	return nil
}

func (s *shelf) Delete(string) error {
	s.events = nil
	return nil
}

func TestTheFirstAndLatestWarningsOutliveTheAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, disk := kubetest.New(t), &shelf{}
		life := func(story func(*report.Events)) {
			ctx, stop := context.WithCancel(t.Context())
			events := report.NewEvents(server.Client(), "node", 0, 0)
			events.Resume(disk.events)
			go events.Run(ctx)
			go events.KeepBacklog(ctx, disk)
			story(events)
			stop()
			time.Sleep(time.Minute)
			synctest.Wait()
		}
		life(func(events *report.Events) {
			events.Node(v1.EventTypeWarning, "Online", "")
			time.Sleep(time.Minute)
			if synctest.Wait(); disk.writes > 0 {
				t.Error("a warning that was sent is written to disk")
			}
			server.Stop()
			disk.full = true
			for i := range 2000 {
				events.Node(v1.EventTypeWarning, "Reason"+strconv.Itoa(i), "")
				events.Node(v1.EventTypeNormal, "Routine"+strconv.Itoa(i), "")
			}
			time.Sleep(time.Hour)
			synctest.Wait()
			disk.full = false
			time.Sleep(time.Minute)
			if synctest.Wait(); len(disk.events) != 200 {
				t.Errorf("%d warnings are kept once the disk has room", len(disk.events))
			}
		})
		// A certificate that has expired is no reason to give up on them.
		server.Start()
		server.Refuse(func(kubetest.Call) error { return apierrors.NewUnauthorized("") })
		life(func(*report.Events) { time.Sleep(time.Hour) })
		server.Refuse(func(kubetest.Call) error { return nil })
		life(func(*report.Events) { time.Sleep(time.Minute) })

		reasons := map[string]bool{}
		for _, event := range kubetest.All[v1.Event](server, "events") {
			reasons[event.Reason] = true
		}
		if len(reasons) != 201 || !reasons["Reason0"] || !reasons["Reason99"] || !reasons["Reason1999"] || disk.events != nil {
			t.Errorf("%d events have come, and %d are still on disk", len(reasons), len(disk.events))
		}
	})
}
