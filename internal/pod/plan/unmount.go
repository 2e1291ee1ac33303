package plan

// unmountVolumes takes down, side by side, all that the pod's folder shows, and reports whether that is done.
// The disk is asked and not the spec, because an orphan has none.
func (p *planner) unmountVolumes(why Why) bool {
	complete := !p.underWay(AcquireVolumes, MountVolumes)
	list := Step{Key: Key{Kind: ListVolumes}, Args: ListArgs{Complete: complete}, Why: why}
	listed := p.success(list)
	if listed == nil {
		p.want(list)
		return false
	}
	unmounted := complete
	for _, found := range resultOf[DiskVolumes](listed) {
		step := Step{Key: Key{Kind: UnmountVolumes, Volume: found.Kind + "/" + found.Name}, Args: found, Why: why}
		if p.success(step) != nil {
			continue
		}
		unmounted = false
		if complete || p.isLeftAlone(found) {
			p.want(step)
		}
	}
	return unmounted
}

// isLeftAlone reports whether no step could still set the volume up. So a pod's other volumes leave the node even
// while a driver hangs. The steps of a persistent volume take turns, and none can mount it after its teardown.
func (p *planner) isLeftAlone(found DiskVolume) bool {
	return found.Persistent || p.progress(Key{Kind: MountVolumes, Volume: found.Name}).Running == nil
}
