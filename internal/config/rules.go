package config

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/component-helpers/node/util/sysctl"
	kubeletapis "k8s.io/kubelet/pkg/apis"
	"k8s.io/utils/cpuset"

	"cleat/internal/base/amount"
)

var errEmpty = errors.New("must not be empty")

// checkRule checks what the table's column of allowed values cannot express.
func checkRule(field string, c *Config) error {
	switch field {
	case "NodeName":
		return invalid(c.NodeName, validation.IsDNS1123Subdomain(c.NodeName))
	case "NodeIPs":
		return checkNodeIPs(c.NodeIPs)
	case "NodeLabels":
		return checkLabels(c.NodeLabels)
	case "PodSysctls":
		for _, name := range slices.Sorted(maps.Keys(c.PodSysctls)) {
			if namespace, _, _ := sysctl.GetNamespace(name); namespace == sysctl.UnknownNamespace {
				return fmt.Errorf("%q belongs to the whole node, so no pod can have its own", name)
			}
		}
	case "cleat.recordingSize":
		size := c.Cleat.RecordingSize
		return require(size.IsZero() || size.CmpInt64(1<<20) >= 0 && size.CmpInt64(1<<40) <= 0, "must be 0, or from 1Mi to 1Ti")
	case "BootstrapKubeconfig":
		return require(c.BootstrapKubeconfig == "" || c.Kubeconfig != "", "needs --kubeconfig, the file to write")
	case "CredentialProviderConfig":
		return require(c.CredentialProviderConfig == "" || c.CredentialProviderBinDir != "", "needs --image-credential-provider-bin-dir")
	case "ExitOnLockContention":
		return require(!c.ExitOnLockContention || c.LockFile != "", "needs --lock-file")
	case "registerWithTaints":
		return checkTaints(c.RegisterWithTaints)
	case "address":
		return checkAddress(c.Address)
	case "healthzBindAddress":
		return checkAddress(c.HealthzBindAddress)
	case "containerRuntimeEndpoint":
		return require(c.ContainerRuntimeEndpoint != "", errEmpty.Error())
	case "staticPodURL":
		parsed, err := url.Parse(c.StaticPodURL)
		return require(c.StaticPodURL == "" || err == nil && (parsed.Scheme == "http" || parsed.Scheme == "https"), "must be an http or https URL")
	case "podLogsDir":
		return require(filepath.IsAbs(c.PodLogsDir) && filepath.Clean(c.PodLogsDir) == c.PodLogsDir, "must be a clean absolute path")
	case "tlsCertFile":
		return require((c.TLSCertFile == "") == (c.TLSPrivateKeyFile == ""), "must be set together with tlsPrivateKeyFile")
	case "serverTLSBootstrap":
		return require(!c.ServerTLSBootstrap || c.Gate("RotateKubeletServerCertificate"), "needs the feature gate RotateKubeletServerCertificate")
	case "enableSystemLogQuery":
		return require(!*c.EnableSystemLogQuery || *c.EnableSystemLogHandler, "needs enableSystemLogHandler")
	case "maxParallelImagePulls":
		return require(c.MaxParallelImagePulls == nil || *c.MaxParallelImagePulls == 1 || !*c.SerializeImagePulls, "must be 1 with serializeImagePulls")
	case "preloadedImagesVerificationAllowlist":
		return require(len(c.PreloadedImagesVerificationAllowlist) == 0 || c.ImagePullCredentialsVerificationPolicy == "NeverVerifyAllowlistedImages",
			"needs imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages")
	case "imageGCLowThresholdPercent":
		return require(*c.ImageGCLowThresholdPercent < *c.ImageGCHighThresholdPercent, "must be below imageGCHighThresholdPercent")
	case "imageMaximumGCAge":
		return require(c.ImageMaximumGCAge.Duration == 0 || c.ImageMaximumGCAge.Duration > c.ImageMinimumGCAge.Duration, "must be above imageMinimumGCAge")
	case "containerLogMaxSize":
		_, err := amount.Parse(c.ContainerLogMaxSize)
		return require(err == nil, "must be a size such as 10Mi")
	case "userNamespaces":
		if c.UserNamespaces != nil && c.UserNamespaces.IDsPerPod != nil {
			ids := *c.UserNamespaces.IDsPerPod
			return require(ids > 0 && ids < 1<<32 && ids%65536 == 0, "idsPerPod must be a multiple of 65536 below 2^32")
		}
	case "shutdownGracePeriodCriticalPods":
		return require(c.ShutdownGracePeriodCriticalPods.Duration <= c.ShutdownGracePeriod.Duration, "must not exceed shutdownGracePeriod")
	case "shutdownGracePeriodByPodPriority":
		return require(len(c.ShutdownGracePeriodByPodPriority) == 0 || c.ShutdownGracePeriod.Duration == 0, "cannot be set together with shutdownGracePeriod")
	case "kubeReserved":
		return checkReserved(c.KubeReserved)
	case "systemReserved":
		return checkReserved(c.SystemReserved)
	case "reservedSystemCPUs":
		return require(isCPUList(c.ReservedSystemCPUs), "must be a list of CPUs such as 0-1,8")
	case "enforceNodeAllocatable":
		return checkEnforcement(c)
	}
	return nil
}

// whyIdle says why an honoured setting does nothing, given the others. It is empty if the setting has its effect.
func whyIdle(field string, c *Config) string {
	unless := func(holds bool, why string) string {
		if holds {
			return ""
		}
		return why
	}
	needsGate := func(name string) string { return unless(c.Gate(name), "the feature gate "+name+" is off") }
	switch field {
	case "syncFrequency":
		return unless(c.ConfigMapAndSecretChangeDetectionStrategy != "Watch", "pods are acted on when something changes, not on a timer")
	case "memoryThrottlingFactor", "memoryReservationPolicy":
		return needsGate("MemoryQoS")
	case "imagePullCredentialsVerificationPolicy", "preloadedImagesVerificationAllowlist":
		return needsGate("KubeletEnsureSecretPulledImages")
	case "podPidsLimit":
		return unless(*c.CgroupsPerQOS, "without cgroupsPerQOS a pod has no cgroup to limit")
	case "enableContentionProfiling":
		return unless(*c.EnableProfilingHandler, "enableProfilingHandler is off")
	case "tlsCipherSuites":
		return unless(c.TLSMinVersion != "VersionTLS13", "TLS 1.3 has its own cipher suites")
	}
	return ""
}

func require(holds bool, otherwise string) error {
	if holds {
		return nil
	}
	return errors.New(otherwise)
}

func invalid(value string, reasons []string) error {
	return require(len(reasons) == 0, fmt.Sprintf("%q: %s", value, strings.Join(reasons, "; ")))
}

func checkAddress(address string) error {
	_, err := netip.ParseAddr(address)
	return require(err == nil, fmt.Sprintf("%q is not an IP address", address))
}

func checkNodeIPs(ips []netip.Addr) error {
	return require(len(ips) < 2 || len(ips) == 2 && ips[0].Is4() != ips[1].Is4() && !slices.ContainsFunc(ips, netip.Addr.IsUnspecified),
		"must be one address, or an IPv4 and an IPv6 address of the node")
}

func checkLabels(labels map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if err := invalid(key, append(validation.IsQualifiedName(key), validation.IsValidLabelValue(labels[key])...)); err != nil {
			return err
		}
		domain, _, found := strings.Cut("."+key, "/")
		if found && (strings.HasSuffix(domain, ".kubernetes.io") || strings.HasSuffix(domain, ".k8s.io")) && !kubeletapis.IsKubeletLabel(key) {
			return fmt.Errorf("a node may not give itself the label %q; set it with kubectl label", key)
		}
	}
	return nil
}

func checkTaints(taints []v1.Taint) error {
	for _, taint := range taints {
		if err := invalid(taint.Key, append(validation.IsQualifiedName(taint.Key), validation.IsValidLabelValue(taint.Value)...)); err != nil {
			return err
		}
		if !slices.Contains([]v1.TaintEffect{v1.TaintEffectNoSchedule, v1.TaintEffectPreferNoSchedule, v1.TaintEffectNoExecute}, taint.Effect) {
			return fmt.Errorf("%q needs the effect NoSchedule, PreferNoSchedule or NoExecute", taint.Key)
		}
	}
	return nil
}

func checkReserved(reserved map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(reserved)) {
		if !slices.Contains([]string{"cpu", "memory", "ephemeral-storage", "pid"}, name) {
			return fmt.Errorf("%q is not one of cpu, memory, ephemeral-storage, pid", name)
		}
		if quantity, err := amount.Parse(reserved[name]); err != nil || quantity.Sign() < 0 {
			return fmt.Errorf("%s: %.64q is not an amount such as 500m or 1Gi", name, reserved[name])
		}
	}
	return nil
}

// isCPUList measures the ranges first, because cpuset.Parse stores every number in them.
func isCPUList(list string) bool {
	const mostCPUs = 1 << 16
	left := mostCPUs
	for span := range strings.SplitSeq(list, ",") {
		from, to, _ := strings.Cut(span, "-")
		first, _ := strconv.Atoi(from) // cpuset.Parse refuses what is no number
		last, _ := strconv.Atoi(to)
		if left -= max(0, last-first); left < 0 {
			return false
		}
	}
	_, err := cpuset.Parse(list)
	return err == nil
}

func checkEnforcement(c *Config) error {
	for _, level := range c.EnforceNodeAllocatable {
		switch {
		case level == "none":
			return require(len(c.EnforceNodeAllocatable) == 1, "none must stand alone")
		case !*c.CgroupsPerQOS:
			return errors.New("must be empty or none without cgroupsPerQOS")
		case strings.HasPrefix(level, "kube-reserved") && c.KubeReservedCgroup == "":
			return fmt.Errorf("%s needs kubeReservedCgroup", level)
		case strings.HasPrefix(level, "system-reserved") && c.SystemReservedCgroup == "":
			return fmt.Errorf("%s needs systemReservedCgroup", level)
		}
	}
	return nil
}
