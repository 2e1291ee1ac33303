package scenario

import (
	"errors"
	"slices"
)

var errUnplayable = errors.New("the scenario lacks a main container, or something that one of its steps or scripts needs")

// tidy drops what has lost its meaning, and reports whether a pod is left. No hog is left without a limit.
func (s Scenario) tidy() (Scenario, bool) {
	s.ConfigLate = s.ConfigLate && s.Config != ""
	for i := range s.Containers {
		c := &s.Containers[i]
		_, hasStartup := c.Probes[Startup]
		c.Runs = slices.DeleteFunc(c.Runs, func(f Fate) bool { return f.needsLimit() && c.Memory == 0 || f == NeverStarts && !hasStartup })
		c.ResizeRestarts = c.ResizeRestarts && c.Memory > 0
		if c.Policy == "" && RoleOf(c.Name) != Sidecar {
			c.Rule = ""
		}
	}
	var kept []Step
	for _, step := range s.Steps {
		if s.canPlay(step, kept) {
			kept = append(kept, step)
		}
	}
	s.Steps = kept
	return s, slices.ContainsFunc(s.Containers, func(c Container) bool { return RoleOf(c.Name) == Main })
}

func (s Scenario) canPlay(step Step, earlier []Step) bool {
	c, place := s.Container(step.Container)
	if step.Act == "" || step.Container != "" && place == len(s.Containers) {
		return false
	}
	var previous Act
	if len(earlier) > 0 {
		previous = earlier[len(earlier)-1].Act
	}
	cued := map[Cue]bool{"": true, BackingOff: previous == Crash, Down: previous.IsNodeWide(), Stopping: previous == Delete || previous == FailLiveness}
	_, hasLiveness := c.Probes[Liveness]
	_, hasReadiness := c.Probes[Readiness]
	switch {
	case !cued[step.While]:
		return false
	case step.Act == Resize, step.Fate.needsLimit():
		return c.Memory > 0
	case step.Act == FailLiveness:
		return hasLiveness
	case step.Act == FlipReadiness:
		return hasReadiness
	case step.Act == KillSandbox: // the containers would die with it, and the agent could see either first
		return !s.SharedPIDs
	case step.Act == EditConfig:
		return s.Config != ""
	case step.Act.IsNodeWide():
		return Scenario{Steps: earlier}.NodeAct() == ""
	}
	return true
}

// A cut takes one thing out. It leaves the others in their places, so that cuts can be combined.
type cut func(*Scenario)

func (s Scenario) cuts() []cut {
	cuts := []cut{
		func(s *Scenario) { s.SharedPIDs = false },
		func(s *Scenario) { s.Token, s.Scratch, s.HostNetwork = false, false, true },
		func(s *Scenario) { s.Config = "" },
	}
	for i := range s.Steps {
		cuts = append(cuts, func(s *Scenario) { s.Steps[i].Act = "" })
	}
	for i := range s.Containers {
		for _, simplify := range []func(*Container){
			func(c *Container) { c.Name = "" },
			func(c *Container) { c.Probes, c.ListensAfter = nil, 0 },
			func(c *Container) { c.PostStart, c.PreStop = Hook{}, Hook{} },
			func(c *Container) { c.Policy, c.Rule = "", "" },
			func(c *Container) { c.Runs = nil },
			func(c *Container) { c.Memory = 0 },
			func(c *Container) { c.OnTerm, c.LastWords = "", "" },
		} {
			cuts = append(cuts, func(s *Scenario) { simplify(&s.Containers[i]) })
		}
	}
	return cuts
}

func (s Scenario) without(cuts ...cut) (Scenario, bool) {
	s = s.clone()
	for _, cut := range cuts {
		cut(&s)
	}
	s.Containers = slices.DeleteFunc(s.Containers, func(c Container) bool { return c.Name == "" })
	return s.tidy()
}

// Shrink returns a smaller scenario that still shows a difference. A play takes a minute but many can run together,
// so shows judges several at once: first each cut alone, then together those that did no harm.
func Shrink(s Scenario, shows func([]Scenario) []bool) Scenario {
	for {
		var (
			cuts   []cut
			trials []Scenario
		)
		for _, c := range s.cuts() {
			if trial, ok := s.without(c); ok && trial.String() != s.String() {
				cuts, trials = append(cuts, c), append(trials, trial)
			}
		}
		var harmless []cut
		for i, still := range shows(trials) {
			if still {
				harmless = append(harmless, cuts[i])
			}
		}
		if len(harmless) == 0 {
			return s
		}
		if all, ok := s.without(harmless...); ok && (len(harmless) == 1 || shows([]Scenario{all})[0]) {
			return all
		}
		s = longestRun(s, harmless, shows)
	}
}

// longestRun makes as many of the cuts as go together, in their order. The first is known to do no harm.
func longestRun(s Scenario, cuts []cut, shows func([]Scenario) []bool) Scenario {
	var trials []Scenario
	for n := 2; n < len(cuts); n++ {
		if trial, ok := s.without(cuts[:n]...); ok {
			trials = append(trials, trial)
		}
	}
	best, _ := s.without(cuts[0])
	for i, still := range shows(trials) {
		if still {
			best = trials[i]
		}
	}
	return best
}
