package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"

	"cleat/internal/pod/podspec"
)

// findSandbox picks the sandbox that containers can run in: the newest, if it is whole. But a call that timed out can
// make one late, and an empty one does not displace one that is in use.
func (p *planner) findSandbox() {
	runtime := p.seen.Runtime
	for i := range runtime.Sandboxes {
		sandbox := &runtime.Sandboxes[i]
		used := runtime.hasInstanceIn(sandbox.ID)
		if (i == 0 || used) && p.isWhole(sandbox) {
			p.sandbox = sandbox
		}
		if used {
			return
		}
	}
}

func (p *planner) isWhole(sandbox *Sandbox) bool {
	alive := sandbox.Ready && !p.begun(Key{Kind: StopSandbox, ID: sandbox.ID})
	// A manifest that pins its UID may inherit a sandbox from its earlier version.
	ours := sandbox.Manifest == "" || sandbox.Manifest == p.Pod.Annotations[podspec.ManifestAnnotation]
	connected := p.Pod.Spec.HostNetwork || len(sandbox.IPs) > 0
	return alive && ours && connected
}

// clearLostSandboxes stops all that runs outside the current sandbox, and reports whether that is done.
func (p *planner) clearLostSandboxes() bool {
	for c := range p.each() {
		// For a run-once init container, the mark says that it was cut short.
		if c.live() && !c.current && (c.isInit() || p.policy(c) != v1.RestartPolicyNever) {
			p.replace(c, SandboxLost)
		}
	}
	lost := func(sandboxID string) bool { return p.sandbox == nil || sandboxID != p.sandbox.ID }
	return p.stopInstances(lost, because(SandboxLost)) && p.stopSandboxes(lost, because(SandboxLost))
}

// stopSandboxes stops the chosen sandboxes, and reports whether that is done. One that has died is stopped
// all the same, because only that releases its addresses.
func (p *planner) stopSandboxes(chosen func(id string) bool, why Why) bool {
	stopped := true
	for _, sandbox := range p.seen.Runtime.Sandboxes {
		key := Key{Kind: StopSandbox, ID: sandbox.ID}
		if needsStop := sandbox.Ready || p.progress(key).Done == nil; needsStop && chosen(sandbox.ID) {
			p.want(Step{Key: key, Why: why})
			stopped = false
		}
	}
	return stopped
}

// longestTurn bounds what a slow or hung call costs other pods. A CPU makes under three sandboxes in that time.
const longestTurn = time.Second

func (p *planner) runSandbox() {
	step := Step{Key: Key{Kind: RunSandbox}, Args: SandboxArgs{}, Why: because(NeedsSandbox)}
	if sandboxes := p.seen.Runtime.Sandboxes; len(sandboxes) > 0 {
		step.Args, step.Why = SandboxArgs{sandboxes[0].Attempt + 1}, because(NeedsNewSandbox)
	}
	switch running := p.progress(step.Key).Running; {
	case p.Pod.Spec.HostNetwork: // it is cheap, and may be the network plugin itself
		p.want(step)
	case p.seen.Node.NetworkError != "":
		p.wait(Wait{Cause: WaitNetwork, Problem: podspec.Problem{Reason: "NetworkNotReady", Message: p.seen.Node.NetworkError}})
	case running != nil:
		p.want(step)
		p.NeedsTurn = p.within(running.Began, longestTurn)
		p.wakeAt(running.Began.Add(longestTurn))
	case p.isDue(step):
		if p.NeedsTurn = true; p.seen.HasTurn {
			p.add(step)
		} else {
			p.wait(Wait{Cause: WaitTurn})
		}
	}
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

// byFamily keeps the first address of each family, with the node's primary family first, and in the only spelling that
// the API takes.
func byFamily(ips, nodeIPs []string) []string {
	families := []func(string) bool{netutils.IsIPv4String, netutils.IsIPv6String}
	if len(nodeIPs) > 0 && netutils.IsIPv6String(nodeIPs[0]) {
		slices.Reverse(families)
	}
	var sorted []string
	for _, inFamily := range families {
		if i := slices.IndexFunc(ips, inFamily); i >= 0 {
			sorted = append(sorted, netutils.ParseIPSloppy(ips[i]).String())
		}
	}
	return sorted
}
