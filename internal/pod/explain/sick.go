package explain

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
)

// aboutSickness finds what is wrong with containers whose status is fine.
func (s *subject) aboutSickness() (found []Finding) {
	if s.Ending {
		return nil
	}
	for _, step := range s.Doing {
		if step.CannotRun && !s.awaits(step.Kind, step.Container) {
			found = append(found, s.aboutBlindProbe(step))
		}
	}
	if s.Vitals == nil {
		return found
	}
	charts := s.Vitals(s.Pod)
	for c := range podspec.Containers(s.pod()) {
		if chart := charts[c.Name]; chart.Latest.Kills > 0 {
			found = append(found, s.aboutKills(c, chart))
		}
		if throttling, heavy := charts[c.Name].Throttling(); heavy {
			found = append(found, s.aboutThrottling(c, throttling))
		}
	}
	return found
}

func (s *subject) aboutBlindProbe(step podview.Entry) Finding {
	c := s.container(step.Container)
	name, probe := "liveness", c.LivenessProbe
	if step.Kind == plan.ProbeReadiness {
		name, probe = "readiness", c.ReadinessProbe
	}
	finding := Finding{
		rank: rankSick, Summary: fmt.Sprintf("the %s probe of container %s checks nothing", name, c.Name),
		Cause: s.quote(step.Failure), Since: step.FailingSince,
		Next: "cleat keeps trying, and counts it neither for nor against the container", Advice: "Check the probe against the container's image and ports.",
	}
	if probe != nil {
		finding.Summary += " (" + describeProbe(probe.ProbeHandler) + ")"
	}
	return finding
}

func (s *subject) aboutKills(c *v1.Container, chart vitals.Chart) Finding {
	bound, advice := s.memoryBound(c)
	when := "in the last " + age(s.Now.Sub(chart.KilledAfter))
	finding := Finding{rank: rankSick, Summary: fmt.Sprintf("container %s runs on, but has lost a process to the OOM killer", c.Name), Advice: advice}
	if !chart.KilledLately() {
		finding.rank = rankAside
	}
	if kills := chart.Latest.Kills; kills > 1 {
		when = fmt.Sprintf("%s, the latest %s", times(int(kills)), when)
	}
	finding.Cause = fmt.Sprintf("It ran out of memory %s; %s", when, bound)
	return finding
}

func (s *subject) aboutThrottling(c *v1.Container, throttling vitals.Throttling) Finding {
	limit, field := c.Resources.Limits.Cpu(), "resources.limits.cpu"
	if shared := s.pod().Spec.Resources; limit.IsZero() && shared != nil {
		limit, field = shared.Limits.Cpu(), "spec.resources.limits.cpu"
	}
	return Finding{
		rank: rankSick, Summary: fmt.Sprintf("container %s is heavily throttled by its CPU limit of %s", c.Name, limit),
		Cause:  fmt.Sprintf("In the last %s it used up its quota in %d%% of the periods in which it had work", age(throttling.Over), throttling.Percent),
		Advice: "Raise " + field + ", unless the container is meant to run at its limit.",
	}
}

const (
	reasonKilled    = "ProcessOOMKilled"
	reasonThrottled = "CPUThrottled"
)

// Warning is an event about a sickness that no other event tells of.
type Warning struct {
	Reason, Message string
	Occasion        vitals.Occasion
}

// Warnings puts a container's news into words.
func Warnings(view *podview.Pod, container string, chart vitals.Chart, news vitals.News) (warnings []Warning) {
	s := &subject{Pod: view, Options: Options{Now: chart.Latest.At}}
	warn := func(reason string, occasion vitals.Occasion, f Finding) {
		warnings = append(warnings, Warning{reason, sentenceCase(f.Summary) + ". " + f.Cause + ". " + f.Advice, occasion})
	}
	if news.Kill {
		warn(reasonKilled, vitals.LostProcess, s.aboutKills(s.container(container), chart))
	}
	if throttling, _ := chart.Throttling(); news.Throttling {
		warn(reasonThrottled, vitals.Throttled, s.aboutThrottling(s.container(container), throttling))
	}
	return warnings
}
