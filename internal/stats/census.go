package stats

import (
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"cleat/internal/hardware/inventory"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// The series of /metrics that count pods and what they hold.

// standing is where kubelet_working_pods counts a pod.
type standing struct{ lifecycle, config, static string }

func standingOf(view *podview.Pod) standing {
	s := standing{"sync", "desired", ""}
	switch {
	case view.Ending && view.Active:
		s.lifecycle = "terminating"
	case view.Ending:
		s.lifecycle = "terminated"
	}
	if view.Withdrawn {
		s.config = "orphan"
	}
	switch {
	case view.Pod.Name == "":
		s.config, s.static = "runtime_only", "unknown"
	case podspec.IsStatic(view.Pod):
		s.static = "true"
	}
	return s
}

func addCensus(page *samples, views []*podview.Pod) {
	working, desired, active := map[standing]int64{}, map[string]int64{}, map[string]int64{}
	var mirrors int64
	for _, view := range views {
		s := standingOf(view)
		working[s]++
		if s.config == "desired" {
			desired[s.static]++
			if view.Active {
				active[s.static]++
			}
		}
		if s.static == "true" && view.APIUID != "" {
			mirrors++
		}
	}
	page.row().count(gauge("kubelet_mirror_pods", "Static pods that have a mirror."), mirrors)
	for _, static := range []string{"", "true"} {
		page.row("static", static).count(gauge("kubelet_desired_pods", "Pods that the node is told to run."), desired[static])
		page.row("static", static).count(gauge("kubelet_active_pods", "Of those, the ones that are admitted and not finished."), active[static])
	}
	for _, lifecycle := range []string{"sync", "terminating", "terminated"} {
		for _, kind := range [][2]string{{"desired", ""}, {"desired", "true"}, {"orphan", ""}, {"orphan", "true"}, {"runtime_only", "unknown"}} {
			page.row("lifecycle", lifecycle, "config", kind[0], "static", kind[1]).
				count(gauge("kubelet_working_pods", "Pods that have a worker."), working[standing{lifecycle, kind[0], kind[1]}])
		}
	}
}

func addHardware(page *samples, held *inventory.Inventory) {
	claims := gauge("dra_resource_claims_in_use", "Resource claims that a driver has prepared.")
	total, byDriver := held.ClaimsInUse()
	page.row("driver_name", "<any>").count(claims, total)
	for driver, number := range byDriver {
		page.row("driver_name", driver).count(claims, number)
	}
	var free, own cpuset.CPUSet
	if machine := held.Machine(); machine.StaticCPU {
		free = held.FreeCPUs()
		own = machine.AllocatableCPUs().Difference(free)
		for _, node := range machine.Nodes {
			page.row("numa_node", strconv.Itoa(node.ID)).count(gauge("kubelet_cpu_manager_allocation_per_numa", "Those CPUs, by NUMA node."),
				int64(own.Intersection(machine.CPUsOn(node.ID)).Size()))
		}
	}
	page.row().count(gauge("kubelet_cpu_manager_shared_pool_size_millicores", "Allocatable CPUs that no container has to itself."), 1000*int64(free.Size()))
	page.row().count(gauge("kubelet_cpu_manager_exclusive_cpu_allocation_count", "CPUs that containers have to themselves."), int64(own.Size()))
}

// addChanges counts what users have done to pods that run.
func addChanges(page *samples, views []*podview.Pod) {
	var debuggers, resizing int64
	pending := map[[2]string]int64{}
	for _, view := range views {
		debuggers += int64(len(view.Pod.Spec.EphemeralContainers))
		for _, condition := range view.Pod.Status.Conditions {
			switch condition.Type {
			case v1.PodResizeInProgress:
				resizing++
			case v1.PodResizePending:
				pending[[2]string{strings.ToLower(condition.Reason), podspec.PriorityBucket(view.Pod)}]++
			default:
			}
		}
	}
	page.row().count(gauge("kubelet_managed_ephemeral_containers", "Debug containers in pods' specs."), debuggers)
	page.row().count(gauge("kubelet_pod_in_progress_resizes", "Pods that are being resized."), resizing)
	for key, pods := range pending {
		page.row("reason", key[0], "priority_bucket", key[1]).count(gauge("kubelet_pod_pending_resizes", "Pods whose resize has no room."), pods)
	}
}
