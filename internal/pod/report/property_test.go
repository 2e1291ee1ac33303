package report_test

import (
	"context"
	"slices"
	"strconv"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"

	"cleat/internal/pod/report"
)

func drawStatus(t *rapid.T, phase v1.PodPhase) v1.PodStatus {
	ready := phase == v1.PodRunning && rapid.Bool().Draw(t, "ready")
	s := status(phase, map[bool]v1.ConditionStatus{true: v1.ConditionTrue, false: v1.ConditionFalse}[ready], epoch)
	s.Message = rapid.SampledFrom([]string{"", `a "quoted" $patch`}).Draw(t, "message")
	for _, ip := range rapid.SampledFrom([][]string{nil, {"10.0.0.1"}, {"10.0.0.2", "fd00::2"}, {"fd00::2", "10.0.0.2"}}).Draw(t, "ips") {
		s.PodIPs, s.HostIPs = append(s.PodIPs, v1.PodIP{IP: ip}), append(s.HostIPs, v1.HostIP{IP: ip})
		s.PodIP, s.HostIP = s.PodIPs[0].IP, s.HostIPs[0].IP
	}
	lists := rapid.SampledFrom([]v1.ResourceList{nil, {"cpu": resource.MustParse("1")}, {"memory": resource.MustParse("1024Mi")}})
	if s.AllocatedResources = lists.Draw(t, "allocated"); s.AllocatedResources != nil {
		s.Resources = &v1.ResourceRequirements{Requests: s.AllocatedResources, Limits: lists.Draw(t, "limits")}
	}
	if rapid.Bool().Draw(t, "resizing") {
		s.Conditions = append(s.Conditions, v1.PodCondition{
			Type: v1.PodResizePending, Status: v1.ConditionTrue, Message: s.Message, ObservedGeneration: 1, LastTransitionTime: *s.StartTime,
		})
		s.InitContainerStatuses = []v1.ContainerStatus{{Name: "init"}}
	}
	return s
}

// Whatever the order of wishes, rival writes, watch events, failures and restarts, the API ends up with the last
// wish and keeps what others wrote.
func TestStatusConverges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		static := rapid.Bool().Draw(t, "static")
		w := apiWorld(t)
		if static {
			w = staticWorld(t)
		}
		wish := report.Wish{Pod: w.own, Status: pending()}
		w.r.Want(w.now, wish)
		var flight *report.Request
		var reply *report.Reply
		var delivered []func(*report.Pod)
		foreign, marked := 0, w.own.UID
		meddle := func(*rapid.T) {
			if w.pod != nil {
				foreign, marked = foreign+1, w.pod.UID
				w.edit(setCondition(v1.PodCondition{Type: "example.com/Count", Message: strconv.Itoa(foreign)}))
				w.edit(func(pod *v1.Pod) { pod.Status.NominatedNodeName = strconv.Itoa(foreign) })
			}
		}
		advance := func(fault string) {
			switch {
			case flight == nil:
				flight, _ = w.r.Next(w.now)
			case reply == nil && fault == "fail":
				reply = &report.Reply{Err: errDown}
			case reply == nil:
				if reply = new(flight.Send(context.Background(), w)); fault == "lose reply" {
					reply = &report.Reply{Err: errDown}
				}
			default:
				w.r.Done(w.now, *reply)
				flight, reply = nil, nil
			}
		}
		endedAs := map[string]v1.PodPhase{}

		t.Repeat(map[string]func(*rapid.T){
			"wish": func(t *rapid.T) {
				phase := wish.Status.Phase
				if phase != v1.PodFailed {
					phase = rapid.SampledFrom([]v1.PodPhase{v1.PodRunning, v1.PodRunning, v1.PodPending, v1.PodFailed}).Draw(t, "phase")
				}
				wish.Status, wish.Brief = drawStatus(t, phase), rapid.Bool().Draw(t, "brief")
				w.r.Want(w.now, wish)
			},
			"request": func(t *rapid.T) {
				for range rapid.IntRange(1, 24).Draw(t, "steps") {
					fault := rapid.SampledFrom([]string{"", "race", "race", "race", "fail", "lose reply"}).Draw(t, "fault")
					if fault == "race" {
						meddle(t)
					}
					advance(fault)
				}
			},
			"watch": func(t *rapid.T) {
				for range rapid.IntRange(0, len(w.unseen)).Draw(t, "events") {
					w.unseen[0](w.r)
					delivered, w.unseen = append(delivered, w.unseen[0]), w.unseen[1:]
				}
			},
			"repeat an old event": func(t *rapid.T) {
				if len(delivered) > 0 {
					delivered[rapid.IntRange(0, len(delivered)-1).Draw(t, "which")](w.r)
				}
			},
			"drift": func(*rapid.T) {
				w.edit(setCondition(v1.PodCondition{Type: v1.PodReady, Status: v1.ConditionUnknown, Reason: "NodeLost"}))
			},
			"delete the mirror": func(t *rapid.T) {
				if static && rapid.Bool().Draw(t, "gracefully") {
					w.edit(terminate)
				} else if static {
					w.remove()
				}
			},
			"wait": func(*rapid.T) { w.now = w.now.Add(11 * time.Second) },
			"": func(*rapid.T) {
				if w.pod == nil {
					return
				}
				uid, phase := string(w.pod.UID), w.pod.Status.Phase
				w.must("a terminal phase is final", endedAs[uid] == "" || endedAs[uid] == phase)
				if phase == v1.PodFailed {
					endedAs[uid] = phase
				}
				if count := strconv.Itoa(foreign); foreign > 0 && w.pod.UID == marked {
					w.must("foreign fields survive", w.condition("example.com/Count").Message == count && w.pod.Status.NominatedNodeName == count)
				}
			},
		})

		for flight != nil {
			advance("")
		}
		w.run(5 * time.Minute)
		w.expect(time.Hour, "")
		w.must("settled", w.r.Settled() && w.pod != nil && w.pod.DeletionTimestamp == nil)
		got := w.pod.Status.DeepCopy()
		for _, c := range wish.Status.Conditions {
			w.must("condition "+string(c.Type), equality.Semantic.DeepEqual(c, w.condition(c.Type)))
		}
		own := slices.DeleteFunc(got.Conditions, func(c v1.PodCondition) bool { return c.Type == "example.com/Count" })
		w.must("no other conditions", len(own) == len(wish.Status.Conditions))
		got.Conditions, got.NominatedNodeName, got.QOSClass = wish.Status.Conditions, "", ""
		w.must("the last wish", equality.Semantic.DeepEqual(*got, wish.Status))
	})
}
