package crispec

import (
	"maps"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
)

// SandboxFacts is what the caller looked up for a sandbox.
type SandboxFacts struct {
	Attempt      int32
	Handler      string // of the pod's RuntimeClass
	CgroupParent string
	Resolver     *Resolver // the node's; nil if resolvConf is set to nothing
}

// Warning is something that the pod's owner should hear of, although the pod can run.
type Warning struct{ Reason, Message string }

// Sandbox builds the request for a pod's sandbox.
func Sandbox(node *NodeSettings, pod Pod, facts SandboxFacts) (*runtimeapi.RunPodSandboxRequest, []Warning, error) {
	security, err := sandboxSecurity(node, pod, facts.Handler)
	if err != nil {
		return nil, nil, err
	}
	hostname, err := kernelHostname(pod.Pod, node.ClusterDomain)
	if err != nil {
		return nil, nil, err
	}
	dns, warnings := dnsConfig(node, pod.Pod, facts.Resolver)
	resources, overhead := sandboxResources(node, pod.Pod)

	labels := map[string]string{}
	maps.Copy(labels, pod.Labels)
	maps.Copy(labels, podLabels(pod.Pod))
	annotations := map[string]string{}
	maps.Copy(annotations, pod.Annotations)
	setSeconds(annotations, podspec.GraceAnnotation, pod.Spec.TerminationGracePeriodSeconds)

	return &runtimeapi.RunPodSandboxRequest{
		RuntimeHandler: facts.Handler,
		Config: &runtimeapi.PodSandboxConfig{
			Metadata: &runtimeapi.PodSandboxMetadata{
				Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID), Attempt: uint32(facts.Attempt),
			},
			Labels:       labels,
			Annotations:  annotations,
			Hostname:     hostname,
			LogDirectory: node.Layout.PodLog(pod.Namespace, pod.Name, pod.UID),
			DnsConfig:    dns,
			PortMappings: portMappings(pod.Pod),
			Linux: &runtimeapi.LinuxPodSandboxConfig{
				CgroupParent:    facts.CgroupParent,
				SecurityContext: security,
				Sysctls:         sysctls(node, pod.Pod),
				Resources:       resources,
				Overhead:        overhead,
			},
		},
	}, warnings, nil
}

// portMappings covers the containers that last as long as the sandbox.
func portMappings(pod *v1.Pod) []*runtimeapi.PortMapping {
	var mappings []*runtimeapi.PortMapping
	seen := map[v1.ContainerPort]bool{}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Main && role != podspec.Sidecar {
			continue
		}
		for _, port := range c.Ports {
			port.Name = ""
			if seen[port] {
				continue
			}
			seen[port] = true
			mappings = append(mappings, &runtimeapi.PortMapping{
				Protocol:      runtimeapi.Protocol(runtimeapi.Protocol_value[string(port.Protocol)]),
				ContainerPort: port.ContainerPort,
				HostPort:      port.HostPort,
				HostIp:        port.HostIP,
			})
		}
	}
	return mappings
}

func sysctls(node *NodeSettings, pod *v1.Pod) map[string]string {
	values := map[string]string{}
	for name, value := range node.Sysctls {
		if !podspec.SharesSysctl(pod, name) {
			values[sysctl.NormalizeName(name)] = value
		}
	}
	for _, setting := range podSecurity(pod).Sysctls {
		values[sysctl.NormalizeName(setting.Name)] = setting.Value
	}
	return values
}
