package ledger

import (
	"cmp"
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func TestSandboxesAreMadeInTurns(t *testing.T) {
	var woken []types.UID
	l := New(Options{CPUs: 1, Wake: func(uid types.UID) { woken = append(woken, uid) }})
	for _, step := range []struct {
		uid         types.UID
		needed, has bool
		wakes       types.UID
	}{
		{"a", true, true, ""}, {"b", true, true, ""}, {"c", true, false, ""}, {"d", true, false, ""}, {"e", true, false, ""},
		{"a", true, true, ""},
		{"c", false, false, ""}, // deleted while it waited
		{"b", false, false, "d"}, {"e", true, false, ""}, {"d", true, true, ""},
		{"b", false, false, ""},
		{"a", false, false, "e"}, {"e", true, true, ""},
	} {
		woken = nil
		has := l.SandboxTurn(step.uid, step.needed)
		if wakes := cmp.Or(woken...); has != step.has || wakes != step.wakes {
			t.Fatalf("%+v: has its turn: %t; woken: %v", step, has, woken)
		}
	}
}
