package node

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/kube"
)

// field is a part of the status that is the agent's alone, and is sent whole when it differs.
type field struct {
	name  string
	value func(status *v1.NodeStatus) any // as it goes into a patch
}

var fields = []field{
	{"addresses", func(s *v1.NodeStatus) any { return kube.WholeList(s.Addresses) }}, // its merge key is not unique
	{"daemonEndpoints", func(s *v1.NodeStatus) any { return s.DaemonEndpoints }},
	{"declaredFeatures", func(s *v1.NodeStatus) any { return s.DeclaredFeatures }},
	{"features", func(s *v1.NodeStatus) any { return s.Features }},
	{"images", func(s *v1.NodeStatus) any { return s.Images }},
	{"nodeInfo", func(s *v1.NodeStatus) any {
		// The fields that may be absent have to be sent as null in order to go.
		return struct {
			v1.NodeSystemInfo
			Swap                   *v1.NodeSwapStatus `json:"swap"`
			RunningInUserNamespace *bool              `json:"runningInUserNamespace"`
		}{s.NodeInfo, s.NodeInfo.Swap, s.NodeInfo.RunningInUserNamespace}
	}},
	{"runtimeHandlers", func(s *v1.NodeStatus) any { return s.RuntimeHandlers }},
	{"volumesInUse", func(s *v1.NodeStatus) any { return s.VolumesInUse }},
}

func (f field) same(a, b *v1.Node) bool {
	return equality.Semantic.DeepEqual(f.value(&a.Status), f.value(&b.Status))
}

// dropped holds, by name, the fields that were sent and came back otherwise, as from a server too old to know them.
// Sending the same again would never end.
type dropped map[string]struct{ sent, reply *v1.Node }

func (d dropped) note(patch kube.Patch, sent, reply *v1.Node) {
	status, _ := patch["status"].(kube.Patch)
	for _, f := range fields {
		if _, ok := status[f.name]; ok && !f.same(sent, reply) {
			d[f.name] = struct{ sent, reply *v1.Node }{sent, reply}
		} else if ok {
			delete(d, f.name)
		}
	}
}

// diff returns the patch that turns have into want. It always has the agent's conditions, which are the
// heartbeat; differs says whether it has anything else to tell.
func diff(want, have *v1.Node, futile dropped) (patch kube.Patch, differs bool) {
	metadata, status := kube.Patch{}, kube.Patch{}
	equal := func(a, b string) bool { return a == b }
	diffMap(metadata, "labels", want.Labels, have.Labels, equal)
	diffMap(metadata, "annotations", want.Annotations, have.Annotations, equal)
	diffMap(status, "capacity", want.Status.Capacity, have.Status.Capacity, resource.Quantity.Equal)
	diffMap(status, "allocatable", want.Status.Allocatable, have.Status.Allocatable, resource.Quantity.Equal)
	for _, f := range fields {
		if last, ok := futile[f.name]; f.same(want, have) || ok && f.same(want, last.sent) && f.same(have, last.reply) {
			continue
		}
		status[f.name] = f.value(&want.Status)
	}
	differs = len(metadata)+len(status) > 0 || !sameConditions(want.Status.Conditions, have.Status.Conditions)

	status["conditions"] = slices.DeleteFunc(slices.Clone(want.Status.Conditions), func(c v1.NodeCondition) bool {
		return !slices.Contains(ownConditions, c.Type)
	})
	patch = kube.Patch{"status": status}
	if len(metadata) > 0 {
		patch["metadata"] = metadata
	}
	return patch, differs
}

// diffMap names only the keys that differ, so that a stale copy cannot undo what another writer did to the rest.
func diffMap[K ~string, V any](into kube.Patch, name string, want, have map[K]V, equal func(a, b V) bool) {
	changes := kube.Patch{}
	for key, value := range want {
		if old, ok := have[key]; !ok || !equal(old, value) {
			changes[string(key)] = value
		}
	}
	for key := range have {
		if _, ok := want[key]; !ok {
			changes[string(key)] = nil
		}
	}
	if len(changes) > 0 {
		into[name] = changes
	}
}

// sameMeaning reports whether nothing differs that the rest of the agent acts on.
func sameMeaning(a, b *v1.Node) bool {
	return a.UID == b.UID && maps.Equal(a.Labels, b.Labels) && equality.Semantic.DeepEqual(a.Spec, b.Spec) &&
		kube.SameResources(a.Status.Allocatable, b.Status.Allocatable) && sameConditions(a.Status.Conditions, b.Status.Conditions) &&
		slices.Equal(a.Status.VolumesAttached, b.Status.VolumesAttached) &&
		!slices.ContainsFunc(fields, func(f field) bool { return f.name != "images" && !f.same(a, b) })
}
