package podspec

import v1 "k8s.io/api/core/v1"

// Recorder takes events. It never blocks. The type is v1.EventTypeNormal or v1.EventTypeWarning.
type Recorder interface {
	// Pod records an event about a pod or, if container is not empty, about one of its containers.
	Pod(pod *v1.Pod, container, eventType, reason, message string)
	Node(eventType, reason, message string)
}
