package workload

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

func (b *builder) addClaim(from origin, text []byte) error {
	claim, err := decode[v1.PersistentVolumeClaim](text)
	if err != nil {
		return err
	}
	return b.checkClaim(from, &claim.Spec)
}

// checkClaim passes over size, class and access modes: a folder does for any of them.
func (b *builder) checkClaim(from origin, spec *v1.PersistentVolumeClaimSpec) error {
	if ptr.Deref(spec.VolumeMode, v1.PersistentVolumeFilesystem) != v1.PersistentVolumeFilesystem {
		return errors.New("spec.volumeMode: must be Filesystem, as a claim is a folder")
	}
	b.notes.fields(plainFolder, from, map[string]bool{
		"dataSource": spec.DataSource != nil || spec.DataSourceRef != nil, "volumeName": spec.VolumeName != "", "selector": spec.Selector != nil,
	})
	return nil
}

// claimsToFolders makes a claim a host path, which outlives the pod, and an ephemeral one an emptyDir, which does not.
// A volume of two kinds stays one of two, for validation to refuse.
func (b *builder) claimsToFolders(g *group, pod *v1.Pod) error {
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		switch claim, ephemeral := volume.PersistentVolumeClaim, volume.Ephemeral; {
		case ephemeral != nil && volume.EmptyDir == nil:
			spec := ptr.Deref(ephemeral.VolumeClaimTemplate, v1.PersistentVolumeClaimTemplate{}).Spec
			if err := b.checkClaim(g.origin, &spec); err != nil {
				return fmt.Errorf("spec.volumes[%d].ephemeral.volumeClaimTemplate.%w", i, err)
			}
			volume.Ephemeral, volume.EmptyDir = nil, &v1.EmptyDirVolumeSource{}
		case claim != nil && volume.HostPath == nil:
			path := fmt.Sprintf("spec.volumes[%d].persistentVolumeClaim.claimName", i)
			if err := spelt(path, claim.ClaimName, validation.IsDNS1123Subdomain); err != nil {
				return err
			}
			volume.PersistentVolumeClaim = nil
			volume.HostPath = &v1.HostPathVolumeSource{Path: b.folderFor(g, pod, claim.ClaimName), Type: new(v1.HostPathDirectory)}
			if claim.ReadOnly {
				mountReadOnly(pod, volume.Name)
			}
		}
	}
	return nil
}

func (b *builder) folderFor(g *group, pod *v1.Pod, claim string) string {
	_, defined := b.definedIn[origin{"", "PersistentVolumeClaim", pod.Namespace, claim}]
	if !defined && !slices.ContainsFunc(g.claims, func(template v1.PersistentVolumeClaim) bool { return claimOf(template, pod.Name) == claim }) {
		b.notes.add(undefinedClaim, "PersistentVolumeClaim "+Label(pod.Namespace, claim))
	}
	folder := filepath.Join(b.ClaimsDir, pod.Namespace, claim)
	b.set.Folders = append(b.set.Folders, folder)
	return folder
}

func mountReadOnly(pod *v1.Pod, volume string) {
	for c := range podspec.Containers(pod) {
		for i := range c.VolumeMounts {
			if mount := &c.VolumeMounts[i]; mount.Name == volume {
				mount.ReadOnly = true
			}
		}
	}
}
