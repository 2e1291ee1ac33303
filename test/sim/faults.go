package sim

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/test/sim/containerd"
)

// Fault is anything that the world does to the agent, a user's edit included.
type Fault string

// Faults that strike single calls and events, at a rate that each seed picks. The others are in actions.go.
const (
	crashAfterEffect Fault = "agent crashes after a side effect"
	actAfterEffect   Fault = "an action follows a side effect at once"
	callFails        Fault = "call fails"
	callHangs        Fault = "call hangs"
	replyLost        Fault = "call times out yet succeeded"
	callAbandoned    Fault = "call times out and succeeds later"
	callSlow         Fault = "call is slow"
	eventLost        Fault = "event is lost"
	eventLate        Fault = "event is late and overtaken"
	eventDoubled     Fault = "event is doubled"
	earlyExit        Fault = "container exits early"
	hookFails        Fault = "hook fails"
	writeConflict    Fault = "another writer gets in first"
)

// What follows from other faults. It is counted so that a sweep shows that it was reached.
const (
	outOfMemory      Fault = "container is killed for exceeding its memory limit"
	crashLoop        Fault = "container restarts after a back-off"
	earlyRetry       Fault = "step is retried early because its cause has changed"
	imageTurnsUp     Fault = "image turns up on the node"
	debugVolumeFails Fault = "ephemeral container's volume cannot be set up"
)

// Faults that last for a whole run.
const (
	noEvents Fault = "runtime has no events"
	stuckPod Fault = "one pod is stuck for good"
	fewPods  Fault = "node takes few pods"
)

var rated = []struct {
	Fault
	most float64
}{
	{crashAfterEffect, 0.03}, {actAfterEffect, 0.1}, {callFails, 0.1}, {callHangs, 0.01}, {replyLost, 0.05},
	{callAbandoned, 0.1}, {callSlow, 0.2}, {eventLost, 0.4}, {eventLate, 0.4}, {eventDoubled, 0.3}, {earlyExit, 0.5},
	{hookFails, 0.3}, {writeConflict, 0.8}, {Fault(containerd.StartFails), 0.15}, {Fault(containerd.SandboxHalf), 0.2},
	{Fault(containerd.StartDiscarded), 1}, {Fault(containerd.CodeMissing), 1},
}

// Faults lists every fault that a run can count.
func Faults() []Fault {
	all := []Fault{noEvents, stuckPod, fewPods, outOfMemory, crashLoop, earlyRetry, imageTurnsUp, debugVolumeFails}
	all = append(all, longOutage, weekPasses, clockReset, podsRecalled, podComesBack, tokenExpired, claimRecalled, nodeRoutes)
	all = append(all, slices.Sorted(maps.Values(verdicts))...)
	for _, fault := range rated {
		all = append(all, fault.Fault)
	}
	for _, action := range actions() {
		all = append(all, action.Fault)
	}
	return all
}

// StepKinds lists every kind of step that a run can count.
var StepKinds = []plan.Kind{
	plan.Store, plan.AssignHardware, plan.AcquireVolumes, plan.SetCgroup, plan.MountVolumes, plan.RunSandbox, plan.PullImage, plan.FindImage, plan.ReuseImage,
	plan.CreateContainer, plan.StartContainer, plan.PostStart, plan.ProbeStartup, plan.ProbeReadiness, plan.ProbeLiveness,
	plan.ResizeContainer, plan.SetCPUs, plan.PreStop, plan.StopContainer, plan.StopSandbox, plan.ReleaseHardware, plan.ListVolumes, plan.UnmountVolumes,
	plan.RemoveCgroup, plan.RemoveContainer, plan.RemoveSandbox, plan.RemoveFiles,
}

// chaos gives each seed about half of the faults. With all of them at once, few pods would get far.
func (w *world) chaos() {
	w.recovery.enabled = w.Chance(1.0 / 3)
	w.storage.choose()
	w.pickHardware()
	w.rates = map[Fault]float64{}
	for _, fault := range rated {
		if w.Chance(0.45) {
			w.rates[fault.Fault] = w.Rand.Float64() * fault.most
		}
	}
	for _, action := range actions() {
		if action.always || w.Chance(0.45) {
			w.rates[action.Fault] = action.weight
		}
	}
	if w.hasEvents = !w.Chance(0.04); !w.hasEvents {
		w.count(noEvents, "")
	}
	// A stuck pod never gives up its place, so a protected pod could wait for good on a node with few.
	stuck := w.Chance(0.15)
	if !stuck && w.Chance(0.3) {
		w.allocatable[v1.ResourcePods] = 3
		w.count(fewPods, "")
	}
	if w.startAgent(); stuck {
		w.createStuckPod()
	}
	for range 1 + w.Rand.IntN(3) {
		w.After(w.Between(0, time.Second), func() { w.createPod() })
	}
	length := w.Between(20*time.Second, 90*time.Second)
	for range 4 + w.Rand.IntN(16) {
		w.After(w.Between(0, length), w.act)
	}
	if w.recovery.enabled && w.Chance(0.7) {
		w.After(w.Between(length/3, length), w.cutOff)
	}
	w.run(length)
}

// heal stops new faults. Those that last end by themselves.
func (w *world) heal() {
	w.rates = nil
	w.note("world", "no more faults")
	end := w.Elapsed()
	for _, until := range w.until {
		end = max(end, until)
	}
	w.run(end - w.Elapsed())
}

func (w *world) act() {
	all := slices.DeleteFunc(actions(), func(a action) bool { return w.rates[a.Fault] == 0 })
	total := 0.0
	for _, action := range all {
		total += action.weight
	}
	pick := w.Rand.Float64() * total
	for _, action := range all {
		if pick -= action.weight; pick < 0 {
			if what := action.do(w); what != nothing {
				w.count(action.Fault, what)
			}
			return
		}
	}
}

func (w *world) count(fault Fault, detail string) {
	w.Faults[fault]++
	w.note("FAULT", "%s %s", fault, detail)
}

func (w *world) strikes(fault Fault) bool {
	struck := w.Chance(w.rates[fault])
	if struck {
		w.count(fault, "")
	}
	return struck
}

// last makes a fault hold for a while.
func (w *world) last(fault Fault, most time.Duration) time.Duration {
	w.until[fault] = max(w.until[fault], w.Elapsed()+w.Between(100*time.Millisecond, most))
	return w.until[fault] - w.Elapsed()
}

func (w *world) holds(fault Fault) bool { return w.Elapsed() < w.until[fault] }

// delay is how long a piece of work takes.
func (w *world) delay() time.Duration {
	if forced := w.nextDelay; forced > 0 {
		w.nextDelay = 0
		return forced
	}
	if w.strikes(callSlow) {
		return w.Between(time.Second, 8*time.Second)
	}
	return w.Between(time.Millisecond, 150*time.Millisecond)
}
