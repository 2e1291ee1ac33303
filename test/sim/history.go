package sim

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

func (w *world) note(who, format string, args ...any) {
	if w.History != nil {
		_, _ = fmt.Fprintf(w.History, "%9.3f %-7s %s\n", w.Elapsed().Seconds(), who, fmt.Sprintf(format, args...))
	}
}

// logTap puts the agent's log into the history. The agent logs an error only when it has recovered from a panic.
type logTap struct {
	*world
	attrs []slog.Attr
}

func (l *logTap) Enabled(_ context.Context, level slog.Level) bool {
	return l.History != nil || level >= slog.LevelError
}

func (l *logTap) WithGroup(string) slog.Handler { return l }

func (l *logTap) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &logTap{l.world, slices.Concat(l.attrs, attrs)}
}

func (l *logTap) Handle(_ context.Context, record slog.Record) error {
	line := record.Message
	record.AddAttrs(l.attrs...)
	record.Attrs(func(attr slog.Attr) bool {
		switch value := attr.Value.String(); {
		case attr.Key == "uid":
			line = value + ": " + line
		case attr.Key != "pod" && value != "":
			line += " " + attr.Key + "=" + value
		}
		return true
	})
	if record.Level >= slog.LevelError {
		l.broke(NoPanic, "%s", line)
	}
	l.note("agent", "%s", line)
	return nil
}

// spec and status print what matters of a pod, and only if a history is kept.
type (
	spec   struct{ *v1.Pod }
	status struct{ *v1.Pod }
)

func (p spec) String() string {
	words := []string{string(p.UID), string(p.Spec.RestartPolicy), fmt.Sprint("grace=", *p.Spec.TerminationGracePeriodSeconds)}
	flag := func(set bool, word string) {
		if set {
			words = append(words, word)
		}
	}
	flag(p.Spec.HostNetwork, "hostNetwork")
	flag(p.Spec.Priority != nil, "system")
	flag(p.Spec.ActiveDeadlineSeconds != nil, "deadline")
	flag(p.Spec.ReadinessGates != nil, "gate")
	flag(p.Finalizers != nil, "finalizer")
	for c := range podspec.Containers(p.Pod) {
		words = append(words, fmt.Sprintf("\n%20s%s: %s; cpu=%s memory=%s/%s", "", c.Name, c.Command[2],
			c.Resources.Requests.Cpu(), c.Resources.Requests.Memory(), c.Resources.Limits.Memory()))
		if c.RestartPolicy != nil {
			words = append(words, string(*c.RestartPolicy))
		}
		for _, rule := range c.RestartPolicyRules {
			words = append(words, fmt.Sprint(rule.ExitCodes.Values, "=>", rule.Action))
		}
		flag(c.StartupProbe != nil, "startup")
		flag(c.ReadinessProbe != nil, "readiness")
		flag(c.LivenessProbe != nil, "liveness")
		flag(c.Lifecycle != nil && c.Lifecycle.PostStart != nil, "postStart")
		flag(c.Lifecycle != nil && c.Lifecycle.PreStop != nil, "preStop")
		flag(c.ResizePolicy != nil, "resizeRestarts")
		flag(c.Ports != nil, "hostPort")
	}
	return strings.Join(words, " ")
}

func (p status) String() string {
	words := []string{string(p.UID), "v" + p.ResourceVersion, string(p.Status.Phase), p.Status.Reason}
	for _, c := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses, p.Status.EphemeralContainerStatuses) {
		state := "running"
		if c.State.Waiting != nil {
			state = c.State.Waiting.Reason
		} else if ended := c.State.Terminated; ended != nil {
			state = fmt.Sprint(ended.Reason, ":", ended.ExitCode)
		}
		words = append(words, fmt.Sprintf("%s#%d[%s %s]", c.Name, c.RestartCount, bareID(c.ContainerID), state))
	}
	for _, c := range p.Status.Conditions {
		if c.Status == v1.ConditionTrue && c.Type != v1.PodScheduled {
			words = append(words, string(c.Type))
		}
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}

func bareID(id string) string { return strings.TrimPrefix(id, runtimeName+"://") }
