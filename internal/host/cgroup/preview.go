package cgroup

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
)

// Preview is the half of a Manager that changes nothing.
type Preview struct{ m *Manager }

// NewPreview makes New's checks.
func NewPreview(options Options, info *machine.Info, driver string) (*Preview, error) {
	h, err := discover(mountPoint, Unified())
	if err != nil {
		return nil, fmt.Errorf("finding cgroups: %w", err)
	}
	m := newManager(options, info, h, driver)
	return &Preview{m}, m.check()
}

// Pod finds where a pod's cgroup belongs, if pods have one.
func (p *Preview) Pod(pod *v1.Pod) (Group, bool) { return p.m.Pod(pod) }

// Parent is the Manager's.
func (p *Preview) Parent(pod *v1.Pod) string { return p.m.Parent(pod) }

// Limits gives the files that SetPod would write, and what they hold now. Both are empty if the group is not there.
func (p *Preview) Limits(pod *v1.Pod) (held, wanted map[string]string) {
	g, ok := p.m.Pod(pod)
	if !ok || !g.Exists() {
		return nil, nil
	}
	held, wanted = map[string]string{}, map[string]string{}
	for _, l := range p.m.podLimits(pod, podspec.EnvelopeOf(pod)) {
		_ = g.spell(l, func(file, value string) error { // nothing here fails
			if text, err := g.read(file); err == nil {
				held[file], wanted[file] = asStored(file, strings.TrimSpace(text)), asStored(file, value)
			}
			return nil
		})
	}
	return held, wanted
}

// asStored rounds as the kernel does, which keeps memory in pages and no limit as a very large one.
func asStored(file, value string) string {
	bytes, err := strconv.ParseInt(value, 10, 64)
	switch page := int64(os.Getpagesize()); {
	case err != nil || !strings.HasPrefix(file, "memory.") && !strings.HasPrefix(file, "hugetlb."):
		return value
	case bytes == unlimited || bytes > 1<<62:
		return "max"
	default:
		return strconv.FormatInt(bytes/page*page, 10)
	}
}
