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
