package crispec

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

const (
	maxHostname       = 63 // of one DNS label
	maxKernelHostname = 64

	hostsPath = "/etc/hosts"

	podNetworkHosts = "# Kubernetes-managed hosts file.\n" +
		"127.0.0.1\tlocalhost\n" +
		"::1\tlocalhost ip6-localhost ip6-loopback\n" +
		"fe00::0\tip6-localnet\n" +
		"fe00::0\tip6-mcastprefix\n" +
		"fe00::1\tip6-allnodes\n" +
		"fe00::2\tip6-allrouters\n"
	hostNetworkHeader = "# Kubernetes-managed hosts file (host network).\n"
)

// hostnames returns the pod's short name and, if it has a subdomain, its fully qualified one.
func hostnames(pod *v1.Pod, clusterDomain string) (short, qualified string) {
	override := ptr.Deref(pod.Spec.HostnameOverride, "")
	short = cmp.Or(override, pod.Spec.Hostname, pod.Name)
	if len(short) > maxHostname {
		short = strings.TrimRight(short[:maxHostname], "-.")
	}
	if override == "" && pod.Spec.Subdomain != "" {
		qualified = strings.Join([]string{short, pod.Spec.Subdomain, pod.Namespace, "svc", clusterDomain}, ".")
	}
	return short, qualified
}

// kernelHostname is empty for a pod on the host's network, which shares the node's name.
func kernelHostname(pod *v1.Pod, clusterDomain string) (string, error) {
	short, qualified := hostnames(pod, clusterDomain)
	switch {
	case pod.Spec.HostNetwork:
		return "", nil
	case qualified == "" || !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false):
		return short, nil
	case len(qualified) > maxKernelHostname:
		return "", podspec.Problemf(ReasonSandbox,
			"failed to construct FQDN from pod hostname and cluster domain, FQDN %s is too long (%d characters is the max, %d characters requested)",
			qualified, maxKernelHostname, len(qualified))
	}
	return qualified, nil
}

// WantsHostsFile reports whether the container gets its /etc/hosts from the agent.
func WantsHostsFile(pod Pod, c *v1.Container) bool {
	ownFile := slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return absolute(m.MountPath) == hostsPath })
	return !ownFile && (pod.Spec.HostNetwork || len(pod.IPs) > 0)
}

// HostsFile is the pod's /etc/hosts. The node's own file is needed only for a pod on the host's network.
func HostsFile(node *NodeSettings, pod Pod, nodeFile []byte) []byte {
	var file []byte
	if pod.Spec.HostNetwork {
		file = append([]byte(hostNetworkHeader), nodeFile...)
	} else {
		file = []byte(podNetworkHosts)
		names, qualified := hostnames(pod.Pod, node.ClusterDomain)
		if qualified != "" {
			names = qualified + "\t" + names
		}
		for _, ip := range pod.IPs {
			file = fmt.Appendf(file, "%s\t%s\n", ip, names)
		}
	}
	if len(pod.Spec.HostAliases) > 0 {
		file = append(file, "\n# Entries added by HostAliases.\n"...)
	}
	for _, alias := range pod.Spec.HostAliases {
		file = fmt.Appendf(file, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return file
}
