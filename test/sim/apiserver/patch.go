package apiserver

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
)

// applyPatch knows only the patches that a node has reason to send, and refuses others. The general library
// would take most of a run's time; the simulator's tests check that the two agree.
func applyPatch(old *v1.Pod, text []byte) (*v1.Pod, error) {
	var patch struct {
		Metadata struct {
			UID             types.UID `json:"uid"`
			ResourceVersion string    `json:"resourceVersion"`
		} `json:"metadata"`
		Status map[string]json.RawMessage `json:"status"`
	}
	if err := json.Unmarshal(text, &patch); err != nil {
		return nil, err
	}
	pod := *old
	pod.UID, pod.ResourceVersion = cmp.Or(patch.Metadata.UID, old.UID), cmp.Or(patch.Metadata.ResourceVersion, old.ResourceVersion)
	for name, value := range patch.Status {
		if err := applyField(&pod.Status, name, value); err != nil {
			return nil, fmt.Errorf("status.%s: %w", name, err)
		}
	}
	return &pod, nil
}

func applyField(status *v1.PodStatus, name string, value []byte) error {
	switch name {
	case "phase":
		return replace(&status.Phase, value)
	case "observedGeneration":
		return replace(&status.ObservedGeneration, value)
	case "reason":
		return replace(&status.Reason, value)
	case "message":
		return replace(&status.Message, value)
	case "hostIP":
		return replace(&status.HostIP, value)
	case "podIP":
		return replace(&status.PodIP, value)
	case "startTime":
		return replace(&status.StartTime, value)
	case "containerStatuses":
		return replace(&status.ContainerStatuses, value)
	case "initContainerStatuses":
		return replace(&status.InitContainerStatuses, value)
	case "ephemeralContainerStatuses":
		return replace(&status.EphemeralContainerStatuses, value)
	case "hostIPs":
		return replaceAddresses(&status.HostIPs, value)
	case "podIPs":
		return replaceAddresses(&status.PodIPs, value)
	case "allocatedResources":
		return mergeResources(&status.AllocatedResources, value)
	case "resources":
		return mergeRequirements(&status.Resources, value)
	case "conditions":
		return mergeConditions(&status.Conditions, value)
	}
	return errors.New("not a field of the node's")
}

func replace[T any](target *T, value []byte) error {
	var fresh T
	err := json.Unmarshal(value, &fresh)
	*target = fresh
	return err
}

// replaceAddresses takes the element without an address for the directive that replaces the list.
func replaceAddresses[T comparable](target *[]T, value []byte) error {
	var directive T
	if err := replace(target, value); err != nil || *target == nil {
		return err
	}
	if !slices.Contains(*target, directive) {
		return errors.New("the list would be merged with the old one")
	}
	*target = slices.DeleteFunc(*target, func(address T) bool { return address == directive })
	return nil
}

func mergeResources(target *v1.ResourceList, value []byte) error {
	if value == nil {
		return nil
	}
	var changes map[v1.ResourceName]*apiresource.Quantity
	if err := json.Unmarshal(value, &changes); err != nil || changes == nil {
		*target = nil
		return err
	}
	merged := v1.ResourceList{}
	maps.Copy(merged, *target)
	for name, quantity := range changes {
		if delete(merged, name); quantity != nil {
			merged[name] = *quantity
		}
	}
	*target = merged
	return nil
}

func mergeRequirements(target **v1.ResourceRequirements, value []byte) error {
	var changes map[string]json.RawMessage
	if err := json.Unmarshal(value, &changes); err != nil || changes == nil {
		*target = nil
		return err
	}
	merged := *cmp.Or(*target, &v1.ResourceRequirements{})
	*target = &merged
	return errors.Join(mergeResources(&merged.Requests, changes["requests"]), mergeResources(&merged.Limits, changes["limits"]))
}

func mergeConditions(target *[]v1.PodCondition, value []byte) error {
	var changes []struct {
		v1.PodCondition
		Directive string `json:"$patch"`
	}
	if err := json.Unmarshal(value, &changes); err != nil {
		return err
	}
	merged := slices.Clone(*target)
	for _, change := range changes {
		if change.Directive == "replace" {
			merged = nil
		}
	}
	for _, change := range changes {
		merged = slices.DeleteFunc(merged, func(c v1.PodCondition) bool { return c.Type == change.Type })
		if change.Directive == "" {
			merged = append(merged, change.PodCondition)
		}
	}
	*target = merged
	return nil
}
