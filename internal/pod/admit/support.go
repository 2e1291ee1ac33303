package admit

type status string

const (
	honoured     status = "honoured"
	controlPlane status = "control plane" // the field asks nothing of a node
	refused      status = "refused"
)

// rule says what becomes of some fields of one of the pod's types. The fields of an honoured field need rules too.
type rule struct {
	owner   string // the Go type in k8s.io/api/core/v1
	fields  string // their names in manifests, separated by spaces
	status  status
	note    string
	accepts []string // the values of a refused field that mean what its absence means
}

func honour(owner, fields, note string) rule  { return rule{owner, fields, honoured, note, nil} }
func notOurs(owner, fields, note string) rule { return rule{owner, fields, controlPlane, note, nil} }
func refuse(owner, fields, why string, accepts ...string) rule {
	return rule{owner, fields, refused, why, accepts}
}

func alpha(gate string) string {
	return "it belongs to the feature " + gate + ", which is off by default"
}

const (
	windowsOnly = "it asks nothing of a Linux node, and manifests for both systems set it; `os: windows` is refused"
	fileOwners  = "AtomicWriteVolumeUserFields"
)

// support decides which pods are refused, and is the source of the table in docs/pods.md.
// A test fails on any field of PodSpec that it lacks.
var support = []rule{
	honour("PodSpec", "containers initContainers ephemeralContainers volumes restartPolicy terminationGracePeriodSeconds activeDeadlineSeconds readinessGates", ""),
	honour("PodSpec", "hostNetwork hostPID hostIPC shareProcessNamespace securityContext runtimeClassName serviceAccountName imagePullSecrets", ""),
	honour("PodSpec", "hostname subdomain setHostnameAsFQDN hostnameOverride hostAliases dnsPolicy dnsConfig enableServiceLinks", ""),
	honour("PodSpec", "resources overhead resourceClaims priority priorityClassName", ""),
	honour("PodSpec", "nodeName nodeSelector affinity tolerations os", "checked when the pod is admitted"),
	honour("PodSpec", "hostUsers", "`false` needs a runtime with user namespaces, and is refused with `hostNetwork`"),
	notOurs("PodSpec", "schedulerName schedulingGates schedulingGroup topologySpreadConstraints preemptionPolicy evictionResponders", ""),
	notOurs("PodSpec", "serviceAccount automountServiceAccountToken", "the API server turns these into `serviceAccountName` and a volume"),
	honour("PodOS", "name", "only `linux`"),
	honour("PodReadinessGate", "conditionType", ""),
	honour("PodResourceClaim", "name resourceClaimName resourceClaimTemplateName", ""),
	honour("LocalObjectReference", "name", ""),
	honour("HostAlias", "ip hostnames", ""),
	honour("PodDNSConfig", "nameservers searches options", ""),
	honour("PodDNSConfigOption", "name value", ""),

	honour("Affinity", "nodeAffinity", ""),
	notOurs("Affinity", "podAffinity podAntiAffinity", ""),
	honour("NodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", ""),
	notOurs("NodeAffinity", "preferredDuringSchedulingIgnoredDuringExecution", ""),
	honour("NodeSelector", "nodeSelectorTerms", ""),
	honour("NodeSelectorTerm", "matchExpressions matchFields", ""),
	honour("NodeSelectorRequirement", "key operator values", ""),
	honour("Toleration", "key operator value effect", ""),
	notOurs("Toleration", "tolerationSeconds", ""),

	honour("Container", "name image imagePullPolicy command args workingDir ports env envFrom stdin stdinOnce tty securityContext", ""),
	honour("Container", "resources resizePolicy restartPolicy restartPolicyRules volumeMounts volumeDevices", ""),
	honour("Container", "startupProbe readinessProbe livenessProbe lifecycle terminationMessagePath terminationMessagePolicy", ""),
	honour("EphemeralContainer", "targetContainerName", ""),
	honour("ContainerPort", "name containerPort protocol hostPort hostIP", ""),
	honour("ResourceRequirements", "requests limits claims", ""),
	honour("ResourceClaim", "name request", ""),
	honour("ContainerResizePolicy", "resourceName restartPolicy", ""),
	honour("ContainerRestartRule", "action exitCodes", ""),
	honour("ContainerRestartRuleOnExitCodes", "operator values", ""),

	honour("EnvVar", "name value valueFrom", ""),
	honour("EnvVarSource", "fieldRef resourceFieldRef configMapKeyRef secretKeyRef fileKeyRef", ""),
	honour("EnvFromSource", "prefix configMapRef secretRef", ""),
	honour("ConfigMapEnvSource", "optional", ""),
	honour("SecretEnvSource", "optional", ""),
	honour("ConfigMapKeySelector", "key optional", ""),
	honour("SecretKeySelector", "key optional", ""),
	honour("FileKeySelector", "volumeName path key optional", ""),
	honour("ObjectFieldSelector", "fieldPath", ""),
	notOurs("ObjectFieldSelector", "apiVersion", "always `v1`"),
	honour("ResourceFieldSelector", "containerName resource divisor", ""),

	honour("Probe", "initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold terminationGracePeriodSeconds", ""),
	honour("ProbeHandler", "exec httpGet tcpSocket grpc", ""),
	honour("Lifecycle", "postStart preStop", ""),
	refuse("Lifecycle", "stopSignal", alpha("ContainerStopSignals")),
	honour("LifecycleHandler", "exec httpGet sleep", ""),
	honour("LifecycleHandler", "tcpSocket", "the hook fails, as the API specifies"),
	honour("ExecAction", "command", ""),
	honour("HTTPGetAction", "scheme host port path httpHeaders", ""),
	refuse("HTTPGetAction", "protocol", alpha("H2CContainerProbe"), "HTTP1"),
	honour("HTTPHeader", "name value", ""),
	honour("TCPSocketAction", "host port", ""),
	honour("GRPCAction", "port service", ""),
	refuse("GRPCAction", "mode", alpha("GRPCContainerProbeTLS"), "Plaintext"),
	honour("SleepAction", "seconds", ""),

	honour("PodSecurityContext", "runAsUser runAsGroup runAsNonRoot supplementalGroups fsGroup fsGroupChangePolicy seccompProfile", ""),
	honour("PodSecurityContext", "supplementalGroupsPolicy", "`Strict` needs a runtime that reports it"),
	honour("PodSecurityContext", "sysctls", "the safe ones, and those in `allowedUnsafeSysctls`"),
	honour("PodSecurityContext", "appArmorProfile", "any but `Unconfined` needs AppArmor on the node"),
	honour("PodSecurityContext", "seLinuxOptions seLinuxChangePolicy", "without effect on a node without SELinux"),
	notOurs("PodSecurityContext", "windowsOptions", windowsOnly),
	honour("SecurityContext", "runAsUser runAsGroup runAsNonRoot privileged capabilities allowPrivilegeEscalation readOnlyRootFilesystem procMount", ""),
	honour("SecurityContext", "seccompProfile appArmorProfile seLinuxOptions", ""),
	notOurs("SecurityContext", "windowsOptions", windowsOnly),
	honour("Capabilities", "add drop", ""),
	honour("SELinuxOptions", "user role type level", ""),
	honour("SeccompProfile", "type localhostProfile", ""),
	honour("AppArmorProfile", "type localhostProfile", ""),
	honour("Sysctl", "name value", ""),

	honour("VolumeMount", "name mountPath readOnly subPath subPathExpr mountPropagation", ""),
	honour("VolumeMount", "recursiveReadOnly", "`Enabled` needs a runtime that reports it"),
	refuse("VolumeMount", "bindMountOptions", alpha("VolumeBindMountOptions")),
	honour("VolumeDevice", "name devicePath", ""),
	honour("Volume", "name", ""),
	honour("VolumeSource", "emptyDir hostPath configMap secret downwardAPI projected persistentVolumeClaim ephemeral csi nfs iscsi", ""),
	honour("VolumeSource", "image", "needs containerd 2.1 or later"),
	refuse("VolumeSource", "gitRepo", "it would run git as root on the node; clone in an init container"),
	refuse("VolumeSource", "awsElasticBlockStore azureDisk azureFile cinder gcePersistentDisk portworxVolume vsphereVolume fc flexVolume",
		"it is a legacy volume kind; use its CSI driver"),
	refuse("VolumeSource", "cephfs rbd glusterfs flocker photonPersistentDisk quobyte scaleIO storageos", "Kubernetes has removed this volume kind"),
	honour("EmptyDirVolumeSource", "medium sizeLimit", ""),
	refuse("EmptyDirVolumeSource", "mode", alpha("EmptyDirVolumeMode")),
	honour("HostPathVolumeSource", "path type", ""),
	honour("ImageVolumeSource", "reference pullPolicy", ""),
	honour("NFSVolumeSource", "server path readOnly", ""),
	honour("ISCSIVolumeSource", "targetPortal portals iqn lun iscsiInterface initiatorName fsType readOnly chapAuthDiscovery chapAuthSession secretRef", ""),
	honour("PersistentVolumeClaimVolumeSource", "claimName readOnly", ""),
	notOurs("EphemeralVolumeSource", "volumeClaimTemplate", "a controller makes the claim that cleat mounts"),
	honour("CSIVolumeSource", "driver readOnly fsType volumeAttributes nodePublishSecretRef", ""),
	honour("ConfigMapVolumeSource", "items defaultMode optional", ""),
	refuse("ConfigMapVolumeSource", "defaultUser", alpha(fileOwners)),
	honour("SecretVolumeSource", "secretName items defaultMode optional", ""),
	refuse("SecretVolumeSource", "defaultUser", alpha(fileOwners)),
	honour("KeyToPath", "key path mode", ""),
	refuse("KeyToPath", "user", alpha(fileOwners)),
	honour("DownwardAPIVolumeSource", "items defaultMode", ""),
	refuse("DownwardAPIVolumeSource", "defaultUser", alpha(fileOwners)),
	honour("DownwardAPIVolumeFile", "path fieldRef resourceFieldRef mode", ""),
	refuse("DownwardAPIVolumeFile", "user", alpha(fileOwners)),
	honour("ProjectedVolumeSource", "sources defaultMode", ""),
	refuse("ProjectedVolumeSource", "defaultUser", alpha(fileOwners)),
	honour("VolumeProjection", "configMap secret downwardAPI serviceAccountToken clusterTrustBundle podCertificate", ""),
	honour("ConfigMapProjection", "items optional", ""),
	honour("SecretProjection", "items optional", ""),
	honour("DownwardAPIProjection", "items", ""),
	honour("ServiceAccountTokenProjection", "audience expirationSeconds path", ""),
	refuse("ServiceAccountTokenProjection", "user", alpha(fileOwners)),
	honour("ClusterTrustBundleProjection", "name signerName labelSelector optional path", ""),
	refuse("ClusterTrustBundleProjection", "user", alpha(fileOwners)),
	honour("PodCertificateProjection", "signerName keyType maxExpirationSeconds credentialBundlePath keyPath certificateChainPath userAnnotations", ""),
	refuse("PodCertificateProjection", "user", alpha(fileOwners)),
}
