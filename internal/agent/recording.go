package agent

import (
	"encoding/json"
	"log/slog"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/store"
	"cleat/internal/base/version"
	"cleat/internal/config"
	"cleat/internal/evict/pressure"
	"cleat/internal/kube"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
	"cleat/internal/pod/recorder"
	"cleat/internal/runtime/cri"
)

func (a *agent) startRecording() error {
	now := time.Now()
	a.recorder = recorder.New(recorderOptions(a.cfg), flight.Header{
		Node: a.cfg.NodeName, Build: version.Cleat, BootID: a.machine.System.BootID, BootedAt: a.machine.BootTime, StartedAt: now,
	})
	a.recorder.Pods = a.pods
	a.recorder.Note(explain.NodeEvent{At: now, Subject: explain.OfAgent, State: explain.AgentStarted, Detail: "release " + version.Cleat})
	a.background(a.recorder.Run)
	a.atExit(func() {
		a.recorder.Note(explain.NodeEvent{At: time.Now(), Subject: explain.OfAgent, State: explain.AgentStopped, Detail: a.whyStopped()})
		a.recorder.FlushWithin(time.Second)
	})
	a.scheduler.Go(a.describeSetup)
	return nil
}

func (a *agent) whyStopped() string {
	if a.failure() != nil {
		return "it failed, and its log says why"
	}
	return ""
}

// Setup is how an agent was started. It is on disk for cleat bundle, which is most needed when the agent is down.
type Setup struct {
	Release string              `json:"release"`
	System  v1.NodeSystemInfo   `json:"system"`
	Flags   map[string]string   `json:"flags"`
	Config  config.FileSettings `json:"config"`
}

func (a *agent) describeSetup() {
	content, err := json.MarshalIndent(Setup{version.Kubernetes, a.machine.System, a.cfg.Flags, a.cfg.WithoutCredentials()}, "", "  ")
	if err == nil {
		err = store.MakeDir(a.cfg.Layout.State(), 0o700)
	}
	if err == nil {
		err = os.WriteFile(a.cfg.Layout.Setup(), append(content, '\n'), 0o600)
	}
	if err != nil {
		slog.Warn("cleat bundle will lack the configuration", "error", err)
	}
}

func (a *agent) noteConditions(node *v1.Node) {
	for _, c := range node.Status.Conditions {
		bad := (c.Status == v1.ConditionTrue) != (c.Type == v1.NodeReady)
		if c.Type == v1.NodeReady || explain.IsPressure(c.Type) {
			a.recorder.Note(explain.NodeEvent{At: time.Now(), Subject: string(c.Type), State: string(c.Status), Detail: c.Message, Bad: bad})
		}
	}
}

func (a *agent) noteRuntime(health cri.Health) {
	event := explain.NodeEvent{At: time.Now(), Subject: explain.OfRuntime, State: "answers"}
	if event.Bad = health.Err != nil; event.Bad {
		event.State, event.Detail = "does not answer", cri.Describe(health.Err)
	} else {
		event.Detail = "it is " + health.Version.GetRuntimeName() + " " + health.Version.GetRuntimeVersion()
	}
	a.recorder.Note(event)
}

func (a *agent) noteAPI(link kube.State) {
	state := map[bool]string{true: "answers", false: "does not answer"}[link.Reachable]
	a.recorder.Note(explain.NodeEvent{At: time.Now(), Subject: explain.OfAPI, State: state, Detail: link.Failure, Bad: !link.Reachable})
}

func (a *agent) noteGauges(gauges []pressure.Gauge) {
	for _, gauge := range gauges {
		if gauge.Known {
			a.recorder.Note(thresholdOf(gauge).Crossing(time.Now()))
		}
	}
}
