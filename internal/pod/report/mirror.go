package report

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// invalidLimit is how often a mirror may refuse a status before it is replaced.
const invalidLimit = 3

func mirrorOf(static *v1.Pod, nodeUID types.UID) *v1.Pod {
	annotations := maps.Clone(static.Annotations)
	annotations[podspec.HashAnnotation] = string(static.UID)
	annotations[v1.MirrorPodAnnotationKey] = string(static.UID)
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: static.Namespace, Name: static.Name, Labels: maps.Clone(static.Labels), Annotations: annotations,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: static.Spec.NodeName, UID: nodeUID, Controller: new(true)}},
		},
		Spec: *static.Spec.DeepCopy(),
	}
}

// ownsMirror reports whether the copy was made for this very pod, not for a forerunner or a successor of its name.
func (r *Pod) ownsMirror() bool {
	pod, hash := r.wish.Pod, r.copy.Annotations[v1.MirrorPodAnnotationKey]
	switch {
	case pod == nil:
		return hash == r.leftover
	case pod.UID == r.copy.UID:
		return true
	}
	// A manifest may pin its UID, and then only the digest shows an edit. The upstream kubelet's mirrors have none.
	ours, theirs := pod.Annotations[podspec.ManifestAnnotation], r.copy.Annotations[podspec.ManifestAnnotation]
	return hash == string(pod.UID) && (ours == theirs || ours == "" || theirs == "")
}

// mirrorServes reports whether the copy can go on carrying the static pod's status.
func (r *Pod) mirrorServes() bool {
	mirror := r.copy
	orphaned := r.nodeUID != "" && slices.ContainsFunc(mirror.OwnerReferences, func(owner metav1.OwnerReference) bool {
		return owner.Kind == "Node" && owner.UID != r.nodeUID
	})
	revived := podspec.IsTerminal(mirror.Status.Phase) && r.wish.Status.Phase != "" && !podspec.IsTerminal(r.wish.Status.Phase)
	// The server judges a status by the one before, which may be from a life of the pod that a reboot ended.
	stuck := r.invalid >= invalidLimit && len(mirror.Status.ContainerStatuses) > 0
	return r.ownsMirror() && mirror.DeletionTimestamp == nil && !orphaned && !revived && !stuck
}
