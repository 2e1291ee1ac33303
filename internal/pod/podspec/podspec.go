// Package podspec answers questions about a pod that several packages ask, so that they agree. It is pure.
package podspec

import (
	"fmt"
	"iter"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// Annotations that say where a pod came from. The agent sets them on its own copy of every pod.
const (
	SourceAnnotation = "kubernetes.io/config.source"
	SeenAnnotation   = "kubernetes.io/config.seen"
	// HashAnnotation holds a static pod's UID, on the pod and on its mirror.
	HashAnnotation = "kubernetes.io/config.hash"
	// ManifestAnnotation holds a digest of a static pod's manifest. It shows an edit even under a pinned UID.
	ManifestAnnotation = "cleat/manifest"
)

// The values of SourceAnnotation.
const (
	SourceAPI  = "api"
	SourceFile = "file"
	SourceHTTP = "http"
)

// SystemPriority is the lowest priority of the built-in system classes.
const SystemPriority = 2_000_000_000

// NodeCriticalClass names the highest built-in priority class.
const NodeCriticalClass = "system-node-critical"

// IsStatic reports whether the pod comes from a manifest rather than from the API server.
func IsStatic(pod *v1.Pod) bool {
	source := pod.Annotations[SourceAnnotation]
	return source == SourceFile || source == SourceHTTP
}

// IsMirror reports whether the API object stands for a static pod.
func IsMirror(pod *v1.Pod) bool {
	_, ok := pod.Annotations[v1.MirrorPodAnnotationKey]
	return ok
}

// Priority is what the server resolved or, failing that, what a built-in class name means.
func Priority(pod *v1.Pod) int32 {
	switch {
	case pod.Spec.Priority != nil:
		return *pod.Spec.Priority
	case pod.Spec.PriorityClassName == NodeCriticalClass:
		return SystemPriority + 1000
	case pod.Spec.PriorityClassName == "system-cluster-critical":
		return SystemPriority
	}
	return 0
}

// IsProtected reports whether the pod is exempt from eviction and preemption.
func IsProtected(pod *v1.Pod) bool { return IsStatic(pod) || Priority(pod) >= SystemPriority }

// IsTerminal reports whether a pod can never leave the phase.
func IsTerminal(phase v1.PodPhase) bool { return phase == v1.PodSucceeded || phase == v1.PodFailed }

// HasStarted reports whether the pod's status shows that some container of it was ever created on this node.
func HasStarted(pod *v1.Pod) bool {
	created := func(status v1.ContainerStatus) bool { return status.ContainerID != "" }
	return slices.ContainsFunc(pod.Status.InitContainerStatuses, created) || slices.ContainsFunc(pod.Status.ContainerStatuses, created)
}

// HasCondition reports whether the pod's status lists a condition of that type.
func HasCondition(pod *v1.Pod, kind v1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == kind })
}

// FullName is "namespace/name".
func FullName(pod *v1.Pod) string { return pod.Namespace + "/" + pod.Name }

// Role says what part a container plays in its pod.
type Role uint8

// The roles.
const (
	Main Role = iota
	Init
	Sidecar
	Ephemeral
)

// Containers yields init containers and sidecars, then main containers, then ephemeral ones.
func Containers(pod *v1.Pod) iter.Seq2[*v1.Container, Role] {
	return func(yield func(*v1.Container, Role) bool) {
		for i := range pod.Spec.InitContainers {
			c, role := &pod.Spec.InitContainers[i], Init
			if c.RestartPolicy != nil && *c.RestartPolicy == v1.ContainerRestartPolicyAlways {
				role = Sidecar
			}
			if !yield(c, role) {
				return
			}
		}
		for i := range pod.Spec.Containers {
			if !yield(&pod.Spec.Containers[i], Main) {
				return
			}
		}
		for i := range pod.Spec.EphemeralContainers {
			if !yield((*v1.Container)(&pod.Spec.EphemeralContainers[i].EphemeralContainerCommon), Ephemeral) {
				return
			}
		}
	}
}

// Container finds a container of any role, or returns nil.
func Container(pod *v1.Pod, name string) (*v1.Container, Role) {
	for c, role := range Containers(pod) {
		if c.Name == name {
			return c, role
		}
	}
	return nil, Main
}

// FieldPath is how an event refers to a container. It is empty if the pod has none of that name.
func FieldPath(pod *v1.Pod, name string) string {
	switch c, role := Container(pod, name); {
	case c == nil:
		return ""
	case role == Main:
		return fmt.Sprintf("spec.containers{%s}", name)
	case role == Ephemeral:
		return fmt.Sprintf("spec.ephemeralContainers{%s}", name)
	}
	return fmt.Sprintf("spec.initContainers{%s}", name)
}

// IDRange is the block of host user and group IDs that a pod with its own user namespace maps to.
type IDRange struct {
	First  uint32 `json:"first"`
	Length uint32 `json:"length"`
}

// Target is a running instance, as probes and hooks address it.
type Target struct {
	Pod       *v1.Pod
	Container *v1.Container
	ID        string // the runtime's
	IP        string // the pod's first address, which on the host's network is the node's
}

// TrueFirst compares two pods, or other things, by whether each has some merit.
func TrueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// Outdates reports whether acting on an older copy of the pod would do harm: run it after its end, or go back to an earlier image.
func Outdates(pod, older *v1.Pod) bool {
	return pod.Generation != older.Generation || pod.DeletionTimestamp != nil || IsTerminal(pod.Status.Phase)
}
