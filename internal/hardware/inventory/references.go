package inventory

import (
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

func hasClaims(pod *v1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

// reference is one of a pod's claims.
type reference struct {
	alias     string // its name in the pod; empty for the claim that supplies extended resources
	claimName string
	generated bool // for this pod, from a template
}

func referencesOf(pod *v1.Pod) (references []reference, err error) {
	for _, entry := range pod.Spec.ResourceClaims {
		if entry.ResourceClaimName != nil {
			references = append(references, reference{entry.Name, *entry.ResourceClaimName, false})
			continue
		}
		statuses := pod.Status.ResourceClaimStatuses
		switch i := slices.IndexFunc(statuses, func(s v1.PodResourceClaimStatus) bool { return s.Name == entry.Name }); {
		case i < 0:
			return nil, diagnosed(podspec.ClaimNotGiven, "the ResourceClaim for %q has not been made yet", entry.Name)
		case statuses[i].ResourceClaimName != nil: // otherwise none was needed
			references = append(references, reference{entry.Name, *statuses[i].ResourceClaimName, true})
		}
	}
	if status := pod.Status.ExtendedResourceClaimStatus; status != nil {
		references = append(references, reference{claimName: status.ResourceClaimName})
	}
	return references, nil
}

func checkClaim(claim *resourceapi.ResourceClaim, pod *v1.Pod, ref reference) error {
	switch {
	case ref.generated && !metav1.IsControlledBy(claim, pod):
		return diagnosed(podspec.ClaimNotGiven, "it was not made for this pod")
	case claim.Status.Allocation == nil:
		return diagnosed(podspec.ClaimNotGiven, "it is not allocated")
	case !slices.ContainsFunc(claim.Status.ReservedFor, func(c resourceapi.ResourceClaimConsumerReference) bool { return c.UID == pod.UID }):
		return diagnosed(podspec.ClaimNotGiven, "it is not reserved for this pod")
	}
	return nil
}

// use is a container's use of a claim.
type use struct {
	alias   string
	claim   types.UID
	request string // empty for all its devices
}

func usesOf(pod *v1.Pod, claims map[string]types.UID) map[string][]use {
	uses := map[string][]use{}
	for c := range podspec.Containers(pod) {
		for _, entry := range c.Resources.Claims {
			uses[c.Name] = append(uses[c.Name], use{entry.Name, claims[entry.Name], entry.Request})
		}
	}
	if status := pod.Status.ExtendedResourceClaimStatus; status != nil {
		for _, mapping := range status.RequestMappings {
			uses[mapping.ContainerName] = append(uses[mapping.ContainerName], use{"", claims[""], mapping.RequestName})
		}
	}
	return uses
}

func (u use) covers(device ClaimDevice) bool {
	return u.request == "" || len(device.RequestNames) == 0 || slices.ContainsFunc(device.RequestNames, func(name string) bool {
		return name == u.request || strings.HasPrefix(name, u.request+"/") // the alternative that the scheduler chose
	})
}

// Usage is the devices that a container has through one claim.
type Usage struct {
	Namespace, Name string // the claim's
	// StatusName is how container status refers to the claim, or empty if it does not.
	StatusName v1.ResourceName
	Devices    []DriverDevice
}

// DriverDevice is a device and its driver.
type DriverDevice struct {
	Driver string
	ClaimDevice
}

// Usages lists, by container, what a pod has been given.
func (inv *Inventory) Usages(pod types.UID) map[string][]Usage {
	usages := map[string][]Usage{}
	for container, uses := range inv.holders[pod].uses {
		for _, u := range uses {
			if claim, known := inv.claims[u.claim]; known {
				usages[container] = append(usages[container], u.of(claim))
			}
		}
	}
	return usages
}

func (u use) of(c Claim) Usage {
	usage := Usage{Namespace: c.Namespace, Name: c.ClaimName}
	if u.alias != "" {
		usage.StatusName = v1.ResourceName(strings.TrimSuffix("claim:"+u.alias+"/"+u.request, "/"))
	}
	for _, driver := range slices.Sorted(maps.Keys(c.DriverState)) {
		for _, device := range c.DriverState[driver].Devices {
			if u.covers(device) {
				usage.Devices = append(usage.Devices, DriverDevice{driver, device})
			}
		}
	}
	return usage
}
