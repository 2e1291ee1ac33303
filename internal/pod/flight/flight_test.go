package flight

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/explain"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
)

func sample(t testing.TB) []byte {
	t.Helper()
	content, err := os.ReadFile("testdata/liveness_probe_keeps_failing.rec")
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func story(content []byte) (string, error) {
	var replay Replay
	err := Read(content, replay.Add)
	return replay.Story(), err
}

// To make a test of a bug report, copy its recording here, mend the planner, and run with -rewrite. The recordings stay
// as they are, so they also show that this build reads all of what earlier ones wrote.
func TestRecordings(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.rec")
	if len(files) == 0 {
		t.Fatal("no recordings")
	}
	for _, file := range files {
		content, err := os.ReadFile(file)
		told, readErr := story(content)
		if err != nil || readErr != nil {
			t.Errorf("%s: %v, %v", file, err, readErr)
		}
		golden(t, strings.TrimSuffix(file, ".rec")+".txt", told)
	}
}

// edited has the same lines with valid checksums, whatever they say.
func edited(content []byte, edit func([]byte) []byte) (out []byte) {
	for line := range bytes.Lines(content) {
		if _, rest, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" ")); bytes.HasPrefix(rest, []byte("{")) {
			out = appendLine(out, edit(rest))
		} else {
			out = append(out, line...)
		}
	}
	return out
}

func replaced(content []byte, old, now string) []byte {
	return edited(content, func(line []byte) []byte { return bytes.ReplaceAll(line, []byte(old), []byte(now)) })
}

func TestReplaySaysWhereItDecidesOtherwise(t *testing.T) {
	// The recorded plans now come from a planner that went by another grace period.
	told, err := story(replaced(sample(t), `"TerminationGracePeriodSeconds":30`, `"TerminationGracePeriodSeconds":7`))
	for _, want := range []string{`! this build decides {"Memory":{"StopBy":`, "! recorded: Store"} {
		if err != nil || !strings.Contains(told, want) {
			t.Fatalf("%v; want %q in:\n%s", err, want, told)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want, _ := story(sample(t))
	saved := "\ufeff# From a bug report.\n\n" + string(sample(t))
	if got, err := story([]byte(strings.ReplaceAll(saved, "\n", "\r\n"))); got != want || err != nil {
		t.Errorf("%v:\n%s", err, got)
	}
}

func TestDamageCostsOnlyTheRestOfItsChapter(t *testing.T) {
	whole := sample(t)
	count := func(content []byte) (moments int, err error) {
		err = Read(content, func(Entry) { moments++ })
		return moments, err
	}
	all, _ := count(whole)
	torn := whole[:len(whole)-10]
	for name, test := range map[string]struct {
		content []byte
		moments int
		problem string
	}{
		"torn":              {torn, all - 1, "cut short"},
		"torn, and another": {bytes.Join([][]byte{torn, whole}, []byte("\n")), 2*all - 1, "cut short"},
		"zeroes":            {append(bytes.Clone(whole), make([]byte, 4096)...), all, "damaged"},
		"a flipped bit":     {bytes.Replace(whole, []byte("Always"), []byte("Alwaxs"), 1), 0, "line 3"},
		"a newer format":    {bytes.Replace(whole, []byte(title+"1"), []byte(title+"2"), 1), 0, `format "2"`},
		"a newer field":     {replaced(whole, `"SeenAt"`, `"MetAt"`), all, "Moment.MetAt"},
		"another file":      {[]byte("apiVersion: v1\nkind: Pod\n"), 0, "not a recording"},
		"a bomb":            {replaced(whole, `"Containers":[`, `"Containers":[`+strings.Repeat("{},", mostElements)), 0, "elements"},
	} {
		if moments, err := count(test.content); moments != test.moments || err == nil || !strings.Contains(err.Error(), test.problem) {
			t.Errorf("%s: %d moments and %v; want %d and %q", name, moments, err, test.moments, test.problem)
		}
	}
}

func FuzzDamagedRecordings(f *testing.F) {
	f.Add(bytes.Join(bytes.SplitN(sample(f), []byte("\n"), 14)[:13], []byte("\n")), true)
	f.Add(AppendEvent(AppendHeader(nil, Header{OfNode: true}), explain.NodeEvent{Subject: "Ready", State: "\x1b"}), false)
	f.Fuzz(func(t *testing.T, content []byte, mendChecksums bool) {
		if mendChecksums {
			content = edited(content, bytes.Clone)
		}
		var past Past
		var node NodePast
		var replay Replay
		_ = Read(content, func(entry Entry) { replay.Add(entry); past.Add(entry); node.Add(entry) })
		shown := replay.Story() + explain.TimelineOf(node.Name, node.Events, nil, time.Time{}, time.Time{}).Text(false)
		if past.Last != nil {
			shown += past.Explain(explain.Options{}).Text(false) + explain.Table([][]string{{past.Row(time.Time{}, false).Why}})
		}
		if explain.Escape(shown) != shown {
			t.Errorf("a control character got through: %q", shown)
		}
	})
}

func TestOthersWordsAreVetted(t *testing.T) {
	now := time.Unix(1e9, 0)
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{
		Command: []string{"MARK-before-$(A)-MARK-after"}, Env: []v1.EnvVar{{Name: "A", Value: "MARK-literal"}},
		EnvFrom: []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{}}},
	}}}}
	mask := redact.Mask{}.With(&v1.Secret{Data: map[string][]byte{"key": []byte("MARK-secret")}})
	exited := func(reason, message string, ago time.Duration) plan.Observed {
		return plan.Observed{Runtime: plan.Runtime{Instances: []plan.Instance{{Reason: reason, Message: message, FinishedAt: now.Add(-ago)}}}}
	}
	failed := func(problem *podspec.Problem) plan.Observed {
		return plan.Observed{Steps: map[plan.Key]*plan.Progress{{Kind: plan.PostStart}: {Failed: &plan.Failure{Problem: *problem}}}}
	}
	for want, seen := range map[string]plan.Observed{
		`"exec [secret]: no"`:              exited("StartError", "exec MARK-before-MARK-literal-MARK-afterMARK-secret: no", 0),
		`"StartError","Message":"[not rec`: exited("StartError", "MARK-of-a-secret-that-has-changed-since", time.Hour),
		`"Error","Message":"[not rec`:      exited("Error", "MARK-in-a-termination-message", 0),
		`"it failed: [not recorded]"`:      failed(podspec.Complaint{Words: "it failed", Output: "MARK-in-a-hook"}.Problem()),
		`"bad token [secret]"`:             failed(podspec.Problemf("", "bad token eyJhbGci.MARK.MARK")),
		` ... `:                            {RuntimeError: strings.Repeat("long ", 1000)},
		`"Conditions":[{"Message":"*"}]`:   {Reported: &v1.PodStatus{Conditions: []v1.PodCondition{{Message: "MARK-by-a-controller"}}}},
	} {
		if got := string(new(Scribe).Append(nil, Begin(now, pod, &seen, mask, now.Add(-time.Minute)))); strings.Contains(got, "MARK") || !strings.Contains(got, want) {
			t.Errorf("want %s and no mark in %s", want, got)
		}
	}
}

func TestTheNodesTimelineFillsInItsGaps(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0).UTC() }
	var past NodePast
	run := func(boot string, start int64, states ...string) {
		header := &Header{BootID: boot, BootedAt: at(start - 9), StartedAt: at(start)}
		for i, state := range append([]string{"cleat started", "Ready False"}, states...) {
			subject, state, _ := strings.Cut(state, " ")
			past.Add(Entry{Header: header, Event: &explain.NodeEvent{At: at(start + 2*int64(i)), Subject: subject, State: state, Bad: state == "False"}})
		}
	}
	run("a", 100, "Ready True", "API answers", "cleat stopped")
	run("a", 200, "Ready True", "API answers", "Ready False")
	run("a", 300, "API answers", "Ready True")
	run("b", 400)
	var got []string
	for _, event := range past.Events {
		got = append(got, event.Subject+" "+event.State)
	}
	const want = "cleat started; cleat stopped; cleat started; Ready False; cleat had been killed, or had crashed; cleat started; Ready True; " +
		"machine booted; cleat started; Ready False"
	if strings.Join(got, "; ") != want {
		t.Errorf("got  %s\nwant %s", strings.Join(got, "; "), want)
	}
}

func BenchmarkRecordingOnePod(b *testing.B) {
	var moments []*Moment
	_ = Read(sample(b), func(entry Entry) { moments = append(moments, entry.Moment) })
	var out []byte
	for b.Loop() {
		var scribe Scribe
		out = out[:0]
		for _, moment := range moments {
			out = scribe.Append(out, moment)
		}
	}
	b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*len(moments)), "µs/moment")
}

func BenchmarkReadingOnePod(b *testing.B) {
	content := sample(b)
	b.SetBytes(int64(len(content)))
	for b.Loop() {
		_ = Read(content, new(Past).Add)
	}
}

func TestWhatThePlannerReadsOfThePodsOwnStatusIsRecorded(t *testing.T) {
	memory := func(amount string) *v1.ResourceRequirements {
		return &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse(amount)}}
	}
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main", Resources: *memory("2Gi")}}}}
	pod.Generation, pod.Status = 2, v1.PodStatus{
		QOSClass: v1.PodQOSGuaranteed, ContainerStatuses: []v1.ContainerStatus{{Name: "main", ContainerID: "cri://id", Resources: memory("1Gi")}},
	}
	for _, instances := range [][]plan.Instance{nil, {{ID: "id", Name: "main", State: plan.Running}}} {
		seen := plan.Observed{
			RuntimeKnown: true, Runtime: plan.Runtime{Instances: instances}, Grant: plan.Grant{Allocation: plan.Allocate(pod, nil)},
			Memory: plan.Memory{Status: pod.Status},
		}
		moment := Begin(time.Unix(1e9, 0), pod, &seen, redact.Mask{}, time.Time{})
		moment.Plan, moment.Panicked = plan.Next(pod, &seen, moment.At), false
		if told, err := story(new(Scribe).Append(AppendHeader(nil, Header{}), moment)); err != nil || strings.Contains(told, "! ") {
			t.Errorf("%v:\n%s", err, told)
		}
	}
}
