package scenario

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

const testSeeds = 500

func TestASeedHasOneScenarioWhichCanBeReadBack(t *testing.T) {
	for seed := range uint64(testSeeds) {
		text := Generate(seed).String()
		if again := Generate(seed).String(); again != text {
			t.Fatalf("seed %d gave\n%s\nand then\n%s", seed, text, again)
		}
		if read, err := Parse([]byte(text)); err != nil || read.String() != text {
			t.Fatalf("seed %d: %v: read\n%s\nas\n%s", seed, err, text, read)
		}
	}
}

func TestSeedsReachEveryActCueAndFate(t *testing.T) {
	var all strings.Builder
	for seed := range uint64(testSeeds) {
		all.WriteString(Generate(seed).String())
	}
	for word := range strings.FieldsSeq(`exit crash fail-liveness flip-readiness resize new-image missing-image edit-config debug
		kill-sandbox set-deadline read-logs delete shorten-grace force-delete restart-agent restart-runtime backing-off stopping down
		stays succeeds fails matches-rule hogs child-hogs never-starts Restart RestartAllContainers exec http tcp sleep`) {
		if !strings.Contains(all.String(), " "+word+"\n") {
			t.Errorf("no scenario has %s", word)
		}
	}
}

// A hog without a limit would take the machine's memory, and two pods with one port would fail each other's probes.
func TestNoScenarioOrCutOfOneLeavesItsBounds(t *testing.T) {
	for seed := range uint64(testSeeds / 5) {
		whole := Generate(seed)
		for _, cut := range append(whole.cuts(), func(*Scenario) {}) {
			s, _ := whole.without(cut)
			for _, c := range s.Containers {
				hogs := slices.ContainsFunc(c.Runs, Fate.needsLimit) ||
					slices.ContainsFunc(s.Steps, func(step Step) bool { return step.Container == c.Name && step.Fate.needsLimit() })
				if hogs && c.Memory == 0 {
					t.Fatalf("%s has no limit in\n%s", c.Name, s)
				}
				if port := (Casting{Scenario: s}).Port(c.Name, Liveness); port >= PortsPerPod {
					t.Fatalf("%s has port %d in\n%s", c.Name, port, s)
				}
			}
		}
	}
}

func TestParseRefuses(t *testing.T) {
	for what, text := range map[string]string{
		"no main container":      `{containers: [{name: init0}]}`,
		"an unknown field":       `{containers: [{name: main0, colour: red}]}`,
		"a hog without a limit":  `{containers: [{name: main0, runs: [hogs]}]}`,
		"a step without its cue": `{containers: [{name: main0}], steps: [{act: delete, while: down}]}`,
		"two node-wide acts":     `{containers: [{name: main0}], steps: [{act: restart-agent}, {act: restart-runtime}]}`,
	} {
		if _, err := Parse([]byte(text)); err == nil {
			t.Errorf("%s was accepted", what)
		}
	}
}

func TestACuedStepSharesItsStage(t *testing.T) {
	s := Scenario{Steps: []Step{{Act: Crash}, {Act: Resize, While: BackingOff}, {Act: Delete}}}
	for stage, want := range []string{"create ()", "create (), crash, resize while backing-off", "create (), crash, resize while backing-off, delete"} {
		if got := s.Through(stage).Story(); got != want {
			t.Errorf("through stage %d: %q, want %q", stage, got, want)
		}
	}
}

func each(shows func(Scenario) bool) func([]Scenario) []bool {
	return func(trials []Scenario) (still []bool) {
		for _, trial := range trials {
			still = append(still, shows(trial))
		}
		return still
	}
}

func TestShrinkKeepsOnlyWhatMatters(t *testing.T) {
	resizesInBackOff := func(s Scenario) bool { return strings.Contains(s.Story(), "crash, resize while backing-off") }
	shrunk := 0
	for seed := range uint64(testSeeds) {
		whole := Generate(seed)
		if !resizesInBackOff(whole) {
			continue
		}
		shrunk++
		s := Shrink(whole, each(resizesInBackOff))
		c, _ := s.Container(s.Steps[0].Container)
		extras := len(c.Probes) > 0 || c.PreStop.Via != "" || s.Config != ""
		if len(s.Steps) != 2 || len(s.Containers) > 2 || extras {
			t.Errorf("seed %d shrank to\n%s", seed, s)
		}
	}
	if shrunk < 5 {
		t.Errorf("only %d scenarios had the steps", shrunk)
	}
}

func TestShrinkKeepsOneOfTwoCauses(t *testing.T) {
	whole := Scenario{Policy: v1.RestartPolicyAlways, Containers: []Container{{Name: "main0"}}, Steps: []Step{{Act: KillSandbox}, {Act: ReadLogs}, {Act: Delete}}}
	s := Shrink(whole, each(func(s Scenario) bool { return s.Has(KillSandbox, Delete) }))
	if s.Story() != "create (Always), delete" {
		t.Errorf("it shrank to\n%s", s)
	}
}
