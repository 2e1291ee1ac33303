package podspec

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// FieldValue is the downward API's value for a field of the pod's metadata or spec.
// Addresses are not among them: they come from the sandbox and the node, which the pod's status may trail.
func FieldValue(pod *v1.Pod, fieldPath string) (string, error) {
	switch fieldPath {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return quotedLines(pod.Labels), nil
	case "metadata.annotations":
		return quotedLines(pod.Annotations), nil
	case "spec.nodeName", "spec.host":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	}
	if subscripted, closed := strings.CutSuffix(fieldPath, "']"); closed {
		if key, ok := strings.CutPrefix(subscripted, "metadata.labels['"); ok {
			return pod.Labels[key], nil
		}
		if key, ok := strings.CutPrefix(subscripted, "metadata.annotations['"); ok {
			return pod.Annotations[key], nil
		}
	}
	return "", fmt.Errorf("unsupported fieldPath %q", fieldPath)
}

func quotedLines(pairs map[string]string) string {
	lines := make([]string, 0, len(pairs))
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		lines = append(lines, key+"="+strconv.Quote(pairs[key]))
	}
	return strings.Join(lines, "\n")
}

// ResourceValue is the downward API's value for a request or limit, in units of the divisor and rounded up.
// The selector's container, if it names one, wins over containerName. A missing limit is the pod's, or else the node's.
func ResourceValue(pod *v1.Pod, containerName string, selector *v1.ResourceFieldSelector, allocatable v1.ResourceList) (string, error) {
	if selector.ContainerName != "" {
		containerName = selector.ContainerName
	}
	c, _ := Container(pod, containerName)
	if c == nil {
		return "", fmt.Errorf("resourceFieldRef names container %q, which the pod does not have", containerName)
	}
	side, rest, _ := strings.Cut(selector.Resource, ".")
	name := v1.ResourceName(rest)
	hugePages := strings.HasPrefix(rest, v1.ResourceHugePagesPrefix)
	known := hugePages || name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage
	if !known || side != "requests" && side != "limits" {
		return "", fmt.Errorf("unsupported resource %q in resourceFieldRef", selector.Resource)
	}
	list := c.Resources.Requests
	if side == "limits" {
		if list = Resources(pod, c).Limits; !hugePages && !has(list, name) {
			list = allocatable
		}
	}
	quantity := list[name]
	amount, unit, one := quantity.Value(), selector.Divisor.Value(), int64(1)
	if name == v1.ResourceCPU {
		amount, unit, one = quantity.MilliValue(), selector.Divisor.MilliValue(), 1000
	}
	if unit <= 0 {
		unit = one
	}
	units := amount / unit
	if amount%unit > 0 {
		units++
	}
	return strconv.FormatInt(units, 10), nil
}
