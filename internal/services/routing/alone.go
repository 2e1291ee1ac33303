package routing

import (
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podview"
)

// These are for a node that is in no cluster.

// NamePods lets pods find each other by their own names, as they would a Service. A Service's name wins.
func (t *Table) NamePods(pods []*podview.Pod) {
	for _, view := range pods {
		name := view.Pod.Name + "." + view.Pod.Namespace + ".svc." + t.Domain
		if address, ok := addressOf(view); ok && t.Names[name] == nil {
			t.Names[name] = &Name{Addresses: []netip.Addr{address}}
		}
	}
}

func addressOf(view *podview.Pod) (netip.Addr, bool) {
	address, err := netip.ParseAddr(view.Pod.Status.PodIP)
	return address, err == nil && view.Active && !view.Ending
}

// ServiceEnds lists where a TCP port of a Service leads, even of a headless one.
func ServiceEnds(service *v1.Service, number uint16, pods []*podview.Pod) (ends []netip.AddrPort) {
	for _, port := range service.Spec.Ports {
		if port.Port != int32(number) || protocolOf(port.Protocol) != v1.ProtocolTCP {
			continue
		}
		for _, view := range pods {
			if address, ok := addressOf(view); ok && serves(view, service) && targetPort(port, view.Pod) != 0 {
				ends = append(ends, netip.AddrPortFrom(address, targetPort(port, view.Pod)))
			}
		}
	}
	if service.Spec.SessionAffinity == v1.ServiceAffinityClientIP {
		return ends[:min(1, len(ends))]
	}
	return ends
}

// PodEnds lists a port of those of the wanted pods that are ready or, if none is, of those that have an address.
func PodEnds(wanted []*v1.Pod, port uint16, pods []*podview.Pod) []netip.AddrPort {
	ends := map[bool][]netip.AddrPort{}
	for _, view := range pods {
		isWanted := slices.ContainsFunc(wanted, func(pod *v1.Pod) bool { return pod.UID == view.Pod.UID })
		if address, ok := addressOf(view); ok && isWanted {
			ends[IsReady(view.Pod)] = append(ends[IsReady(view.Pod)], netip.AddrPortFrom(address, port))
		}
	}
	if len(ends[true]) > 0 {
		return ends[true]
	}
	return ends[false]
}
