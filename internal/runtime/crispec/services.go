package crispec

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// addServices adds the API server's service and those of the pod's namespace. One of the latter hides its namesake.
func addServices(env Env, pod *v1.Pod, services []*v1.Service) {
	links := ptr.Deref(pod.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks)
	byName := map[string]*v1.Service{}
	for _, service := range services {
		if service.Spec.ClusterIP == "" || service.Spec.ClusterIP == v1.ClusterIPNone || len(service.Spec.Ports) == 0 {
			continue
		}
		own := service.Namespace == pod.Namespace && links
		apiServer := service.Namespace == v1.NamespaceDefault && service.Name == "kubernetes"
		if own || apiServer && byName[service.Name] == nil {
			byName[service.Name] = service
		}
	}
	// Two services can claim one variable, and every restart should pick the same.
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		addService(env, byName[name])
	}
}

func addService(env Env, service *v1.Service) {
	prefix, ip := variableName(service.Name), service.Spec.ClusterIP
	env[prefix+"_SERVICE_HOST"] = ip
	for i, port := range service.Spec.Ports {
		number := strconv.Itoa(int(port.Port))
		protocol := strings.ToLower(string(cmp.Or(port.Protocol, v1.ProtocolTCP)))
		url := protocol + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			env[prefix+"_SERVICE_PORT"] = number
			env[prefix+"_PORT"] = url
		}
		if port.Name != "" {
			env[prefix+"_SERVICE_PORT_"+variableName(port.Name)] = number
		}
		link := prefix + "_PORT_" + number + "_" + strings.ToUpper(protocol)
		env[link] = url
		env[link+"_PROTO"] = protocol
		env[link+"_PORT"] = number
		env[link+"_ADDR"] = ip
	}
}

func variableName(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
