package config

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"

func write(t *testing.T, path, content string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
		t.Fatal(err)
	}
	return path
}

func load(t *testing.T, file string, flags ...string) (*Config, []string, error) {
	t.Helper()
	return Load(append([]string{"--config", write(t, filepath.Join(t.TempDir(), "config.yaml"), file)}, flags...))
}

func mustLoad(t *testing.T, file string, flags ...string) *Config {
	t.Helper()
	c, warnings, err := load(t, file, flags...)
	if err != nil || len(warnings) > 0 {
		t.Fatalf("got %v, with the warnings %q", err, warnings)
	}
	return c
}

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestKubeadmsFileNeedsNoWarningHoweverItIsSaved(t *testing.T) {
	content, err := os.ReadFile("testdata/kubeadm.yaml")
	if err != nil {
		t.Fatal(err)
	}
	want := mustLoad(t, string(content), "--bootstrap-kubeconfig=/b", "--kubeconfig=/k").KubeletConfiguration
	same(t, "a zero duration", want.RuntimeRequestTimeout.Duration, 2*time.Minute)
	same(t, "an empty endpoint", want.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	asJSON, err := yaml.YAMLToJSON(content)
	if err != nil {
		t.Fatal(err)
	}
	windows := "\ufeff# mine\r\n---\r\n" + strings.ReplaceAll(string(content), "\n", " # why\r\n")
	for _, variant := range []string{string(asJSON), windows} {
		same(t, "a variant", mustLoad(t, variant).KubeletConfiguration, want)
	}
}

func TestFlagsOverrideDropInsWhichOverrideTheFile(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/10.conf", header+"maxPods: 20\nport: 20\nclusterDNS: [10.0.0.2]\nfeatureGates: {ContainerCheckpoint: false}\npodsPerCore: null")
	write(t, dir+"/20/a.conf", header+"maxPods: 30\nevictionHard: {memory.available: 1Gi}\nkubeReserved: {memory: 1Gi}")
	write(t, dir+"/30.conf.bak", "not read")
	c := mustLoad(t, header+"maxPods: 10\nport: 10\npodsPerCore: 1\nclusterDNS: [10.0.0.0, 10.0.0.1]\nkubeReserved: {cpu: '1'}\nsystemReserved: {cpu: '1'}",
		"--config-dir", dir, "--port=40", "--feature-gates=MemoryQoS=false", "--system-reserved=pid=5", "--healthz-port=0")
	same(t, "numbers", []int32{c.MaxPods, c.Port, c.PodsPerCore, *c.HealthzPort}, []int32{30, 40, 0, 0})
	same(t, "a list", c.ClusterDNS, []string{"10.0.0.2"})
	same(t, "a drop-in's map", c.KubeReserved, map[string]string{"cpu": "1", "memory": "1Gi"})
	same(t, "a flag's map", c.SystemReserved, map[string]string{"pid": "5"})
	same(t, "thresholds", c.EvictionHard["memory.available"]+c.EvictionHard["nodefs.available"], "1Gi10%")
	same(t, "gates", []bool{c.Gate("ContainerCheckpoint"), c.Gate("MemoryQoS"), c.Gate("RotateKubeletServerCertificate")}, []bool{false, false, true})
}

func TestDefaultsThatDependOnOtherSettings(t *testing.T) {
	for file, want := range map[string]int{
		"": 5, "evictionHard: {}": 0, "evictionHard: {pid.available: 1%}": 1,
		"evictionHard: {pid.available: 1%}\nmergeDefaultEvictionSettings: true": 6,
	} {
		same(t, file, len(mustLoad(t, header+file).EvictionHard), want)
	}
	same(t, "report frequency", mustLoad(t, header+"nodeStatusUpdateFrequency: 7s").NodeStatusReportFrequency.Duration, 7*time.Second)
	c := mustLoad(t, header+"staticPodPath: manifests\nresolvConf: ''\nenforceNodeAllocatable: []")
	same(t, "a relative path", c.StaticPodPath, filepath.Join(filepath.Dir(c.File), "manifests"))
	same(t, "what is empty on purpose", *c.ResolverConfig+strings.Join(c.EnforceNodeAllocatable, ""), "")

	c, warnings, err := Load(nil)
	same(t, "without a file", fmt.Sprint(err, *c.Authentication.Anonymous.Enabled, *c.Authentication.Webhook.Enabled, c.Authorization.Mode == "AlwaysAllow", c.ReadOnlyPort, len(warnings)),
		"<nil> true false true 10255 1")
}

func TestFlagSyntax(t *testing.T) {
	c := mustLoad(t, header, "--hostname_override", " Node-A ", "--node-ip=10.0.0.1,fd00::1", "-v", "3", "--cloud-provider=external",
		"--node-labels=a=b,node.kubernetes.io/c=", "--node-labels=d=e", "--register-with-taints=k=v:NoSchedule,j:NoExecute",
		"--eviction-hard=memory.available<5%", "--reserved-memory=0:memory=1Gi,hugepages-2Mi=2Mi;1:memory=2Gi",
		"--manifest-url-header=Authorization:Bearer s3cret", "--rotate-certificates", "--fail-swap-on=false", "--offline-recovery")
	same(t, "name", c.NodeName, "node-a")
	same(t, "addresses", c.NodeIPs, []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")})
	same(t, "labels", c.NodeLabels, map[string]string{"a": "b", "node.kubernetes.io/c": "", "d": "e"})
	same(t, "taints", c.RegisterWithTaints, []v1.Taint{{Key: "k", Value: "v", Effect: "NoSchedule"}, {Key: "j", Effect: "NoExecute"}})
	same(t, "thresholds", c.EvictionHard, map[string]string{"memory.available": "5%"})
	same(t, "reserved memory", c.ReservedMemory[1].Limits.Memory().String(), "2Gi")
	same(t, "headers", c.StaticPodURLHeader["Authorization"], []string{"Bearer s3cret"})
	same(t, "a secret flag", c.Flags["manifest-url-header"], "(masked)")
	same(t, "switches", []bool{c.RotateCertificates, !*c.FailSwapOn, c.OfflineRecovery, c.ExternalCloud, c.Logging.Verbosity == 3}, slices.Repeat([]bool{true}, 5))
}

func TestWarnings(t *testing.T) {
	_, warnings, err := load(t, header+"syncFrequency: 5s\nmaxpods: 1\nfeatureGates: {EventedPLEG: true, APIServerIdentity: true, NodeSwap: true}",
		"--pod-infra-container-image=pause", "--enable-load-reader", "--maximum-dead-containers=-1")
	want := []string{`config.yaml: unknown field "maxpods"`, "config.yaml: syncFrequency has no effect", "--pod-infra-container-image has no",
		"--enable-load-reader has no", "APIServerIdentity", "EventedPLEG"}
	if err != nil || !slices.EqualFunc(warnings, want, strings.Contains) {
		t.Errorf("got %v, with the warnings %q", err, warnings)
	}
}

func TestASettingWhoseGateIsOffHasItsDefault(t *testing.T) {
	c, warnings, err := load(t, header+`
shutdownGracePeriod: 30s
shutdownGracePeriodCriticalPods: 10s
crashLoopBackOff: {maxContainerRestartPeriod: 5s}
imageMaximumGCAge: 1h
featureGates: {GracefulNodeShutdown: false, KubeletCrashLoopBackOffMax: false}`)
	if err != nil || len(warnings) != 3 || !strings.Contains(strings.Join(warnings, ""), "the feature gate GracefulNodeShutdown is off") {
		t.Fatalf("got %v, with the warnings %q", err, warnings)
	}
	same(t, "periods", []string{c.ShutdownGracePeriod.Duration.String(), c.CrashLoopBackOff.MaxContainerRestartPeriod.Duration.String(), c.ImageMaximumGCAge.Duration.String()},
		[]string{"0s", "5m0s", "1h0m0s"})
	same(t, "gates", c.GatesOff(), []string{"GracefulNodeShutdown", "KubeletCrashLoopBackOffMax"})
}

func TestAStageSetsTheGatesThatAreNotNamed(t *testing.T) {
	c, warnings, err := load(t, header+"featureGates: {AllBeta: false, AllAlpha: false, MemoryQoS: true, KubeletSeparateDiskGC: true}")
	same(t, "gates", []bool{c.Gate("ContainerCheckpoint"), c.Gate("PodsAPI"), c.Gate("MemoryQoS"), c.Gate("NodeSwap")}, []bool{false, false, true, true})
	if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0], "KubeletInUserNamespace") || strings.Contains(warnings[0], "KubeletSeparateDiskGC") {
		t.Errorf("got %v, with the warnings %q", err, warnings)
	}
	if _, _, err := load(t, header+"featureGates: {AllBeta: true}"); err == nil || !strings.Contains(err.Error(), "PodLevelResourceManagers") {
		t.Errorf("a stage with features that cleat lacks: %v", err)
	}
	if _, _, err := load(t, header+"featureGates: {AllBeta: true, PodLevelResourceManagers: false, DRAWorkloadResourceClaims: false}"); err != nil {
		t.Errorf("the same without those: %v", err)
	}
}

func TestASettingThatAnotherDisablesIsWarnedOf(t *testing.T) {
	for input, want := range map[string]string{
		"memoryThrottlingFactor: 0.5\nfeatureGates: {MemoryQoS: false}":                                                "memoryThrottlingFactor has no effect",
		"imagePullCredentialsVerificationPolicy: AlwaysVerify\nfeatureGates: {KubeletEnsureSecretPulledImages: false}": "Policy has no effect",
		"podPidsLimit: 9\ncgroupsPerQOS: false\nenforceNodeAllocatable: []":                                            "podPidsLimit has no effect",
		"syncFrequency: 5s\nconfigMapAndSecretChangeDetectionStrategy: Get":                                            "",
	} {
		_, warnings, err := load(t, header+input)
		if got := strings.Join(warnings, "\n"); err != nil || !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s: got %v, with the warnings %q", input, err, warnings)
		}
	}
}

func TestANameServerThatIsNoAddressIsLeftOut(t *testing.T) {
	c, warnings, _ := load(t, header+"clusterDNS: [kube-dns, 10.0.0.10]")
	same(t, "servers", c.ClusterDNS, []string{"10.0.0.10"})
	same(t, "warnings", len(warnings), 1)
}

func TestALabelNeedsNoValue(t *testing.T) {
	same(t, "labels", mustLoad(t, header, "--node-labels=spot,rack=7,").NodeLabels, map[string]string{"spot": "", "rack": "7"})
}

func TestOneMessageNamesTheSourceTheFieldAndTheCause(t *testing.T) {
	for input, want := range map[string]string{
		"maxPods: many":                             "config.yaml: maxPods: want a number",
		"runtimeRequestTimeout: 5 minutes":          "config.yaml: runtimeRequestTimeout: time: unknown unit",
		"port: 70000":                               "config.yaml: port: 70000 is above the maximum, 65535",
		"cpuCFSQuotaPeriod: 10us":                   "cpuCFSQuotaPeriod: 10µs is below the minimum, 1ms",
		"authorization: {mode: RBAC}":               `config.yaml: authorization.mode: "RBAC" is not one of Webhook, AlwaysAllow`,
		"runOnce: true":                             "config.yaml: runOnce is not supported",
		"featureGates: {GitRepoVolumeDriver: true}": `"GitRepoVolumeDriver" set to true is not supported`,
		"imageGCLowThresholdPercent: 90":            "must be below imageGCHighThresholdPercent",
		"enforceNodeAllocatable: [kube-reserved]":   "needs kubeReservedCgroup",
		"kubeReserved: {memory: 1GB}":               `kubeReserved: memory: "1GB" is not an amount`,
		"---\nmaxPods: 1":                           "config.yaml: holds 2 documents",
		"--max-pods=x":                              `--max-pods: "x" is not a whole number`,
		"--cloud-provider=aws":                      `--cloud-provider: "aws" is not one of external`,
		"--node-labels=node-role.kubernetes.io/x=":  "may not give itself the label",
		"--node-ip=10.0.0.1,10.0.0.2":               "--node-ip: must be one address",
		"--register-with-taints=a=b":                "needs the effect",
		"--hostname-override=../x":                  "--hostname-override:",
		"--exit-on-lock-contention":                 "needs --lock-file",
		"--manifest-url-header=s3cret":              "name:value",
		"--no-such":                                 "unknown flag: --no-such",
	} {
		file, flags := header+input, []string(nil)
		if strings.HasPrefix(input, "--") && input[2] != '-' {
			file, flags = header, []string{input}
		}
		_, _, err := load(t, file, flags...)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: got %v, want %s", input, err, want)
		}
	}
}

func FuzzFlagValue(f *testing.F) {
	f.Add(uint8(3), "a=b,c<d;0:e=1")
	f.Fuzz(func(t *testing.T, row uint8, value string) {
		s := settings[int(row)%len(settings)]
		if s.flag == "" || s.flag == "config" || s.flag == "config-dir" {
			return
		}
		if c, _, err := Load([]string{"--" + s.flag + "=" + value}); c == nil && err == nil {
			t.Error("neither a configuration nor an error")
		}
	})
}

func TestAnAmountThatWouldHangOrWrapIsRefusedWhereverItIsGiven(t *testing.T) {
	for _, c := range []struct{ file, flag, want string }{
		{file: "kubeReserved: {memory: '1e999999999'}", want: "config.yaml: kubeReserved: memory"},
		{file: "systemReserved: {cpu: '1e-999999999'}", want: "config.yaml: systemReserved: cpu"},
		{file: "containerLogMaxSize: '1e30'", want: "config.yaml: containerLogMaxSize"},
		{file: "reservedMemory: [{limits: {memory: '1e-999999999'}}]", want: "config.yaml: reservedMemory[0].limits.memory"},
		{file: "logging: {options: {text: {infoBufferSize: '1e-999999999'}}}", want: "config.yaml: logging.options.text.infoBufferSize"},
		{file: "reservedSystemCPUs: 0-9999999999", want: "config.yaml: reservedSystemCPUs"},
		{flag: "--kube-reserved=cpu=1e-999999999", want: "--kube-reserved"},
		{flag: "--reserved-memory=0:memory=1e-999999999", want: "--reserved-memory"},
		{flag: "--log-text-info-buffer-size=1e-999999999", want: "--log-text-info-buffer-size: the amount"},
	} {
		if _, _, err := load(t, header+c.file, strings.Fields(c.flag)...); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s%s: got %v", c.file, c.flag, err)
		}
	}
}

func TestAnAppendedSettingReplacesTheEarlierOne(t *testing.T) {
	c, warnings, err := load(t, header+"maxPods: 10\nmaxPods: 20\n")
	if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0], `config.yaml: line 4: "maxPods" is already set on line 3`) {
		t.Fatalf("got %v, with the warnings %q", err, warnings)
	}
	same(t, "maxPods", c.MaxPods, 20)
}
