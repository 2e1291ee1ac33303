// Package routing decides how pods on one node find each other while no service proxy and no cluster DNS does that for
// them: where a Service's address leads, what its names stand for, and when the cluster has taken over again. It is pure.
package routing

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Table is all that the node knows of Services.
type Table struct {
	// Routes has only Services with a ready pod on this node. The others are left to whatever else may route them.
	Routes []Route
	// Addresses are those of all Services. A connection to one that nothing has routed is refused, or it would hang.
	Addresses []netip.Addr
	// Domain and the keys of Names are in lower case, and end in a dot.
	Domain string
	Names  map[string]*Name
	// Members is what the cluster has to know before it can route these pods itself.
	Members []Members
}

// Route leads one port of one address of a Service to pods.
type Route struct {
	From     netip.AddrPort
	Protocol v1.Protocol
	To       []netip.AddrPort
}

// Name is what a DNS name stands for.
type Name struct {
	Addresses []netip.Addr
	Targets   []Target
	// Partial means that there may be pods on other nodes too, and that a working cluster DNS has those here right.
	Partial bool
}

// Target is an SRV record.
type Target struct {
	Host string
	Port uint16
}

// Members are the primary addresses of a Service's ready pods on this node.
type Members struct {
	Namespace, Service string
	Addresses          []string
}

// HasMoved reports whether the pod has an address that the cluster has not been told of.
func HasMoved(pod *podview.Pod) bool {
	return pod.Active && pod.APIUID != "" && pod.Pod.Status.PodIP != "" && pod.Pod.Status.PodIP != pod.ReportedIP
}

// Absolute is a domain as a Table has it.
func Absolute(domain string) string { return strings.ToLower(strings.Trim(domain, ".")) + "." }

// Build makes the table. The same Services and pods give the same table, in whatever order the Services come.
func Build(services []*v1.Service, pods []*podview.Pod, domain string) Table {
	t := Table{Domain: Absolute(domain), Names: map[string]*Name{}}
	for _, service := range slices.SortedFunc(slices.Values(services), func(a, b *v1.Service) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	}) {
		members := slices.DeleteFunc(slices.Clone(pods), func(pod *podview.Pod) bool { return !serves(pod, service) })
		t.Addresses = append(t.Addresses, clusterIPs(service)...)
		t.addRoutes(service, members)
		t.addNames(service, members)
		if len(members) > 0 {
			entry := Members{Namespace: service.Namespace, Service: service.Name}
			for _, pod := range members {
				for _, address := range addressesFor(service, pod.Pod, true) {
					entry.Addresses = append(entry.Addresses, address.String())
				}
			}
			t.Members = append(t.Members, entry)
		}
	}
	return t
}

// IsReady reports whether the pod may be sent a Service's traffic.
func IsReady(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue })
}

func serves(view *podview.Pod, service *v1.Service) bool {
	pod, selector := view.Pod, service.Spec.Selector
	return pod.Namespace == service.Namespace && len(selector) > 0 && service.Spec.Type != v1.ServiceTypeExternalName &&
		view.Active && !view.Ending && pod.Status.PodIP != "" && (IsReady(pod) || service.Spec.PublishNotReadyAddresses) &&
		labels.SelectorFromValidatedSet(selector).Matches(labels.Set(pod.Labels))
}

// clusterIPs is empty for a headless Service.
func clusterIPs(service *v1.Service) (addresses []netip.Addr) {
	for _, text := range append([]string{service.Spec.ClusterIP}, service.Spec.ClusterIPs...) {
		if address, err := netip.ParseAddr(text); err == nil && !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// addressesFor lists the pod's addresses in the Service's families, or only in the first of those.
func addressesFor(service *v1.Service, pod *v1.Pod, primary bool) (addresses []netip.Addr) {
	families := service.Spec.IPFamilies
	if primary && len(families) > 1 {
		families = families[:1]
	}
	for _, ip := range pod.Status.PodIPs {
		address, err := netip.ParseAddr(ip.IP)
		family := map[bool]v1.IPFamily{true: v1.IPv4Protocol, false: v1.IPv6Protocol}[address.Is4()]
		if err == nil && (len(families) == 0 || slices.Contains(families, family)) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func protocolOf(protocol v1.Protocol) v1.Protocol { return cmp.Or(protocol, v1.ProtocolTCP) }

// targetPort is zero if the pod has no port of the name that the Service asks for.
func targetPort(port v1.ServicePort, pod *v1.Pod) uint16 {
	if port.TargetPort.Type == intstr.Int {
		return uint16(cmp.Or(port.TargetPort.IntVal, port.Port))
	}
	for c, role := range podspec.Containers(pod) {
		for _, own := range c.Ports {
			if lasts := role == podspec.Main || role == podspec.Sidecar; lasts && own.Name == port.TargetPort.StrVal && protocolOf(own.Protocol) == protocolOf(port.Protocol) {
				return uint16(own.ContainerPort)
			}
		}
	}
	return 0
}

func (t *Table) addRoutes(service *v1.Service, members []*podview.Pod) {
	for _, clusterIP := range clusterIPs(service) {
		for _, port := range service.Spec.Ports {
			route := Route{From: netip.AddrPortFrom(clusterIP, uint16(port.Port)), Protocol: protocolOf(port.Protocol)}
			for _, member := range members {
				for _, address := range addressesFor(service, member.Pod, false) {
					if target := targetPort(port, member.Pod); target != 0 && address.Is4() == clusterIP.Is4() {
						route.To = append(route.To, netip.AddrPortFrom(address, target))
					}
				}
			}
			if len(route.To) > 1 && service.Spec.SessionAffinity == v1.ServiceAffinityClientIP {
				route.To = route.To[:1] // each client then keeps its pod
			}
			if len(route.To) > 0 {
				t.Routes = append(t.Routes, route)
			}
		}
	}
}

var dashes = strings.NewReplacer(".", "-", ":", "-")

func (t *Table) addNames(service *v1.Service, members []*podview.Pod) {
	own, partial := service.Name+"."+service.Namespace+".svc."+t.Domain, !slices.ContainsFunc(members, HasMoved)
	entry := func(name string, partial bool) *Name {
		if t.Names[name] == nil {
			t.Names[name] = &Name{Partial: partial}
		}
		return t.Names[name]
	}
	addTarget := func(port v1.ServicePort, target Target, partial bool) {
		if port.Name != "" && target.Port != 0 {
			srv := entry(strings.ToLower("_"+port.Name+"._"+string(protocolOf(port.Protocol))+"."+own), partial)
			srv.Targets = append(srv.Targets, target)
		}
	}
	virtual := clusterIPs(service)
	if len(virtual) > 0 {
		entry(own, false).Addresses = virtual
		for _, port := range service.Spec.Ports {
			addTarget(port, Target{own, uint16(port.Port)}, false)
		}
	}
	for _, member := range members {
		pod, addresses := member.Pod, addressesFor(service, member.Pod, false)
		host := dashes.Replace(pod.Status.PodIP) + "." + own
		if pod.Spec.Hostname != "" && pod.Spec.Subdomain == service.Name {
			host = pod.Spec.Hostname + "." + own
		}
		entry(host, partial).Addresses = append(entry(host, partial).Addresses, addresses...)
		if len(virtual) > 0 {
			continue
		}
		entry(own, partial).Addresses = append(entry(own, partial).Addresses, addresses...)
		for _, port := range service.Spec.Ports {
			addTarget(port, Target{host, targetPort(port, pod)}, partial)
		}
	}
}
