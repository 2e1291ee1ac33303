package sim

import (
	"fmt"
	"io"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
	"cleat/test/sim/loop"
)

const (
	// patience covers the longest back-off twice, and the longest step of the clock.
	patience = 20 * time.Minute
	// quietPeriod is longer than the runtime's listing period.
	quietPeriod = 70 * time.Second
	// maxTurns is many times what any sound run takes.
	maxTurns = 2_000_000
)

// GCPercent suits a sweep of seeds. Next to nothing stays alive, so the default would collect many times in each run.
const GCPercent = 1600

// Options changes what a run tells, and never what it does.
type Options struct {
	// History receives a line for everything that happens.
	History io.Writer
	// Patched sees each status patch that the server accepted.
	Patched func(before *v1.Pod, patch []byte, after *v1.Pod)
}

// Result is what came of a run.
type Result struct {
	Violation *Violation // the first, which ends the run
	Faults    map[Fault]int
	Steps     map[plan.Kind]int
	// Recordings has what the flight recorder would have of each pod, on some seeds.
	Recordings map[types.UID][]byte
}

// Violation is a broken promise.
type Violation struct {
	Rule   Rule
	Detail string
}

func (v *Violation) Error() string { return fmt.Sprintf("rule %q is broken: %s", v.Rule, v.Detail) }

// world is all that outlives the agent.
type world struct {
	*loop.Loop
	Options
	Result

	runtime      *containerd.Runtime
	api          *apiserver.Server
	storage      *storage
	agent        *agent // nil while it is down
	agentStarted time.Duration

	// The node.
	records     map[string]plan.Record
	holdings    map[types.UID]*holdings
	manifests   map[string]*v1.Pod
	allocatable size
	devices     devices
	usage
	sources
	recovery recovery
	// leaps sums the wall clock's steps forward, setbacks those back.
	leaps, setbacks time.Duration
	hasEvents       bool
	rebooting       bool

	// The faults.
	rates     map[Fault]float64       // empty once all has healed
	until     map[Fault]time.Duration // when each lasting fault ends
	sick      map[ailment]time.Duration
	stuck     types.UID
	bug       func(where string, uid types.UID) // may panic
	nextDelay time.Duration                     // overrides the length of the runtime's next piece of work

	// The truth that the rules need.
	stories   map[string]*story
	byUID     map[types.UID]*story
	instances map[string]*containerd.Container // even those that were removed
	condemned map[string]bool                  // the instances and sandboxes that there is a cause to stop
	fates     map[string]*fate
	madeFrom  map[*runtimeapi.ContainerConfig]*v1.Container
	changes   map[cause]time.Duration // when each last changed
	rebooted  time.Duration
	passed    map[ailment]bool // the probes that have ever succeeded
	effects   int              // counts the agent's changes to the runtime and the API
}

// Run plays one seed. It replaces the default logger, so runs must not overlap.
func Run(seed uint64, options Options) Result {
	w := newWorld(seed, options)
	defer w.Close()
	if seed%recordedShare == 0 {
		w.Recordings = map[types.UID][]byte{}
	}
	w.chaos()
	w.heal()
	w.settle(Converges, w.whyNotConverged)
	w.stuck = ""
	w.removeEverything()
	w.settle(NothingLeaks, w.whatIsLeft)
	w.judgeRecordings()
	return w.Result
}

func newWorld(seed uint64, options Options) *world {
	w := &world{
		Loop: loop.New(seed), Options: options, Result: Result{Faults: map[Fault]int{}, Steps: map[plan.Kind]int{}},
		records: map[string]plan.Record{}, holdings: map[types.UID]*holdings{}, manifests: map[string]*v1.Pod{},
		devices: newDevices(), allocatable: amounts(fullNode, fullNode), usage: usage{capacity: nodeCapacity, memorySurges: map[string]surge{}, writes: map[types.UID]surge{}},
		hasEvents: true, until: map[Fault]time.Duration{}, sick: map[ailment]time.Duration{},
		sources: sources{versions: map[string]int{}, missing: map[string]time.Duration{}, images: map[string]bool{}},
		bug:     func(string, types.UID) {},
		stories: map[string]*story{}, byUID: map[types.UID]*story{}, instances: map[string]*containerd.Container{},
		condemned: map[string]bool{}, fates: map[string]*fate{}, madeFrom: map[*runtimeapi.ContainerConfig]*v1.Container{},
		recovery: newRecovery(), changes: map[cause]time.Duration{}, passed: map[ailment]bool{},
	}
	w.allocatable[v1.ResourcePods] = 2000
	w.storage = newStorage(w)
	w.api = apiserver.New(w.Now, w.apiChanged)
	w.runtime = containerd.New(w.Loop, containerd.Hooks{
		Delay: w.delay, Mishap: func(m containerd.Mishap) bool { return w.strikes(Fault(m)) }, Event: w.runtimeEvent,
		SandboxListed: w.sandboxListed, SandboxStopping: w.sandboxStopping,
		Created: w.created, Started: w.started, Resized: w.resized, Stopping: w.stopping, Exited: w.exited,
	})
	slog.SetDefault(slog.New(&logTap{world: w}))
	return w
}

func (w *world) run(d time.Duration) {
	w.Run(d, func() bool {
		if w.Turns > maxTurns {
			w.broke(Converges, "the agent spins")
		}
		return w.Violation != nil
	})
}

// settle waits until there is nothing to complain of, and the agent has changed nothing for a while.
func (w *world) settle(rule Rule, complaint func() string) {
	for deadline := w.Elapsed() + patience; w.Violation == nil; {
		before, wasFine := w.effects, complaint() == ""
		if w.run(quietPeriod); w.Violation != nil {
			return
		}
		switch why := complaint(); {
		case why == "" && wasFine && w.effects == before:
			return
		case w.Elapsed() < deadline:
		case why == "":
			w.broke(rule, "all is as it should be, but the agent keeps making changes")
		default:
			w.broke(rule, "%s", why)
		}
	}
}

func (w *world) broke(rule Rule, format string, args ...any) {
	if w.Violation == nil {
		w.Violation = &Violation{rule, fmt.Sprintf(format, args...)}
		w.note("BROKEN", "%v", w.Violation)
		w.History = nil
	}
}
