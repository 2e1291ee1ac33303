package workload

import (
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/staticpod/manifest"
)

// maxServicePorts keeps the routes within what the kernel takes in one piece.
const maxServicePorts = 1000

func (b *builder) addService(from origin, text []byte) error {
	service, err := decode[v1.Service](text)
	if err != nil {
		return err
	}
	service.Namespace, service.Name = from.namespace, from.name
	if err := manifest.Service(service); err != nil {
		return err
	}
	spec := &service.Spec
	if b.servicePorts += max(1, len(spec.Ports)); b.servicePorts > maxServicePorts {
		return fmt.Errorf("the Services have more than the limit of %d ports", maxServicePorts)
	}
	if len(spec.Selector) == 0 || spec.Type == v1.ServiceTypeExternalName {
		b.notes.add(unserved, from.String())
	}
	if spec.Type == v1.ServiceTypeExternalName {
		return nil
	}
	headless := spec.ClusterIP == v1.ClusterIPNone || slices.Contains(spec.ClusterIPs, v1.ClusterIPNone)
	b.notes.fields(onlyClusterIP, from, map[string]bool{
		"type " + string(spec.Type): spec.Type != v1.ServiceTypeClusterIP, "externalIPs": len(spec.ExternalIPs) > 0,
		"clusterIP": !headless && (spec.ClusterIP != "" || len(spec.ClusterIPs) > 0), "IPv6": slices.Contains(spec.IPFamilies, v1.IPv6Protocol),
	})
	if spec.ClusterIP, spec.ClusterIPs, spec.IPFamilies = "", nil, nil; headless {
		spec.ClusterIP = v1.ClusterIPNone
	}
	b.set.Services = append(b.set.Services, service)
	return nil
}

// Addresses gives each Service an address that it keeps through edits, since running pods have it in their environment.
type Addresses struct {
	// Last is the latest address to be given out. Set it to the one before the first.
	Last  netip.Addr
	given map[string]netip.Addr
}

// Assign sets the cluster IP of each Service that is not headless.
func (a *Addresses) Assign(services []*v1.Service) {
	if a.given == nil {
		a.given = map[string]netip.Addr{}
	}
	for _, service := range services {
		if service.Spec.ClusterIP == v1.ClusterIPNone {
			continue
		}
		name := service.Namespace + "/" + service.Name
		if !a.given[name].IsValid() {
			a.Last = a.Last.Next()
			a.given[name] = a.Last
		}
		service.Spec.ClusterIP = a.given[name].String()
	}
}
