package podspec

import (
	"iter"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// VolumeClass groups the kinds of volume that are set up alike.
type VolumeClass uint8

// The classes.
const (
	EmptyVolume      VolumeClass = iota // emptyDir
	ProjectedVolume                     // files made from API objects and the pod itself
	HostVolume                          // hostPath
	PersistentVolume                    // claims, CSI, NFS, iSCSI, and whatever admission refuses
)

// HasSource reports whether something has to be fetched before such a volume can be set up.
func (c VolumeClass) HasSource() bool { return c == ProjectedVolume || c == PersistentVolume }

// IsOwn reports whether the node makes such a volume for the pod, and deletes it with the pod.
func (c VolumeClass) IsOwn() bool { return c == EmptyVolume || c == ProjectedVolume }

// ClassOf does not take image volumes, which are the runtime's.
func ClassOf(volume *v1.Volume) VolumeClass {
	switch {
	case volume.EmptyDir != nil:
		return EmptyVolume
	case volume.ConfigMap != nil, volume.Secret != nil, volume.DownwardAPI != nil, volume.Projected != nil:
		return ProjectedVolume
	case volume.HostPath != nil:
		return HostVolume
	}
	return PersistentVolume
}

// UsedVolume is a volume that the node has to set up.
type UsedVolume struct {
	*v1.Volume
	Class         VolumeClass
	OnlyEphemeral bool // no other container uses it
}

// UsedVolumes leaves out image volumes, and those that no container uses.
func UsedVolumes(pod *v1.Pod) iter.Seq[UsedVolume] {
	return func(yield func(UsedVolume) bool) {
		for i := range pod.Spec.Volumes {
			volume := &pod.Spec.Volumes[i]
			role, used := firstUser(pod, volume.Name)
			if used && volume.Image == nil && !yield(UsedVolume{volume, ClassOf(volume), role == Ephemeral}) {
				return
			}
		}
	}
}

func firstUser(pod *v1.Pod, volume string) (role Role, used bool) {
	for c, role := range Containers(pod) {
		if Uses(c, volume) {
			return role, true
		}
	}
	return Main, false
}

// Volume returns the pod's volume of that name, or nil.
func Volume(pod *v1.Pod, name string) *v1.Volume {
	if i := slices.IndexFunc(pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.Name == name }); i >= 0 {
		return &pod.Spec.Volumes[i]
	}
	return nil
}

// Uses reports whether the container mounts the volume, or has it as a device.
func Uses(c *v1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == volume }) ||
		slices.ContainsFunc(c.VolumeDevices, func(device v1.VolumeDevice) bool { return device.Name == volume })
}

// UsesSubPath reports whether the container mounts a part of the volume.
func UsesSubPath(c *v1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool {
		return mount.Name == volume && (mount.SubPath != "" || mount.SubPathExpr != "")
	})
}

// Dependencies yields the things whose change calls for a refresh of the volume.
func (v UsedVolume) Dependencies() iter.Seq[Dependency] {
	return func(yield func(Dependency) bool) {
		if !v.Class.HasSource() || !yield(Dependency{Kind: OnPod}) {
			return
		}
		if v.Class == PersistentVolume && !yield(AnyCSIDriver) { // it may now republish, or expand
			return
		}
		switch {
		case v.ConfigMap != nil:
			yield(Dependency{OnConfigMap, v.ConfigMap.Name})
		case v.Secret != nil:
			yield(Dependency{OnSecret, v.Secret.SecretName})
		case v.CSI != nil && v.CSI.NodePublishSecretRef != nil:
			yield(Dependency{OnSecret, v.CSI.NodePublishSecretRef.Name})
		case v.Projected != nil:
			for i := range v.Projected.Sources {
				if !yield(dependencyOf(&v.Projected.Sources[i])) {
					return
				}
			}
		}
	}
}

func dependencyOf(source *v1.VolumeProjection) Dependency {
	switch {
	case source.ConfigMap != nil:
		return Dependency{OnConfigMap, source.ConfigMap.Name}
	case source.Secret != nil:
		return Dependency{OnSecret, source.Secret.Name}
	case source.ClusterTrustBundle != nil, source.PodCertificate != nil:
		return Dependency{Kind: OnCredentials}
	}
	return Dependency{Kind: OnPod}
}
