package workload

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod/manifest"
)

// maxPodBytes bounds what replicas multiply a template to.
const maxPodBytes = 32 << 20

func (b *builder) addPod(from origin, text []byte) error {
	pod, err := decode[v1.Pod](text)
	if err != nil {
		return err
	}
	return b.addGroup(group{origin: from, template: v1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}, count: 1, ownsNames: true})
}

func (b *builder) addGroup(g group) error {
	if b.replicas += int(g.count); b.replicas > manifest.MaxPods {
		return fmt.Errorf("the manifests ask for more than the limit of %d pods", manifest.MaxPods)
	}
	if b.podBytes += int(g.count) * g.template.Size(); b.podBytes > maxPodBytes {
		return fmt.Errorf("the pods' specs come to more than the limit of %d MiB", maxPodBytes>>20)
	}
	for i := range g.claims {
		if err := b.checkClaim(g.origin, &g.claims[i].Spec); err != nil {
			return fmt.Errorf("spec.volumeClaimTemplates[%d].%w", i, err)
		}
	}
	b.doWithoutCluster(g.origin, &g.template.Spec)
	b.groups = append(b.groups, g)
	return nil
}

// doWithoutCluster drops the wishes for another node, which would leave a pod waiting for ever. Those for another
// system or architecture stay, since such a pod could not work here.
func (b *builder) doWithoutCluster(from origin, spec *v1.PodSpec) {
	selectors := len(spec.NodeSelector)
	maps.DeleteFunc(spec.NodeSelector, func(key, _ string) bool { return key != v1.LabelOSStable && key != v1.LabelArchStable })
	b.notes.fields(noScheduler, from, map[string]bool{
		"nodeSelector": len(spec.NodeSelector) < selectors, "nodeName": spec.NodeName != "" && spec.NodeName != b.NodeName,
		"affinity": spec.Affinity != nil && *spec.Affinity != v1.Affinity{}, "topologySpreadConstraints": len(spec.TopologySpreadConstraints) > 0,
	})
	spec.Affinity, spec.TopologySpreadConstraints = nil, nil
	automount := spec.AutomountServiceAccountToken
	if automount == nil && cmp.Or(spec.ServiceAccountName, spec.DeprecatedServiceAccount, "default") != "default" || automount != nil && *automount {
		b.notes.add(noToken, from.String())
	}
}

// makePods comes last, when all claims and names are known.
func (b *builder) makePods() error {
	ordered := slices.Clone(b.groups)
	slices.SortStableFunc(ordered, func(x, y group) int { return podspec.TrueFirst(x.ownsNames, y.ownsNames) })
	taken := map[string]origin{} // by full name, and by UID
	for _, g := range ordered {
		for index := g.first; index < g.first+g.count; index++ {
			name := fmt.Sprintf("%s-%d", g.name, index)
			if g.kind == "Pod" {
				name = g.name
			} else if _, clash := taken[g.namespace+"/"+name]; clash && !g.ownsNames { // a chart often gives all its objects one name
				name = fmt.Sprintf("%s-%s-%d", g.name, strings.ToLower(g.kind), index)
			}
			pod, err := b.makePod(&g, name, index)
			if err != nil && g.kind != "Pod" {
				err = fmt.Errorf("spec.template: %w", err)
			}
			if err != nil {
				return g.fault(err)
			}
			for _, mark := range [][2]string{{"metadata.name", podspec.FullName(pod)}, {"metadata.uid", string(pod.UID)}} {
				if other, clash := taken[mark[1]]; clash {
					return g.fault(fmt.Errorf("%s: %s is also that of a pod of %s in %s", mark[0], mark[1], other, other.file))
				}
				taken[mark[1]] = g.origin
			}
			b.set.Pods, b.set.Owners[podspec.FullName(pod)] = append(b.set.Pods, pod), g.name
		}
	}
	return nil
}

func (b *builder) makePod(g *group, name string, index int32) (*v1.Pod, error) {
	written := g.replica(name, index)
	if err := b.claimsToFolders(g, written); err != nil {
		return nil, err
	}
	pod, err := manifest.WithObjects(written, b.NodeName)
	if err != nil {
		return nil, err
	}
	if path, why := admit.RefusedField(&pod.Spec); path != "" {
		return nil, fmt.Errorf("%s is not supported: %s", path, why)
	}
	digest := manifest.Digest(pod)
	pod.UID, pod.Status.Phase = cmp.Or(pod.UID, types.UID(digest)), v1.PodPending
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, podspec.SourceAnnotation, podspec.SourceFile)
	pod.Annotations[podspec.HashAnnotation], pod.Annotations[podspec.ManifestAnnotation] = string(pod.UID), digest
	return pod, nil
}
