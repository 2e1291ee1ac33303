package shutdown

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview/podtest"
)

// machine is a session, and a node whose pods end when the test says so.
type machine struct {
	podtest.Pods
	t       *testing.T
	signals chan bool
	log     chan string
}

func (m *machine) Close() error                            { m.log <- "release"; return nil }
func (m *machine) hold(context.Context) (io.Closer, error) { m.log <- "hold"; return m, nil }

func (m *machine) next(ctx context.Context) (bool, error) {
	select {
	case beginning := <-m.signals:
		return beginning, nil
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

func (m *machine) expect(want string) {
	m.t.Helper()
	synctest.Wait()
	var lines []string
	for len(m.log) > 0 {
		lines = append(lines, <-m.log)
	}
	if got := strings.Join(lines, ", "); got != want {
		m.t.Errorf("got %q, want %q", got, want)
	}
}

func onMachine(t *testing.T, story func(*machine)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		m := &machine{t: t, signals: make(chan bool), log: make(chan string, 100)}
		static := podtest.Active("static", podspec.SystemPriority)
		static.Pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
		m.Put(podtest.Active("critical", podspec.SystemPriority), static, podtest.Active("low", -5), podtest.Active("web", 1000))
		w := watcher{Parts{
			TimesFile: t.TempDir() + "/times",
			Pods:      m, Recorder: &m.Pods, ShuttingDown: func(on bool) { m.log <- fmt.Sprint("closing ", on) },
			End: func(uid types.UID, verdict podspec.Verdict) { m.log <- fmt.Sprintf("%s in %ds", uid, *verdict.Grace) },
		}, stages{{0, 20 * time.Second}, {podspec.SystemPriority, 10 * time.Second}}}
		ctx, cancel := context.WithCancel(t.Context())
		var task sync.WaitGroup
		task.Go(func() { _ = w.watch(ctx, m) })
		m.signals <- false
		m.expect("hold")
		m.signals <- true
		m.expect("closing true, low in 20s, web in 20s")
		story(m)
		cancel()
		task.Wait()
	})
}

func TestStaticAndCriticalPodsStopLast(t *testing.T) {
	onMachine(t, func(m *machine) {
		m.Finish("low")
		m.expect("")
		m.Finish("web")
		m.expect("critical in 10s, static in 10s")
		m.Finish("critical")
		m.Finish("static")
		m.expect("release")
	})
}

func TestAStuckPodCostsOnlyItsOwnStage(t *testing.T) {
	onMachine(t, func(m *machine) {
		time.Sleep(20*time.Second + settleTime)
		m.expect("critical in 10s, static in 10s")
		time.Sleep(10*time.Second + settleTime)
		m.expect("release")
	})
}

func TestAShutdownThatIsCalledOffSparesLaterStages(t *testing.T) {
	onMachine(t, func(m *machine) {
		m.signals <- false
		time.Sleep(time.Hour)
		m.expect("release, closing false, hold")
	})
}

func TestAStaticPodNeverGetsLessGraceForGoingLast(t *testing.T) {
	const s = time.Second
	for name, test := range map[string]struct {
		critical time.Duration
		priority int32
		stage    int
		grace    time.Duration
	}{
		"one period":                       {0, 0, 0, 60 * s},
		"a short period for critical pods": {20 * s, 0, 0, 40 * s},
		"a long period for critical pods":  {45 * s, 0, 1, 45 * s},
		"a critical pod":                   {20 * s, podspec.SystemPriority, 1, 20 * s},
		"a critical pod, with one period":  {0, podspec.SystemPriority, 1, 55 * s},
	} {
		list := stagesOf(Options{ShutdownGracePeriod: 60 * s, ShutdownGracePeriodCriticalPods: test.critical})
		pod := podtest.Active("static", test.priority).Pod
		pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
		if stage := list.of(pod); stage != test.stage || list.graceOf(stage, 5*s) != test.grace {
			t.Errorf("%s: stage %d, with %v", name, stage, list.graceOf(stage, 5*s))
		}
	}
}

func TestStagesOf(t *testing.T) {
	var options Options
	if got := stagesOf(options); got != nil {
		t.Errorf("by default: %v", got)
	}
	options.ShutdownGracePeriod, options.ShutdownGracePeriodCriticalPods = 30*time.Second, 10*time.Second
	if got := stagesOf(options); !slices.Equal(got, stages{{0, 20 * time.Second}, {podspec.SystemPriority, 10 * time.Second}}) {
		t.Errorf("by two periods: %v", got)
	}
	options.ShutdownGracePeriodByPodPriority = []v1beta1.ShutdownGracePeriodByPodPriority{{Priority: 9, ShutdownGracePeriodSeconds: 1}, {Priority: 3}}
	if got := stagesOf(options); !slices.Equal(got, stages{{3, 0}, {9, time.Second}}) {
		t.Errorf("by priority: %v", got)
	}
}
