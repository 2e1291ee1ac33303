package crispec

import (
	"maps"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/paths"
)

// ContainerFacts is what the caller looked up or made for an instance.
type ContainerFacts struct {
	Handler  string // of the pod's RuntimeClass; needed only where NeedsHandler says so
	Env      Env
	Hardware Hardware
	// Volumes has an entry for each of the container's volume mounts. Those of image volumes are not read.
	Volumes []VolumeSource
	// Devices gives the node's path for each of the container's block volumes, by volume name.
	Devices map[string]string
	// HostsFile and TerminationLog are the node's paths, or empty if the container gets no such file.
	HostsFile, TerminationLog string
}

// Container builds the configuration of one instance.
func Container(node *NodeSettings, pod Pod, instance Instance, facts ContainerFacts) (*runtimeapi.ContainerConfig, error) {
	c := instance.Container
	security, err := containerSecurity(node, pod, instance)
	if err != nil {
		return nil, err
	}
	mounts, err := containerMounts(node, pod, instance, facts)
	if err != nil {
		return nil, err
	}
	annotations, err := containerAnnotations(pod.Pod, instance, facts.Hardware.Annotations)
	if err != nil {
		return nil, err
	}
	words, err := facts.Env.expandAll(slices.Concat(c.Command, c.Args))
	if err != nil {
		return nil, err
	}
	config := &runtimeapi.ContainerConfig{
		Metadata:    &runtimeapi.ContainerMetadata{Name: c.Name, Attempt: uint32(instance.Attempt)},
		Image:       &runtimeapi.ImageSpec{Image: instance.Images.Ref, UserSpecifiedImage: c.Image},
		Command:     slices.Clip(words[:len(c.Command)]),
		Args:        words[len(c.Command):],
		WorkingDir:  c.WorkingDir,
		Mounts:      mounts,
		Devices:     containerDevices(pod.Pod, c, facts),
		Labels:      containerLabels(pod.Pod, c),
		Annotations: annotations,
		LogPath:     paths.LogFile(c.Name, instance.Attempt),
		Stdin:       c.Stdin,
		StdinOnce:   c.StdinOnce,
		Tty:         c.TTY,
		Linux: &runtimeapi.LinuxContainerConfig{
			Resources:       Resources(node, pod.Pod, c, facts.Hardware),
			SecurityContext: security,
		},
	}
	for _, name := range slices.Sorted(maps.Keys(facts.Env)) {
		config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: name, Value: []byte(facts.Env[name])})
	}
	for _, name := range facts.Hardware.CDIDevices {
		config.CDIDevices = append(config.CDIDevices, &runtimeapi.CDIDevice{Name: name})
	}
	return config, nil
}
