package crispec

import (
	"encoding/json"
	"maps"
	"strconv"

	v1 "k8s.io/api/core/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/pod/podspec"
)

const deletionGraceAnnotation = "io.kubernetes.pod.deletionGracePeriod"

func podLabels(pod *v1.Pod) map[string]string {
	return map[string]string{
		kubelettypes.KubernetesPodNameLabel:      pod.Name,
		kubelettypes.KubernetesPodNamespaceLabel: pod.Namespace,
		kubelettypes.KubernetesPodUIDLabel:       string(pod.UID),
	}
}

func containerLabels(pod *v1.Pod, c *v1.Container) map[string]string {
	labels := podLabels(pod)
	labels[kubelettypes.KubernetesContainerNameLabel] = c.Name
	return labels
}

// containerAnnotations holds all that an agent needs to recognise an instance, and to stop it without its pod.
func containerAnnotations(pod *v1.Pod, instance Instance, fromPlugins map[string]string) (map[string]string, error) {
	c := instance.Container
	annotations := map[string]string{}
	maps.Copy(annotations, fromPlugins)
	annotations[podspec.ContainerHashAnnotation] = podspec.ContainerHash(c)
	annotations[podspec.RestartCountAnnotation] = strconv.Itoa(int(instance.Attempt))
	annotations[podspec.StreakAnnotation] = strconv.Itoa(int(instance.Streak))
	annotations[podspec.TerminationPathAnnotation] = c.TerminationMessagePath
	annotations[podspec.TerminationPolicyAnnotation] = string(c.TerminationMessagePolicy)
	setSeconds(annotations, podspec.GraceAnnotation, pod.Spec.TerminationGracePeriodSeconds)
	setSeconds(annotations, deletionGraceAnnotation, pod.DeletionGracePeriodSeconds)

	structured := map[string]any{} // API values of several types, all bound for JSON
	if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
		structured[podspec.PreStopAnnotation] = c.Lifecycle.PreStop
	}
	if len(c.Ports) > 0 {
		structured[podspec.PortsAnnotation] = c.Ports
	}
	if resources := podspec.Resources(pod, c); len(resources.Requests)+len(resources.Limits) > 0 {
		structured[podspec.ResourcesAnnotation] = resources
	}
	for key, value := range structured {
		text, err := json.Marshal(value)
		if err != nil {
			return nil, misconfigured("encode %s: %v", key, err)
		}
		annotations[key] = string(text)
	}
	return annotations, nil
}

func setSeconds(annotations map[string]string, key string, seconds *int64) {
	if seconds != nil {
		annotations[key] = strconv.FormatInt(*seconds, 10)
	}
}
