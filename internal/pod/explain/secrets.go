package explain

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// cleat's own messages never hold a Secret's value, but a container can print one from a probe, a hook or as its
// termination message. Searching such text for the value would miss it once it is encoded, or the Secret has changed.
// So it is left out altogether for a pod that uses a Secret.
const withheld = "[withheld, as the pod uses a Secret; see --show-output]"

func usesSecret(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if slices.ContainsFunc(c.Env, func(env v1.EnvVar) bool { return env.ValueFrom != nil && env.ValueFrom.SecretKeyRef != nil }) ||
			slices.ContainsFunc(c.EnvFrom, func(from v1.EnvFromSource) bool { return from.SecretRef != nil }) {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool {
		return volume.Secret != nil || volume.CSI != nil || // Secret stores are inline CSI volumes.
			volume.Projected != nil && slices.ContainsFunc(volume.Projected.Sources, func(source v1.VolumeProjection) bool { return source.Secret != nil })
	})
}

// output is a step's failure, without what the pod itself wrote if that is withheld.
func (s *subject) output(kind plan.Kind, container, failure string) string {
	if !s.withhold || failure == "" {
		return failure
	}
	c := s.container(container)
	switch probe := map[plan.Kind]*v1.Probe{plan.ProbeStartup: c.StartupProbe, plan.ProbeReadiness: c.ReadinessProbe, plan.ProbeLiveness: c.LivenessProbe}[kind]; {
	case kind == plan.PostStart || kind == plan.PreStop:
		if ours, _, more := strings.Cut(failure, ": "); more {
			return ours + ": " + withheld
		}
	case probe == nil || probe.TCPSocket != nil:
	case probe.HTTPGet != nil && !strings.Contains(failure, "malformed"): // Only that error quotes the response.
	case isOwnVerdict(failure):
	default:
		return withheld
	}
	return failure
}

// isOwnVerdict recognises what the prober says of a command that printed nothing.
func isOwnVerdict(failure string) bool {
	words := strings.TrimRight(failure, "0123456789hms")
	return words == "command exited with code " || words == "command timed out after "
}
