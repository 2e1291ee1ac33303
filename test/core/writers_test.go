package core

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube"
	"cleat/internal/pod/report"
	. "cleat/test/cluster"
)

func readinessFollowsGates(t *testing.T, c *Cluster) {
	c.Create(t, Pod("gated", Idle, HostNetwork, func(p *v1.Pod) {
		p.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "example.com/InPool"}}
	}))
	held := func(p *v1.Pod) bool { return Condition(p, v1.PodReady).Reason == "ReadinessGatesNotReady" }
	first := c.Pods.Wait(t, "gated", "waits for its gate", held)
	patchStatus(t, c, "gated", `{"conditions": [{"type": "example.com/InPool", "status": "True"}]}`)
	c.Pods.Wait(t, "gated", "is Ready", Ready)
	patchStatus(t, c, "gated", `{"conditions": [{"type": "example.com/InPool", "status": "False"}]}`)
	c.Pods.Wait(t, "gated", "waits for its gate again", held)
	c.Pods.AlwaysSince(t, first, "has ready containers", func(p *v1.Pod) bool { return Condition(p, v1.ContainersReady).Status == v1.ConditionTrue })
}

func busyWriterLosesNothingAndStarvesNothing(t *testing.T, c *Cluster) {
	c.Mark(t, "busy")
	c.Run(t, Pod("busy", Idle, HostNetwork, readyWhile("busy")))
	ctx, enough := context.WithCancel(t.Context())
	defer enough()
	written := make(chan error, 1)
	count := 0
	go func() {
		var err error
		for ; err == nil && ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			count++
			patch := fmt.Appendf(nil, `{"status": {"conditions": [{"type": "example.com/Count", "status": "True", "message": "%d"}]}}`, count)
			_, err = c.PodAPI().Patch(t.Context(), "busy", types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
		}
		written <- err
	}()
	for range 2 {
		c.Unmark(t, "busy")
		c.Pods.Wait(t, "busy", "follows its probe down", notReady)
		c.Mark(t, "busy")
		c.Pods.Wait(t, "busy", "follows its probe up", Ready)
	}
	enough()
	Must(t, <-written)

	counted := func(p *v1.Pod) int {
		n, _ := strconv.Atoi(Condition(p, "example.com/Count").Message) // 0 before the first
		return n
	}
	c.Pods.Wait(t, "busy", "has the other writer's last word", func(p *v1.Pod) bool { return counted(p) == count })
	remove(t, c, "busy")
	highest := 0
	c.Pods.Always(t, "busy", "keeps the other writer's count", func(p *v1.Pod) bool {
		highest = max(highest, counted(p))
		return counted(p) == highest
	})
}

// unguardedWriteLeavesATerminalPhase drives the reporter itself, since only so can another writer win every race.
func unguardedWriteLeavesATerminalPhase(t *testing.T, c *Cluster) {
	client, err := kube.New(c.Config)
	Must(t, err)
	for name, want := range map[string]v1.PodPhase{"outraced": v1.PodRunning, "outraced-and-failed": v1.PodFailed} {
		pod := c.Create(t, Pod(name, Idle, func(p *v1.Pod) { p.Spec.NodeName, p.Spec.SchedulerName = "", "none" }))
		reporter, now, phaseWrites := report.NewPod(func(time.Duration) time.Duration { return 0 }), time.Now(), 0
		reporter.Saw(pod)
		reporter.Want(now, report.Wish{Pod: pod, Status: v1.PodStatus{Phase: v1.PodRunning, StartTime: &pod.CreationTimestamp}})
		for race := range 30 {
			request, _ := reporter.Next(now)
			if request == nil {
				break
			}
			patchStatus(t, c, name, fmt.Sprintf(`{"conditions": [{"type": "example.com/Count", "status": "True", "message": "%d"}]}`, race))
			if request.Verb == report.Phase {
				if phaseWrites++; want == v1.PodFailed {
					patchStatus(t, c, name, `{"phase": "Failed"}`)
				}
			}
			reporter.Done(now, request.Send(t.Context(), report.NewAPI(client)))
		}
		if got := reporter.Copy().Status; got.Phase != want || got.StartTime == nil || phaseWrites != 1 || !reporter.Settled() {
			t.Errorf("%s: after %d writes of the phase, and trouble %q, the status is %v", name, phaseWrites, reporter.Trouble(), &got)
		}
		remove(t, c, name)
	}
}

func observedGenerationFollowsTheSpec(t *testing.T, c *Cluster) {
	c.Run(t, Pod("edited", Idle, HostNetwork))
	audited := patchStatus(t, c, "edited", `{"conditions": [{"type": "example.com/Audited", "status": "True", "observedGeneration": 1}]}`)
	// This touches no container, so nothing but the generation calls for a write.
	_, err := c.PodAPI().Patch(t.Context(), "edited", types.MergePatchType, []byte(`{"spec": {"activeDeadlineSeconds": 9999}}`), metav1.PatchOptions{})
	Must(t, err)
	c.Pods.Wait(t, "edited", "describes generation 2", func(p *v1.Pod) bool {
		return p.Status.ObservedGeneration == 2 && Condition(p, v1.PodReady).ObservedGeneration == 2
	})
	c.Pods.AlwaysSince(t, audited, "stamps only the node's own conditions", func(p *v1.Pod) bool {
		return Condition(p, "example.com/Audited").ObservedGeneration == 1 && p.Status.ObservedGeneration <= p.Generation
	})
	stillRuns(t, c.Node, audited)
}
