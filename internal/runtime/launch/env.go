package launch

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
)

const maxEnvFile = 1 << 20

// envSources fetches what the container's environment refers to. Whether a missing source matters is for crispec to say.
func (l *Launcher) envSources(ctx context.Context, pod *v1.Pod, c *v1.Container) (crispec.EnvSources, error) {
	configMaps, secrets, files := envReferences(c)
	var sources crispec.EnvSources
	var err error
	if sources.ConfigMaps, err = fetch(ctx, "ConfigMap", pod, configMaps, l.options.Objects.ConfigMapFor); err != nil {
		return sources, err
	}
	if sources.Secrets, err = fetch(ctx, "Secret", pod, secrets, l.options.Objects.SecretFor); err != nil {
		return sources, err
	}
	if sources.Files, err = l.readEnvFiles(pod, files); err != nil {
		return sources, err
	}
	sources.Services, err = l.services(ctx, pod)
	return sources, err
}

// EnvConfigMaps names those that the container's variables come from.
func EnvConfigMaps(c *v1.Container) []string {
	names, _, _ := envReferences(c)
	return names
}

func envReferences(c *v1.Container) (configMaps, secrets []string, files []crispec.EnvFile) {
	for _, from := range c.EnvFrom {
		if from.ConfigMapRef != nil {
			configMaps = append(configMaps, from.ConfigMapRef.Name)
		}
		if from.SecretRef != nil {
			secrets = append(secrets, from.SecretRef.Name)
		}
	}
	for _, variable := range c.Env {
		switch from := variable.ValueFrom; {
		case from == nil:
		case from.ConfigMapKeyRef != nil:
			configMaps = append(configMaps, from.ConfigMapKeyRef.Name)
		case from.SecretKeyRef != nil:
			secrets = append(secrets, from.SecretKeyRef.Name)
		case from.FileKeyRef != nil:
			files = append(files, crispec.EnvFile{Volume: from.FileKeyRef.VolumeName, Path: from.FileKeyRef.Path})
		}
	}
	return configMaps, secrets, files
}

// fetch reads each object once, so that all of a container's variables come from the same version of it.
func fetch[T any](ctx context.Context, kind string, pod *v1.Pod, names []string,
	get func(ctx context.Context, pod *v1.Pod, name string) (*T, error),
) (map[string]*T, error) {
	objects := map[string]*T{}
	for _, name := range names {
		if objects[name] != nil {
			continue
		}
		switch object, err := get(ctx, pod, name); {
		case err == nil:
			objects[name] = object
		case !apierrors.IsNotFound(err):
			return nil, fmt.Errorf("get %s %s/%s: %w", kind, pod.Namespace, name, err)
		}
	}
	return objects, nil
}

func (l *Launcher) readEnvFiles(pod *v1.Pod, files []crispec.EnvFile) (map[crispec.EnvFile][]byte, error) {
	contents := map[crispec.EnvFile][]byte{}
	for _, file := range files {
		if _, read := contents[file]; read {
			continue
		}
		switch content, err := l.options.Volumes.ReadFile(pod, file.Volume, file.Path, maxEnvFile); {
		case err == nil:
			contents[file] = content
		case !errors.Is(err, fs.ErrNotExist):
			return nil, fmt.Errorf("env file %q of volume %q: %w", file.Path, file.Volume, err)
		}
	}
	return contents, nil
}

func (l *Launcher) services(ctx context.Context, pod *v1.Pod) ([]*v1.Service, error) {
	if podspec.IsStatic(pod) { // it may be the API server itself
		return l.options.Objects.KnownServices(pod.Namespace), nil
	}
	services, err := l.options.Objects.Services(ctx, pod)
	if err != nil {
		return nil, fmt.Errorf("get service variables: %w", err)
	}
	return services, nil
}
