package plan

import (
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// RestartsFor turns a person's wish to restart a container, or with no name all that run for good, into entries of
// Observed.Restarts. The pod has the status that the node knows. The error says why the wish cannot be met.
func RestartsFor(pod *v1.Pod, name string) (map[string]int32, error) {
	p := &planner{Plan: Plan{Pod: pod}}
	restarts, refusals := map[string]int32{}, []error(nil)
	for spec, role := range podspec.Containers(pod) {
		c := &container{Container: spec, role: role, shown: findStatus(&pod.Status, spec.Name)}
		if picked := c.Name == name || name == "" && c.isLongRunning(); !picked {
			continue
		}
		if why := p.whyNoRestart(c); why != "" {
			refusals = append(refusals, fmt.Errorf("container %s %s", c.Name, why))
		} else {
			restarts[c.Name] = c.shown.RestartCount + 1
		}
	}
	switch {
	case len(restarts) > 0:
		return restarts, nil
	case refusals == nil:
		return nil, fmt.Errorf("it has no container %q", name)
	}
	return nil, errors.Join(refusals...)
}

func (p *planner) whyNoRestart(c *container) string {
	switch ended := c.shown.State.Terminated; {
	case p.policy(c) == v1.RestartPolicyNever:
		return "may run only once"
	case c.shown.ContainerID == "":
		return "has not started yet"
	case ended != nil && !restarts(c, p.policy(c), ended.ExitCode):
		return "has finished"
	}
	return ""
}

func (p *planner) restartIsAsked(c *container) bool {
	return c.lastIs(p.seen.Restarts[c.Name]) && p.policy(c) != v1.RestartPolicyNever
}
