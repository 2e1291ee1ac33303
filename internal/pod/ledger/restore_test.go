package ledger

import (
	"os"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// The records in testdata were written by the first release, whose rejections had only a reason and a message.
func TestVerdictsOfTheFirstReleaseAreRestored(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/records")); err != nil {
		t.Fatal(err)
	}
	_, records, problems := store.Open[plan.Record](dir, plan.RecordVersion)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	l := newLedger(Options{})
	for uid, want := range map[types.UID]struct {
		kind            podspec.VerdictKind
		reason, message string
	}{
		"too-large":             {podspec.Rejected, "OutOfcpu", "Pod was rejected: Node didn't have enough resource: cpu, requested: 3000, used: 0, capacity: 2000"},
		"rejected-for-pressure": {podspec.Rejected, "Evicted", "Pod was rejected: The node had condition: [DiskPressure]."},
		"over-its-limit":        {podspec.EvictedForLimit, "Evicted", `Usage of EmptyDir volume "d" exceeds the limit "1Mi". `},
		"evicted":               {podspec.EvictedForNode, "Evicted", "The node was low on resource: memory. "},
	} {
		l.Restore(uid, records[string(uid)])
		got := l.Grant(uid).Verdict
		if got.Kind() != want.kind || got.Reason != want.reason || got.Message != want.message || (got.Rejection != nil) != (want.kind == podspec.Rejected) {
			t.Errorf("%s: got %+v, want %+v", uid, got, want)
		}
	}
}
