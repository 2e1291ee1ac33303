package crispec

import (
	"fmt"
	"maps"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// EnvSources holds what a container's environment refers to. Whatever does not exist has no entry.
type EnvSources struct {
	ConfigMaps map[string]*v1.ConfigMap
	Secrets    map[string]*v1.Secret
	Files      map[EnvFile][]byte
	// Services may hold more than concern the pod.
	Services []*v1.Service
	Hardware map[string]string
}

// EnvFile names a file in one of the pod's volumes.
type EnvFile struct{ Volume, Path string }

// Environment works out a container's variables. Later sources win: devices, services, envFrom, env.
func Environment(node *NodeSettings, pod Pod, c *v1.Container, sources EnvSources) (Env, error) {
	env := Env{}
	maps.Copy(env, sources.Hardware)
	addServices(env, pod.Pod, sources.Services)

	room := maxProcessText
	tooLarge := func(name string) error {
		return misconfigured("the environment exceeds %d bytes at variable %q", maxProcessText, name)
	}
	set := func(name, value string) error {
		if room -= len(name) + len(value); room < 0 {
			return tooLarge(name)
		}
		env[name] = value
		return nil
	}
	for _, from := range c.EnvFrom {
		values, err := sources.whole(from)
		if err != nil {
			return nil, err
		}
		for key, value := range values {
			if err := set(from.Prefix+key, value); err != nil {
				return nil, err
			}
		}
	}
	for _, variable := range c.Env {
		value, fits := expand(variable.Value, env.lookup, room)
		if !fits {
			return nil, tooLarge(variable.Name)
		}
		if variable.Value == "" && variable.ValueFrom != nil {
			found, err := sources.single(node, pod, c, variable.ValueFrom)
			if err != nil {
				return nil, podspec.ProblemOf(err, ReasonContainer)
			}
			if found == nil {
				continue
			}
			value = *found
		}
		if err := set(variable.Name, value); err != nil {
			return nil, err
		}
	}
	return env, env.checkForNUL()
}

// checkForNUL gets ahead of the runtime, some of whose versions quote the value in their refusal.
func (e Env) checkForNUL() error {
	first := ""
	for name, value := range e {
		if strings.ContainsRune(value, 0) && (first == "" || name < first) {
			first = name
		}
	}
	if first != "" {
		return misconfigured("the value of environment variable %q contains a NUL byte", first)
	}
	return nil
}

func (s EnvSources) whole(from v1.EnvFromSource) (map[string]string, error) {
	if ref := from.ConfigMapRef; ref != nil {
		if configMap := s.ConfigMaps[ref.Name]; configMap != nil {
			return configMap.Data, nil
		}
		return nil, unlessOptional(ref.Optional, missingObject(podspec.OnConfigMap, ref.Name))
	}
	values := map[string]string{}
	if ref := from.SecretRef; ref != nil {
		secret := s.Secrets[ref.Name]
		if secret == nil {
			return nil, unlessOptional(ref.Optional, missingObject(podspec.OnSecret, ref.Name))
		}
		for key, value := range secret.Data {
			values[key] = string(value)
		}
	}
	return values, nil
}

// single returns nil for an optional value that does not exist.
func (s EnvSources) single(node *NodeSettings, pod Pod, c *v1.Container, from *v1.EnvVarSource) (*string, error) {
	switch {
	case from.FieldRef != nil:
		value, err := fieldValue(node, pod, from.FieldRef.FieldPath)
		return &value, err
	case from.ResourceFieldRef != nil:
		value, err := podspec.ResourceValue(pod.Pod, c.Name, from.ResourceFieldRef, node.Allocatable)
		return &value, err
	case from.ConfigMapKeyRef != nil:
		return s.configMapKey(pod.Namespace, from.ConfigMapKeyRef)
	case from.SecretKeyRef != nil:
		return s.secretKey(pod.Namespace, from.SecretKeyRef)
	case from.FileKeyRef != nil:
		return s.fileKey(from.FileKeyRef)
	}
	return nil, misconfigured("valueFrom names no source that cleat knows")
}

func (s EnvSources) configMapKey(namespace string, ref *v1.ConfigMapKeySelector) (*string, error) {
	configMap := s.ConfigMaps[ref.Name]
	if configMap == nil {
		return nil, unlessOptional(ref.Optional, missingObject(podspec.OnConfigMap, ref.Name))
	}
	if value, ok := configMap.Data[ref.Key]; ok {
		return &value, nil
	}
	return nil, unlessOptional(ref.Optional, missingKey(podspec.OnConfigMap, namespace, ref.Name, ref.Key))
}

func (s EnvSources) secretKey(namespace string, ref *v1.SecretKeySelector) (*string, error) {
	secret := s.Secrets[ref.Name]
	if secret == nil {
		return nil, unlessOptional(ref.Optional, missingObject(podspec.OnSecret, ref.Name))
	}
	if value, ok := secret.Data[ref.Key]; ok {
		return new(string(value)), nil
	}
	return nil, unlessOptional(ref.Optional, missingKey(podspec.OnSecret, namespace, ref.Name, ref.Key))
}

func (s EnvSources) fileKey(ref *v1.FileKeySelector) (*string, error) {
	file := fmt.Sprintf("env file %q of volume %q", ref.Path, ref.VolumeName)
	content, ok := s.Files[EnvFile{ref.VolumeName, ref.Path}]
	if !ok {
		return nil, unlessOptional(ref.Optional, misconfigured("%s not found", file))
	}
	value, found, err := envFileValue(content, ref.Key)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", file, err)
	case !found:
		return nil, unlessOptional(ref.Optional, misconfigured("environment variable key %q not found in %s", ref.Key, file))
	}
	return &value, nil
}

func missingObject(kind podspec.DependencyKind, name string) *podspec.Problem {
	object := podspec.Dependency{Kind: kind, Name: name}
	return podspec.Awaiting(object, podspec.ObjectMissing, "%s %q not found", strings.ToLower(string(kind)), name)
}

func missingKey(kind podspec.DependencyKind, namespace, name, key string) *podspec.Problem {
	object := podspec.Dependency{Kind: kind, Name: name}
	return podspec.Awaiting(object, podspec.KeyMissing, "couldn't find key %s in %s %s/%s", key, kind, namespace, name)
}

func unlessOptional(optional *bool, missing *podspec.Problem) error {
	if ptr.Deref(optional, false) {
		return nil
	}
	return podspec.ProblemOf(missing, ReasonContainer)
}

func fieldValue(node *NodeSettings, pod Pod, fieldPath string) (string, error) {
	var ips []string
	switch fieldPath {
	case "status.hostIP", "status.hostIPs":
		if ips = node.IPs; len(ips) == 0 {
			return "", fmt.Errorf("%s is not known yet: the node has no address", fieldPath)
		}
	case "status.podIP", "status.podIPs":
		ips = pod.IPs
	default:
		return podspec.FieldValue(pod.Pod, fieldPath)
	}
	if len(ips) > 1 && strings.HasSuffix(fieldPath, "IP") {
		ips = ips[:1]
	}
	return strings.Join(ips, ","), nil
}
