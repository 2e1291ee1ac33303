package launch

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/runtime/crispec"
)

// Container builds the configuration of an instance, and makes its subPath mounts, files and log folder.
func (l *Launcher) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	config, err := l.container(ctx, pod, instance)
	return config, asProblem(crispec.ReasonContainer, err)
}

func (l *Launcher) container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	node, c := l.node(), instance.Container
	facts := crispec.ContainerFacts{Hardware: l.options.Hardware(pod.UID, c.Name)}
	sources, err := l.envSources(ctx, pod.Pod, c)
	if err != nil {
		return nil, err
	}
	sources.Hardware = facts.Hardware.Env
	if facts.Env, err = crispec.Environment(node, pod, c, sources); err != nil {
		return nil, err
	}
	if facts.Volumes, err = l.volumeSources(ctx, pod.Pod, c, facts.Env); err != nil {
		return nil, err
	}
	if facts.Devices, err = l.blockDevices(pod.Pod, c); err != nil {
		return nil, err
	}
	if crispec.NeedsHandler(c) {
		if facts.Handler, err = l.handler(ctx, pod.Pod); err != nil {
			return nil, err
		}
	}
	if facts.HostsFile, err = l.writeHostsFile(node, pod, c); err != nil {
		return nil, err
	}
	if facts.TerminationLog, err = l.makeTerminationLog(pod.Pod, instance); err != nil {
		return nil, err
	}
	if err := l.makeLogDir(pod.Pod, c); err != nil {
		return nil, err
	}
	return crispec.Container(node, pod, instance, facts)
}

func (l *Launcher) volumeSources(ctx context.Context, pod *v1.Pod, c *v1.Container, env crispec.Env) ([]crispec.VolumeSource, error) {
	sources := make([]crispec.VolumeSource, len(c.VolumeMounts))
	for i := range c.VolumeMounts {
		mount := &c.VolumeMounts[i]
		if crispec.IsImageVolume(pod, mount.Name) {
			continue
		}
		subPath, err := crispec.SubPath(mount, env)
		if err != nil {
			return nil, err
		}
		if sources[i], err = l.options.Volumes.Source(ctx, pod, c.Name, i, mount, subPath); err != nil {
			return nil, fmt.Errorf("volume mount %q: %w", mount.Name, err)
		}
	}
	return sources, nil
}

func (l *Launcher) blockDevices(pod *v1.Pod, c *v1.Container) (map[string]string, error) {
	paths := map[string]string{}
	for _, device := range c.VolumeDevices {
		path, err := l.options.Volumes.Device(pod, device.Name)
		if err != nil {
			return nil, fmt.Errorf("volume device %q: %w", device.Name, err)
		}
		paths[device.Name] = path
	}
	return paths, nil
}
