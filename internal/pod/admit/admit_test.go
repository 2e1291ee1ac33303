package admit

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/pod/podspec"
)

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestCheck(t *testing.T) {
	const (
		static  = "metadata: {annotations: {kubernetes.io/config.source: file}}"
		tainted = "{spec: {taints: [{key: a, effect: NoSchedule}, {key: b, effect: NoExecute}]}}"
	)
	sysctl := func(name, more string) string {
		return "spec: {securityContext: {sysctls: [{name: " + name + ", value: '1'}]}, " + more + "}"
	}
	object := func(text string) NodeInfo { return NodeInfo{Object: decode[v1.Node](t, text)} }
	memory, disk := NodeInfo{Pressure: []v1.NodeConditionType{v1.NodeMemoryPressure}}, NodeInfo{Pressure: []v1.NodeConditionType{v1.NodeDiskPressure}}
	unsafe, oldRuntime := NodeInfo{Host: Host{UnsafeSysctls: []string{"net.core.*", "kernel.sem", "vm.*"}}}, NodeInfo{Runtime: &runtimeapi.StatusResponse{}}
	oneHandler := NodeInfo{Runtime: &runtimeapi.StatusResponse{RuntimeHandlers: []*runtimeapi.RuntimeHandler{
		{}, {Name: "other", Features: &runtimeapi.RuntimeHandlerFeatures{UserNamespaces: true}},
	}}}
	for _, c := range []struct {
		pod             string
		node            NodeInfo
		reason, mention string
	}{
		{"spec: {nodeSelector: {a: b}, hostUsers: false}", NodeInfo{}, "", ""},
		{"spec: {resources: {limits: {cpu: 1}}}", NodeInfo{}, "", ""},
		{"spec: {resources: {limits: {cpu: 1}}}", NodeInfo{Host: Host{GatesOff: []string{"PodLevelResources"}}}, ReasonPodResources, "gate is disabled"},
		{"{}", NodeInfo{Host: Host{GatesOff: []string{"PodLevelResources"}}}, "", ""},
		{"spec: {os: {name: windows}}", NodeInfo{}, ReasonOS, "spec.os.name"},
		{"metadata: {labels: {kubernetes.io/os: windows}}", NodeInfo{}, ReasonOSLabel, ""},
		{"spec: {nodeName: a}", object("metadata: {name: b}"), ReasonNodeName, ""},
		{"spec: {nodeSelector: {a: b}}", object("metadata: {labels: {a: b}}"), "", ""},
		{"spec: {nodeSelector: {a: b}}", object("{}"), ReasonNodeAffinity, ""},
		{"{}", object(tainted), ReasonTaint, "b:NoExecute"},
		{"spec: {tolerations: [{key: b, operator: Exists}]}", object(tainted), "", ""},
		{"spec: {tolerations: [{key: b, operator: Gt, value: x}]}", object(tainted), ReasonTaint, ""},
		{static, object(tainted), "", ""},
		{static, NodeInfo{ShuttingDown: true}, ReasonShutdown, ""},

		{"{}", memory, podspec.ReasonEvicted, "[MemoryPressure]"},
		{"status: {qosClass: Burstable}", memory, "", ""},
		{"spec: {tolerations: [{operator: Exists}]}", memory, "", ""},
		{"status: {qosClass: Guaranteed}", disk, podspec.ReasonEvicted, ""},
		{static, disk, "", ""},
		{"spec: {priorityClassName: system-cluster-critical}", disk, "", ""},

		{sysctl("kernel/shm_rmid_forced", ""), NodeInfo{}, "", ""},
		{sysctl("kernel.shm_rmid_forced", "hostIPC: true"), NodeInfo{}, ReasonSysctl, "would change the node"},
		{sysctl("net.ipv4.tcp_rmem", ""), NodeInfo{Host: Host{Kernel: "4.9.0-1-amd64"}}, ReasonSysctl, ""},
		{sysctl("net.core.somaxconn", ""), NodeInfo{}, ReasonSysctl, "allowedUnsafeSysctls"},
		{sysctl("net.core.somaxconn", ""), unsafe, "", ""},
		{sysctl("net.core.somaxconn", "hostNetwork: true"), unsafe, ReasonSysctl, ""},
		{sysctl("kernel.semx", ""), unsafe, ReasonSysctl, ""},
		{sysctl("vm.swappiness", ""), unsafe, ReasonSysctl, ""},

		{"spec: {containers: [{}], securityContext: {appArmorProfile: {type: RuntimeDefault}}}", NodeInfo{}, ReasonAppArmor, "not enabled"},
		{"spec: {containers: [{securityContext: {appArmorProfile: {type: Unconfined}}}]}", NodeInfo{}, "", ""},
		{"{metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/c: localhost/}}, spec: {containers: [{name: c}]}}",
			NodeInfo{Host: Host{AppArmor: true}}, ReasonAppArmor, "empty"},

		{"spec: {securityContext: {supplementalGroupsPolicy: Strict}}", oldRuntime, ReasonGroupsPolicy, ""},
		{"spec: {containers: [{volumeMounts: [{recursiveReadOnly: Enabled}]}]}", oldRuntime, ReasonUnsupported, "recursiveReadOnly"},
		{"spec: {containers: [{volumeMounts: [{recursiveReadOnly: IfPossible}]}]}", oldRuntime, "", ""},
		{"spec: {hostUsers: false}", oneHandler, ReasonUnsupported, "hostUsers"},
		{"spec: {hostUsers: false, runtimeClassName: other}", oneHandler, "", ""},
		{"spec: {volumes: [{image: {}}]}",
			NodeInfo{Runtime: oldRuntime.Runtime, Object: decode[v1.Node](t, "status: {nodeInfo: {containerRuntimeVersion: 'containerd://1.6.20~ds1'}}")},
			ReasonUnsupported, "image"},

		{"spec: {volumes: [{}, {gitRepo: {}}]}", NodeInfo{}, ReasonUnsupported, "spec.volumes[1].gitRepo"},
		{"spec: {volumes: [{secret: {items: [{user: 0}]}}]}", NodeInfo{}, ReasonUnsupported, "spec.volumes[0].secret.items[0].user"},
		{"spec: {ephemeralContainers: [{volumeMounts: [{bindMountOptions: [noexec]}]}]}", NodeInfo{}, ReasonUnsupported, "bindMountOptions"},
		{"spec: {containers: [{livenessProbe: {httpGet: {protocol: HTTP2}}}]}", NodeInfo{}, ReasonUnsupported, "livenessProbe.httpGet.protocol"},
		{"spec: {containers: [{livenessProbe: {httpGet: {protocol: HTTP1}}}], securityContext: {windowsOptions: {runAsUserName: admin}}}", NodeInfo{}, "", ""},
		{"spec: {hostUsers: false, hostNetwork: true}", NodeInfo{}, ReasonUnsupported, "hostNetwork"},
	} {
		got := Check(decode[v1.Pod](t, c.pod), c.node)
		if got == nil {
			got = &podspec.Rejection{}
		}
		if (got.Field != "") != slices.Contains([]string{ReasonUnsupported, ReasonGroupsPolicy, ReasonPodResources}, c.reason) {
			t.Errorf("%s: the unsupported field is %q", c.pod, got.Field)
		}
		if got.Reason != c.reason || !strings.Contains(got.String(), c.mention) {
			t.Errorf("%s\n got %+v\nwant %s, %s", c.pod, got, c.reason, c.mention)
		}
	}
}

func TestCheckResize(t *testing.T) {
	pod := func(resources string) *v1.Pod {
		return decode[v1.Pod](t, "spec: {containers: [{name: c, resources: "+resources+"}]}")
	}
	guaranteed := func(list string) string { return "{requests: " + list + ", limits: " + list + "}" }
	small, restarting := guaranteed("{cpu: 1, memory: 1Gi}"), ", resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]"
	for _, c := range []struct {
		from, to string
		host     Host
		want     string
	}{
		{small, guaranteed("{cpu: 2, memory: 2Gi}"), Host{Swap: true}, ""},
		{small, guaranteed("{cpu: 5, memory: 1Gi}"), Host{}, "capacity: cpu, requested: 5000, capacity: 4000"},
		{small, guaranteed("{cpu: 2, memory: 1Gi}"), Host{StaticCPU: true}, "CPU Manager"},
		{small, guaranteed("{cpu: 2, memory: 1Gi}"), Host{StaticMemory: true}, ""},
		{small, guaranteed("{cpu: 1, memory: 2Gi}"), Host{StaticMemory: true}, "Memory Manager"},
		{"{requests: {memory: 1Gi}}", "{requests: {memory: 2Gi}}", Host{Swap: true}, "swap"},
		{"{requests: {memory: 1Gi}}", "{requests: {memory: 2Gi}}" + restarting, Host{Swap: true}, ""},
	} {
		node := NodeInfo{Host: c.host, Object: decode[v1.Node](t, "status: {allocatable: {cpu: 4, memory: 4Gi}}")}
		got := ""
		if rejection := CheckResize(pod(c.from), pod(c.to), node); rejection != nil {
			got = rejection.String()
		}
		if !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s to %s: got %q, want %q", c.from, c.to, got, c.want)
		}
	}
}
