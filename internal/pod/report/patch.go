package report

import (
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/kube"
)

// field is one field of a pod's status that the node owns. Whatever is not listed here is never written.
type field struct {
	name  string
	same  func(a, b *v1.PodStatus) bool
	value func(want, have *v1.PodStatus) any // what to put in a patch
}

var fields = []field{
	scalar("phase", func(s *v1.PodStatus) v1.PodPhase { return s.Phase }),
	scalar("observedGeneration", func(s *v1.PodStatus) int64 { return s.ObservedGeneration }),
	scalar("reason", func(s *v1.PodStatus) string { return s.Reason }),
	scalar("message", func(s *v1.PodStatus) string { return s.Message }),
	{
		// The server checks an address against the first of its list, so the two always go together.
		"hostIP", sameHostIPs, func(want, _ *v1.PodStatus) any { return kube.OrNull(want.HostIP) },
	},
	{"hostIPs", sameHostIPs, func(want, _ *v1.PodStatus) any { return kube.WholeList(want.HostIPs) }},
	{"podIP", samePodIPs, func(want, _ *v1.PodStatus) any { return kube.OrNull(want.PodIP) }},
	{"podIPs", samePodIPs, func(want, _ *v1.PodStatus) any { return kube.WholeList(want.PodIPs) }},
	{
		"startTime",
		func(a, b *v1.PodStatus) bool { return a.StartTime.Equal(b.StartTime) },
		func(want, _ *v1.PodStatus) any { return want.StartTime },
	},
	containers("containerStatuses", func(s *v1.PodStatus) []v1.ContainerStatus { return s.ContainerStatuses }),
	containers("initContainerStatuses", func(s *v1.PodStatus) []v1.ContainerStatus { return s.InitContainerStatuses }),
	containers("ephemeralContainerStatuses", func(s *v1.PodStatus) []v1.ContainerStatus { return s.EphemeralContainerStatuses }),
	{
		"allocatedResources",
		func(a, b *v1.PodStatus) bool { return kube.SameResources(a.AllocatedResources, b.AllocatedResources) },
		func(want, have *v1.PodStatus) any {
			return kube.WholeResources(want.AllocatedResources, have.AllocatedResources)
		},
	},
	{"resources", func(a, b *v1.PodStatus) bool { return semantic(a.Resources, b.Resources) }, requirementsPatch},
}

func scalar[T comparable](name string, get func(*v1.PodStatus) T) field {
	return field{
		name,
		func(a, b *v1.PodStatus) bool { return get(a) == get(b) },
		func(want, _ *v1.PodStatus) any { return kube.OrNull(get(want)) },
	}
}

// containers describes a list that has no merge key, which a patch therefore replaces.
func containers(name string, get func(*v1.PodStatus) []v1.ContainerStatus) field {
	return field{
		name,
		func(a, b *v1.PodStatus) bool { return len(get(a))+len(get(b)) == 0 || semantic(get(a), get(b)) },
		func(want, _ *v1.PodStatus) any { return get(want) },
	}
}

func sameHostIPs(a, b *v1.PodStatus) bool {
	return a.HostIP == b.HostIP && slices.Equal(a.HostIPs, b.HostIPs)
}
func samePodIPs(a, b *v1.PodStatus) bool {
	return a.PodIP == b.PodIP && slices.Equal(a.PodIPs, b.PodIPs)
}

func requirementsPatch(want, have *v1.PodStatus) any {
	if want.Resources == nil {
		return nil
	}
	var old v1.ResourceRequirements
	if have.Resources != nil {
		old = *have.Resources
	}
	return kube.Patch{
		"requests": kube.WholeResources(want.Resources.Requests, old.Requests),
		"limits":   kube.WholeResources(want.Resources.Limits, old.Limits),
		"claims":   want.Resources.Claims,
	}
}

// phaseFields are written together.
var phaseFields = []string{"phase", "reason", "message"}

// phasePatch is a JSON patch, because only that kind can make the old phase a precondition.
func phasePatch(base *v1.Pod, want *v1.PodStatus) []byte {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value"`
	}
	patch, _ := json.Marshal([]operation{ //nolint:errchkjson // strings always encode
		{"test", "/metadata/uid", string(base.UID)}, {"test", "/status/phase", string(base.Status.Phase)},
		{"add", "/status/phase", string(want.Phase)}, {"add", "/status/reason", want.Reason}, {"add", "/status/message", want.Message},
	})
	return patch
}

// statusPatch turns the status of base into want. A patch that is whole does not rely on base being current:
// it has every field of ours, and no resourceVersion.
func statusPatch(base *v1.Pod, want *v1.PodStatus, whole bool) []byte {
	have, status := &base.Status, kube.Patch{}
	for _, f := range fields {
		// The phase stays out even then, lest it undo a terminal one that somebody just wrote.
		if whole && !slices.Contains(phaseFields, f.name) || !f.same(want, have) {
			status[f.name] = f.value(want, have)
		}
	}

	var conditions []kube.Patch
	for i := range want.Conditions {
		if c := &want.Conditions[i]; isOurs(c) && (whole || !sameCondition(c, condition(have, c.Type))) {
			conditions = append(conditions, kube.Patch{
				"type": c.Type, "status": c.Status, "reason": kube.OrNull(c.Reason), "message": kube.OrNull(c.Message),
				"lastTransitionTime": c.LastTransitionTime, "observedGeneration": kube.OrNull(c.ObservedGeneration),
			})
		}
	}
	for _, kind := range exclusive {
		if condition(want, kind) == nil && (whole || condition(have, kind) != nil) {
			conditions = append(conditions, kube.Patch{"type": kind, "$patch": "delete"})
		}
	}
	if len(conditions) > 0 {
		status["conditions"] = conditions
	}

	metadata := kube.Patch{"uid": base.UID}
	if !whole {
		metadata["resourceVersion"] = base.ResourceVersion
	}
	return kube.Patch{"metadata": metadata, "status": status}.JSON()
}
