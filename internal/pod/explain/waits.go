package explain

import (
	"cmp"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/vitals"
)

func (s *subject) aboutWaits() (found []Finding) {
	for _, wait := range s.Waits {
		finding := s.aboutWait(wait)
		finding.Cause = cmp.Or(finding.Cause, wait.Message())
		if finding.Since = wait.Since; wait.Since.IsZero() && wait.Cause == plan.WaitAdmission {
			finding.Since = s.SeenAt
		}
		finding.NextAt = wait.Until
		found = append(found, finding)
	}
	return found
}

func (s *subject) aboutWait(wait plan.Wait) Finding {
	c := s.container(wait.Container)
	switch wait.Cause {
	case plan.WaitRuntime:
		return Finding{
			rank: rankRuntime, diagnosis: podspec.RuntimeUnavailable, Summary: "cleat cannot see or change its containers",
			Next: "cleat asks the runtime again every few seconds", Advice: runtimeAdvice,
		}
	case plan.WaitAdmission:
		return aboutAdmission(wait.Holdup)
	case plan.WaitComeback:
		return aboutComeback(wait.Holdup)
	case plan.WaitVolume:
		return aboutVolume(wait)
	case plan.WaitTurn:
		return Finding{rank: rankTurn, Summary: "its sandbox waits for its turn", Next: "cleat creates it after those of the pods ahead"}
	case plan.WaitNetwork:
		return Finding{
			rank: rankBlocked, diagnosis: podspec.NetworkPluginFailed, Summary: "it waits for the node's network plugin (CNI)",
			Next: "cleat starts it once the runtime reports its network ready", Advice: cniAdvice,
		}
	case plan.WaitRetry:
		return s.aboutFailure(wait)
	case plan.WaitBackOff:
		status := statusOf(s.pod(), c.Name)
		ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated)
		cause, advice := s.exitOf(c, ended)
		return Finding{
			rank: rankCrashing, Summary: s.crashLoop(status, ended),
			Cause: cause, Figures: s.figuresOfExit(ended), Next: "cleat starts it again", Advice: cmp.Or(advice, "Read its last words: "+s.logsCommand(c.Name)),
		}
	case plan.WaitInit:
		if wait.Role == podspec.Sidecar {
			return Finding{rank: rankInit, Summary: "sidecar " + c.Name + " is still starting"}
		}
		return Finding{
			rank: rankInit, Summary: fmt.Sprintf("init container %s has been running for %s", c.Name, age(s.Now.Sub(wait.Since))),
			Next: "cleat waits for as long as it takes", Advice: "See what it is doing: " + s.logsCommand(c.Name),
		}
	case plan.WaitStartup:
		finding := s.aboutProbe(c, plan.ProbeStartup, "startup", c.StartupProbe)
		if c.StartupProbe != nil {
			finding.Next += fmt.Sprintf(", and stops the container after %d failures in a row", c.StartupProbe.FailureThreshold)
		}
		return finding
	case plan.WaitReadiness:
		return s.aboutProbe(c, plan.ProbeReadiness, "readiness", c.ReadinessProbe)
	case plan.WaitGate:
		return Finding{
			rank: rankGate, Summary: "its containers are ready, but a readiness gate is not met",
			Next:   "cleat marks the pod Ready once the gate's condition is True",
			Advice: "Check the controller that sets that condition, often a load balancer's.",
		}
	case plan.WaitResize:
		return aboutResize(wait.Holdup)
	case plan.WaitStopOrder:
		return Finding{rank: rankBusy, Summary: "sidecar " + c.Name + " waits for its turn to stop", Next: "if its turn has not come, cleat stops it"}
	case plan.WaitFinalizer:
		return Finding{
			rank: rankStopping, Summary: "a finalizer holds up its deletion", Next: "cleat has nothing left to do",
			Advice: "Check the controller that owns the finalizer. If that is gone for good, remove the finalizer: " +
				fmt.Sprintf("kubectl edit pod -n %s %s", s.pod().Namespace, s.pod().Name),
		}
	}
	return Finding{rank: rankBlocked, Summary: "it is waiting"}
}

const roomAdvice = "See what the node has room for with: cleat explain --node"

func aboutAdmission(holdup plan.Holdup) Finding {
	finding := Finding{
		rank: rankBlocked, Summary: "it waits to be admitted to the node", Next: "cleat starts it as soon as that changes", Advice: roomAdvice,
	}
	switch rejection := holdup.Rejection; {
	case holdup.Kind == plan.BehindOlderSelf:
		finding.Advice = ""
	case rejection.Field != "":
		finding.Advice = "Do without " + rejection.Field + "."
	case rejection.Shortage.Resource != "":
		name, figures := aboutShortage(rejection.Shortage)
		finding.Summary, finding.Cause = "it waits because the node has too little "+name, figures
	}
	if holdup.Kind == plan.BehindLeavingPods {
		finding.Next = "cleat starts it once the pods that are stopping have gone"
	}
	return finding
}

func aboutComeback(holdup plan.Holdup) Finding {
	if holdup == (plan.Holdup{}) {
		return Finding{rank: rankBlocked, Summary: "it has ended offline, and backs off before it runs again", Next: "cleat runs it again"}
	}
	return Finding{
		rank: rankBlocked, Summary: "it has ended offline, and runs again once the node can take it",
		Next: "cleat runs it again as soon as that changes, or reports its end if the API server answers first", Advice: roomAdvice,
	}
}

func aboutResize(holdup plan.Holdup) Finding {
	if holdup.Kind == plan.ResizeInfeasible {
		return Finding{rank: rankGate, Summary: "it cannot be resized on this node", Advice: "Take the resize back, or ask for less."}
	}
	return Finding{rank: rankGate, Summary: "its resize waits for room", Next: "cleat resizes it once other pods leave or shrink", Advice: roomAdvice}
}

// aboutVolume is about the attachment and staging that pods share, which are no steps of this one.
func aboutVolume(wait plan.Wait) Finding {
	finding := Finding{rank: rankBlocked, Summary: "it waits for volume " + wait.Volume, Cause: wait.Problem.Message, Next: "cleat goes on once that changes"}
	if !wait.Until.IsZero() {
		finding.Next = "cleat tries again"
	}
	if finding = finding.diagnosed(wait.Problem.Cause); wait.IsRoutine() {
		finding.rank = rankTurn
	}
	return finding
}

func (s *subject) aboutProbe(c *v1.Container, kind plan.Kind, name string, probe *v1.Probe) Finding {
	finding := Finding{rank: rankProbe, Summary: fmt.Sprintf("container %s has not passed its %s probe yet", c.Name, name)}
	if probe == nil {
		return finding
	}
	finding.Next = fmt.Sprintf("cleat probes it every %ds", probe.PeriodSeconds)
	if failure := s.latestFailure(kind, c.Name); failure != "" {
		finding.Summary = fmt.Sprintf("container %s fails its %s probe", c.Name, name)
		finding.Cause = fmt.Sprintf("The probe (%s) says: %s", describeProbe(probe.ProbeHandler), failure)
		if newest := s.Runtime.Newest(c.Name); newest != nil {
			finding.Figures = s.figures(func(f vitals.Figures) bool { return f.Occasion == vitals.FailedProbe && f.Instance == newest.ID })
		}
		finding.Advice = "Check that the probe fits the program, and read its log: " + s.logsCommand(c.Name)
		return finding
	}
	finding.Cause = fmt.Sprintf("The probe (%s) has not failed; it begins %ds after the container starts.",
		describeProbe(probe.ProbeHandler), probe.InitialDelaySeconds)
	return finding
}

// describeProbe leaves out queries, headers and arguments, where people put credentials.
func describeProbe(handler v1.ProbeHandler) string {
	switch {
	case handler.Exec != nil && len(handler.Exec.Command) > 0:
		return "exec " + handler.Exec.Command[0]
	case handler.HTTPGet != nil:
		path, _, _ := strings.Cut(handler.HTTPGet.Path, "?")
		return fmt.Sprintf("GET %s on port %s", path, &handler.HTTPGet.Port)
	case handler.TCPSocket != nil:
		return "TCP port " + handler.TCPSocket.Port.String()
	case handler.GRPC != nil:
		return fmt.Sprintf("gRPC on port %d", handler.GRPC.Port)
	}
	return "of an unknown kind"
}
