package manifest

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// ConfigMap validates one.
func ConfigMap(c *v1.ConfigMap) error {
	var k checker
	seen := map[string]bool{}
	k.size(keys(&k, "data", c.Data, seen) + keys(&k, "binaryData", c.BinaryData, seen))
	return k.err()
}

// Secret validates one, and moves its stringData to its data.
func Secret(s *v1.Secret) error {
	orElse(&s.Type, v1.SecretTypeOpaque)
	if s.Data == nil {
		s.Data = map[string][]byte{}
	}
	for key, value := range s.StringData {
		s.Data[key] = []byte(value)
	}
	s.StringData = nil
	var k checker
	k.size(keys(&k, "data", s.Data, map[string]bool{}))
	return k.err()
}

// keys checks what become the names of files, and returns the size of the values.
func keys[V string | []byte](k *checker, name string, data map[string]V, seen map[string]bool) (size int) {
	for _, key := range slices.Sorted(maps.Keys(data)) {
		k.spelt(field.NewPath(name), key, validation.IsConfigMapKey)
		k.unique(field.NewPath(name), key, seen)
		size += len(data[key])
	}
	return size
}

func (k *checker) size(bytes int) {
	k.forbid(bytes > v1.MaxSecretSize, field.NewPath("data"), "must have at most 1 MiB")
}

// Service defaults and validates what the node routes by.
func Service(s *v1.Service) error {
	var k checker
	at := field.NewPath("spec")
	orElse(&s.Spec.Type, v1.ServiceTypeClusterIP)
	k.spelt(field.NewPath("metadata", "name"), s.Name, validation.IsDNS1123Label)
	oneOf(&k, at.Child("type"), &s.Spec.Type, v1.ServiceTypeClusterIP, v1.ServiceTypeNodePort, v1.ServiceTypeLoadBalancer, v1.ServiceTypeExternalName)
	k.require(len(s.Spec.Ports) > 0 || s.Spec.ClusterIP == v1.ClusterIPNone || s.Spec.Type == v1.ServiceTypeExternalName, at.Child("ports"))
	for i := range s.Spec.Ports {
		at, port := at.Child("ports").Index(i), &s.Spec.Ports[i]
		orElse(&port.Protocol, v1.ProtocolTCP)
		if port.TargetPort == intstr.FromString("") || port.TargetPort == intstr.FromInt32(0) {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
		k.speltIfSet(at.Child("name"), port.Name, validation.IsDNS1123Label)
		between(&k, at.Child("port"), &port.Port, 1, 65535)
		oneOf(&k, at.Child("protocol"), &port.Protocol, v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP)
		if port.TargetPort.Type == intstr.Int {
			between(&k, at.Child("targetPort"), &port.TargetPort.IntVal, 1, 65535)
		} else {
			k.spelt(at.Child("targetPort"), port.TargetPort.StrVal, validation.IsValidPortName)
		}
	}
	return k.err()
}

// The rest checks how a pod refers to ConfigMaps and Secrets.

func (k *checker) envFrom(at *field.Path, from *v1.EnvFromSource) {
	exactlyOne(k, at, from, "source")
	k.speltIfSet(at.Child("prefix"), from.Prefix, validation.IsRelaxedEnvVarName)
	if from.ConfigMapRef != nil {
		k.object(at.Child("configMapRef"), from.ConfigMapRef.Name)
	}
	if from.SecretRef != nil {
		k.object(at.Child("secretRef"), from.SecretRef.Name)
	}
}

func (k *checker) objectKey(at *field.Path, name, key string) {
	k.object(at, name)
	k.spelt(at.Child("key"), key, validation.IsConfigMapKey)
}

func (k *checker) objectFiles(at *field.Path, name string, items []v1.KeyToPath, paths map[string]bool) {
	k.object(at, name)
	for i, item := range items {
		at := at.Child("items").Index(i)
		k.require(item.Key != "", at.Child("key"))
		k.file(at, item.Path, item.Mode, paths)
	}
}
