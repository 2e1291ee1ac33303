package hardware

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/hardware/checkpoint"
	"cleat/internal/hardware/deviceplugin"
	"cleat/internal/hardware/dra"
	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

// Assign gives the pod what it lacks. A plain error is worth waiting out. A final problem rejects the pod, so that its
// controller can try another node; a pod that has run, or a static one, has no other node and waits instead.
func (m *Manager) Assign(ctx context.Context, pod *v1.Pod, running bool) error {
	live, err := m.isLive(ctx, pod.UID, running)
	if err != nil {
		return err
	}
	if err := m.assign(ctx, pod, live); err != nil {
		if problem, ok := errors.AsType[*podspec.Problem](err); ok {
			problem.Final = !running && !podspec.IsStatic(pod)
		}
		return err
	}
	if dra.Needed(pod) {
		return m.claims.Prepare(ctx, pod, live)
	}
	return nil
}

// isLive tells a pod that uses its hardware right now from one whose sandbox has died, as in a reboot.
func (m *Manager) isLive(ctx context.Context, uid types.UID, hasSandbox bool) (bool, error) {
	if !hasSandbox {
		return false, nil
	}
	reply, err := m.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{
		State:         &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(uid)},
	}})
	return len(reply.GetItems()) > 0, err
}

func (m *Manager) assign(ctx context.Context, pod *v1.Pod, live bool) error {
	before, demands := m.holding(pod.UID), m.machine.Demands(pod)
	switch {
	case len(demands) == 0:
		return nil
	case before.claimed: // only the record may be missing
	case live:
		m.adopt(ctx, pod, before, demands)
		return nil
	default:
		if err := m.assignAnew(ctx, pod.UID, before, demands); err != nil {
			m.set(pod.UID, before)
			return err
		}
	}
	if err := m.save(); err != nil {
		return fmt.Errorf("recording the pod's devices, CPUs and memory: %w", err)
	}
	return nil
}

// adopt takes a live pod as it is. Only CPUs can be added to one, as when the static policy has been turned on.
func (m *Manager) adopt(ctx context.Context, pod *v1.Pod, h holding, demands []placement.Demand) {
	var cpus []placement.Demand
	for _, demand := range lacking(demands, h.Pod) {
		h.untraced = slices.AppendSeq(h.untraced, maps.Keys(demand.Devices))
		if demand.CPUs > 0 {
			cpus = append(cpus, placement.Demand{Container: demand.Container, Role: demand.Role, CPUs: demand.CPUs})
		}
	}
	h.claimed = true
	if m.set(pod.UID, h); len(cpus) == 0 {
		return
	}
	if _, err := m.reserve(ctx, pod.UID, h, cpus, nil); err != nil {
		slog.Warn("A running pod stays on the shared CPUs", "pod", podspec.FullName(pod), "err", err)
	} else if err := m.save(); err != nil {
		slog.Warn("Cannot record a running pod's CPUs", "pod", podspec.FullName(pod), "err", err)
	}
}

// assignAnew is for a pod with nothing running. It keeps its devices if they are still healthy, but their plugins
// are asked again, since a reboot undoes what they set up.
func (m *Manager) assignAnew(ctx context.Context, uid types.UID, h holding, demands []placement.Demand) error {
	offers := m.devices.Offers()
	for _, demand := range demands {
		for name := range demand.Devices {
			switch held := h.Pod[demand.Container].Devices[name]; {
			case offers[name] == nil && len(held) == 0:
				delete(demand.Devices, name) // an extended resource that is only counted
			case offers[name] == nil || offers[name].Plugin == nil:
				return fmt.Errorf("waiting for the device plugin for %s", name)
			case slices.ContainsFunc(held, func(d placement.Device) bool { return offers[name].Health(d.ID) != v1.ResourceHealthStatusHealthy }):
				h.Pod = without(h.Pod, name)
			}
		}
	}
	h.claimed = true
	h, err := m.reserve(ctx, uid, h, lacking(demands, h.Pod), offers)
	if err != nil {
		return err
	}
	h.Pod = maps.Clone(h.Pod)
	for _, demand := range demands {
		if container := h.Pod[demand.Container]; len(demand.Devices) > 0 {
			if container.Answers, err = allocate(ctx, container.Devices, offers); err != nil {
				return err
			}
			h.Pod[demand.Container] = container
		}
	}
	m.set(uid, h)
	return nil
}

func without(pod checkpoint.Pod, resource v1.ResourceName) checkpoint.Pod {
	pod = maps.Clone(pod)
	for name, c := range pod {
		c.Devices, c.Answers = maps.Clone(c.Devices), maps.Clone(c.Answers)
		delete(c.Devices, resource)
		delete(c.Answers, string(resource))
		pod[name] = c
	}
	return pod
}

// lacking leaves out of the demands each kind of thing that the pod has. A kind is recorded whole or not at all.
func lacking(demands []placement.Demand, pod checkpoint.Pod) (rest []placement.Demand) {
	for _, demand := range demands {
		demand.Devices = maps.Clone(demand.Devices)
		for _, held := range pod {
			if !held.CPUs.IsEmpty() {
				demand.CPUs = 0
			}
			if len(held.Memory) > 0 {
				demand.Memory = nil
			}
			maps.DeleteFunc(demand.Devices, func(name v1.ResourceName, _ int) bool { return len(held.Devices[name]) > 0 })
		}
		if !demand.IsEmpty() {
			rest = append(rest, demand)
		}
	}
	return rest
}

// reserve places the demands and enters the result. Plugins are asked for their preference with no lock held, so a
// placement counts only if nothing changed meanwhile.
func (m *Manager) reserve(ctx context.Context, uid types.UID, h holding, demands []placement.Demand, offers deviceplugin.Offers) (holding, error) {
	request := placement.Request{Demands: demands, Installed: map[v1.ResourceName][]placement.Device{}}
	for name, offer := range offers {
		request.Installed[name] = offer.Healthy
	}
	request.Prefer = func(name v1.ResourceName, available, must []string, count int) ([]string, error) {
		ids, err := offers[name].Plugin.Prefer(ctx, available, must, count)
		return ids, judge(err)
	}
	for ctx.Err() == nil {
		m.mu.Lock()
		holdings, revision := maps.Clone(m.holdings), m.revision
		m.mu.Unlock()
		holdings[uid] = h
		if err := checkTraced(holdings, demands); err != nil {
			return h, err
		}
		request.Free = m.stock(holdings, request.Installed)
		grants, err := m.machine.Place(request)
		if err != nil && hasUnclaimed(holdings) {
			return h, fmt.Errorf("waiting for pods from before the agent's start to be accounted for: %s", err.Error())
		} else if err != nil {
			return h, err
		}
		if next := h.with(grants); m.commit(uid, next, revision) {
			return next, nil
		}
	}
	return h, ctx.Err()
}

func (m *Manager) commit(uid types.UID, h holding, revision int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if revision != m.revision {
		return false
	}
	m.setLocked(uid, h)
	return true
}

func (h holding) with(grants map[string]placement.Grant) holding {
	pod := checkpoint.Pod{}
	maps.Copy(pod, h.Pod)
	for name, grant := range grants {
		c := pod[name]
		devices := map[v1.ResourceName][]placement.Device{}
		maps.Copy(devices, c.Devices)
		maps.Copy(devices, grant.Devices)
		c.Grant = placement.Grant{CPUs: c.CPUs.Union(grant.CPUs), Memory: slices.Concat(c.Memory, grant.Memory), Devices: devices}
		pod[name] = c
	}
	h.Pod = pod
	return h
}

func hasUnclaimed(holdings map[types.UID]holding) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(holdings)), func(h holding) bool { return !h.claimed })
}

// checkTraced gives out no device of a resource while any of them could be in use unrecorded.
func checkTraced(holdings map[types.UID]holding, demands []placement.Demand) error {
	for uid, h := range holdings {
		for _, name := range h.untraced {
			if slices.ContainsFunc(demands, func(d placement.Demand) bool { return d.Devices[name] > 0 }) {
				return fmt.Errorf("no record says which %s the pod with UID %s has, so none is given out until that pod is deleted", name, uid)
			}
		}
	}
	return nil
}

func allocate(ctx context.Context, devices map[v1.ResourceName][]placement.Device, offers deviceplugin.Offers) (map[string][]byte, error) {
	answers := map[string][]byte{}
	for _, name := range slices.Sorted(maps.Keys(devices)) {
		if offers[name] == nil || offers[name].Plugin == nil {
			return nil, fmt.Errorf("waiting for the device plugin for %s", name)
		}
		answer, err := offers[name].Plugin.Allocate(ctx, placement.IDs(devices[name]))
		if err != nil {
			return nil, judge(err)
		}
		if answers[string(name)], err = proto.Marshal(answer); err != nil {
			return nil, err
		}
	}
	return answers, nil
}

// judge tells a plugin's refusal from its absence.
func judge(err error) error {
	switch status.Code(err) {
	case codes.OK, codes.Unavailable, codes.Canceled, codes.DeadlineExceeded:
		return err
	default:
		return podspec.Problemf(placement.ReasonShort, "%v", err)
	}
}
