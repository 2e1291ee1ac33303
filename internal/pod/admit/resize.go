package admit

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// CheckResize says why the pod can never be given the wanted resources in place on this node, whatever other pods do.
// It returns nil if it may.
func CheckResize(allocated, wanted *v1.Pod, node NodeInfo) *podspec.Rejection {
	if podspec.IsStatic(wanted) {
		return infeasible("static_pod", "In-place resize of static pods is not supported")
	}
	if rejection := checkResizeGates(allocated, wanted, node.Host); rejection != nil {
		return rejection
	}
	if node.Object != nil {
		claim, allocatable := ClaimOf(wanted), node.Object.Status.Allocatable
		missing := new(Usage).shortfall(claim, allocatable)
		for _, name := range []v1.ResourceName{v1.ResourceMemory, v1.ResourceCPU} {
			if missing[name] > 0 {
				return infeasible("insufficient_node_allocatable", "Node didn't have enough capacity: %s, requested: %d, capacity: %d",
					name, claim.amounts()[name], amount(name, allocatable[name]))
			}
		}
	}
	guaranteed := podspec.QOS(allocated) == v1.PodQOSGuaranteed
	for after := range podspec.Containers(wanted) {
		before, _ := podspec.Container(allocated, after.Name)
		if before == nil {
			continue
		}
		cpuChanges := !before.Resources.Requests.Cpu().Equal(*after.Resources.Requests.Cpu())
		memoryChanges := !before.Resources.Requests.Memory().Equal(*after.Resources.Requests.Memory())
		switch {
		case cpuChanges && guaranteed && node.Host.StaticCPU:
			return infeasible("guaranteed_pod_cpu_manager_static_policy", `Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"`)
		case memoryChanges && guaranteed && node.Host.StaticMemory:
			return infeasible("guaranteed_pod_memory_manager_static_policy", `Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"`)
		case memoryChanges && node.Host.Swap && (swaps(allocated, before) || swaps(wanted, after)) && !restartsForMemory(after):
			return infeasible("swap_limitation", "In-place resize of containers with swap is not supported.")
		}
	}
	return nil
}

func infeasible(obstacle, format string, args ...any) *podspec.Rejection {
	rejection := reject(v1.PodReasonInfeasible, format, args...)
	rejection.Obstacle = obstacle
	return rejection
}

// GrowthTo gives the requests that a resize raises: what each comes to, and by how much it rises.
func (c Claim) GrowthTo(wanted Claim) (grown, added Claim) {
	grown.Requests, added.Requests = v1.ResourceList{}, v1.ResourceList{}
	for name, quantity := range wanted.Requests {
		more := quantity.DeepCopy()
		if more.Sub(c.Requests[name]); more.Sign() > 0 {
			grown.Requests[name], added.Requests[name] = quantity, more
		}
	}
	return grown, added
}

// swaps reports whether LimitedSwap gives the container any. Its share follows from its memory request.
func swaps(pod *v1.Pod, c *v1.Container) bool {
	request := c.Resources.Requests.Memory()
	return podspec.QOS(pod) == v1.PodQOSBurstable && !podspec.IsProtected(pod) &&
		!request.IsZero() && !request.Equal(*c.Resources.Limits.Memory())
}

func restartsForMemory(c *v1.Container) bool {
	return slices.Contains(c.ResizePolicy, v1.ContainerResizePolicy{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer})
}
