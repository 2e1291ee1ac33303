package stats

import (
	"context"
	"path/filepath"
	"runtime"

	"cleat/internal/base/version"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

var stateNames = map[plan.State]string{plan.Created: "created", plan.Running: "running", plan.Exited: "exited", plan.Unknown: "unknown"}

// agentMetrics is the part of /metrics that describes the present, and so needs no counting as things happen.
func (r *reporter) agentMetrics(ctx context.Context, page *samples) {
	page.row("node", r.options.NodeName).count(gauge("kubelet_node_name", "Always 1. Its label joins other series to the node."), 1)
	page.row().count(gauge("kubelet_cgroup_version", "The version of cgroups that the node runs."), 1+oneIf(r.cgroups.V2()))
	hard, soft := r.cgroups.Protected()
	page.row().count(gauge("kubelet_memory_qos_node_memory_min_bytes", "Requests of Guaranteed pods that memory.min protects."), hard)
	page.row().count(gauge("kubelet_memory_qos_node_memory_low_bytes", "Requests of Burstable pods that memory.low protects."), soft)

	var running int64
	var claims []measuredVolume
	states, plugins := map[plan.State]int64{}, map[string]int64{}
	for _, pod := range r.Pods.All() {
		if sandboxes := pod.Runtime.Sandboxes; len(sandboxes) > 0 && sandboxes[0].Ready {
			running++
		}
		for i := range pod.Runtime.Instances {
			states[pod.Runtime.Instances[i].State]++
		}
		for _, volume := range r.Volumes(pod.Pod.UID) {
			plugins[volume.Plugin]++
		}
		claims = append(claims, r.measureVolumes(pod, true)...)
	}
	page.row().count(gauge("kubelet_running_pods", "Pods that have a running sandbox."), running)
	for state, name := range stateNames {
		page.row("container_state", name).count(gauge("kubelet_running_containers", "Containers that the runtime holds."), states[state])
	}
	for plugin, number := range plugins {
		page.row("plugin_name", plugin, "state", "actual_state_of_world").count(gauge("volume_manager_total_volumes", "Volumes that are set up."), number)
	}
	for key, number := range r.Certificates() {
		page.row("signer_name", key[0], "state", key[1]).count(gauge("kubelet_podcertificate_states", "Sources of pods' certificates."), number)
	}
	addCensus(page, r.Pods.All())
	addChanges(page, r.Pods.All())
	r.addBuild(page)
	r.addLogs(ctx, page)
	addHardware(page, r.Inventory())
	addClaims(ctx, page, claims)
}

func (r *reporter) addBuild(page *samples) {
	page.row("major", version.Major, "minor", version.Minor, "git_version", version.Kubernetes, "git_commit", "", "git_tree_state", "", "build_date", "",
		"go_version", runtime.Version(), "compiler", runtime.Compiler, "platform", runtime.GOOS+"/"+runtime.GOARCH,
	).count(gauge("kubernetes_build_info", "Always 1. Its labels name the release."), 1)
	for _, gate := range r.options.Gates() {
		page.row("name", gate.Name, "stage", gate.Stage).count(gauge("kubernetes_feature_enabled", "1 if the feature gate is on, and else 0."), oneIf(gate.On))
	}
}

func oneIf(holds bool) int64 {
	if holds {
		return 1
	}
	return 0
}

// addLogs looks only at log folders, which have a few files each.
func (r *reporter) addLogs(ctx context.Context, page *samples) {
	for _, view := range r.Pods.All() {
		pod := view.Pod
		for c := range podspec.Containers(pod) {
			if newest := view.Runtime.Newest(c.Name); newest == nil || !newest.Live() {
				continue
			}
			if size, err := scan(ctx, filepath.Join(r.options.Layout.PodLog(pod.Namespace, pod.Name, pod.UID), c.Name)); err == nil {
				page.row("uid", string(pod.UID), "namespace", pod.Namespace, "pod", pod.Name, "container", c.Name).
					count(gauge("kubelet_container_log_filesystem_used_bytes", "Space that a container's logs take."), size.Bytes)
			}
		}
	}
}

func addClaims(ctx context.Context, page *samples, claims []measuredVolume) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	seen := map[[2]string]bool{} // pods may share a claim
	for _, volume := range claims {
		key := [2]string{volume.pod.Pod.Namespace, volume.Claim}
		disk, ok := volume.disk.await(ctx)
		if !ok || seen[key] {
			continue
		}
		seen[key] = true
		claim := page.row("namespace", key[0], "persistentvolumeclaim", key[1])
		claim.count(gauge("kubelet_volume_stats_capacity_bytes", "Size of the volume."), disk.Capacity)
		claim.count(gauge("kubelet_volume_stats_available_bytes", "Free space in the volume."), disk.Available)
		claim.count(gauge("kubelet_volume_stats_used_bytes", "Used space in the volume."), disk.Used)
		claim.count(gauge("kubelet_volume_stats_inodes", "Inodes in the volume."), disk.Inodes)
		claim.count(gauge("kubelet_volume_stats_inodes_free", "Free inodes in the volume."), disk.InodesFree)
		claim.count(gauge("kubelet_volume_stats_inodes_used", "Used inodes in the volume."), disk.InodesUsed)
	}
}

// healthMetrics is /metrics/slis. It runs the check for the scrape, so it is current even if nothing asks /healthz.
func (r *reporter) healthMetrics(_ context.Context, page *samples) {
	page.row("name", "syncloop", "type", "healthz").count(gauge("kubernetes_healthcheck", "1 if the health check passes, and else 0."), oneIf(r.Health() == nil))
	page.processStart()
}
