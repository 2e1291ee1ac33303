package plan

// assignHardware gets the pod its devices, claims and CPUs, and reports whether it has them.
func (p *planner) assignHardware() bool {
	if !p.seen.NeedsHardware || p.done(AssignHardware) {
		return true
	}
	p.want(Step{Key: Key{Kind: AssignHardware}, Why: because(NeedsHardware)})
	return false
}

// releaseHardware reports whether the pod has given all that back.
func (p *planner) releaseHardware(why Why) bool { return p.undo(ReleaseHardware, why, AssignHardware) }
