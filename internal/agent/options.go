package agent

import (
	"slices"

	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"

	"cleat/internal/config"
	"cleat/internal/handover"
	"cleat/internal/hardware/placement"
	"cleat/internal/host"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/hostfacts"
	"cleat/internal/host/machine"
	"cleat/internal/host/shutdown"
	"cleat/internal/kube/certs"
	"cleat/internal/node"
	"cleat/internal/pod/recorder"
	"cleat/internal/runtime/image"
	"cleat/internal/runtime/image/credential"
	"cleat/internal/runtime/launch"
	"cleat/internal/runtime/logs"
	"cleat/internal/server"
	"cleat/internal/staticpod"
	"cleat/internal/stats"
)

// Each part gets only the settings that it needs. The exported functions let `cleat check` ask a part exactly what
// the agent would ask it.

// MachineOptions is for machine.Read.
func MachineOptions(cfg *config.Config) machine.Options {
	return machine.Options{
		Root:                          cfg.Layout.Root,
		LocalStorageCapacityIsolation: *cfg.LocalStorageCapacityIsolation,
		FailSwapOn:                    *cfg.FailSwapOn,
		MaxPods:                       cfg.MaxPods,
		PodsPerCore:                   cfg.PodsPerCore,
		SystemReserved:                cfg.SystemReserved,
		KubeReserved:                  cfg.KubeReserved,
		ReservedSystemCPUs:            cfg.ReservedSystemCPUs,
		EnforcesAllocatable:           *cfg.CgroupsPerQOS && slices.Contains(cfg.EnforceNodeAllocatable, "pods"),
		AllocatableIgnoresEviction:    cfg.AllocatableIgnoresEviction,
		EvictionHard:                  cfg.EvictionHard,
		EvictionSoft:                  cfg.EvictionSoft,
		EvictionSoftGracePeriod:       cfg.EvictionSoftGracePeriod,
		EvictionMinimumReclaim:        cfg.EvictionMinimumReclaim,
	}
}

// CgroupOptions is for cgroup.New.
func CgroupOptions(cfg *config.Config) cgroup.Options {
	return cgroup.Options{
		CgroupRoot:              cfg.CgroupRoot,
		CgroupsPerQOS:           *cfg.CgroupsPerQOS,
		FailCgroupV1:            *cfg.FailCgroupV1,
		EnforceNodeAllocatable:  cfg.EnforceNodeAllocatable,
		SystemReservedCgroup:    cfg.SystemReservedCgroup,
		KubeReservedCgroup:      cfg.KubeReservedCgroup,
		KubeletCgroups:          cfg.KubeletCgroups,
		SystemCgroups:           cfg.SystemCgroups,
		PodPidsLimit:            *cfg.PodPidsLimit,
		CPUCFSQuota:             *cfg.CPUCFSQuota,
		CPUCFSQuotaPeriod:       cfg.CPUCFSQuotaPeriod.Duration,
		StaticCPUPolicy:         cfg.CPUManagerPolicy == "static",
		MemoryQoS:               cfg.Gate("MemoryQoS"),
		MemoryReservationPolicy: cfg.MemoryReservationPolicy,
		MemoryThrottlingFactor:  cfg.MemoryThrottlingFactor,
	}
}

// PlacementOptions is for hardware.Inspect.
func PlacementOptions(cfg *config.Config) placement.Options {
	return placement.Options{
		CPUManagerPolicy:             cfg.CPUManagerPolicy,
		CPUManagerPolicyOptions:      cfg.CPUManagerPolicyOptions,
		MemoryManagerPolicy:          cfg.MemoryManagerPolicy,
		TopologyManagerPolicy:        cfg.TopologyManagerPolicy,
		TopologyManagerScope:         cfg.TopologyManagerScope,
		TopologyManagerPolicyOptions: cfg.TopologyManagerPolicyOptions,
		ReservedSystemCPUs:           cfg.ReservedSystemCPUs,
		KubeReserved:                 cfg.KubeReserved,
		SystemReserved:               cfg.SystemReserved,
		ReservedMemory:               cfg.ReservedMemory,
	}
}

// HostFactsOptions is for hostfacts.Read.
func HostFactsOptions(cfg *config.Config) hostfacts.Options {
	return hostfacts.Options{
		AllowedUnsafeSysctls: cfg.AllowedUnsafeSysctls,
		StaticCPUPolicy:      cfg.CPUManagerPolicy == "static",
		StaticMemoryPolicy:   cfg.MemoryManagerPolicy == "Static",
		GatesOff:             cfg.GatesOff(),
		LimitedSwap:          cfg.MemorySwap.SwapBehavior == "LimitedSwap",
	}
}

func hostOptions(cfg *config.Config) host.Options {
	return host.Options{
		ProtectKernelDefaults: cfg.ProtectKernelDefaults,
		OOMScoreAdj:           *cfg.OOMScoreAdj,
		MaxOpenFiles:          cfg.MaxOpenFiles,
		Root:                  cfg.Layout.Root,
	}
}

func shutdownOptions(cfg *config.Config) shutdown.Options {
	return shutdown.Options{
		ShutdownGracePeriod:              cfg.ShutdownGracePeriod.Duration,
		ShutdownGracePeriodCriticalPods:  cfg.ShutdownGracePeriodCriticalPods.Duration,
		ShutdownGracePeriodByPodPriority: cfg.ShutdownGracePeriodByPodPriority,
	}
}

func handoverOptions(cfg *config.Config) handover.Options {
	return handover.Options{
		EnableServer: *cfg.EnableServer,
		Address:      cfg.Address,
		Port:         cfg.Port,
	}
}

// ClientOptions is for certs.NewClient.
func ClientOptions(cfg *config.Config) certs.ClientOptions {
	return certs.ClientOptions{
		NodeName:            cfg.NodeName,
		Kubeconfig:          cfg.Kubeconfig,
		BootstrapKubeconfig: cfg.BootstrapKubeconfig,
		CertDir:             cfg.CertDir,
		RotateCertificates:  cfg.RotateCertificates,
		ContentType:         cfg.ContentType,
		KubeAPIQPS:          *cfg.KubeAPIQPS,
		KubeAPIBurst:        cfg.KubeAPIBurst,
	}
}

// ServingOptions is for certs.NewServing.
func ServingOptions(cfg *config.Config) certs.ServingOptions {
	return certs.ServingOptions{
		NodeName:           cfg.NodeName,
		CertDir:            cfg.CertDir,
		ServerTLSBootstrap: cfg.ServerTLSBootstrap && cfg.Kubeconfig != "",
		TLSCertFile:        cfg.TLSCertFile,
		TLSPrivateKeyFile:  cfg.TLSPrivateKeyFile,
		ClientCAFile:       cfg.Authentication.X509.ClientCAFile,
		ReloadCertFile:     cfg.Gate("ReloadKubeletServerCertificateFile"),
		ReloadClientCAFile: cfg.Gate("ReloadKubeletClientCAFile"),
	}
}

func nodeOptions(cfg *config.Config) node.Options {
	return node.Options{
		NodeName:                     cfg.NodeName,
		NodeLabels:                   cfg.NodeLabels,
		RegisterWithTaints:           cfg.RegisterWithTaints,
		ProviderID:                   cfg.ProviderID,
		ExternalCloud:                cfg.ExternalCloud,
		NodeIPs:                      cfg.NodeIPs,
		PodCIDR:                      cfg.PodCIDR,
		Port:                         cfg.Port,
		DeclaredFeatures:             declaredFeatures(cfg),
		EnableControllerAttachDetach: *cfg.EnableControllerAttachDetach,
	}
}

// declaredFeatures are those that the control plane keeps from nodes which do not list them. They must be sorted.
func declaredFeatures(cfg *config.Config) []string {
	all := []string{"InPlacePodLevelResourcesVerticalScaling", "InPlacePodVerticalScalingInitContainers", "RestartAllContainersOnContainerExits"}
	return slices.DeleteFunc(all, func(gate string) bool { return !cfg.Gate(gate) || !cfg.Gate("NodeDeclaredFeatures") })
}

func reporterOptions(cfg *config.Config) node.ReporterOptions {
	return node.ReporterOptions{
		RegisterNode:              *cfg.RegisterNode,
		NodeLeaseDurationSeconds:  cfg.NodeLeaseDurationSeconds,
		NodeStatusUpdateFrequency: cfg.NodeStatusUpdateFrequency.Duration,
		NodeStatusReportFrequency: cfg.NodeStatusReportFrequency.Duration,
		NodeStatusMaxImages:       *cfg.NodeStatusMaxImages,
	}
}

// StaticPodOptions is for staticpod.New.
func StaticPodOptions(cfg *config.Config) staticpod.Options {
	return staticpod.Options{
		NodeName:           cfg.NodeName,
		Layout:             cfg.Layout,
		StaticPodPath:      cfg.StaticPodPath,
		FileCheckFrequency: cfg.FileCheckFrequency.Duration,
		StaticPodURL:       cfg.StaticPodURL,
		StaticPodURLHeader: cfg.StaticPodURLHeader,
		HTTPCheckFrequency: cfg.HTTPCheckFrequency.Duration,
	}
}

func logOptions(cfg *config.Config) logs.Options {
	return logs.Options{
		Layout:                      cfg.Layout,
		ContainerLogMaxSize:         cfg.ContainerLogMaxSize,
		ContainerLogMaxFiles:        *cfg.ContainerLogMaxFiles,
		ContainerLogMaxWorkers:      *cfg.ContainerLogMaxWorkers,
		ContainerLogMonitorInterval: cfg.ContainerLogMonitorInterval.Duration,
	}
}

// ImageOptions is for image.New.
func ImageOptions(cfg *config.Config) image.Options {
	policy := cfg.ImagePullCredentialsVerificationPolicy
	if !cfg.Gate("KubeletEnsureSecretPulledImages") {
		policy = v1beta1.NeverVerify
	}
	return image.Options{
		Root: cfg.Layout.Root, OfflineRecovery: cfg.OfflineRecovery,
		Credentials: credential.Options{
			Root:                     cfg.Layout.Root,
			CredentialProviderConfig: cfg.CredentialProviderConfig,
			CredentialProviderBinDir: cfg.CredentialProviderBinDir,
			ServiceAccountTokens:     cfg.Gate("KubeletServiceAccountTokenForCredentialProviders"),
		},
		SerializeImagePulls:                    *cfg.SerializeImagePulls,
		MaxParallelImagePulls:                  ptr.Deref(cfg.MaxParallelImagePulls, 0),
		RegistryPullQPS:                        *cfg.RegistryPullQPS,
		RegistryBurst:                          cfg.RegistryBurst,
		ImagePullCredentialsVerificationPolicy: policy,
		PreloadedImagesVerificationAllowlist:   cfg.PreloadedImagesVerificationAllowlist,
	}
}

func collectorOptions(cfg *config.Config) image.CollectorOptions {
	return image.CollectorOptions{
		ImageGCHighThresholdPercent: *cfg.ImageGCHighThresholdPercent,
		ImageGCLowThresholdPercent:  *cfg.ImageGCLowThresholdPercent,
		ImageMinimumGCAge:           cfg.ImageMinimumGCAge.Duration,
		ImageMaximumGCAge:           cfg.ImageMaximumGCAge.Duration,
	}
}

func statsOptions(cfg *config.Config) stats.Options {
	return stats.Options{
		NodeName:              cfg.NodeName,
		Layout:                cfg.Layout,
		RuntimeCgroups:        cfg.RuntimeCgroups,
		SystemCgroups:         cfg.SystemCgroups,
		VolumeStatsAggPeriod:  cfg.VolumeStatsAggPeriod.Duration,
		HugepageAwareEviction: cfg.Gate("HugepageAwareEviction"),
		NoPSI:                 !cfg.Gate("KubeletPSI"),
		Gates: func() (gates []stats.Gate) {
			for name, stage := range config.GateStages() {
				gates = append(gates, stats.Gate{Name: name, Stage: stage, On: cfg.Gate(name)})
			}
			return gates
		},
	}
}

// ServerOptions is for server.New.
func ServerOptions(cfg *config.Config) server.Options {
	return server.Options{
		Layout:             cfg.Layout,
		EnableServer:       *cfg.EnableServer,
		Address:            cfg.Address,
		HealthzBindAddress: cfg.HealthzBindAddress,
		Port:               cfg.Port,
		ReadOnlyPort:       cfg.ReadOnlyPort,
		HealthzPort:        *cfg.HealthzPort,
		TLS:                server.TLSOptions{MinVersion: cfg.TLSMinVersion, CipherSuites: cfg.TLSCipherSuites, CurvePreferences: cfg.TLSCurvePreferences},
		Auth: server.AuthOptions{
			NodeName:        cfg.NodeName,
			Anonymous:       *cfg.Authentication.Anonymous.Enabled,
			Tokens:          *cfg.Authentication.Webhook.Enabled,
			AlwaysAllow:     cfg.Authorization.Mode == v1beta1.KubeletAuthorizationModeAlwaysAllow,
			Coarse:          !cfg.Gate("KubeletFineGrainedAuthz"),
			TokenTTL:        cfg.Authentication.Webhook.CacheTTL.Duration,
			AuthorizedTTL:   cfg.Authorization.Webhook.CacheAuthorizedTTL.Duration,
			UnauthorizedTTL: cfg.Authorization.Webhook.CacheUnauthorizedTTL.Duration,
		},
		EnableDebuggingHandlers:   *cfg.EnableDebuggingHandlers,
		EnableSystemLogHandler:    *cfg.EnableSystemLogHandler,
		EnableSystemLogQuery:      *cfg.EnableSystemLogQuery,
		EnableProfilingHandler:    *cfg.EnableProfilingHandler,
		EnableContentionProfiling: cfg.EnableContentionProfiling,
		EnableDebugFlagsHandler:   *cfg.EnableDebugFlagsHandler,
		EnableCheckpoints:         cfg.Gate("ContainerCheckpoint"),
		NoFlagz:                   !cfg.Gate("ComponentFlagz"),
		NoStatusz:                 !cfg.Gate("ComponentStatusz"),
		Configz:                   &cfg.KubeletConfiguration,
		Flagz:                     cfg.Flags,
	}
}

func recorderOptions(cfg *config.Config) recorder.Options {
	return recorder.Options{Dir: recorder.FolderOf(cfg.Layout), Size: cfg.Cleat.RecordingSize.Value(), KeepFailedLogs: *cfg.Cleat.KeepFailedLogs}
}

// LaunchSettings is what requests to the runtime depend on.
func LaunchSettings(cfg *config.Config) launch.Settings {
	return launch.Settings{
		Layout:                  cfg.Layout,
		ClusterDNS:              cfg.ClusterDNS,
		ClusterDomain:           cfg.ClusterDomain,
		ResolverConfig:          *cfg.ResolverConfig,
		SeccompDefault:          *cfg.SeccompDefault,
		Sysctls:                 cfg.PodSysctls,
		CPUCFSQuota:             *cfg.CPUCFSQuota,
		CPUCFSQuotaPeriod:       cfg.CPUCFSQuotaPeriod.Duration,
		LimitedSwap:             cfg.MemorySwap.SwapBehavior == "LimitedSwap",
		SingleProcessOOMKill:    ptr.Deref(cfg.SingleProcessOOMKill, false),
		MemoryQoS:               cfg.Gate("MemoryQoS"),
		MemoryReservationPolicy: cfg.MemoryReservationPolicy,
		MemoryThrottlingFactor:  ptr.Deref(cfg.MemoryThrottlingFactor, 0),
	}
}
