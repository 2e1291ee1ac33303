// Package metrics holds the agent's own counters, low enough that any package may update them. Names and labels are
// the upstream kubelet's wherever cleat has the part that they describe, because dashboards and alerts match on them.
package metrics

import (
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// The registries, by the route that serves them.
var (
	Main   = prometheus.NewRegistry() // /metrics
	Probes = prometheus.NewRegistry() // /metrics/probes
	SLIs   = prometheus.NewRegistry() // /metrics/slis
)

// Buckets are upstream's too, so that a fleet's histograms add up whichever agent each node has.
var (
	quick   = prometheus.DefBuckets
	claims  = prometheus.ExponentialBucketsRange(.1, 40, 15)
	storage = []float64{.1, .25, .5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600}
)

// The container runtime.
var (
	runtimeOperations = counter("kubelet_runtime_operations_total", "Calls to the container runtime.", "operation_type")
	runtimeErrors     = counter("kubelet_runtime_operations_errors_total", "Calls to the container runtime that failed.", "operation_type")
	runtimeDuration   = histogram("kubelet_runtime_operations_duration_seconds",
		"Time taken by calls to the container runtime.", prometheus.ExponentialBuckets(.005, 2.5, 14), "operation_type")
	SandboxDuration = histogram("kubelet_run_podsandbox_duration_seconds", "Time taken to make a sandbox.", quick, "runtime_handler")
	SandboxErrors   = counter("kubelet_run_podsandbox_errors_total", "Sandboxes that could not be made.", "runtime_handler")
	// Alerts know a listing of the whole runtime by the name of upstream's part that makes it.
	ListingDuration = histogram("kubelet_pleg_relist_duration_seconds", "Time taken to list the runtime.", quick).WithLabelValues()
	ListingInterval = histogram("kubelet_pleg_relist_interval_seconds", "Time between listings: a minute, unless the runtime is polled.", quick).WithLabelValues()
	LastListing     = gauge("kubelet_pleg_last_seen_seconds", "When the last listing began, in seconds since the Unix epoch.").WithLabelValues()
	// RuntimeLosingSupport is set for a runtime that does not name its cgroup driver.
	RuntimeLosingSupport = gauge("kubelet_cri_losing_support", "1 for the version of Kubernetes that will no longer support this runtime.", "version")
)

// RuntimeCall records a finished call to the runtime. The operation is in snake case, such as create_container.
func RuntimeCall(operation string, began time.Time, err error) {
	runtimeOperations.WithLabelValues(operation).Inc()
	runtimeDuration.WithLabelValues(operation).Observe(time.Since(began).Seconds())
	if err != nil {
		runtimeErrors.WithLabelValues(operation).Inc()
	}
}

// Certificates.
var (
	ClientRenewErrors = counter("kubelet_certificate_manager_client_expiration_renew_errors",
		"Failed renewals of the client certificate.").WithLabelValues()
	ServerRenewErrors = counter("kubelet_server_expiration_renew_errors",
		"Failed renewals of the serving certificate.").WithLabelValues()
	ServerRotations = histogram("kubelet_certificate_manager_server_rotation_seconds", "How old a serving certificate was when it was replaced.",
		[]float64{60, 3600, 14400, 86400, 604800, 2592000, 7776000, 15552000, 31104000, 124416000})
	// ClientExpiry and ServerExpiry give the seconds that a certificate has left.
	ClientExpiry = countdown("kubelet_certificate_manager_client_ttl_seconds", "Time until the client certificate expires.")
	ServerExpiry = countdown("kubelet_certificate_manager_server_ttl_seconds", "Time until the serving certificate expires.")
)

// StorageOperations is observed with a plugin such as kubernetes.io/csi, an operation such as volume_mount or
// volume_unmount, and success or fail-unknown.
var StorageOperations = histogram("storage_operation_duration_seconds",
	"Time taken to mount or unmount a volume.", storage, "volume_plugin", "operation_name", "status", "migrated")

// Volumes.
var (
	VolumeWaits = histogram("volume_operation_total_seconds",
		"Time from first needing a volume until it is mounted.", storage, "plugin_name", "operation_name")
	// VolumeMeasures is observed with du, statfs, block or the name of a CSI driver.
	VolumeMeasures = histogram("kubelet_volume_metric_collection_duration_seconds", "Time taken to measure a volume.", quick, "metric_source")
)

// Plugins has each socket in the registry as desired_state_of_world, and those that are registered as actual_state_of_world.
var Plugins = gauge("plugin_manager_total_plugins", "1 for each plugin.", "socket_path", "state")

// The last graceful shutdown, in seconds since the Unix epoch. The end is 0 if it was cut short.
var (
	ShutdownStart = gauge("kubelet_graceful_shutdown_start_time_seconds", "When the last shutdown began.").WithLabelValues()
	ShutdownEnd   = gauge("kubelet_graceful_shutdown_end_time_seconds", "When its pods had stopped.").WithLabelValues()
)

// Credential providers.
var (
	ProviderErrors   = counter("kubelet_credential_provider_plugin_errors_total", "Runs of a credential provider that failed.", "plugin_name")
	ProviderDuration = histogram("kubelet_credential_provider_plugin_duration", "Seconds that a credential provider took.", quick, "plugin_name")
	ProviderConfig   = gauge("kubelet_credential_provider_config_info", "Always 1. Its label is the digest of the providers' files.", "hash")
)

// Calls to drivers, by the method's full name and the name of its gRPC code.
var (
	CSICalls = histogram("csi_operations_seconds", "Time taken by calls to CSI drivers.", storage, "driver_name", "method_name", "grpc_status_code", "migrated").
			MustCurryWith(prometheus.Labels{"migrated": "false"})
	DRACalls = histogram("dra_grpc_operations_duration_seconds", "Time taken by calls to DRA drivers.", claims, "driver_name", "method_name", "grpc_status_code")
)

// ClaimOperations is observed with PrepareResources or UnprepareResources.
var ClaimOperations = histogram("dra_operations_duration_seconds", "Time taken to prepare or unprepare a claim.", claims, "operation_name", "is_error")

// Device plugins.
var (
	DeviceRegistrations = counter("kubelet_device_plugin_registration_total", "Registrations of device plugins.", "resource_name")
	DeviceAllocations   = histogram("kubelet_device_plugin_alloc_duration_seconds",
		"Time taken by a device plugin to allocate.", quick, "resource_name")
)

// Pinning counts the containers that ask for CPUs of their own, or for memory on certain NUMA nodes.
type Pinning struct{ requests, errors prometheus.Counter }

// The two kinds of pinning.
var CPUPinning, MemoryPinning = pinning("cpu"), pinning("memory")

func pinning(resource string) Pinning {
	prefix := "kubelet_" + resource + "_manager_pinning_"
	return Pinning{
		counter(prefix+"requests_total", "Containers that asked for pinned "+resource+".").WithLabelValues(),
		counter(prefix+"errors_total", "Pods that asked for pinned "+resource+", and were rejected.").WithLabelValues(),
	}
}

// Count records the outcome for one pod, which may have no such container.
func (p Pinning) Count(containers int, rejected bool) {
	if p.requests.Add(float64(containers)); rejected && containers > 0 {
		p.errors.Inc()
	}
}

// The pods that need devices, CPUs or memory nodes.
var (
	Placements        = counter("kubelet_topology_manager_admission_requests_total", "Pods that asked for devices, CPUs or memory nodes.").WithLabelValues()
	PlacementErrors   = counter("kubelet_topology_manager_admission_errors_total", "Of those, the ones that were rejected.").WithLabelValues()
	PlacementDuration = histogram("kubelet_topology_manager_admission_duration_ms",
		"Milliseconds taken to give a pod its devices, CPUs and memory nodes.", prometheus.ExponentialBuckets(.05, 2, 15)).WithLabelValues()
)

// Alignment counts how often resources were kept within one kind of boundary, and how often they could not be.
type Alignment struct{ Met, Failed prometheus.Counter }

// The boundaries.
var (
	WholeCores, OneCache             = alignment("container", "physical_cpu"), alignment("container", "uncore_cache")
	ContainerOnOneNode, PodOnOneNode = alignment("container", "numa_node"), alignment("pod", "numa_node")

	aligned    = counter("kubelet_container_aligned_compute_resources_count", "Assignments that keep within a boundary.", "scope", "boundary")
	misaligned = counter("kubelet_container_aligned_compute_resources_failure_count", "Pods rejected while a boundary was demanded.", "scope", "boundary")
)

func alignment(scope, boundary string) Alignment {
	return Alignment{aligned.WithLabelValues(scope, boundary), misaligned.WithLabelValues(scope, boundary)}
}

// The pod resources socket.
var (
	PodResourcesCalls        = podResources("requests_total", "Calls to the pod resources socket.")
	PodResourcesLists        = podResources("requests_list", "Calls of List.")
	PodResourcesGets         = podResources("requests_get", "Calls of Get.")
	PodResourcesGetErrors    = podResources("errors_get", "Calls of Get that failed.")
	PodResourcesAllocatables = podResources("requests_get_allocatable", "Calls of GetAllocatableResources.")
)

func podResources(name, help string) *prometheus.CounterVec {
	return counter("kubelet_pod_resources_endpoint_"+name, help, "server_api_version")
}

// The Pods API. A call is counted when it ends.
var (
	PodsAPICalls   = podsAPI("total", "Calls to the Pods API.")
	PodsAPILists   = podsAPI("list_total", "Calls of ListPods.")
	PodsAPIGets    = podsAPI("get_total", "Calls of GetPod.")
	PodsAPIWatches = podsAPI("watch_total", "Calls of WatchPods.")
)

func podsAPI(name, help string) *prometheus.CounterVec {
	return counter("kubelet_pod_requests_"+name, help, "server_api_version", "status_code")
}

// ProbeResults has Liveness, Readiness or Startup as its type, and successful, failed or unknown as its result.
var ProbeResults = promauto.With(Probes).NewCounterVec(prometheus.CounterOpts{Name: "prober_probe_total", Help: "Probes run."},
	[]string{"probe_type", "result", "container", "pod", "namespace", "pod_uid"})

// ProbeDuration has the probes that passed. Like upstream's it has only a sum and a count.
var ProbeDuration = promauto.With(Probes).NewHistogramVec(prometheus.HistogramOpts{
	Name: "prober_probe_duration_seconds", Help: "Time taken by probes that passed.", Buckets: []float64{math.Inf(1)},
}, []string{"probe_type", "container", "pod", "namespace"})

// HealthChecks has success or error as its status.
var HealthChecks = promauto.With(SLIs).NewCounterVec(prometheus.CounterOpts{Name: "kubernetes_healthchecks_total", Help: "Health checks run."},
	[]string{"name", "type", "status"})

// Hooks.
var (
	HookFallbacks = counter("kubelet_lifecycle_handler_http_fallbacks_total", "HTTPS hooks that were answered over HTTP.").WithLabelValues()
	SleepsCut     = counter("kubelet_sleep_action_terminated_early_total", "Sleep hooks that their container did not outlast.").WithLabelValues()
)

func gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	return promauto.With(Main).NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

func counter(name, help string, labels ...string) *prometheus.CounterVec {
	return promauto.With(Main).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	return promauto.With(Main).NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
}
