package admit

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/podspec"
)

const everyAddress = "0.0.0.0"

// Claim is what one pod holds of the node, besides its place in the count of pods.
type Claim struct {
	Requests v1.ResourceList `json:"requests,omitempty"`
	Ports    []Port          `json:"ports,omitempty"`
}

// Port is a port of the node.
type Port struct {
	IP       string      `json:"ip"`
	Protocol v1.Protocol `json:"protocol"`
	Number   int32       `json:"number"`
}

// ClaimOf counts what the scheduler counts, so that the two never disagree about a pod.
func ClaimOf(pod *v1.Pod) Claim {
	claim := Claim{Requests: podspec.Requests(pod)}
	if status := pod.Status.ExtendedResourceClaimStatus; status != nil {
		for _, mapping := range status.RequestMappings {
			delete(claim.Requests, v1.ResourceName(mapping.ResourceName)) // a DRA driver supplies it
		}
	}
	for c, role := range podspec.Containers(pod) {
		for _, port := range c.Ports {
			if port.HostPort > 0 && (role == podspec.Main || role == podspec.Sidecar) {
				claim.Ports = append(claim.Ports, Port{cmp.Or(port.HostIP, everyAddress), cmp.Or(port.Protocol, v1.ProtocolTCP), port.HostPort})
			}
		}
	}
	return claim
}

// amounts holds millicores for CPU, and whole units for the rest.
type amounts map[v1.ResourceName]int64

func amount(name v1.ResourceName, quantity resource.Quantity) int64 {
	// More than any node has, yet a thousand of them sum without overflow.
	const ceiling = 1 << 53
	switch {
	case name != v1.ResourceCPU && quantity.CmpInt64(ceiling) <= 0:
		return quantity.Value()
	case quantity.CmpInt64(ceiling/1000) <= 0:
		return quantity.MilliValue()
	}
	return ceiling
}

func (c Claim) amounts() amounts {
	all := amounts{v1.ResourcePods: 1}
	for name, quantity := range c.Requests {
		if quantity.Sign() > 0 {
			all[name] += amount(name, quantity)
		}
	}
	return all
}

// Usage is the sum of claims. The zero value is empty.
type Usage struct {
	requested amounts
	// ports counts each port under its address and again under no address, so that a clash is a lookup.
	ports map[Port]int64
}

// Add books a claim, whether or not it fits.
func (u *Usage) Add(claim Claim) { u.book(claim, 1) }

// Remove undoes Add.
func (u *Usage) Remove(claim Claim) { u.book(claim, -1) }

func (u *Usage) book(claim Claim, sign int64) {
	if u.requested == nil {
		u.requested, u.ports = amounts{}, map[Port]int64{}
	}
	for name, n := range claim.amounts() {
		count(u.requested, name, sign*n)
	}
	for _, port := range claim.Ports {
		count(u.ports, port, sign)
		count(u.ports, port.at(""), sign)
	}
}

func count[K comparable](counts map[K]int64, key K, n int64) {
	if counts[key] += n; counts[key] == 0 {
		delete(counts, key)
	}
}

func (p Port) at(ip string) Port { return Port{ip, p.Protocol, p.Number} }

// Clone returns a copy that can be changed by itself.
func (u *Usage) Clone() *Usage {
	return &Usage{maps.Clone(u.requested), maps.Clone(u.ports)}
}

// Requested is the sum of all requests, with the number of pods.
func (u *Usage) Requested() v1.ResourceList {
	list := v1.ResourceList{v1.ResourcePods: *resource.NewQuantity(0, resource.DecimalSI)}
	for name, n := range u.requested {
		switch {
		case name == v1.ResourceCPU:
			list[name] = *resource.NewMilliQuantity(n, resource.DecimalSI)
		case name == v1.ResourcePods || podspec.IsExtended(name):
			list[name] = *resource.NewQuantity(n, resource.DecimalSI)
		default:
			list[name] = *resource.NewQuantity(n, resource.BinarySI)
		}
	}
	return list
}

// shortfall is how much of each resource is missing for the claim to fit.
func (u *Usage) shortfall(claim Claim, allocatable v1.ResourceList) amounts {
	missing := amounts{}
	for name, wanted := range claim.amounts() {
		quantity, listed := allocatable[name]
		if !listed && podspec.IsExtended(name) {
			continue // the cluster's, such as a licence, and a scheduler extender's to count
		}
		if over := u.requested[name] + wanted - amount(name, quantity); over > 0 {
			missing[name] = over
		}
	}
	return missing
}

// Fit returns nil if the claim can be added. Ports are judged first, since no preemption frees those.
func Fit(claim Claim, used *Usage, allocatable v1.ResourceList) *podspec.Rejection {
	for _, port := range claim.Ports {
		if used.ports[port]+used.ports[port.at(everyAddress)] > 0 || port.IP == everyAddress && used.ports[port.at("")] > 0 {
			return reject(ReasonPorts, "another pod holds host port %d/%s on %s", port.Number, port.Protocol, port.IP)
		}
	}
	missing := used.shortfall(claim, allocatable)
	if len(missing) == 0 {
		return nil
	}
	name := missing.first()
	return &podspec.Rejection{Reason: "OutOf" + string(name), Shortage: podspec.Shortage{
		Resource: name, Requested: claim.amounts()[name], Used: used.requested[name], Capacity: amount(name, allocatable[name]),
	}}
}

// first picks the resource to report, in the upstream kubelet's order.
func (a amounts) first() v1.ResourceName {
	for _, name := range []v1.ResourceName{v1.ResourcePods, v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage} {
		if a[name] > 0 {
			return name
		}
	}
	return slices.Min(slices.Collect(maps.Keys(a)))
}
