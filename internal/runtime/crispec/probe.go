package crispec

import v1 "k8s.io/api/core/v1"

// ProbeCommand replaces $(NAME) in an exec probe with the values that the spec itself gives. A variable that comes
// from elsewhere counts as empty, so no Secret's value gets into the command line.
func ProbeCommand(c *v1.Container, command []string) ([]string, error) {
	env := make(Env, len(c.Env))
	for _, variable := range c.Env {
		env[variable.Name] = variable.Value
	}
	return env.expandAll(command)
}
