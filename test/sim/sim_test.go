package sim

import (
	"encoding/json"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

const fixedSeeds = 1500

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func history(seed uint64) string {
	var text strings.Builder
	Run(seed, Options{History: &text})
	return text.String()
}

func TestFixedSeeds(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(GCPercent))
	var tally Tally
	for seed := uint64(1); seed <= fixedSeeds; seed++ {
		result := Run(seed, Options{})
		if tally.Add(result); result.Violation != nil {
			t.Fatalf("%s\nseed %d: %v\n`make simulate SEED=%[2]d` replays it", history(seed), seed, result.Violation)
		}
	}
	t.Logf("\n%v", &tally)
	if unseen := tally.Unseen(); unseen != nil {
		t.Errorf("never occurred: %q", unseen)
	}
}

func TestASeedReplays(t *testing.T) {
	for seed := uint64(1); seed <= 20; seed++ {
		var first strings.Builder
		told, untold := Run(seed, Options{History: &first}), Run(seed, Options{})
		if diff := cmp.Diff(first.String(), history(seed)) + cmp.Diff(told, untold); diff != "" {
			t.Fatalf("seed %d does not repeat itself:\n%s", seed, diff)
		}
	}
}

func TestTheModelPatchesAsTheRealServerDoes(t *testing.T) {
	sorted := func(status v1.PodStatus) v1.PodStatus {
		status.Conditions = slices.SortedFunc(slices.Values(status.Conditions), func(a, b v1.PodCondition) int {
			return strings.Compare(string(a.Type), string(b.Type))
		})
		return status
	}
	patches := 0
	for seed := uint64(1); seed <= 20; seed++ {
		Run(seed, Options{Patched: func(before *v1.Pod, patch []byte, after *v1.Pod) {
			patches++
			var want v1.Pod
			text, err := json.Marshal(before)
			if err == nil {
				text, err = strategicpatch.StrategicMergePatch(text, patch, &want)
			}
			if err == nil {
				err = json.Unmarshal(text, &want)
			}
			if err != nil || !equality.Semantic.DeepEqual(sorted(want.Status), sorted(after.Status)) {
				t.Errorf("seed %d: %s: %v\n%s", seed, patch, err, cmp.Diff(sorted(want.Status), sorted(after.Status)))
			}
		}})
	}
	if patches == 0 {
		t.Error("no patch was compared")
	}
}
