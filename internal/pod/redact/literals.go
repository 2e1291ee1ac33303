package redact

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Strict returns a mask for text that outlives the pod, and may leave the node. Whoever reads that need not have had
// the right to read the pod's spec, so it also hides the values that people write there, and anything shaped like a token.
func (m Mask) Strict() Mask {
	m.strict = true
	return m
}

var (
	webToken  = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`eyJ[\w-]+\.[\w-]+\.[\w-]*`) })
	reference = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\$\([^()]*\)`) })
)

func (s *search) hideLiterals(pod *v1.Pod) {
	for _, value := range literalsOf(pod) {
		for _, part := range append(reference().Split(value, -1), value) { // a message has the variables expanded
			for _, form := range formsOf(part) {
				s.hide(form)
			}
		}
	}
	for _, span := range webToken().FindAllStringIndex(s.text, -1) {
		s.mark(span[0], span[1]-span[0])
	}
}

func literalsOf(pod *v1.Pod) (values []string) {
	for c := range podspec.Containers(pod) {
		values = slices.Concat(values, c.Command, c.Args)
		for _, variable := range c.Env {
			values = append(values, variable.Value)
		}
		for _, probe := range []*v1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
			if probe != nil {
				values = append(values, literalsOfCall(probe.Exec, probe.HTTPGet)...)
			}
		}
		if c.Lifecycle == nil {
			continue
		}
		for _, hook := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				values = append(values, literalsOfCall(hook.Exec, hook.HTTPGet)...)
			}
		}
	}
	for i := range pod.Spec.Volumes {
		if csi := pod.Spec.Volumes[i].CSI; csi != nil {
			values = slices.AppendSeq(values, maps.Values(csi.VolumeAttributes))
		}
	}
	for key, value := range pod.Annotations {
		if key != v1.LastAppliedConfigAnnotation { // which would hide every word of the spec
			values = append(values, value)
		}
	}
	return values
}

func literalsOfCall(exec *v1.ExecAction, get *v1.HTTPGetAction) (values []string) {
	if exec != nil {
		values = append(values, exec.Command...)
	}
	if get != nil {
		values = append(values, strings.FieldsFunc(get.Path, func(r rune) bool { return strings.ContainsRune("/?&=", r) })...)
		for _, header := range get.HTTPHeaders {
			values = append(values, header.Value)
		}
	}
	return values
}
