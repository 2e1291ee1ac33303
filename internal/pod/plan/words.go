package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
)

// These are the words of the transcripts, and of cleat replay.

// Words names the step, with those of its arguments that matter to a story.
func (s Step) Words(now time.Time) string {
	text := strings.TrimSpace(fmt.Sprint(s.Kind, " ", cmp.Or(s.ID, s.Container, s.Volume)))
	switch args := s.Args.(type) {
	case StopArgs:
		if args.KillAt.IsZero() {
			return fmt.Sprintf("%s within %ds", text, args.Timeout(now))
		}
		text += fmt.Sprintf(" within %s (%s)", max(until(args.KillAt, now), args.Afresh), s.Why)
	case ProbeArgs:
		if first := cmp.Or(args.EarlyFrom, args.First); first.After(now) {
			text += fmt.Sprint(" in ", until(first, now))
		}
	case CgroupArgs:
		if args.SandboxID != "" {
			text += " of " + args.SandboxID
		}
		if args.Envelope.MemoryLimit > 0 {
			text += fmt.Sprintf(" to %dMi", args.Envelope.MemoryLimit>>20)
		}
	}
	return text
}

// Words sums up the status, and what the pod waits for.
func (p *Plan) Words(now time.Time) string {
	status := &p.Memory.Status
	words := []string{strings.TrimSpace(fmt.Sprint(status.Phase, " ", status.Reason, " ", status.PodIP))}
	for _, c := range status.Conditions {
		if c.Status == v1.ConditionTrue && !slices.Contains(
			[]v1.PodConditionType{v1.PodScheduled, v1.PodInitialized, v1.ContainersReady, v1.PodReadyToStartContainers}, c.Type) {
			words = append(words, string(c.Type))
		}
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses) {
		state := stateWords(c.State)
		if c.RestartCount > 0 {
			state += fmt.Sprint(" after ", c.RestartCount, " restarts")
		}
		words = append(words, c.Name+" "+state)
	}
	if p.Stage > Alive {
		words = append(words, map[Stage]string{Ending: "ending", Released: "released", Cleared: "cleared", Gone: "gone"}[p.Stage])
	}
	if p.Provisional() {
		words = append(words, "untold")
	}
	for _, wait := range p.Waits {
		words = append(words, strings.TrimSpace(fmt.Sprint("waits for ", wait.Cause, " ", wait.Container, wait.Volume)))
	}
	if !p.WakeAt.IsZero() {
		words = append(words, fmt.Sprint("looks again in ", until(p.WakeAt, now)))
	}
	return strings.ReplaceAll(strings.Join(words, "; "), "  ", " ")
}

func stateWords(state v1.ContainerState) string {
	switch {
	case state.Waiting != nil:
		return state.Waiting.Reason
	case state.Terminated != nil:
		return fmt.Sprint(state.Terminated.Reason, " ", state.Terminated.ExitCode)
	}
	return "running"
}

func until(then, now time.Time) time.Duration { return then.Sub(now).Round(time.Millisecond) }
