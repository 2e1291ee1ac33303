package cgroup

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/host/machine"
)

// Preview makes New's checks and changes nothing. The function finds where a pod's cgroup belongs, if pods have one.
func Preview(options Options, info *machine.Info, driver string) (func(*v1.Pod) (Group, bool), error) {
	h, err := discover(mountPoint, Unified())
	if err != nil {
		return nil, fmt.Errorf("finding cgroups: %w", err)
	}
	m := newManager(options, info, h, driver)
	return m.Pod, m.check()
}
