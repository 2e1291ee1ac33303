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
		ComponentFlagz ComponentStatusz ContainerCheckpoint ExecProbeTimeout HugepageAwareEviction
		KubeletEnsureSecretPulledImages KubeletFineGrainedAuthz KubeletPodResourcesDynamicResources KubeletPodResourcesGet
		KubeletPodResourcesListUseActivePods KubeletPSI KubeletServiceAccountTokenForCredentialProviders MemoryQoS
		NodeDeclaredFeatures PodsAPI ReloadKubeletClientCAFile ReloadKubeletServerCertificateFile ResourceHealthStatus
		ResourceHealthStatusMessage RotateKubeletServerCertificate SELinuxMount SELinuxMountReadWriteOncePod SystemdWatchdog`},
	{true, honoured, "a new pod that uses the feature is refused", `
		ClusterTrustBundleProjection ContainerRestartRules DRAExtendedResource DynamicResourceAllocation EnvFiles
		HostnameOverride ImageVolume PodCertificateRequest PodLevelResources ProcMountType
		RestartAllContainersOnContainerExits SELinuxChangePolicy SupplementalGroupsPolicy UserNamespacesSupport`},
	{true, honoured, "such a resize is infeasible", `
		InPlacePodLevelResourcesVerticalScaling InPlacePodVerticalScaling InPlacePodVerticalScalingInitContainers`},
	{true, honoured, "the feature's settings go back to their defaults, with a warning", `
		CPUManagerPolicyBetaOptions CustomCPUCFSQuotaPeriod GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority
		ImageMaximumGCAge KubeletCrashLoopBackOffMax NodeLogQuery`},
	{true, warned, "cleat has nothing that it turns off", `
		ClusterTrustBundle DisableNodeKubeProxyVersion ExtendWebSocketsToKubelet KubeletInUserNamespace KubeletSeparateDiskGC
		PLEGOnDemandRelist TopologyManagerPolicyBetaOptions`},
	{true, warned, "cleat goes on reporting what the feature adds to status", `
		MutableCSINodeAllocatableCount PodObservedGenerationTracking PodReadyToStartContainersCondition`},
	{true, warned, "it cannot be turned off in Kubernetes 1.34 or later", `
		CPUManagerPolicyOptions CSIMigrationPortworx KubeletCgroupDriverFromCRI KubeletTracing MemoryManager NodeSwap
		PodLifecycleSleepAction PodLifecycleSleepActionAllowZero RecoverVolumeExpansionFailure RecursiveReadOnlyMounts
		SidecarContainers TopologyManagerPolicyOptions`},
	{true, refused, "cleat lacks the older behaviour", `
		DisableCPUQuotaWithExclusiveCPUs PreventStaticPodAPIReferences SizeMemoryBackedVolumes`},
	{false, warned, "it changes a part that cleat lacks", `
		CRIListStreaming EventedPLEG InTreePluginPortworxUnregister KubeletRegistrationGetOnExistsOnly
		LocalStorageCapacityIsolationFSQuotaMonitoring PodAndContainerStatsFromCRI WindowsCPUAndMemoryAffinity`},
	{false, warned, "it only permits options, and cleat refuses those that it lacks", `
		CPUManagerPolicyAlphaOptions TopologyManagerPolicyAlphaOptions`},
	{false, refused, "cleat lacks features that are off by default in Kubernetes 1.37", `
		AllowDNSOnlyNodeCSR AllowOverwriteTerminationGracePeriodSeconds AtomicWriteVolumeUserFields
		ChangeContainerStatusOnKubeletRestart ContainerStopSignals CSIVolumeHealth
		DefaultPodSysctls DRANodeAllocatableResources DRAOptionalNodeOperations DRAWorkloadResourceClaims
		EmptyDirVolumeMode GitRepoVolumeDriver GRPCContainerProbeTLS H2CContainerProbe ImageVolumeWithDigest
		InPlacePodVerticalScalingExclusiveCPUs InPlacePodVerticalScalingExclusiveMemory
		InPlacePodVerticalScalingMemoryBackedVolumes InPlacePodVerticalScalingSchedulerPreemption
		KubeletAllocatedPodsEndpoint PodLevelResourceManagers PodLogsQuerySplitStreams QOSReserved
		ReduceDefaultCrashLoopBackOffDecay RuntimeClassInImageCriApi TaintTolerationComparisonOperators
		UserNamespacesHostNetworkSupport VolumeBindMountOptions`},
}

// stages lists the gates that AllAlpha and AllBeta set in Kubernetes 1.37, unless they are set by name.
var stages = map[string]string{
	"AllAlpha": `
		AtomicWriteVolumeUserFields ContainerStopSignals CPUManagerPolicyAlphaOptions CRIListStreaming CSIVolumeHealth
		DefaultPodSysctls DRANodeAllocatableResources DRAOptionalNodeOperations EmptyDirVolumeMode EventedPLEG
		GRPCContainerProbeTLS H2CContainerProbe ImageVolumeWithDigest InPlacePodVerticalScalingExclusiveCPUs
		InPlacePodVerticalScalingExclusiveMemory InPlacePodVerticalScalingMemoryBackedVolumes
		InPlacePodVerticalScalingSchedulerPreemption KubeletAllocatedPodsEndpoint PodLogsQuerySplitStreams QOSReserved
		ReduceDefaultCrashLoopBackOffDecay RuntimeClassInImageCriApi TaintTolerationComparisonOperators
		TopologyManagerPolicyAlphaOptions UserNamespacesHostNetworkSupport VolumeBindMountOptions WindowsCPUAndMemoryAffinity`,
	"AllBeta": `
		ComponentFlagz ComponentStatusz ContainerCheckpoint ContainerRestartRules CPUManagerPolicyBetaOptions
		DRAWorkloadResourceClaims EnvFiles ExtendWebSocketsToKubelet GracefulNodeShutdown
		GracefulNodeShutdownBasedOnPodPriority HugepageAwareEviction InPlacePodLevelResourcesVerticalScaling
		KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages KubeletInUserNamespace KubeletSeparateDiskGC
		KubeletServiceAccountTokenForCredentialProviders LocalStorageCapacityIsolationFSQuotaMonitoring MemoryQoS
		PodAndContainerStatsFromCRI PodLevelResourceManagers PodLevelResources PodsAPI ReloadKubeletClientCAFile
		ReloadKubeletServerCertificateFile ResourceHealthStatus ResourceHealthStatusMessage
		RestartAllContainersOnContainerExits RotateKubeletServerCertificate TopologyManagerPolicyBetaOptions`,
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
	for stage, members := range stages {
		if on, set := c.FeatureGates[stage]; set && slices.Contains(strings.Fields(members), name) {
			return on
		}
	}
	group, _ := gateGroupOf(name)
	return group.initial
}

// GatesOff lists the gates that are on by default, and have been turned off.
func (c *Config) GatesOff() (off []string) {
	for _, group := range gateGroups {
		for name := range strings.FieldsSeq(group.names) {
			if group.initial && !c.Gate(name) {
				off = append(off, name)
			}
		}
	}
	return off
}

// gateOf has the settings that count only while a gate is on.
var gateOf = map[string][]string{
	"cpuCFSQuotaPeriod":                          {"CustomCPUCFSQuotaPeriod"},
	"crashLoopBackOff.maxContainerRestartPeriod": {"KubeletCrashLoopBackOffMax"},
	"enableSystemLogQuery":                       {"NodeLogQuery"},
	"imageMaximumGCAge":                          {"ImageMaximumGCAge"},
	"shutdownGracePeriod":                        {"GracefulNodeShutdown"},
	"shutdownGracePeriodCriticalPods":            {"GracefulNodeShutdown"},
	"shutdownGracePeriodByPodPriority":           {"GracefulNodeShutdown", "GracefulNodeShutdownBasedOnPodPriority"},
}

// dropGated takes back the settings whose gates are off.
func (l *loader) dropGated(c, defaults *Config) {
	for _, s := range settings {
		if i := slices.IndexFunc(gateOf[s.field], func(gate string) bool { return !c.Gate(gate) }); i >= 0 && l.changed(s, c, defaults) {
			l.warnings = append(l.warnings, fmt.Sprintf("%s has no effect: the feature gate %s is off", l.name(s), gateOf[s.field][i]))
			s.in(c).Set(s.in(defaults))
		}
	}
	const betaOption = "distribute-cpus-across-numa"
	if _, set := c.CPUManagerPolicyOptions[betaOption]; set && !c.Gate("CPUManagerPolicyBetaOptions") {
		l.warnings = append(l.warnings, betaOption+" has no effect: the feature gate CPUManagerPolicyBetaOptions is off")
		delete(c.CPUManagerPolicyOptions, betaOption)
	}
}

// GateStages has the stage of each of a node's gates: ALPHA, BETA, or empty for one that is stable or deprecated.
func GateStages() map[string]string {
	all := map[string]string{}
	for _, group := range gateGroups {
		for name := range strings.FieldsSeq(group.names) {
			all[name] = ""
		}
	}
	for stage, members := range stages {
		for name := range strings.FieldsSeq(members) {
			all[name] = strings.ToUpper(strings.TrimPrefix(stage, "All"))
		}
	}
	return all
}

// changedByStage sorts the gates that AllAlpha or AllBeta turns from their default.
func changedByStage(stage string, gates map[string]bool) map[support][]string {
	changed := map[support][]string{}
	for name := range strings.FieldsSeq(stages[stage]) {
		group, _ := gateGroupOf(name)
		if _, named := gates[name]; !named && group.initial != gates[stage] {
			changed[group.support] = append(changed[group.support], name)
		}
	}
	return changed
}

func judgeGates(gates map[string]bool) (warnings []string, refusals []error) {
	for _, name := range slices.Sorted(maps.Keys(gates)) {
		given := fmt.Sprintf("feature gate %q set to %t", name, gates[name])
		switch group, known := gateGroupOf(name); {
		case stages[name] != "":
			changed := changedByStage(name, gates)
			if names := changed[warned]; names != nil {
				warnings = append(warnings, given+" has no effect on "+strings.Join(names, ", "))
			}
			if names := changed[refused]; names != nil {
				refusals = append(refusals, fmt.Errorf("%s is not supported: cleat lacks %s. Remove it, or set those to %t",
					given, strings.Join(names, ", "), !gates[name]))
			}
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
