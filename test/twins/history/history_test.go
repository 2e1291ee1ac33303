package history

import (
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/test/twins/scenario"
)

func at(seconds float64) time.Time {
	return time.Unix(1000, 0).Add(time.Duration(seconds * float64(time.Second)))
}

// stopped is a pod whose main container took a second to leave, and whose sidecar was then killed.
func stopped() *Record {
	return &Record{
		Scenario: scenario.Scenario{Grace: 8, Containers: []scenario.Container{{Name: "init0"}, {Name: "side1"}, {Name: "main0"}}},
		Runs: []*Run{
			{Container: "init0", Number: 1, Started: at(1), Exit: "succeeds", Ended: at(2)},
			{Container: "side1", Number: 1, Started: at(3), Heard: []Notice{{"terminated", at(12)}}, Ended: at(18)},
			{Container: "main0", Number: 1, Started: at(4), Heard: []Notice{{PreStop, at(10)}, {"terminated", at(10.5)}}, Exit: "succeeds", Ended: at(11.5)},
		},
		Events: map[Event]int{{"main0", "Normal", "Killing"}: 1},
		Pod: &v1.Pod{Status: v1.PodStatus{Phase: v1.PodSucceeded, ContainerStatuses: []v1.ContainerStatus{
			{Name: "main0", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{Reason: "Completed"}}},
		}}},
		Gone: true,
	}
}

func viewOf(r *Record, seen float64) (view View) {
	view.Update(r, at(10), at(seen))
	return view
}

func TestWhatCountsAsADifference(t *testing.T) {
	const side, main = 1, 2
	for name, test := range map[string]struct {
		edit func(*Record)
		seen float64 // upstream's is 20
		want []string
	}{
		"nothing":          {func(*Record) {}, 20, nil},
		"sooner":           {func(*Record) {}, 11, nil},
		"a little later":   {func(*Record) {}, 24, nil},
		"later":            {func(*Record) {}, 28, []string{"init0 run 1 end comes late"}},
		"killed later":     {func(r *Record) { r.Runs[side].Ended = at(21) }, 20, nil},
		"killed sooner":    {func(r *Record) { r.Runs[side].Ended = at(14) }, 20, []string{"side1 run 1 is killed after its notice"}},
		"no hook":          {func(r *Record) { r.Runs[main].Heard = r.Runs[main].Heard[1:] }, 20, []string{"main0 run 1 hears"}},
		"init is overrun":  {func(r *Record) { r.Runs[0].Ended = at(3.5) }, 20, []string{"side1 run 1 start"}},
		"sidecar is first": {func(r *Record) { r.Runs[side].Heard[0].At = at(10) }, 20, []string{"side1 run 1 is signalled before the exit of"}},
		"another run": {
			func(r *Record) { r.Runs = append(r.Runs, &Run{Container: "main0", Number: 2, Started: at(13)}) },
			20, []string{"main0 run 2 start"},
		},
		"another status":          {func(r *Record) { r.Pod.Status.ContainerStatuses[0].RestartCount = 1 }, 20, []string{"main0 restartCount"}},
		"no event":                {func(r *Record) { r.Events = nil }, 20, []string{"event main0 Normal Killing"}},
		"another event":           {func(r *Record) { r.Events[Event{"", "Warning", "Odd"}] = 1 }, 20, []string{"event Warning Odd"}},
		"a probe fails by chance": {func(r *Record) { r.Events[Event{"main0", "Warning", "Unhealthy"}] = 1 }, 20, nil},
	} {
		t.Run(name, func(t *testing.T) {
			record := stopped()
			test.edit(record)
			upstream, agent := viewOf(stopped(), 20), viewOf(record, test.seen)
			var got []string
			for _, d := range append(CompareFacts("", upstream, agent), CompareTimes("", upstream, agent)...) {
				got = append(got, d.Fact)
			}
			if !slices.Equal(got, test.want) {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestAnEventThatUpstreamDroppedIsNoDifference(t *testing.T) {
	upstream := stopped()
	upstream.Events = map[Event]int{{"main0", "Normal", "Started"}: eventBurst}
	got := CompareFacts("", viewOf(upstream, 20), viewOf(stopped(), 20))
	if len(got) != 1 || got[0].Fact != "event main0 Normal Started" {
		t.Errorf("got %v, want only the event that cleat lacks", got)
	}
}

func TestAValueThatUpstreamShowedInPassingMakesNothingLate(t *testing.T) {
	var upstream, agent View
	for _, seen := range []float64{11, 12, 20} {
		record := stopped()
		record.Pod.Status.ContainerStatuses[0].Ready = seen == 12
		upstream.Update(record, at(10), at(seen))
		if seen == 11 {
			record.Pod.Status.ContainerStatuses[0].Ready = true
		}
		agent.Update(record, at(10), at(seen))
	}
	if got := CompareTimes("", upstream, agent); got != nil {
		t.Errorf("got %v", got)
	}
}

func TestInMotion(t *testing.T) {
	for name, test := range map[string]struct {
		edit func(*Run, *v1.ContainerStatus)
		want bool
	}{
		"it runs":            {func(*Run, *v1.ContainerStatus) {}, false},
		"it has had notice":  {func(r *Run, _ *v1.ContainerStatus) { r.Heard = []Notice{{PreStop, at(2)}} }, true},
		"its probe fails":    {func(r *Run, _ *v1.ContainerStatus) { r.Doomed = at(2) }, true},
		"it is not yet seen": {func(r *Run, _ *v1.ContainerStatus) { r.Unready = true }, true},
		"it is seen unready": {func(r *Run, s *v1.ContainerStatus) { r.Unready, s.Ready = true, false }, false},
		"it died unseen":     {func(r *Run, _ *v1.ContainerStatus) { r.Ended = at(2) }, true},
		"it backs off": {func(r *Run, s *v1.ContainerStatus) {
			r.Ended, s.State = at(2), v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}
		}, true},
	} {
		run := &Run{Container: "main0", Number: 1, Started: at(1)}
		status := v1.ContainerStatus{Name: "main0", Ready: true, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}
		test.edit(run, &status)
		record := Record{Runs: []*Run{run}, Pod: &v1.Pod{Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{status}}}}
		if got := record.InMotion(); got != test.want {
			t.Errorf("%s: %t, want %t", name, got, test.want)
		}
	}
}

func TestOnlyARowOfTheManualAllowsADifference(t *testing.T) {
	const manual = "Prose does not count.\n| A topic | Ours. | Theirs. |\n| Another | Ours. | Theirs. |\n"
	if _, err := ParseIntended("Prose does not count.\n  allows *", manual); err == nil {
		t.Error("a topic that is no row is accepted")
	}
	list, err := ParseIntended(`A topic
		allows *delete: main? state: upstream [running], cleat [*]
		Another
		parts *: pod phase: upstream [Pending], cleat [Failed]`, manual)
	if err != nil {
		t.Fatal(err)
	}
	allowed := Difference{"create, delete", "main0 state", "running", "terminated"}
	others := []Difference{{"create", "main0 state", "running", "terminated"}, {"create, delete", "main0 state", "r", "terminated"}}
	got := list.Sift(append([]Difference{allowed}, others...))
	if !slices.Equal(got.Unintended, others) || !slices.Equal(got.Topics, []string{"A topic"}) || got.Parted {
		t.Errorf("got %+v", got)
	}
	if got := list.Sift(append(others, Difference{"create", "pod phase", "Pending", "Failed"})); !got.Parted || got.Unintended != nil {
		t.Errorf("where the pods part: got %+v", got)
	}
}

func TestDifferencesAreAlikeWhateverTheirNumbers(t *testing.T) {
	first := []Difference{{"create, exit", "main0 run 2 end", "killed", ""}, {"", "pod phase", "Failed", "Running"}}
	again := []Difference{{"create", "main1 run 1 end", "killed", ""}, {"", "pod phase", "Failed", "Pending"}}
	if got := Shared(first, again); !slices.Equal(got, first[:1]) {
		t.Errorf("got %v", got)
	}
}
