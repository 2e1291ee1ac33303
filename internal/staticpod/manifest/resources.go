package manifest

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	resourcehelper "k8s.io/component-helpers/resource"

	"cleat/internal/base/amount"
)

func (k *checker) resources(at *field.Path, resources *v1.ResourceRequirements) {
	k.noReference(len(resources.Claims) > 0, at.Child("claims"))
	k.quantities(at.Child("limits"), resources.Limits)
	k.quantities(at.Child("requests"), resources.Requests)
	for _, name := range slices.Sorted(maps.Keys(resources.Requests)) {
		at, request := at.Child("requests").Key(string(name)), resources.Requests[name]
		limit, limited := resources.Limits[name]
		k.forbid(limited && request.Cmp(limit) > 0, at, "must not exceed the limit of "+limit.String())
		k.forbid(!isShareable(name) && !request.Equal(limit), at, "must equal the limit, since this resource cannot be overcommitted")
	}
}

func isShareable(name v1.ResourceName) bool {
	return name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage
}

func (k *checker) quantities(at *field.Path, list v1.ResourceList) {
	for _, name := range slices.Sorted(maps.Keys(list)) {
		at, quantity := at.Key(string(name)), list[name]
		k.spelt(at, string(name), validation.IsQualifiedName)
		k.forbid(quantity.Sign() < 0, at, "must not be negative")
		switch size, isPages := strings.CutPrefix(string(name), v1.ResourceHugePagesPrefix); {
		case isPages:
			page := pageSize(size)
			k.forbid(page <= 0 || quantity.Value()%page != 0, at, "must be a whole number of pages")
		case strings.Contains(string(name), "/"):
			k.forbid(quantity.MilliValue()%1000 != 0, at, "must be a whole number")
		default:
			k.forbid(!isShareable(name), at, "must be cpu, memory, ephemeral-storage, hugepages-<size> or a name with a domain")
		}
	}
}

// pageSize is zero for anything but a size such as 2Mi.
func pageSize(size string) int64 {
	quantity, err := amount.Parse(size)
	if err != nil {
		return 0
	}
	return quantity.Value()
}

func (k *checker) podResources(at *field.Path, pod *v1.Pod) {
	k.quantities(at.Child("overhead"), pod.Spec.Overhead)
	resources := pod.Spec.Resources
	if resources == nil {
		return
	}
	at = at.Child("resources")
	k.resources(at, resources)
	sums := resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{})
	for _, name := range slices.Sorted(maps.Keys(resources.Requests)) {
		at, sum := at.Child("requests").Key(string(name)), sums[name]
		k.forbid(!resourcehelper.IsSupportedPodLevelResource(name), at, "a pod's own resources are cpu, memory and huge pages")
		k.forbid(sum.Cmp(resources.Requests[name]) > 0, at, "must cover the containers' requests of "+sum.String())
	}
}
