package metrics

import "github.com/prometheus/client_golang/prometheus"

var podStart = []float64{.5, 1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600}

// Pods.
var (
	// PodStart is observed once a pod, when it first becomes Running.
	PodStart = histogram("kubelet_pod_start_duration_seconds",
		"Time from first seeing a pod to the pod running.", podStart).WithLabelValues()
	PodStartTotal = histogram("kubelet_pod_start_total_duration_seconds",
		"Time from a pod's creation until all its containers run.", podStart).WithLabelValues()
	PodStartSLI = histogram("kubelet_pod_start_sli_duration_seconds",
		"That time, less pulls and init containers.", podStart).WithLabelValues()
	FirstNetworkPodStart = gauge("kubelet_first_network_pod_start_sli_duration_seconds",
		"That lesser time, for the first pod with a network of its own.").WithLabelValues()
	PodWorkerStart = histogram("kubelet_pod_worker_start_duration_seconds", "Time from first seeing a pod to its first plan.", quick).WithLabelValues()
	PodSize        = histogram("kubelet_containers_per_pod_count", "Main containers of each pod.", prometheus.ExponentialBuckets(1, 2, 5)).WithLabelValues()
	StatusWrites   = histogram("kubelet_pod_status_sync_duration_seconds", "Time from the first attempt to write a status until it is written.",
		[]float64{.01, .05, .1, .5, 1, 5, 10, 20, 30, 45, 60}).WithLabelValues()
	PodsRestarted = counter("kubelet_restarted_pods_total", "Pods that were made anew with the same UID.", "static")
	Orphans       = counter("kubelet_orphaned_runtime_pods_total", "Pods found on the node that no source has.").WithLabelValues()
	Admissions    = counter("kubelet_pod_level_resources_admission_total", "Pods admitted, by where they set their resources.", "config_mode", "qos_class")
	// PodWorker is observed for each pass of a worker: create for its first, sync for the others.
	PodWorker = histogram("kubelet_pod_worker_duration_seconds",
		"Time that a pod's worker took to plan and begin its steps.", quick, "operation_type")
	PodsStarted               = counter("kubelet_started_pods_total", "Attempts to make a pod's sandbox.").WithLabelValues()
	PodStartErrors            = counter("kubelet_started_pods_errors_total", "Attempts to make a pod's sandbox that failed.").WithLabelValues()
	UserNamespacedPodsStarted = counter("kubelet_started_user_namespaced_pods_total",
		"Attempts to start a pod in a user namespace.").WithLabelValues()
	UserNamespacedPodStartErrors = counter("kubelet_started_user_namespaced_pods_errors_total",
		"Attempts to start a pod in a user namespace that failed.").WithLabelValues()
	AdmissionRejections = counter("kubelet_admission_rejections_total", "Pods that the node refused.", "reason")
	Preemptions         = counter("kubelet_preemptions", "Pods ended to make room for a critical pod.", "preemption_signal")
	Evictions           = counter("kubelet_evictions", "Pods evicted.", "eviction_signal")
	EvictionStatsAge    = histogram("kubelet_eviction_stats_age_seconds", "Age of the reading by which a pod was evicted.", quick, "eviction_signal")
	// Cgroups is observed with create, update or destroy.
	Cgroups = histogram("kubelet_cgroup_manager_duration_seconds",
		"Time taken to change a pod's cgroup.", quick, "operation_type")
)

// Containers, whose type is container, init_container or ephemeral_container.
var (
	ContainersStarted    = counter("kubelet_started_containers_total", "Attempts to start a container.", "container_type")
	ContainerStartErrors = counter("kubelet_started_containers_errors_total", "Those that failed.", "container_type", "code")
	ContainersEnded      = counter("kubelet_terminated_containers_total", "Exits of containers.", "container_type", "exit_code", "reason")
	ImageVolumes         = counter("kubelet_image_volume_requested_total", "Image volumes that containers have asked for.").WithLabelValues()
	ImageVolumesMounted  = counter("kubelet_image_volume_mounted_succeed_total", "Those whose container was created.").WithLabelValues()
	ImageVolumeErrors    = counter("kubelet_image_volume_mounted_errors_total", "Those whose container could not be.").WithLabelValues()
)

func init() { // a series that appears at 1 has no rate
	PodsRestarted.WithLabelValues("")
	PodsRestarted.WithLabelValues("true")
	ClaimOperations.WithLabelValues("PrepareResources", "false")
	VolumeMeasures.WithLabelValues("du")
}

// Resizes.
var (
	ResizesAsked   = counter("kubelet_container_requested_resizes_total", "Amounts that resizes have changed.", "resource", "requirement", "operation")
	ResizeDuration = histogram("kubelet_pod_resize_duration_milliseconds", "Milliseconds taken to resize a container in place.",
		[]float64{10, 50, 100, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 3e4, 6e4, 12e4, 3e5, 6e5}, "success")
	ResizesInfeasible = counter("kubelet_pod_infeasible_resizes_total", "Resizes that this node can never make.", "reason_detail")
	// ResizesUndeferred has pod_resized if a later edit fits, and else pods_removed.
	ResizesUndeferred = counter("kubelet_pod_deferred_accepted_resizes_total", "Resizes that were accepted after a wait for room.", "retry_trigger")
	ResizeDeferrals   = histogram("kubelet_pod_deferred_resize_duration_seconds", "Time that a resize waited for room.",
		[]float64{5, 10, 15, 20, 30, 45, 60, 90, 120, 150, 180, 300, 600, 1200, 1800, 3600}, "resolution", "priority_bucket")
)
