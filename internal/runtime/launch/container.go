package launch

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/runtime/crispec"
)

// Container builds the configuration of an instance, and makes its subPath mounts, files and log folder.
func (l *Launcher) Container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	config, err := l.container(ctx, pod, instance)
	return config, asProblem(crispec.ReasonContainer, err)
}

// Mounts makes sure that a created instance's volumes are whole, and that its subPaths show them as they are now.
func (l *Launcher) Mounts(ctx context.Context, pod crispec.Pod, c *v1.Container) error {
	var env crispec.Env
	var err error
	if slices.ContainsFunc(c.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.SubPathExpr != "" }) {
		env, err = l.environment(ctx, l.node(), pod, c)
	}
	if err == nil {
		_, err = l.volumeSources(ctx, pod.Pod, c, env)
	}
	if err == nil {
		_, err = l.blockDevices(pod.Pod, c)
	}
	return asProblem(crispec.ReasonContainer, err)
}

func (l *Launcher) environment(ctx context.Context, node *crispec.NodeSettings, pod crispec.Pod, c *v1.Container) (env crispec.Env, err error) {
	sources, err := l.envSources(ctx, pod.Pod, c)
	if err != nil {
		return env, err
	}
	sources.Hardware = l.options.Hardware(pod.UID, c.Name).Env
	return crispec.Environment(node, pod, c, sources)
}

func (l *Launcher) container(ctx context.Context, pod crispec.Pod, instance crispec.Instance) (*runtimeapi.ContainerConfig, error) {
	node, c := l.node(), instance.Container
	facts := crispec.ContainerFacts{Hardware: l.options.Hardware(pod.UID, c.Name)}
	var err error
	if facts.Env, err = l.environment(ctx, node, pod, c); err != nil {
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
