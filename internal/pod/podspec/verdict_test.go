package podspec

import (
	"encoding/json"
	"reflect"
	"testing"
)

func TestAStoredVerdictKeepsItsKindAndFigures(t *testing.T) {
	for want, verdicts := range map[VerdictKind][]*Verdict{
		Rejected: {
			Rejection{Reason: "OutOfcpu", Shortage: Shortage{Resource: "cpu", Requested: 3000, Used: 500, Capacity: 2000}}.Verdict(),
			Rejection{Reason: "PodFeatureUnsupported", Field: "spec.hostUsers", Detail: "no"}.Verdict(),
			Rejection{Reason: ReasonEvicted, Detail: "pressure"}.Verdict(),
		},
		EvictedForNode:  {{Reason: ReasonEvicted, Disruption: true}},
		EvictedForLimit: {{Reason: ReasonEvicted, Grace: new(int64(0))}},
		Preempted:       {{Reason: ReasonPreempting, Disruption: true}},
		ShutDown:        {{Reason: ReasonShutdown, Disruption: true, Grace: new(int64(30))}},
		PastDeadline:    {{Reason: ReasonDeadline}},
		NoVerdict:       {nil},
	} {
		for _, verdict := range verdicts {
			stored, err := json.Marshal(verdict)
			if err != nil {
				t.Fatal(err)
			}
			var read *Verdict
			if err := json.Unmarshal(stored, &read); err != nil || !reflect.DeepEqual(read, verdict) || read.Kind() != want {
				t.Errorf("%s: read %+v of kind %d, want kind %d; %v", stored, read, read.Kind(), want, err)
			}
		}
	}
}

func TestOnlyBuiltInResourcesHaveTheirOwnLabel(t *testing.T) {
	for want, rejection := range map[string]Rejection{
		"NodePorts":              {Reason: "NodePorts"},
		"OutOfcpu":               {Reason: "OutOfcpu", Shortage: Shortage{Resource: "cpu"}},
		"OutOfExtendedResources": {Reason: "OutOfa.b/gpu", Shortage: Shortage{Resource: "a.b/gpu"}},
	} {
		if got := rejection.Label(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
