package metrics

// Absent has, as patterns for path.Match, the families that the upstream kubelet serves and cleat does not.
// A cluster test holds it against upstream, and docs/metrics.md gives the reasons.
var Absent = []string{
	"aggregator_*", "apiserver_*", "authentication_*", "authenticated_*", "workqueue_*", "*_metrics_total", "cardinality_enforcement_*",
	"rest_client_exec_plugin_*", "rest_client_transport_*",
	"kubelet_evented_pleg_*", "kubelet_pleg_discard_events", "kubelet_pleg_pod_relist_*", "kubelet_imagemanager_*", "kubelet_metrics_provider",
	"kubelet_orphan_pod_cleaned_*", "force_cleaned_*", "reconstruct_volume_*", "kubelet_pod_watch_events_dropped_total",
	"container_health_state", "machine_nvm_*", "machine_cpu_books", "machine_cpu_drawers",
}
