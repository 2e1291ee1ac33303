package crispec

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// What resolvers are sure to accept.
const (
	maxNameservers  = 3
	maxSearches     = 32
	maxSearchLine   = 2048
	maxDomainLength = 253
)

// Resolver is the content of a resolv.conf file.
type Resolver struct{ Servers, Searches, Options []string }

// ParseResolver reads resolv.conf as the C library does: the last search line wins, and what makes no sense is skipped.
func ParseResolver(content []byte) *Resolver {
	resolver := &Resolver{}
	for line := range strings.Lines(strings.TrimPrefix(string(content), "\ufeff")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			resolver.Servers = append(resolver.Servers, words[1])
		case "search":
			resolver.Searches = nil
			for _, domain := range words[1:] {
				if domain = strings.TrimSuffix(domain, "."); domain != "" {
					resolver.Searches = append(resolver.Searches, domain)
				}
			}
		case "options":
			resolver.Options = append(resolver.Options, words[1:]...)
		}
	}
	return resolver
}

func dnsConfig(node *NodeSettings, pod *v1.Pod, host *Resolver) (*runtimeapi.DNSConfig, []Warning) {
	base, warnings := policyResolver(node, pod, host)
	if extra := pod.Spec.DNSConfig; extra != nil {
		base.Servers = slices.Concat(base.Servers, extra.Nameservers)
		base.Searches = slices.Concat(base.Searches, extra.Searches)
		base.Options = slices.Clone(base.Options)
		for _, option := range extra.Options {
			text := option.Name
			if option.Value != nil && *option.Value != "" {
				text += ":" + *option.Value
			}
			base.Options = append(base.Options, text)
		}
	}
	servers, searches := distinct(base.Servers), distinct(base.Searches)
	if len(servers) > maxNameservers {
		servers = servers[:maxNameservers]
		warnings = append(warnings, Warning{"DNSConfigForming", "Nameserver limits were exceeded, some nameservers " +
			"have been omitted, the applied nameserver line is: " + strings.Join(servers, " ")})
	}
	if fitting := fitSearches(searches); len(fitting) < len(searches) {
		searches = fitting
		warnings = append(warnings, Warning{"DNSConfigForming", "Search Line limits were exceeded, some search paths " +
			"have been omitted, the applied search line is: " + strings.Join(searches, " ")})
	}
	return &runtimeapi.DNSConfig{Servers: servers, Searches: searches, Options: lastOfEachOption(base.Options)}, warnings
}

// policyResolver is what the pod's dnsPolicy gives it before its own dnsConfig.
func policyResolver(node *NodeSettings, pod *v1.Pod, host *Resolver) (Resolver, []Warning) {
	policy := pod.Spec.DNSPolicy
	if policy == v1.DNSNone {
		return Resolver{}, nil
	}
	var warnings []Warning
	if policy == v1.DNSClusterFirstWithHostNet || policy != v1.DNSDefault && !pod.Spec.HostNetwork {
		if len(node.ClusterDNS) > 0 {
			return clusterResolver(node, pod.Namespace, host), nil
		}
		warnings = []Warning{{"MissingClusterDNS", fmt.Sprintf(
			"The node has no clusterDNS configured, so dnsPolicy %q falls back to %q.", policy, v1.DNSDefault)}}
	}
	if host != nil {
		return *host, warnings
	}
	// Given nothing at all, the runtime would copy the node's file, which an empty resolvConf is there to prevent.
	local := Resolver{Searches: []string{"."}}
	for _, ip := range node.IPs {
		loopback := "127.0.0.1"
		if strings.Contains(ip, ":") {
			loopback = "::1"
		}
		local.Servers = append(local.Servers, loopback)
	}
	if local.Servers == nil {
		local.Servers = []string{"127.0.0.1"}
	}
	return local, warnings
}

func clusterResolver(node *NodeSettings, namespace string, host *Resolver) Resolver {
	resolver := Resolver{Servers: node.ClusterDNS, Options: []string{"ndots:5"}}
	if domain := node.ClusterDomain; domain != "" {
		resolver.Searches = []string{namespace + ".svc." + domain, "svc." + domain, domain}
	}
	if host != nil {
		resolver.Searches = append(resolver.Searches, host.Searches...)
	}
	return resolver
}

func fitSearches(searches []string) []string {
	var fitting []string
	length := -1
	for _, domain := range searches {
		if len(domain) > maxDomainLength {
			continue
		}
		if length += 1 + len(domain); length > maxSearchLine || len(fitting) == maxSearches {
			break
		}
		fitting = append(fitting, domain)
	}
	return fitting
}

func lastOfEachOption(options []string) []string {
	var merged []string
	position := map[string]int{}
	for _, option := range options {
		name, _, _ := strings.Cut(option, ":")
		if i, ok := position[name]; ok {
			merged[i] = option
			continue
		}
		position[name] = len(merged)
		merged = append(merged, option)
	}
	return merged
}

func distinct(values []string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(values), func(value string) bool {
		repeated := seen[value]
		seen[value] = true
		return repeated
	})
}
