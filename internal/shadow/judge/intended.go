package judge

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Intent recognises one row of docs/differences.md.
type Intent struct {
	Topic string
	shows func(*sight, Mismatch) bool
}

// lacksRoom has upstream's reasons to refuse a pod for what others hold.
var lacksRoom = []string{"NodePorts", "OutOfpods", "OutOfcpu", "OutOfmemory", "OutOfephemeral-storage"}

// Intents are the rows that can show on a live node.
var Intents = []Intent{
	{"A pod whose room or devices a stopping pod still holds", func(s *sight, m Mismatch) bool {
		justFreed := s.Now.Sub(s.RoomFreed) < s.Patience && slices.Contains(lacksRoom, s.upstream().Reason)
		return m.Field == "admission" && (s.Grant.Holdup.Kind == plan.BehindLeavingPods || m.Cleat == admits && justFreed)
	}},
	{"The status of a pod that is stopping", func(s *sight, m Mismatch) bool {
		return m.Area == Status && s.pod().DeletionTimestamp != nil && !podspec.IsTerminal(s.upstream().Phase)
	}},
	{"A container during its `postStart` hook", func(s *sight, m Mismatch) bool {
		return m.Area == Status && s.anyContainer(func(c *v1.Container, instance *plan.Instance) bool {
			return c.Lifecycle != nil && c.Lifecycle.PostStart != nil && instance.Live() && s.shown(c.Name).State.Running == nil
		})
	}},
	{"A pod that ends before all its containers have run", func(s *sight, m Mismatch) bool {
		due := m.Field == "state" && strings.HasPrefix(m.Upstream, "waiting") && m.Cleat == "terminated ContainerStatusUnknown 137"
		return podspec.IsTerminal(s.upstream().Phase) && (due || strings.HasPrefix(m.Field, "condition") && m.Cleat == "False PodFailed")
	}},
	{"An edit of a pod that has ended", func(s *sight, m Mismatch) bool {
		return m.Field == "observedGeneration" && podspec.IsTerminal(s.upstream().Phase)
	}},
	{"A container's previous run", func(_ *sight, m Mismatch) bool {
		return m.Field == "lastState" && (m.Upstream == absent || strings.Contains(m.Upstream, "ContainerStatusUnknown"))
	}},
	{"`lastState` after `RestartAllContainers`", func(_ *sight, m Mismatch) bool {
		return m.Field == "lastState" && strings.Contains(m.Upstream, "RestartingAllContainers")
	}},
	{"An evicted pod whose containers exit with 0", func(s *sight, m Mismatch) bool {
		return m.Field == "phase" && s.upstream().Reason == podspec.ReasonEvicted
	}},
	{"A resize beyond what the node has in all", func(_ *sight, m Mismatch) bool {
		return m.Upstream == "True "+v1.PodReasonDeferred && m.Cleat == "True "+v1.PodReasonInfeasible
	}},
	{"A reason such as `NodeLost` on a pod that lives", func(s *sight, m Mismatch) bool {
		return m.Field == "reason" && m.Cleat == absent && !podspec.IsTerminal(s.upstream().Phase)
	}},
	{"A pod's own `status.resources`", func(_ *sight, m Mismatch) bool {
		amount, err := resource.ParseQuantity(m.Cleat)
		belowKernelsLeast := m.Upstream == absent && err == nil && strings.HasSuffix(m.Field, ".cpu") && amount.MilliValue() <= 10
		return m.Container == "" && strings.HasPrefix(m.Field, "resources.") && (belowKernelsLeast || strings.HasPrefix(m.Field, "resources.limits.") && m.Cleat == absent)
	}},
	{"A sidecar's `hostPort`", func(s *sight, m Mismatch) bool {
		return m.Field == "port_mappings" && slices.ContainsFunc(s.pod().Spec.InitContainers, func(c v1.Container) bool { return len(c.Ports) > 0 })
	}},
}

func (s *sight) intended(m Mismatch) string {
	for _, intent := range Intents {
		if intent.shows(s, m) {
			return intent.Topic
		}
	}
	return ""
}

// anyContainer asks of those that have an instance.
func (s *sight) anyContainer(fits func(*v1.Container, *plan.Instance) bool) bool {
	for c := range podspec.Containers(s.pod()) {
		if instance := s.Runtime.Newest(c.Name); instance != nil && fits(c, instance) {
			return true
		}
	}
	return false
}
