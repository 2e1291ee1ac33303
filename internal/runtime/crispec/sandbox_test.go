package crispec

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

func TestSandbox(t *testing.T) {
	pod := testPod(t, `terminationGracePeriodSeconds: 7, overhead: {cpu: 100m, memory: 1Ki},
		securityContext: {runAsGroup: 5, fsGroup: 6, supplementalGroups: [7], sysctls: [{name: net/ipv4/conf/eth0.1/rp_filter, value: "1"}]},
		initContainers: [{name: once, ports: [{containerPort: 1}], securityContext: {privileged: true}},
			{name: side, restartPolicy: Always, ports: [{containerPort: 2, hostPort: 3, protocol: UDP}]}],
		containers: [{name: app, resources: {limits: {cpu: 1}}, ports: [{name: a, containerPort: 80}, {name: b, containerPort: 80}]}]`)
	pod.Labels = map[string]string{"app": "web", "io.kubernetes.pod.uid": "forged"}
	pod.Annotations = map[string]string{podspec.SourceAnnotation: "api"}
	before := pod.DeepCopy()
	request, _, err := Sandbox(testNode(), pod, SandboxFacts{Attempt: 2, Handler: "plain", CgroupParent: "/kubepods/podu1"})
	if err != nil {
		t.Fatal(err)
	}
	hasFields(t, request, "runtime_handler: plain")
	hasFields(t, request.Config, `metadata: {name: web, namespace: shop, uid: u1, attempt: 2}, hostname: web, log_directory: /logs/shop_web_u1,
		labels: {app: web, io.kubernetes.pod.name: web, io.kubernetes.pod.namespace: shop, io.kubernetes.pod.uid: u1},
		annotations: {kubernetes.io/config.source: api, io.kubernetes.pod.terminationGracePeriod: "7"},
		port_mappings: [{protocol: 1, container_port: 2, host_port: 3}, {container_port: 80}]`)
	hasFields(t, request.Config.Linux, `cgroup_parent: /kubepods/podu1, sysctls: {net.ipv4.conf.eth0/1.rp_filter: "1"},
		resources: {cpu_period: 100000, cpu_quota: 100000, cpu_shares: 1024},
		overhead: {cpu_period: 100000, cpu_quota: 10000, cpu_shares: 102, memory_limit_in_bytes: 1024}`)
	hasFields(t, request.Config.Linux.SecurityContext, "privileged: true, supplemental_groups: [6, 7], run_as_group: null, seccomp: {}")
	if !reflect.DeepEqual(pod.Labels, before.Labels) || !reflect.DeepEqual(pod.Annotations, before.Annotations) {
		t.Error("the pod was changed")
	}
}

func TestTheNodesSysctlsGiveWayToThePodsAndNeverReachTheNode(t *testing.T) {
	node := testNode()
	node.Sysctls = map[string]string{"net.core.somaxconn": "1024", "net.ipv4.tcp_syncookies": "1", "kernel.shmmax": "5"}
	for spec, want := range map[string]string{
		`securityContext: {sysctls: [{name: net/ipv4/tcp_syncookies, value: "0"}]}`: "map[kernel.shmmax:5 net.core.somaxconn:1024 net.ipv4.tcp_syncookies:0]",
		"hostNetwork: true":                "map[kernel.shmmax:5]",
		"hostNetwork: true, hostIPC: true": "map[]",
	} {
		if got := fmt.Sprint(sysctls(node, testPod(t, spec).Pod)); got != want {
			t.Errorf("%s: got %s", spec, got)
		}
	}
}

func TestAResizeTellsTheRuntimeTheOverheadApart(t *testing.T) {
	pod := testPod(t, `overhead: {cpu: 100m, memory: 1Ki}, initContainers: [{name: side, restartPolicy: Always, resources: {limits: {cpu: 1, memory: 2Ki}}}],
		containers: [{name: app, resources: {requests: {cpu: 500m}, limits: {cpu: 1, memory: 2Ki}}}]`)
	hasFields(t, SandboxResources(testNode(), pod.Pod, podspec.EnvelopeOf(pod.Pod)), `
		resources: {cpu_period: 100000, cpu_quota: 200000, cpu_shares: 512, memory_limit_in_bytes: 4096},
		overhead: {cpu_period: 100000, cpu_quota: 10000, cpu_shares: 102, memory_limit_in_bytes: 1024}`)
}

func TestSecurityThatTheRuntimeWouldDropRefusesThePod(t *testing.T) {
	for _, spec := range []string{
		"hostUsers: false",
		"securityContext: {supplementalGroupsPolicy: Strict}",
		"containers: [{name: app, volumeMounts: [{name: v, mountPath: /v, readOnly: true, recursiveReadOnly: Enabled}]}]",
	} {
		pod, node := testPod(t, spec), testNode()
		if pod.Spec.HostUsers != nil {
			pod.UserIDs = &podspec.IDRange{First: 65536, Length: 65536}
		}
		build := func(handler string) *podspec.Problem {
			_, _, sandboxErr := Sandbox(node, pod, SandboxFacts{Handler: handler})
			_, containerErr := firstContainer(node, pod, Instance{}, ContainerFacts{Handler: handler})
			problem, _ := errors.AsType[*podspec.Problem](errors.Join(sandboxErr, containerErr))
			return problem
		}
		if problem := build(""); problem != nil {
			t.Errorf("%s, supported: %v", spec, problem)
		}
		node.Runtime.Features = nil
		if problem := build("plain"); problem == nil || !problem.Final {
			t.Errorf("%s, unsupported: %+v", spec, problem)
		}
		node.Runtime = nil
		if problem := build(""); problem == nil || problem.Final {
			t.Errorf("%s, before the runtime has answered: %+v", spec, problem)
		}
	}
}

func TestHostname(t *testing.T) {
	long := strings.Repeat("a", 61)
	for spec, want := range map[string]string{
		"hostname: h, subdomain: s":                                "h",
		"hostname: h, subdomain: s, setHostnameAsFQDN: true":       "h.s.shop.svc.cluster.local",
		"setHostnameAsFQDN: true":                                  "web",
		"hostname: h, subdomain: s, hostnameOverride: x.example":   "x.example",
		"hostNetwork: true":                                        "",
		"hostname: " + long + ".-b":                                long,
		"subdomain: s, setHostnameAsFQDN: true, hostname: " + long: "!failed to construct FQDN from pod hostname and cluster domain, FQDN ",
	} {
		if got, err := kernelHostname(testPod(t, spec).Pod, "cluster.local"); !failsAsWanted(t, err, want) && got != want {
			t.Errorf("%s gives %q, want %q", spec, got, want)
		}
	}
}

func TestHostsFile(t *testing.T) {
	const aliases = "hostAliases: [{ip: 10.1.1.1, hostnames: [a, b]}]"
	const aliasLines = "\n# Entries added by HostAliases.\n10.1.1.1\ta\tb\n"
	for spec, want := range map[string]string{
		"":                              podNetworkHosts + "10.0.0.5\tweb\nfd00::5\tweb\n",
		"subdomain: s, " + aliases:      podNetworkHosts + "10.0.0.5\tweb.s.shop.svc.cluster.local\tweb\nfd00::5\tweb.s.shop.svc.cluster.local\tweb\n" + aliasLines,
		"hostNetwork: true, " + aliases: "# Kubernetes-managed hosts file (host network).\n::1 node\n" + aliasLines,
	} {
		if got := string(HostsFile(testNode(), testPod(t, spec), []byte("::1 node\n"))); got != want {
			t.Errorf("%s gives\n%s\nwant\n%s", spec, got, want)
		}
	}
	if WantsHostsFile(testPod(t, ""), &v1.Container{VolumeMounts: []v1.VolumeMount{{MountPath: "/etc//hosts"}}}) {
		t.Error("a container's own /etc/hosts would be hidden")
	}
	for spec, want := range map[string]bool{"": false, "hostNetwork: true": true} {
		if got := WantsHostsFile(Pod{Pod: testPod(t, spec).Pod}, &v1.Container{}); got != want {
			t.Errorf("%q without an address gets a file: %t", spec, got)
		}
	}
}

func TestDNS(t *testing.T) {
	host := ParseResolver([]byte("\ufeffnameserver 192.0.2.53 # ours\r\n; nameserver 1.1.1.1\r\nnameserver\r\n" +
		"search old\r\nsearch corp. . cluster.local\r\noptions ndots:1 edns0\r\noptions ndots:2"))
	const cluster = `servers: [10.96.0.10], searches: [shop.svc.cluster.local, svc.cluster.local, cluster.local, corp], options: ["ndots:5"]`
	const inherited = `servers: [192.0.2.53], searches: [corp, cluster.local], options: ["ndots:2", edns0]`
	for _, tc := range []struct {
		spec, want, warning string
		noCluster, noHost   bool
	}{
		{spec: "dnsPolicy: ClusterFirst", want: cluster},
		{spec: "dnsPolicy: ClusterFirstWithHostNet, hostNetwork: true", want: cluster},
		{spec: "dnsPolicy: ClusterFirst, hostNetwork: true", want: inherited},
		{spec: "dnsPolicy: Default", want: inherited},
		{spec: "dnsPolicy: ClusterFirst", noCluster: true, want: inherited, warning: "MissingClusterDNS"},
		{spec: "dnsPolicy: Default", noHost: true, want: `servers: [127.0.0.1, "::1"], searches: [.]`},
		{spec: "dnsPolicy: None, dnsConfig: {nameservers: [10.0.0.1]}", want: "servers: [10.0.0.1], searches: null, options: null"},
		{spec: `dnsConfig: {options: [{name: ndots, value: "1"}, {name: rotate}]}`, want: `options: ["ndots:1", rotate]`},
		{
			spec: "dnsConfig: {nameservers: [10.96.0.10, 10.0.0.1, 10.0.0.2, 10.0.0.3]}",
			want: "servers: [10.96.0.10, 10.0.0.1, 10.0.0.2]", warning: "DNSConfigForming",
		},
		{spec: "dnsConfig: {searches: [" + strings.Repeat("x", 254) + "]}", want: cluster, warning: "DNSConfigForming"},
	} {
		t.Run(tc.spec, func(t *testing.T) {
			node, resolver := testNode(), host
			if tc.noCluster {
				node.ClusterDNS = nil
			}
			if tc.noHost {
				resolver = nil
			}
			config, warnings := dnsConfig(node, testPod(t, tc.spec).Pod, resolver)
			hasFields(t, config, tc.want)
			if got := append(warnings, Warning{})[0].Reason; got != tc.warning {
				t.Errorf("warnings: %v", warnings)
			}
		})
	}
}

func TestSearchListKeepsTheFirstDomainsThatFit(t *testing.T) {
	for length, want := range map[int]int{10: 32, 63: 32, 64: 31, 253: 8} {
		var searches []string
		for i := range 40 {
			searches = append(searches, fmt.Sprintf("%0*d", length, i))
		}
		if got := fitSearches(searches); !reflect.DeepEqual(got, searches[:want]) {
			t.Errorf("of domains %d long, %d are kept, want %d", length, len(got), want)
		}
	}
}

func FuzzResolver(f *testing.F) {
	f.Add([]byte("nameserver ::1\nsearch a. b\noptions ndots:2 # c"))
	f.Fuzz(func(t *testing.T, content []byte) {
		config, _ := dnsConfig(testNode(), &v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}}, ParseResolver(content))
		line := strings.Join(config.Searches, " ")
		if len(config.Servers) > maxNameservers || len(line) > maxSearchLine || len(strings.Fields(line)) != len(config.Searches) {
			t.Errorf("got %v", config)
		}
	})
}
