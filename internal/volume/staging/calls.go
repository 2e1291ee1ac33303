package staging

import (
	"slices"
	"time"

	"cleat/internal/base/retry"
	"cleat/internal/pod/podspec"
)

// attempts is the story of one kind of call for one volume. So a back-off belongs to one cause.
type attempts struct {
	running bool
	// outdated means that what the running call went by has changed, so its success proves nothing.
	outdated bool
	// newDriver means that the driver has changed while the call ran.
	newDriver bool

	failures int // in a row
	problem  *podspec.Problem
	retryAt  time.Time
}

// causeChanged forgets the failures.
func (a *attempts) causeChanged() { *a = attempts{running: a.running, outdated: a.running} }

func (a *attempts) driverChanged(name string) {
	a.newDriver = a.running
	if a.problem != nil && a.problem.Awaits == OnDriver(name) {
		a.failures, a.problem, a.retryAt = 0, nil, time.Time{}
	}
}

// stager is the use that the volume is staged for: the oldest that is admitted and wanted.
func (v *volume) stager() *use {
	if i := slices.IndexFunc(v.uses, func(u *use) bool { return u.admitted && u.want != nil }); i >= 0 {
		return v.uses[i]
	}
	return nil
}

// neededCall is what the volume needs next, whether or not that can begin now.
func (m *Machine) neededCall(v *volume) (call Call, needed bool) {
	call.Volume = v.Volume
	stager := v.stager()
	switch {
	case v.recorded && !v.isHeld():
		call.Kind, call.Staged = Unstage, v.staged
		return call, m.mayUnstage(v)
	case stager == nil || m.lacksDriver(v):
		return call, false
	case m.needsAttaching(v) && !v.attachmentRead:
		call.Kind = ReadAttachment
		return call, v.reported && v.Target == ""
	}
	call.Kind, call.Spec, call.Label, call.PublishContext = Stage, stager.want.Spec, stager.label, v.publishContext
	return call, v.Path != "" && v.staged != Done
}

func (m *Machine) mayUnstage(v *volume) bool {
	if v.Driver != "" && m.hasDamagedUse() {
		return false
	}
	// The first try needs no driver if it finds nothing staged. Later ones would only say again that there is none.
	return !m.lacksDriver(v) || v.calls[Unstage].problem == nil
}

func (m *Machine) targetIsBusy(v *volume) bool {
	return v.Target != "" && slices.ContainsFunc(m.volumes, func(other *volume) bool {
		return other.Target == v.Target && (other.calls[Stage].running || other.calls[Unstage].running)
	})
}

func (m *Machine) beginCall(v *volume, now time.Time, d *Decisions) {
	call, needed := m.neededCall(v)
	tries, acts := &v.calls[call.Kind], call.Kind != ReadAttachment
	switch {
	case !needed || tries.running:
		return
	case acts && (m.busy[v.Name] || m.targetIsBusy(v)), m.expectsDriver(v, now, d):
		return
	case now.Before(tries.retryAt):
		d.wakeBy(tries.retryAt)
		return
	}
	tries.running = true
	if acts {
		m.busy[v.Name] = true
	}
	switch call.Kind {
	case Stage:
		v.recorded, v.label = true, call.Label
	case Unstage:
		v.staged = min(v.staged, Maybe)
	}
	d.Calls = append(d.Calls, call)
}

// Finish takes the result of a Call. Random is a number from 0 up to 1, which spreads the retries of many nodes.
func (m *Machine) Finish(call Call, result Result, now time.Time, random float64) {
	v := m.volume(call.Volume)
	tries := &v.calls[call.Kind]
	outdated, newDriver := tries.outdated, tries.newDriver
	tries.running, tries.outdated, tries.newDriver = false, false, false
	backOff := func(problem *podspec.Problem, first, last time.Duration) {
		tries.failures++
		tries.problem, tries.retryAt = problem, now.Add(retry.Jitter(retry.Delay(tries.failures, first, last), random))
		if newDriver {
			tries.driverChanged(v.Driver)
		}
	}
	if call.Kind != ReadAttachment {
		delete(m.busy, v.Name)
	}

	switch {
	case call.Kind == ReadAttachment && outdated:
	case call.Kind == ReadAttachment && !v.attached:
		// Until the Node shows it attached, only a failure to attach is news.
		if result.Problem != nil && result.Problem.Cause != podspec.AttachFailed {
			result.Problem = nil
		}
		backOff(result.Problem, firstLook, lastLook)
	case result.Problem != nil:
		if call.Kind == Stage && !result.NoEffect {
			v.staged = Maybe
		}
		backOff(result.Problem, FirstRetry, LastRetry)
	case call.Kind == ReadAttachment:
		*tries = attempts{}
		v.attachmentRead, v.publishContext = true, result.PublishContext
	case call.Kind == Stage:
		*tries, v.calls[Unstage] = attempts{}, attempts{}
		if v.staged = Done; outdated {
			v.staged = Maybe
		}
	default:
		*tries = attempts{}
		v.staged, v.recorded = Undone, false
	}
}
