package workload

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/podspec"
)

// Publication is a wish to reach a port from the machine.
type Publication struct {
	// Local is the machine's port, or 0 for any that is free.
	Local uint16
	// Name is that of a Service, a workload or a pod, as Label gives it. If it is empty, the port has to say which.
	Name string
	Port uint16
}

// ParsePublication reads LOCAL:PORT or LOCAL:NAME:PORT.
func ParsePublication(text string) (p Publication, err error) {
	parts := strings.Split(strings.TrimSuffix(strings.TrimPrefix(text, "127.0.0.1:"), "/tcp"), ":")
	local, localErr := strconv.ParseUint(parts[0], 10, 16)
	port, portErr := strconv.ParseUint(parts[len(parts)-1], 10, 16)
	if len(parts) < 2 || len(parts) > 3 || localErr != nil || portErr != nil || port == 0 {
		return p, errors.New("it must be LOCAL:PORT or LOCAL:NAME:PORT, as in 8080:80; only TCP is published, and only on 127.0.0.1")
	}
	if p = (Publication{Local: uint16(local), Port: uint16(port)}); len(parts) == 3 {
		p.Name = strings.TrimPrefix(parts[1], metav1.NamespaceDefault+"/")
	}
	return p, nil
}

func (p Publication) String() string {
	return strings.Replace(fmt.Sprintf("%d:%s:%d", p.Local, p.Name, p.Port), "::", ":", 1)
}

// Target is where a published port leads: to a Service's port, or else to a port of some pods.
type Target struct {
	Label   string // for people
	Service *v1.Service
	Pods    []*v1.Pod
	Port    uint16
}

// Target finds what a publication means: a Service with the port, else the pods that declare it, else the only pods
// that there are to choose from.
func (s *Set) Target(p Publication) (Target, error) {
	services, declaring, others := map[string]Target{}, map[string]Target{}, map[string]Target{}
	for _, service := range s.Services {
		name := Label(service.Namespace, service.Name)
		has := slices.ContainsFunc(service.Spec.Ports, func(port v1.ServicePort) bool { return port.Port == int32(p.Port) && port.Protocol == v1.ProtocolTCP })
		if has && cmp.Or(p.Name, name) == name {
			services[name] = Target{Label: "Service " + name, Service: service, Port: p.Port}
		}
	}
	for _, pod := range s.Pods {
		name := Label(pod.Namespace, s.Owners[podspec.FullName(pod)])
		if p.Name == Label(pod.Namespace, pod.Name) {
			name = p.Name
		}
		into := others
		if slices.ContainsFunc(portsOf(pod), func(port v1.ContainerPort) bool {
			return port.ContainerPort == int32(p.Port) && port.Protocol == v1.ProtocolTCP
		}) {
			into = declaring
		}
		if cmp.Or(p.Name, name) == name {
			into[name] = Target{Label: name, Pods: append(into[name].Pods, pod), Port: p.Port}
		}
	}
	for _, found := range []map[string]Target{services, declaring, others} {
		switch names := slices.Sorted(maps.Keys(found)); {
		case len(names) == 1:
			return found[names[0]], nil
		case len(names) > 1:
			return Target{}, fmt.Errorf("-p %s could mean any of %.300s; name one, as in -p %s",
				p, strings.Join(names, ", "), Publication{p.Local, names[0], p.Port})
		}
	}
	return Target{}, fmt.Errorf("-p %s: there is no such pod or workload, and no such Service with that port", p)
}

// HostPorts gives the targets of the pods' TCP host ports, and names the others.
func (s *Set) HostPorts() (targets map[uint16]Target, notTCP []string) {
	targets = map[uint16]Target{}
	for _, pod := range s.Pods {
		name := Label(pod.Namespace, s.Owners[podspec.FullName(pod)])
		for _, port := range portsOf(pod) {
			switch local := uint16(port.HostPort); {
			case local == 0:
			case port.Protocol != v1.ProtocolTCP:
				notTCP = append(notTCP, fmt.Sprintf("%d/%s of %s", local, port.Protocol, name))
			case targets[local].Pods == nil || targets[local].Port == uint16(port.ContainerPort): // whichever of them the node admits
				targets[local] = Target{Label: cmp.Or(targets[local].Label, name), Pods: append(targets[local].Pods, pod), Port: uint16(port.ContainerPort)}
			}
		}
	}
	return targets, slices.Compact(slices.Sorted(slices.Values(notTCP)))
}

func portsOf(pod *v1.Pod) (ports []v1.ContainerPort) {
	for c, role := range podspec.Containers(pod) {
		if role == podspec.Main || role == podspec.Sidecar {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}
