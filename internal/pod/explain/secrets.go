package explain

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// A Secret's value is masked wherever it turns up. But a container can print one in an encoding of its own, or one
// that the agent never saw. So what it wrote is left out altogether for a pod that uses a Secret.
const withheld = "[withheld, as the pod uses a Secret; see --show-output]"

func usesSecret(pod *v1.Pod) bool {
	// Secret stores are inline CSI volumes.
	return len(podspec.GivenSecrets(pod)) > 0 || slices.ContainsFunc(pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.CSI != nil })
}

// quote is a failure, without what the pod itself wrote if that is withheld.
func (s *subject) quote(complaint podspec.Complaint) string {
	if s.withhold && complaint.Output != "" {
		complaint.Output = withheld
	}
	return complaint.String()
}

// startError is what the runtime said of a command that it could not start. That quotes the command with its variables
// expanded, and the mask may lack the values that an earlier run of the agent gave them.
func (s *subject) startError(c *v1.Container, ended *v1.ContainerStateTerminated) string {
	expands := slices.ContainsFunc(slices.Concat(c.Command, c.Args), func(word string) bool { return strings.Contains(word, "$(") })
	if expands && !ended.FinishedAt.After(s.SeenAt) {
		return s.quote(podspec.Complaint{Output: ended.Message})
	}
	return ended.Message
}

// masked takes the values of the pod's Secrets out of every part of an explanation that quotes others.
func (s *subject) masked(explanation Pod) Pod {
	if s.ShowOutput {
		return explanation
	}
	mask := func(text *string) { *text = s.Mask.Apply(s.pod(), *text) }
	for i := range explanation.Findings {
		mask(&explanation.Findings[i].Cause)
	}
	for i := range explanation.Timeline {
		mask(&explanation.Timeline[i].Why)
		mask(&explanation.Timeline[i].Failure)
	}
	for i := range explanation.Incidents {
		mask(&explanation.Incidents[i].Cause)
	}
	return explanation
}
