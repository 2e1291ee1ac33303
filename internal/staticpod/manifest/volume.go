package manifest

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// volumes returns the pod's volumes by name.
func (k *checker) volumes(at *field.Path, pod *v1.Pod) map[string]*v1.Volume {
	byName, seen := map[string]*v1.Volume{}, map[string]bool{}
	for i := range pod.Spec.Volumes {
		at, volume := at.Index(i), &pod.Spec.Volumes[i]
		byName[volume.Name] = volume
		k.spelt(at.Child("name"), volume.Name, validation.IsDNS1123Label)
		k.unique(at.Child("name"), volume.Name, seen)
		exactlyOne(k, at, &volume.VolumeSource, "volume kind")
		k.noReference(volume.PersistentVolumeClaim != nil, at.Child("persistentVolumeClaim"))
		k.noReference(volume.Ephemeral != nil, at.Child("ephemeral"))
		k.noReference(volume.CSI != nil, at.Child("csi"))
		k.noReference(volume.ISCSI != nil && volume.ISCSI.SecretRef != nil, at.Child("iscsi", "secretRef"))
		k.volumeSource(at, &volume.VolumeSource)
	}
	return byName
}

func (k *checker) volumeSource(at *field.Path, source *v1.VolumeSource) {
	switch {
	case source.ConfigMap != nil:
		k.objectFiles(at.Child("configMap"), source.ConfigMap.Name, source.ConfigMap.Items, map[string]bool{})
		between(k, at.Child("configMap", "defaultMode"), source.ConfigMap.DefaultMode, 0, 0o777)
	case source.Secret != nil:
		k.objectFiles(at.Child("secret"), source.Secret.SecretName, source.Secret.Items, map[string]bool{})
		between(k, at.Child("secret", "defaultMode"), source.Secret.DefaultMode, 0, 0o777)
	case source.HostPath != nil:
		at = at.Child("hostPath")
		k.require(source.HostPath.Path != "", at.Child("path"))
		k.direct(at.Child("path"), source.HostPath.Path)
		oneOf(k, at.Child("type"), source.HostPath.Type, v1.HostPathUnset, v1.HostPathDirectoryOrCreate, v1.HostPathDirectory,
			v1.HostPathFileOrCreate, v1.HostPathFile, v1.HostPathSocket, v1.HostPathCharDev, v1.HostPathBlockDev)
	case source.EmptyDir != nil:
		medium, limit := source.EmptyDir.Medium, source.EmptyDir.SizeLimit
		if size, sized := strings.CutPrefix(string(medium), string(v1.StorageMediumHugePagesPrefix)); !sized || pageSize(size) <= 0 {
			oneOf(k, at.Child("emptyDir", "medium"), &medium, v1.StorageMediumDefault, v1.StorageMediumMemory, v1.StorageMediumHugePages)
		}
		k.forbid(limit != nil && limit.Sign() < 0, at.Child("emptyDir", "sizeLimit"), "must not be negative")
	case source.NFS != nil:
		k.require(source.NFS.Server != "", at.Child("nfs", "server"))
		k.forbid(strings.HasPrefix(source.NFS.Server, "-"), at.Child("nfs", "server"), "must be a host name or an address")
		k.forbid(!strings.HasPrefix(source.NFS.Path, "/"), at.Child("nfs", "path"), "must be an absolute path")
	case source.ISCSI != nil:
		k.require(source.ISCSI.TargetPortal != "", at.Child("iscsi", "targetPortal"))
		k.require(source.ISCSI.IQN != "", at.Child("iscsi", "iqn"))
		between(k, at.Child("iscsi", "lun"), &source.ISCSI.Lun, 0, 255)
	case source.Image != nil:
		k.require(source.Image.Reference != "", at.Child("image", "reference"))
		oneOf(k, at.Child("image", "pullPolicy"), &source.Image.PullPolicy, v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
	case source.DownwardAPI != nil:
		between(k, at.Child("downwardAPI", "defaultMode"), source.DownwardAPI.DefaultMode, 0, 0o777)
		k.files(at.Child("downwardAPI", "items"), source.DownwardAPI.Items, map[string]bool{})
	case source.Projected != nil:
		between(k, at.Child("projected", "defaultMode"), source.Projected.DefaultMode, 0, 0o777)
		paths := map[string]bool{}
		for i, projection := range source.Projected.Sources {
			at := at.Child("projected", "sources").Index(i)
			allowed := v1.VolumeProjection{DownwardAPI: projection.DownwardAPI}
			if k.hasObjects {
				allowed.ConfigMap, allowed.Secret = projection.ConfigMap, projection.Secret
			}
			k.noReference(projection != allowed, at)
			if from := projection.ConfigMap; from != nil {
				k.objectFiles(at.Child("configMap"), from.Name, from.Items, paths)
			}
			if from := projection.Secret; from != nil {
				k.objectFiles(at.Child("secret"), from.Name, from.Items, paths)
			}
			if projection.DownwardAPI != nil {
				k.files(at.Child("downwardAPI", "items"), projection.DownwardAPI.Items, paths)
			}
		}
	}
}

func (k *checker) files(at *field.Path, files []v1.DownwardAPIVolumeFile, paths map[string]bool) {
	for i, file := range files {
		at := at.Index(i)
		k.file(at, file.Path, file.Mode, paths)
		k.forbid((file.FieldRef == nil) == (file.ResourceFieldRef == nil), at, "must have exactly one of fieldRef and resourceFieldRef")
		k.require(file.ResourceFieldRef == nil || file.ResourceFieldRef.ContainerName != "", at.Child("resourceFieldRef", "containerName"))
		k.downward(at, file.FieldRef, file.ResourceFieldRef, "metadata.labels", "metadata.annotations")
	}
}

func (k *checker) file(at *field.Path, path string, mode *int32, paths map[string]bool) {
	k.require(path != "", at.Child("path"))
	k.beneath(at.Child("path"), path)
	k.forbid(strings.HasPrefix(path, ".."), at.Child("path"), "must not begin with '..'")
	k.unique(at.Child("path"), path, paths)
	between(k, at.Child("mode"), mode, 0, 0o777)
}

// downward checks a downward API value. Variables and files each allow some fields that the other does not.
func (k *checker) downward(at *field.Path, ref *v1.ObjectFieldSelector, resource *v1.ResourceFieldSelector, alsoAllowed ...string) {
	if ref != nil {
		oneOf(k, at.Child("fieldRef", "apiVersion"), &ref.APIVersion, "v1")
		owner, key, _ := strings.Cut(ref.FieldPath, "['")
		if !strings.HasSuffix(key, "']") || owner != "metadata.labels" && owner != "metadata.annotations" {
			allowed := slices.Concat([]string{"metadata.name", "metadata.namespace", "metadata.uid"}, alsoAllowed)
			oneOf(k, at.Child("fieldRef", "fieldPath"), &ref.FieldPath, allowed...)
		}
	}
	if resource != nil {
		at = at.Child("resourceFieldRef")
		list, name, _ := strings.Cut(resource.Resource, ".")
		known := isShareable(v1.ResourceName(name)) || strings.HasPrefix(name, v1.ResourceHugePagesPrefix)
		k.forbid(!known || list != "limits" && list != "requests", at.Child("resource"), "must be such as limits.cpu or requests.memory")
		k.forbid(resource.Divisor.Sign() < 0, at.Child("divisor"), "must not be negative")
	}
}

func (k *checker) mounts(at *field.Path, c *v1.Container, volumes map[string]*v1.Volume) {
	k.noReference(len(c.VolumeDevices) > 0, at.Child("volumeDevices")) // only a claim can be a device
	privileged := c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false)
	paths := map[string]bool{}
	for i, mount := range c.VolumeMounts {
		at := at.Child("volumeMounts").Index(i)
		if volumes[mount.Name] == nil {
			k.add(field.NotFound(at.Child("name"), mount.Name))
		}
		k.require(mount.MountPath != "", at.Child("mountPath"))
		k.unique(at.Child("mountPath"), mount.MountPath, paths)
		k.beneath(at.Child("subPath"), mount.SubPath)
		k.beneath(at.Child("subPathExpr"), mount.SubPathExpr)
		k.forbid(mount.SubPath != "" && mount.SubPathExpr != "", at.Child("subPathExpr"), "cannot be used with subPath")

		propagation := ptr.Deref(mount.MountPropagation, v1.MountPropagationNone)
		oneOf(k, at.Child("mountPropagation"), &propagation, v1.MountPropagationNone, v1.MountPropagationHostToContainer, v1.MountPropagationBidirectional)
		k.forbid(propagation == v1.MountPropagationBidirectional && !privileged, at.Child("mountPropagation"), "Bidirectional needs a privileged container")
		recursive := ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
		oneOf(k, at.Child("recursiveReadOnly"), &recursive, v1.RecursiveReadOnlyDisabled, v1.RecursiveReadOnlyIfPossible, v1.RecursiveReadOnlyEnabled)
		k.forbid(recursive != v1.RecursiveReadOnlyDisabled && (!mount.ReadOnly || propagation != v1.MountPropagationNone),
			at.Child("recursiveReadOnly"), "needs readOnly, and no mount propagation")
	}
}
