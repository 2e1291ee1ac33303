package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// gateGroup is a set of feature gates that share a default, and what cleat does when one is set the other way.
type gateGroup struct {
	initial bool
	support support
	note    string
	names   string
}

// gateGroups has the gates that bear on a Linux node in Kubernetes 1.34 to 1.37, with the defaults of 1.37.
var gateGroups = []gateGroup{
	{true, honoured, "the feature is turned off", `
		ContainerCheckpoint KubeletEnsureSecretPulledImages
		KubeletServiceAccountTokenForCredentialProviders MemoryQoS ReloadKubeletClientCAFile ReloadKubeletServerCertificateFile
		PodsAPI RotateKubeletServerCertificate`},
	{true, warned, "cleat does not read it. To keep pods from using a feature, turn its gate off in the API server", `
		CSIMigrationPortworx CPUManagerPolicyBetaOptions CPUManagerPolicyOptions ClusterTrustBundle
		ClusterTrustBundleProjection ComponentFlagz ComponentStatusz ContainerRestartRules CustomCPUCFSQuotaPeriod
		DisableNodeKubeProxyVersion DRAExtendedResource DynamicResourceAllocation EnvFiles ExtendWebSocketsToKubelet
		GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority
		HostnameOverride ImageMaximumGCAge ImageVolume InPlacePodLevelResourcesVerticalScaling InPlacePodVerticalScaling
		InPlacePodVerticalScalingInitContainers KubeletCgroupDriverFromCRI KubeletCrashLoopBackOffMax
		KubeletFineGrainedAuthz KubeletInUserNamespace KubeletPodResourcesDynamicResources KubeletPodResourcesGet
		KubeletPodResourcesListUseActivePods KubeletPSI KubeletSeparateDiskGC KubeletTracing MemoryManager
		MutableCSINodeAllocatableCount NodeDeclaredFeatures NodeLogQuery NodeSwap PLEGOnDemandRelist
		PodCertificateRequest PodLevelResources PodLifecycleSleepAction PodLifecycleSleepActionAllowZero
		PodObservedGenerationTracking PodReadyToStartContainersCondition ProcMountType
		RecoverVolumeExpansionFailure RecursiveReadOnlyMounts ResourceHealthStatus ResourceHealthStatusMessage
		RestartAllContainersOnContainerExits SELinuxChangePolicy SELinuxMount SELinuxMountReadWriteOncePod
		SidecarContainers SupplementalGroupsPolicy SystemdWatchdog TopologyManagerPolicyBetaOptions
		TopologyManagerPolicyOptions UserNamespacesSupport`},
	{true, refused, "cleat lacks the older behaviour", `
		DisableCPUQuotaWithExclusiveCPUs ExecProbeTimeout HugepageAwareEviction PreventStaticPodAPIReferences
		SizeMemoryBackedVolumes`},
	{false, warned, "it changes a part that cleat lacks", `
		CRIListStreaming EventedPLEG InTreePluginPortworxUnregister KubeletRegistrationGetOnExistsOnly
		LocalStorageCapacityIsolationFSQuotaMonitoring PodAndContainerStatsFromCRI WindowsCPUAndMemoryAffinity`},
	{false, refused, "cleat lacks features that are off by default in Kubernetes 1.37", `
		AllAlpha AllBeta AllowDNSOnlyNodeCSR AllowOverwriteTerminationGracePeriodSeconds AtomicWriteVolumeUserFields
		ChangeContainerStatusOnKubeletRestart ContainerStopSignals CPUManagerPolicyAlphaOptions CSIVolumeHealth
		DefaultPodSysctls DRANodeAllocatableResources DRAOptionalNodeOperations DRAWorkloadResourceClaims
		EmptyDirVolumeMode GitRepoVolumeDriver GRPCContainerProbeTLS H2CContainerProbe ImageVolumeWithDigest
		InPlacePodVerticalScalingExclusiveCPUs InPlacePodVerticalScalingExclusiveMemory
		InPlacePodVerticalScalingMemoryBackedVolumes InPlacePodVerticalScalingSchedulerPreemption
		KubeletAllocatedPodsEndpoint PodLevelResourceManagers PodLogsQuerySplitStreams QOSReserved
		ReduceDefaultCrashLoopBackOffDecay RuntimeClassInImageCriApi TaintTolerationComparisonOperators
		TopologyManagerPolicyAlphaOptions UserNamespacesHostNetworkSupport VolumeBindMountOptions`},
}

func gateGroupOf(name string) (gateGroup, bool) {
	for _, group := range gateGroups {
		for member := range strings.FieldsSeq(group.names) {
			if member == name {
				return group, true
			}
		}
	}
	return gateGroup{}, false
}

// Gate reports whether a feature gate is on.
func (c *Config) Gate(name string) bool {
	if on, set := c.FeatureGates[name]; set {
		return on
	}
	group, _ := gateGroupOf(name)
	return group.initial
}

func judgeGates(gates map[string]bool) (warnings []string, refusals []error) {
	for _, name := range slices.Sorted(maps.Keys(gates)) {
		given := fmt.Sprintf("feature gate %q set to %t", name, gates[name])
		switch group, known := gateGroupOf(name); {
		case !known:
			warnings = append(warnings, given+" has no effect: it is not one of a Linux node's gates")
		case gates[name] == group.initial || group.support == honoured:
		case group.support == warned:
			warnings = append(warnings, given+" has no effect: "+group.note)
		default:
			refusals = append(refusals, fmt.Errorf("%s is not supported: %s. Remove it", given, group.note))
		}
	}
	return warnings, refusals
}
