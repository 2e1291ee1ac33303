package recorder

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"cleat/internal/host/machine"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/podview/podtest"
)

func open(dir string, size int64) *Recorder {
	return New(Options{Dir: Folder(dir), Size: size, KeepFailedLogs: true}, flight.Header{Node: "node1"})
}

// exit is a moment at which the pod's container has exited with that code.
func exit(name string, attempt, code int32, gone bool) *flight.Moment {
	now := time.Unix(1e9+int64(attempt)*100, 0)
	moment := &flight.Moment{At: now, Pod: podtest.Active(name, 0).Pod, Gone: gone}
	moment.Seen.RuntimeKnown, moment.Seen.Runtime.Instances = true, []plan.Instance{{
		ID: fmt.Sprintf("%0999d", attempt), Name: "main", Attempt: attempt, State: plan.Exited, ExitCode: code, FinishedAt: now,
	}}
	return moment
}

func record(r *Recorder, moments ...*flight.Moment) {
	for _, moment := range moments {
		r.Record(moment)
		r.Flush()
	}
}

func used(t *testing.T, dir string) (sum int64) {
	t.Helper()
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			t.Fatal(err)
		}
		sum += blocks(info.Size())
	}
	return sum
}

func TestAFailureOutlastsSuccessesAndACrashLoop(t *testing.T) {
	const size = 1 << 20
	dir := t.TempDir()
	r := open(dir, size)
	record(r, exit("last-night", 0, 3, true))
	for i := range int32(1000) {
		if i == 500 {
			r = open(dir, size)
		}
		record(r, exit(fmt.Sprint("job-", i), 0, 0, true), exit("loop", i, 1, false))
		if i%50 == 0 && used(t, dir) > size {
			t.Fatalf("the ring has %d bytes", used(t, dir))
		}
	}
	for name, kept := range map[string]bool{"last-night": true, "loop": true, "job-999": true, "job-0": false} {
		if pasts := Folder(dir).Named(name); (len(pasts) == 1) != kept {
			t.Errorf("%s has %d pasts", name, len(pasts))
		}
	}
	incidents := Folder(dir).Named("loop")[0].Incidents
	if first, last := incidents[0].At, incidents[len(incidents)-1].At; !first.Equal(exit("", 0, 1, false).At) || !last.Equal(exit("", 999, 1, false).At) {
		t.Errorf("the crash loop is known from %s to %s", first, last)
	}
}

func TestSurplus(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var files []file
		var sum int64
		for i := range rapid.IntRange(0, 60).Draw(t, "files") {
			f := file{name: name{serial: uint64(i), uid: fmt.Sprint(i)}, size: rapid.Int64Range(1, 9).Draw(t, "size")}
			f.kind = rapid.SampledFrom([]kind{ofPod, ofFailedPod}).Draw(t, "kind")
			files, sum = append(files, f), sum+f.size
		}
		size := rapid.Int64Range(0, 300).Draw(t, "limit")
		going := surplus(files, size)
		var left, successes int64
		for _, f := range files {
			if slices.Contains(going, f) {
				continue
			}
			if left += f.size; f.kind == ofPod {
				successes += f.size
			}
			if slices.ContainsFunc(going, func(gone file) bool {
				return gone.serial > f.serial && (gone.kind == f.kind || gone.kind == ofFailedPod)
			}) {
				t.Errorf("%v stays, and something newer and no less important goes", f)
			}
		}
		lostFailure := slices.ContainsFunc(going, func(f file) bool { return f.kind == ofFailedPod })
		if left > size || len(going) > 0 && left+9 <= min(size, sum) || lostFailure && successes > size/4 {
			t.Errorf("of %d, %d are left for a size of %d, and %d of them are successes", sum, left, size, successes)
		}
	})
}

func TestRecordingGoesOnWhateverBecomesOfItsFiles(t *testing.T) {
	for name, harm := range map[string]func(dir string) error{
		"removed":            os.RemoveAll,
		"replaced by a file": func(dir string) error { _ = os.RemoveAll(dir); return os.WriteFile(dir, nil, 0o600) },
		"torn": func(dir string) error {
			files, _ := filepath.Glob(dir + "/*")
			return os.Truncate(files[0], 500)
		},
	} {
		dir := filepath.Join(t.TempDir(), "recording")
		r := open(dir, 1<<20)
		record(r, exit("web", 0, 0, false))
		if err := harm(dir); err != nil {
			t.Fatal(err)
		}
		record(r, exit("web", 1, 7, false))
		if pasts := Folder(dir).Named("web"); len(pasts) != 1 || len(pasts[0].Incidents) != 1 {
			t.Errorf("%s: %+v", name, pasts)
		}
	}
}

func TestNamesAreOnlyText(t *testing.T) {
	dir := t.TempDir()
	r := open(dir, 1<<20)
	long := strings.Repeat("x", 253)
	for i, name := range []string{"../../out", "a_b.failed", long, long[1:] + "y", "", "\n%"} {
		moment := exit(name, 0, 1, true)
		moment.Pod.Namespace, moment.Pod.UID = name, types.UID(fmt.Sprint(i, name))
		record(r, moment)
		if !slices.ContainsFunc(Folder(dir).Named(name), func(past explain.Past) bool { return past.Last.Pod.Name == name }) {
			t.Errorf("%q is not found", name)
		}
	}
	stranger := filepath.Join(dir, "notes.log")
	if err := os.WriteFile(stranger, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	open(dir, 0).Flush()
	if left, _ := filepath.Glob(dir + "/*"); !slices.Equal(left, []string{stranger}) {
		t.Errorf("with a size of zero, this is left: %q", left)
	}
}

func TestOnlyTheTailsOfFailuresAreKept(t *testing.T) {
	r, pods := open(t.TempDir(), 1<<20), &podtest.Pods{}
	r.Pods, r.ReadTail = pods, func(*v1.Pod, *plan.Instance, int64) ([]byte, error) { return []byte("last words"), nil }
	stop := func(motive plan.Motive) []podview.Entry {
		return []podview.Entry{{Kind: plan.StopContainer, Container: "main", ID: "id", Why: plan.Why{Motive: motive}}}
	}
	for name, test := range map[string]struct {
		code    int32
		history []podview.Entry
		kept    bool
	}{
		"crashed": {1, nil, true}, "finished": {0, nil, false}, "deleted": {143, stop(plan.Deleted), false},
		"evicted": {0, stop(plan.HasVerdict), true}, "hung": {0, stop(plan.LivenessProbeFailed), true},
	} {
		view := podtest.Active(name, 0)
		view.Ending, view.History = true, test.history
		pods.Put(view)
		r.Parting(view.Pod.UID, &plan.Instance{ID: "id", Name: "main", State: plan.Exited, ExitCode: test.code})
		if r.Flush(); (len(r.options.Dir.Tails(view.Pod, "main")) == 1) != test.kept {
			t.Errorf("%s: want kept to be %v", name, test.kept)
		}
	}
}

func TestADiskThatHangsHoldsNobodyUp(t *testing.T) {
	r := open(t.TempDir(), 1<<20)
	r.writing.Lock()
	for range 2 * mostWaiting {
		r.Record(exit("web", 0, 0, false))
	}
	if r.FlushWithin(time.Millisecond); len(r.waiting.moments) != mostWaiting {
		t.Errorf("%d moments wait", len(r.waiting.moments))
	}
	r.waiting = batch{}
	r.options.Size, r.ring.Size = 0, 0
	r.writing.Unlock()
}

func TestItGivesWayOnAFullDisk(t *testing.T) {
	const size = 1 << 20
	dir := t.TempDir()
	r, free := open(dir, size), int64(1<<30)
	r.ring.statDisk = func(string) (machine.Disk, error) { return machine.Disk{Available: free}, nil }
	record(r, exit("failure", 0, 1, true))
	for i := range 100 {
		record(r, exit(fmt.Sprint("job-", i), 0, 0, true))
	}
	free = 0
	record(r, exit("web", 0, 0, false))
	if used(t, dir) > size/8 || len(Folder(dir).Named("failure")) != 1 || len(Folder(dir).Named("web")) != 0 {
		t.Errorf("on a full disk it has %d bytes, of %d pods", used(t, dir), len(Folder(dir).list()))
	}
	free = 1 << 30
	if record(r, exit("web", 0, 0, false)); len(Folder(dir).Named("web")) != 1 {
		t.Error("it does not go on once there is room")
	}
}
