package crispec

import (
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

const maxPath = 4096

// SubPath is the part of its volume that a mount shows: empty for all of it, and never outside it by its text.
// Links are for whoever opens it to deal with.
func SubPath(mount *v1.VolumeMount, env Env) (string, error) {
	subPath, written := mount.SubPath, mount.SubPath
	if mount.SubPathExpr != "" {
		var missing []string
		expanded, fits := expand(mount.SubPathExpr, func(name string) (string, bool) {
			if env[name] == "" {
				missing = append(missing, name)
			}
			return env[name], true
		}, maxPath)
		if len(missing) > 0 {
			return "", misconfigured("subPathExpr of volume mount %q: missing value for %s", mount.Name, strings.Join(distinct(missing), ", "))
		}
		if !fits {
			return "", misconfigured("subPathExpr of volume mount %q exceeds %d bytes once expanded", mount.Name, maxPath)
		}
		subPath, written = expanded, mount.SubPathExpr
	}
	if path.IsAbs(subPath) {
		return "", misconfigured("subPath %q of volume mount %q must not be an absolute path", written, mount.Name)
	}
	if slices.Contains(strings.Split(subPath, "/"), "..") {
		return "", misconfigured("subPath %q of volume mount %q must not contain '..'", written, mount.Name)
	}
	return subPath, nil
}

// IsImageVolume reports whether the runtime, and not the agent, provides the volume.
func IsImageVolume(pod *v1.Pod, name string) bool { return volumeSource(pod, name).Image != nil }

// NeedsHandler reports whether the container's configuration depends on the pod's runtime handler.
func NeedsHandler(c *v1.Container) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return recursion(&m) != v1.RecursiveReadOnlyDisabled })
}

func recursion(mount *v1.VolumeMount) v1.RecursiveReadOnlyMode {
	return ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
}

func volumeSource(pod *v1.Pod, name string) *v1.VolumeSource {
	for i := range pod.Spec.Volumes {
		if pod.Spec.Volumes[i].Name == name {
			return &pod.Spec.Volumes[i].VolumeSource
		}
	}
	return &v1.VolumeSource{}
}

func absolute(containerPath string) string { return path.Join("/", containerPath) }

func containerMounts(node *NodeSettings, pod Pod, instance Instance, facts ContainerFacts) ([]*runtimeapi.Mount, error) {
	var mounts []*runtimeapi.Mount
	for _, m := range facts.Hardware.Mounts {
		mounts = append(mounts, &runtimeapi.Mount{HostPath: m.HostPath, ContainerPath: m.ContainerPath, Readonly: m.ReadOnly})
	}
	for i := range instance.Container.VolumeMounts {
		mount, err := volumeMount(node, pod, instance, facts, i)
		if err != nil {
			return nil, err
		}
		mounts = append(mounts, mount)
	}
	if facts.HostsFile != "" {
		mounts = append(mounts, &runtimeapi.Mount{HostPath: facts.HostsFile, ContainerPath: hostsPath, SelinuxRelabel: true})
	}
	if facts.TerminationLog != "" {
		// Not cleaned: readers find this mount again by comparing its path with the annotation's.
		target := "/" + strings.TrimPrefix(instance.Container.TerminationMessagePath, "/")
		mounts = append(mounts, &runtimeapi.Mount{HostPath: facts.TerminationLog, ContainerPath: target, SelinuxRelabel: true})
	}
	ids := idMappings(pod)
	for _, mount := range mounts {
		mount.UidMappings, mount.GidMappings = ids, ids
	}
	return mounts, nil
}

func volumeMount(node *NodeSettings, pod Pod, instance Instance, facts ContainerFacts, index int) (*runtimeapi.Mount, error) {
	wanted, source := &instance.Container.VolumeMounts[index], facts.Volumes[index]
	if len(wanted.BindMountOptions) > 0 {
		return nil, &podspec.Problem{Reason: ReasonUnsupported, Message: "cleat does not support volumeMounts.bindMountOptions", Final: true}
	}
	mount := &runtimeapi.Mount{
		ContainerPath:  absolute(wanted.MountPath),
		HostPath:       source.HostPath,
		Readonly:       wanted.ReadOnly || source.ReadOnly,
		SelinuxRelabel: source.Relabel,
	}
	switch ptr.Deref(wanted.MountPropagation, v1.MountPropagationNone) {
	case v1.MountPropagationNone:
	case v1.MountPropagationHostToContainer:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER
	case v1.MountPropagationBidirectional:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL
	default:
		return nil, misconfigured("volume mount %q has the unknown mountPropagation %q", wanted.Name, *wanted.MountPropagation)
	}
	if mode := recursion(wanted); mode != v1.RecursiveReadOnlyDisabled {
		if !wanted.ReadOnly || mount.Propagation != runtimeapi.MountPropagation_PROPAGATION_PRIVATE {
			return nil, misconfigured("volume mount %q: recursiveReadOnly needs readOnly, and no mountPropagation", wanted.Name)
		}
		mount.RecursiveReadOnly = node.handlerFeatures(facts.Handler).GetRecursiveReadOnlyMounts()
		if !mount.RecursiveReadOnly && (mode == v1.RecursiveReadOnlyEnabled || node.Runtime == nil) {
			return nil, node.unsupported(ReasonUnsupported, "recursiveReadOnly mounts")
		}
	}
	if image := volumeSource(pod.Pod, wanted.Name).Image; image != nil {
		ref := instance.Images.Volumes[wanted.Name]
		if ref == "" {
			return nil, misconfigured("the image of volume %q has not been pulled", wanted.Name)
		}
		subPath, err := SubPath(wanted, facts.Env)
		if err != nil {
			return nil, err
		}
		mount.Image = &runtimeapi.ImageSpec{Image: ref, UserSpecifiedImage: image.Reference, Annotations: pod.Annotations}
		mount.ImageSubPath, mount.Readonly = subPath, true
	}
	return mount, nil
}

func containerDevices(pod *v1.Pod, c *v1.Container, facts ContainerFacts) []*runtimeapi.Device {
	var devices []*runtimeapi.Device
	for _, d := range facts.Hardware.Devices {
		devices = append(devices, &runtimeapi.Device{HostPath: d.HostPath, ContainerPath: d.ContainerPath, Permissions: d.Permissions})
	}
	for _, block := range c.VolumeDevices {
		permissions := "rwm"
		if claim := volumeSource(pod, block.Name).PersistentVolumeClaim; claim != nil && claim.ReadOnly {
			permissions = "r"
		}
		devices = append(devices, &runtimeapi.Device{
			HostPath: facts.Devices[block.Name], ContainerPath: absolute(block.DevicePath), Permissions: permissions,
		})
	}
	return devices
}
