package apiserver

import (
	"encoding/json"
	"errors"
	"slices"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"cleat/internal/pod/podspec"
)

// PatchStatus applies a strategic merge patch to the status subresource.
func (s *Server) PatchStatus(name string, text []byte) (*v1.Pod, error) {
	old, err := s.Get(name)
	if err != nil {
		return nil, err
	}
	pod, err := applyPatch(old, text)
	switch {
	case err != nil:
		return nil, apierrors.NewBadRequest(err.Error())
	case pod.ResourceVersion != old.ResourceVersion:
		return nil, apierrors.NewConflict(resource, name, errors.New("the object has been modified"))
	case pod.UID != old.UID:
		return nil, invalid(name, "metadata.uid", "field is immutable")
	}
	if err := validateStatus(old, &pod.Status); err != nil {
		return nil, err
	}
	return s.store(pod), nil
}

// PatchPhase applies a JSON patch to the status subresource.
func (s *Server) PatchPhase(name string, text []byte) (*v1.Pod, error) {
	old, err := s.Get(name)
	if err != nil {
		return nil, err
	}
	before, encodeErr := json.Marshal(old)
	operations, err := jsonpatch.DecodePatch(text)
	if err = errors.Join(encodeErr, err); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	after, err := operations.Apply(before)
	if err != nil {
		return nil, invalid(name, "patch", err.Error())
	}
	var patched v1.Pod
	if err := json.Unmarshal(after, &patched); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	pod := *old
	pod.Status = patched.Status
	return s.store(&pod), nil
}

func invalid(name, path, why string) error {
	return apierrors.NewInvalid(schema.GroupKind{Kind: "Pod"}, name, field.ErrorList{field.Forbidden(field.NewPath(path), why)})
}

func validateStatus(old *v1.Pod, status *v1.PodStatus) error {
	if len(status.PodIPs) > 1 || len(status.PodIPs) == 1 && status.PodIPs[0].IP != status.PodIP {
		return invalid(old.Name, "status.podIPs", "must be one address, the same as podIP")
	}
	for c, role := range podspec.Containers(old) {
		before, after := ContainerStatus(&old.Status, c.Name), ContainerStatus(status, c.Name)
		if before == nil || after == nil || before.State.Terminated == nil || after.State.Terminated != nil {
			continue
		}
		if role == podspec.Ephemeral || !MayRestartAll(old) && !Restarts(old, c, before.State.Terminated.ExitCode) {
			return invalid(old.Name, "status of "+c.Name, "may not be transitioned to non-terminated state")
		}
	}
	return nil
}

// ContainerStatus finds the status of a container of any role, or returns nil.
func ContainerStatus(status *v1.PodStatus, name string) *v1.ContainerStatus {
	for _, list := range [][]v1.ContainerStatus{status.ContainerStatuses, status.InitContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].Name == name {
				return &list[i]
			}
		}
	}
	return nil
}

// Restarts is the server's view of whether a container runs again after that exit.
func Restarts(pod *v1.Pod, c *v1.Container, exitCode int32) bool {
	for _, rule := range c.RestartPolicyRules {
		if slices.Contains(rule.ExitCodes.Values, exitCode) == (rule.ExitCodes.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	policy := pod.Spec.RestartPolicy
	if c.RestartPolicy != nil {
		policy = v1.RestartPolicy(*c.RestartPolicy)
	}
	return policy == v1.RestartPolicyAlways || policy == v1.RestartPolicyOnFailure && exitCode != 0
}

// MayRestartAll reports whether any rule restarts all containers.
func MayRestartAll(pod *v1.Pod) bool {
	for c := range podspec.Containers(pod) {
		for _, rule := range c.RestartPolicyRules {
			if rule.Action == v1.ContainerRestartRuleActionRestartAllContainers {
				return true
			}
		}
	}
	return false
}
