package probe

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type recorder struct{ events []string }

func (r *recorder) Pod(_ *v1.Pod, _, _, reason, message string) {
	r.events = append(r.events, reason+": "+message)
}
func (*recorder) Node(_, _, _ string) {}

// scripted answers each command by the next letter of its script, and then repeats the last.
type scripted struct {
	runtimeapi.RuntimeServiceClient
	script  string
	calls   []time.Time
	request *runtimeapi.ExecSyncRequest
	hung    bool
	latency time.Duration // before a command begins
}

func (s *scripted) ExecSync(ctx context.Context, request *runtimeapi.ExecSyncRequest, _ ...grpc.CallOption) (*runtimeapi.ExecSyncResponse, error) {
	if request.Cmd[0] == noCommand {
		if s.hung {
			<-ctx.Done()
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		time.Sleep(s.latency)
		return nil, status.Error(codes.Unknown, "no such file")
	}
	time.Sleep(s.latency)
	letter := s.script[min(len(s.calls), len(s.script)-1)]
	s.calls, s.request, s.hung = append(s.calls, time.Now()), request, letter == 'h'
	switch letter {
	case 'p':
		return &runtimeapi.ExecSyncResponse{}, nil
	case 'f':
		return &runtimeapi.ExecSyncResponse{ExitCode: 1, Stdout: []byte("not "), Stderr: []byte("well")}, nil
	case 'l':
		return &runtimeapi.ExecSyncResponse{ExitCode: 1, Stdout: []byte(strings.Repeat("\xffx", 1<<20))}, nil
	case 't':
		return nil, status.Error(codes.DeadlineExceeded, "timeout exceeded")
	case 'd':
		return nil, status.Error(codes.Unavailable, "connection refused")
	case 'm':
		return nil, status.Error(codes.Unknown, "executable file not found")
	}
	<-ctx.Done() // h: the runtime hangs. c: a child of the command holds its pipes.
	return nil, status.FromContextError(ctx.Err()).Err()
}

func (s *scripted) Version(ctx context.Context, _ *runtimeapi.VersionRequest, _ ...grpc.CallOption) (*runtimeapi.VersionResponse, error) {
	if s.hung {
		<-ctx.Done()
	}
	return nil, ctx.Err()
}

func targetWith(t testing.TB, spec *v1.Probe) podspec.Target {
	return podspec.Target{
		Pod:       &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web", UID: types.UID(t.Name())}},
		Container: &v1.Container{Name: "main", StartupProbe: spec, ReadinessProbe: spec, LivenessProbe: spec},
		ID:        "abc", IP: "127.0.0.1",
	}
}

func execSpec() *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"check"}}},
		PeriodSeconds: 30, TimeoutSeconds: 1, SuccessThreshold: 2, FailureThreshold: 3,
	}
}

func TestWatchFollowsTheThresholds(t *testing.T) {
	const never = 0
	for name, c := range map[string]struct {
		kind     plan.Kind
		passing  bool
		script   string
		answer   bool
		attempts int
		event    string
	}{
		"failures must be in a row":         {plan.ProbeLiveness, true, "ffpfff", false, 6, "Unhealthy: Liveness probe failed: not well"},
		"passes must be in a row":           {plan.ProbeReadiness, false, "pfpp", true, 4, "Unhealthy: Readiness probe failed: not well"},
		"unready stays unready":             {plan.ProbeReadiness, false, "f", false, never, "Unhealthy: Readiness probe failed: not well"},
		"startup ends when it passes":       {plan.ProbeStartup, false, "pp", true, 2, ""},
		"startup ends when it fails":        {plan.ProbeStartup, false, "f", false, 3, "Unhealthy: Startup probe failed: not well"},
		"a timeout is a failure":            {plan.ProbeLiveness, true, "tct", false, 3, "Unhealthy: Liveness probe failed: command timed out after 1s"},
		"a dead runtime kills nothing":      {plan.ProbeLiveness, true, "d", true, never, ""},
		"a hung runtime kills nothing":      {plan.ProbeLiveness, true, "h", true, never, ""},
		"an outage does not reset failures": {plan.ProbeLiveness, true, "ffddf", false, 5, "Unhealthy: Liveness probe failed: not well"},
		"a passing fault is no news":        {plan.ProbeReadiness, false, "mmpp", true, 4, ""},
		"a missing command kills nothing": {
			plan.ProbeLiveness, true, "m", true, never,
			"Unhealthy: Liveness probe errored and resulted in unknown state: executable file not found",
		},
		"output is cut": {plan.ProbeLiveness, true, "l", false, 3, "Unhealthy: Liveness probe failed: " + strings.Repeat("?x", maxOutput/2)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				runtime, events := &scripted{script: c.script}, &recorder{}
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
				defer cancel()
				first := time.Now().Add(5 * time.Second)
				answer, err := New(runtime, nil).Watch(ctx, targetWith(t, execSpec()), c.kind, plan.ProbeArgs{First: first, Passing: c.passing}, func(result Result) {
					if reason, message := result.Event(c.kind); reason != "" {
						events.Pod(nil, "", "", reason, message)
					}
				})
				if answer != c.answer || (err != nil) != (c.attempts == never) || err == nil && len(runtime.calls) != c.attempts {
					t.Errorf("got %t, %v after %d attempts", answer, err, len(runtime.calls))
				}
				for i, at := range slices.CompactFunc(runtime.calls, time.Time.Equal) {
					if want := first.Add(time.Duration(i) * 30 * time.Second); !at.Equal(want) {
						t.Errorf("attempt %d is off by %s", i, at.Sub(want))
					}
				}
				if got := strings.Join(slices.Compact(events.events), "|"); got != c.event {
					t.Errorf("events: %.200q", got)
				}
			})
		})
	}
}

func TestOnlyAHungChildIsGivenUpOnEarly(t *testing.T) {
	for name, c := range map[string]struct {
		runtime *scripted
		want    Outcome
		took    time.Duration
	}{
		"a child holds the pipes":      {&scripted{script: "c"}, Failed, 2750 * time.Millisecond},
		"the runtime is slow to start": {&scripted{script: "p", latency: 9 * time.Second}, Passed, 9 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			result := New(c.runtime, nil).execProbe(t.Context(), targetWith(t, nil), execSpec().Exec, time.Second)
			if result.Outcome != c.want || time.Since(began) != c.took {
				t.Errorf("%s: %+v after %v", name, result, time.Since(began))
			}
			time.Sleep(c.runtime.latency)
		})
	}
}

func TestExecProbesExpandOnlyValuesInTheSpec(t *testing.T) {
	runtime, target := &scripted{script: "p"}, targetWith(t, nil)
	target.Container.Env = []v1.EnvVar{{Name: "A", Value: "1 2"}, {Name: "SECRET", ValueFrom: &v1.EnvVarSource{}}}
	New(runtime, nil).execProbe(t.Context(), target, &v1.ExecAction{Command: []string{"$(A)", "$$(A)", "$(B)", "<$(SECRET)>"}}, time.Second)
	if got := runtime.request.GetCmd(); !slices.Equal(got, []string{"1 2", "$(A)", "$(B)", "<>"}) {
		t.Errorf("got %q", got)
	}
}

func TestSeriesOutliveAWatchButNotTheContainer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counted := func() (total float64) {
			families, _ := metrics.Probes.Gather()
			for _, family := range families {
				for _, series := range family.GetMetric() {
					if strings.Contains(series.String(), t.Name()) {
						total += series.GetCounter().GetValue()
					}
				}
			}
			return total
		}
		prober := New(&scripted{script: "ppfff"}, &recorder{})
		for _, passing := range []bool{false, true} {
			_, _ = prober.Watch(t.Context(), targetWith(t, execSpec()), plan.ProbeReadiness, plan.ProbeArgs{First: time.Now().Add(linger / 2), Passing: passing}, func(Result) {})
		}
		if got := counted(); got != 5 {
			t.Errorf("counted %v", got)
		}
		time.Sleep(2 * linger)
		if got := counted(); got != 0 || len(prober.counters.containers) != 0 {
			t.Errorf("still counts %v", got)
		}
	})
}

func TestHooks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := func(ctx context.Context, script string, handler v1.LifecycleHandler) (time.Duration, error) {
			began := time.Now()
			err := New(&scripted{script: script}, nil).Hook(ctx, targetWith(t, nil), &handler)
			return time.Since(began), err
		}
		command, nap := v1.LifecycleHandler{Exec: execSpec().Exec}, v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 5}}
		if _, err := run(t.Context(), "p", command); err != nil {
			t.Error(err)
		}
		if _, err := run(t.Context(), "f", command); err == nil || !strings.HasSuffix(err.Error(), "exited with 1: not well") ||
			podspec.ProblemOf(err, "").Complaint() != (podspec.Complaint{Words: "the hook's command exited with 1", Output: "not well"}) {
			t.Errorf("a failing command: %v", err)
		}
		if _, err := run(t.Context(), "d", command); status.Code(err) != codes.Unavailable {
			t.Errorf("a dead runtime: %v", err)
		}
		day, stop := context.WithTimeout(t.Context(), 24*time.Hour)
		defer stop()
		if took, err := run(day, "c", command); err == nil || took != 24*time.Hour {
			t.Errorf("an endless command: %v after %s", err, took)
		}
		if took, err := run(t.Context(), "", nap); err != nil || took != 5*time.Second {
			t.Errorf("sleep: %v after %s", err, took)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		nap.Sleep.Seconds = 1 << 62
		if _, err := run(ctx, "", nap); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("an interrupted sleep: %v", err)
		}
		if _, err := run(t.Context(), "", v1.LifecycleHandler{TCPSocket: &v1.TCPSocketAction{}}); err == nil {
			t.Error("a TCP hook passed")
		}
	})
}

func TestATimeoutMayBeExcused(t *testing.T) {
	prober := New(&scripted{script: "t"}, nil)
	prober.ExcusesTimeouts = true
	if result := prober.execProbe(t.Context(), targetWith(t, nil), execSpec().Exec, time.Second); result.Outcome != Impossible {
		t.Errorf("got %+v", result)
	}
}
