package plan

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// findSandbox picks the sandbox that containers can run in: the newest, if it is whole.
func (p *planner) findSandbox() {
	if sandboxes := p.seen.Runtime.Sandboxes; len(sandboxes) > 0 {
		newest := &sandboxes[0]
		stopping := p.progress(Key{Kind: StopSandbox, ID: newest.ID}) != Progress{}
		// A manifest that pins its UID may inherit a sandbox from its earlier version.
		foreign := newest.Manifest != "" && newest.Manifest != p.Pod.Annotations[podspec.ManifestAnnotation]
		if newest.Ready && !stopping && !foreign && (p.Pod.Spec.HostNetwork || len(newest.IPs) > 0) {
			p.sandbox = newest
		}
	}
}

// prepare gets the pod what its sandbox needs, and reports whether that is all there.
// It also runs for a pod that the agent finds running, and then changes nothing that is right already.
func (p *planner) prepare() bool {
	assigned := !p.seen.NeedsHardware || p.done(AssignHardware)
	if !assigned {
		p.want(Step{Key: Key{Kind: AssignHardware}, Why: "the pod asks for devices, claims or its own CPUs"})
	}
	acquired := p.done(AcquireVolumes)
	if !acquired {
		p.want(Step{Key: Key{Kind: AcquireVolumes}, Why: "volumes come before the sandbox"})
	}
	// A running pod's tokens must be renewed even if another of its volumes can no longer be had.
	if acquired || p.hasRun() && p.progress(Key{Kind: AcquireVolumes}).Failed != nil {
		p.mountVolumes()
	}
	p.resize()
	return assigned && acquired && p.done(SetCgroup)
}

func (p *planner) mountVolumes() {
	step := Step{Key: Key{Kind: MountVolumes}, Revision: p.seen.ObjectChanges + p.seen.MetadataChanges}
	switch progress := p.progress(step.Key); {
	case progress.Done == nil:
		step.Why = "containers need their volumes"
	case progress.Done.Revision != step.Revision, progress.Failed != nil, progress.Running != nil:
		step.Why = "the source of a volume has changed"
	case !progress.Done.RefreshAt.IsZero() && !p.now.Before(progress.Done.RefreshAt):
		step.Why = "a token or certificate is due for renewal"
	default:
		p.wakeAt(progress.Done.RefreshAt)
		return
	}
	p.want(step)
}

// clearLostSandboxes stops all that runs outside the current sandbox, and reports whether that is done.
func (p *planner) clearLostSandboxes() bool {
	const why = "the pod's sandbox was lost"
	for i := range p.containers {
		// A sandbox that is lost from a Never pod ends the pod, so an init container may always run again.
		if c := &p.containers[i]; c.live() && !c.current && (c.isInit() || p.policy(c) != v1.RestartPolicyNever) {
			p.replace(c)
		}
	}
	lost := func(sandboxID string) bool { return p.sandbox == nil || sandboxID != p.sandbox.ID }
	return p.stopInstances(lost, why) && p.stopSandboxes(lost, why)
}

// stopSandboxes stops the chosen sandboxes, and reports whether that is done. One that has died is stopped
// all the same, because only that releases its addresses.
func (p *planner) stopSandboxes(chosen func(id string) bool, why string) bool {
	stopped := true
	for _, sandbox := range p.seen.Runtime.Sandboxes {
		if key := (Key{Kind: StopSandbox, ID: sandbox.ID}); chosen(sandbox.ID) && (sandbox.Ready || p.progress(key).Done == nil) {
			p.want(Step{Key: key, Why: why})
			stopped = false
		}
	}
	return stopped
}

func (p *planner) runSandbox() {
	if p.seen.Node.NetworkError != "" && !p.Pod.Spec.HostNetwork {
		p.wait(Wait{Cause: WaitNetwork, Reason: "NetworkNotReady", Why: "network is not ready: " + p.seen.Node.NetworkError})
		return
	}
	step := Step{Key: Key{Kind: RunSandbox}, Why: "the pod has no sandbox yet"}
	if sandboxes := p.seen.Runtime.Sandboxes; len(sandboxes) > 0 {
		step.Attempt, step.Why = sandboxes[0].Attempt+1, "the pod's sandbox was lost, and containers are still to run"
	}
	if done := p.progress(step.Key).Done; done != nil && p.within(done.At, pause) {
		p.wakeAt(done.At.Add(pause)) // sandboxes that die at once must not keep the runtime busy
		return
	}
	p.want(step)
}

// addresses returns the pod's IPs. A pod that is ending keeps those that it had.
func (p *planner) addresses() []string {
	switch {
	case p.Pod.Spec.HostNetwork && p.Memory.Record.Allocation != nil:
		return p.seen.Node.IPs
	case p.sandbox != nil:
		return byFamily(p.sandbox.IPs, p.seen.Node.IPs)
	case p.Stage == Alive:
		return nil
	}
	var ips []string
	for _, ip := range p.Memory.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	return ips
}

// byFamily keeps the first address of each family, with the node's primary family first.
func byFamily(ips, nodeIPs []string) []string {
	isV6 := func(ip string) bool { return strings.Contains(ip, ":") }
	primary := len(nodeIPs) > 0 && isV6(nodeIPs[0])
	var sorted []string
	for _, v6 := range []bool{primary, !primary} {
		if i := slices.IndexFunc(ips, func(ip string) bool { return isV6(ip) == v6 }); i >= 0 {
			sorted = append(sorted, ips[i])
		}
	}
	return sorted
}
