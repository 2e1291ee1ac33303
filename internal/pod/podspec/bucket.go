package podspec

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// PriorityBucket is the pod's priority as a label of metrics.
func PriorityBucket(pod *v1.Pod) string {
	switch priority := ptr.Deref(pod.Spec.Priority, 0); {
	case priority >= 2e9:
		return "system-critical"
	case priority >= 1e5:
		return "high"
	case priority > 0:
		return "medium"
	case priority == 0:
		return "normal"
	case priority > -1000:
		return "low"
	}
	return "very-low"
}
