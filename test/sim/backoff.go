package sim

import (
	"context"
	"errors"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// How soon the agent may repeat itself, judged from the calls that reach the model. paced.go brings them here.

const (
	// leastWait holds even when the cause of a failure has changed.
	leastWait = 100 * time.Millisecond
	// mostHaste is how often in a row a call that worked may be made again within leastWait.
	mostHaste = 5

	firstCrashWait, longestCrashWait = 10 * time.Second, 5 * time.Minute
	steadyRun                        = 10 * time.Minute
)

// backOff is the wait after so many failures in a row. It is worked out here, so that it checks the agent's formula.
func backOff(kind plan.Kind, failures int) time.Duration {
	first, most := 250*time.Millisecond, 10*time.Second
	switch kind {
	case plan.PullImage:
		first, most = 10*time.Second, 5*time.Minute
	case plan.RunSandbox, plan.CreateContainer, plan.ResizeContainer:
		first, most = time.Second, 15*time.Second
	case plan.AssignHardware, plan.AcquireVolumes, plan.MountVolumes, plan.UnmountVolumes, plan.ReleaseHardware:
		first, most = 500*time.Millisecond, 30*time.Second
	default:
	}
	return doubled(first, most, failures)
}

func doubled(first, most time.Duration, count int) time.Duration {
	return min(first<<min(count-1, 16), most)
}

// moment is a reading of the clocks, from which the most time that the agent could have seen pass is known.
type moment struct{ age, setbacks time.Duration }

func (w *world) moment() moment { return moment{w.age(), w.setbacks} }

// since is unbounded if the clock was set back: the agent then no longer knows how long it has waited.
func (w *world) since(then moment) time.Duration {
	if w.setbacks != then.setbacks {
		return forever
	}
	return w.age() - then.age
}

// errand is one kind of step on one thing.
type errand struct {
	kind    plan.Kind
	uid     types.UID
	subject string // a container, a volume, an instance or a sandbox
}

// attempts is the latest run of like calls for an errand.
type attempts struct {
	request string // a call that asks for something else starts afresh
	// began is when the latest began, and before the one before it.
	began, before time.Duration
	ended         moment
	underWay      bool
	failures      int
	awaits        podspec.Dependency
	hasty         int
}

// cause is a dependency of one pod, or with no UID of all.
type cause struct {
	podspec.Dependency
	uid types.UID
}

// onImage is what every failed pull awaits, named by its container. The agent has no such kind, since nothing announces an image.
const onImage podspec.DependencyKind = "Image"

// changed notes that the model has changed something that a failure may await, which lets the retry come early.
func (w *world) changed(uid types.UID, dependency podspec.Dependency) {
	w.changes[cause{dependency, uid}] = w.Elapsed()
}

func (w *world) causeChanged(e errand, awaits podspec.Dependency, since time.Duration) bool {
	if e.kind == plan.PullImage {
		awaits = podspec.Dependency{Kind: onImage, Name: e.subject}
	}
	at := max(w.changes[cause{awaits, e.uid}], w.changes[cause{Dependency: awaits}])
	return at > 0 && at > since-reaction
}

func (a *agent) begin(e errand, request string) {
	w, earlier := a.w, a.attempts[e]
	if earlier == nil || earlier.request != request {
		a.attempts[e] = &attempts{request: request, began: w.Elapsed(), underWay: true}
		return
	}
	waited := w.since(earlier.ended)
	hasNews := e.kind == plan.MountVolumes && w.causeChanged(e, podspec.Dependency{Kind: podspec.OnConfigMap, Name: e.subject}, earlier.began)
	if earlier.hasty++; waited >= leastWait || hasNews {
		earlier.hasty = 0
	}
	gaveUpOnPlugin := earlier.awaits.Kind == podspec.OnDevicePlugin && a.outleaptWait()
	switch changed := gaveUpOnPlugin || w.causeChanged(e, earlier.awaits, earlier.began); {
	case a.Dead():
	case earlier.failures == 0:
		if earlier.hasty > mostHaste {
			w.broke(BacksOff, "%v has worked, and is repeated %d times without a pause", e, earlier.hasty)
		}
	case changed && waited >= leastWait:
		if waited < backOff(e.kind, earlier.failures) {
			w.count(earlyRetry, string(e.kind))
		}
	case waited < backOff(e.kind, earlier.failures):
		w.broke(BacksOff, "%v is repeated %v after failure %d, which awaits %v; has that changed: %v", e, waited, earlier.failures, earlier.awaits, changed)
	}
	earlier.before, earlier.began, earlier.underWay = earlier.began, w.Elapsed(), true
}

func (a *agent) end(ctx context.Context, e errand, err error) { a.endOf(ctx, e, a.attempts[e], err) }

// endOf is for a call that may outlast its errand: a start can hang while the container's next instance is started.
func (a *agent) endOf(ctx context.Context, e errand, latest *attempts, err error) {
	awaited := latest.awaits
	latest.ended, latest.underWay, latest.awaits = a.w.moment(), false, podspec.Dependency{}
	if problem, ok := errors.AsType[*podspec.Problem](err); ok {
		latest.awaits = problem.Awaits
	}
	if mended := awaited != latest.awaits && a.w.causeChanged(e, awaited, latest.before); mended {
		latest.failures = 0 // this failure has another cause
	}
	if latest.failures++; err == nil || ctx.Err() != nil { // a call that the agent cancelled has not failed
		latest.failures = 0
	}
}

// supersede starts an errand afresh if it was given a new aim that its latest attempt may not have known of.
func (a *agent) supersede(e errand, at time.Duration) {
	if earlier := a.attempts[e]; earlier != nil && at > max(earlier.began-reaction, 0) {
		delete(a.attempts, e)
	}
}

// attempt is a step that takes one call.
func (a *agent) attempt(ctx context.Context, e errand, request string, call func() error) error {
	a.begin(e, request)
	err := call()
	a.end(ctx, e, err)
	return err
}

// forgetAttempts is for a UID that begins a new life.
func (a *agent) forgetAttempts(uid types.UID) {
	maps.DeleteFunc(a.attempts, func(e errand, latest *attempts) bool {
		return e.uid == uid && e.kind != plan.RemoveFiles && !latest.underWay
	})
}

// checkCrashBackOff holds a new instance to the wait that the container's crashes have earned.
func (w *world) checkCrashBackOff(c *containerd.Container, story *story) {
	var before, earlier *containerd.Container
	for _, other := range story.instances {
		if other.Name() == c.Name() && other.Exited() {
			before, earlier = earlier, other
		}
	}
	if earlier == nil || !w.followsCrash(c, earlier) {
		return
	}
	crashed := w.fateOf(earlier.ID)
	if crashed.interrupted && earlier.Config.Metadata.Attempt == 0 { // the count may begin with the next exit
		return
	}
	if earlier.Begun < w.agentStarted { // each agent counts afresh
		crashed.crashes = 0
	}
	if w.fateOf(c.ID).crashes = crashed.crashes + 1; crashed.crashes == 0 {
		return
	}
	w.count(crashLoop, c.ID)
	from := crashed.ended
	if crashed.interrupted && before != nil { // the run of one that the agent stopped may count as its wait
		from = w.fateOf(before.ID).ended
	}
	if waited, due := w.since(from), doubled(firstCrashWait, longestCrashWait, crashed.crashes); waited < due {
		w.broke(BacksOff, "%v is made %v after %v crashed, and not %v", c, waited, earlier, due)
	}
}

// followsCrash reports whether nothing but its own failure lies between an instance and the next.
func (w *world) followsCrash(c, earlier *containerd.Container) bool {
	ended := w.fateOf(earlier.ID)
	before, after := w.madeFrom[earlier.Config], w.madeFrom[c.Config]
	alike := before.Image == after.Image && equality.Semantic.DeepEqual(before.Resources, after.Resources)
	inPlace := earlier.Sandbox == c.Sandbox && !w.doomed(c.Sandbox) && w.runtime.Container(earlier.ID) != nil
	ranBriefly := ended.ended.age-ended.created.age < steadyRun
	askedFor := ended.outdated || ended.byHand || w.storyOfInstance(earlier).restartedWithAll(earlier)
	return alike && inPlace && ranBriefly && !askedFor
}

// checkWaitsForCrash holds a status of CrashLoopBackOff to the instance that it blames.
func (w *world) checkWaitsForCrash(pod *v1.Pod, spec *v1.Container, shown *v1.ContainerStatus) {
	waiting, ended := shown.State.Waiting, shown.LastTerminationState.Terminated
	if waiting == nil || waiting.Reason != "CrashLoopBackOff" || ended == nil {
		return
	}
	c := w.instances[bareID(ended.ContainerID)]
	if c == nil {
		return
	}
	story, made := w.storyOfInstance(c), w.madeFrom[c.Config]
	ofThisSpec := pod.Status.ObservedGeneration == pod.Generation && !podspec.IsMirror(pod)
	granted := !isTrue(pod, v1.PodResizePending) && !isTrue(pod, v1.PodResizeInProgress)
	switch {
	case c.Begun < w.rebooted:
		w.broke(NoNeedlessWait, "%v ran before the reboot: %v", c, status{pod})
	case w.fateOf(c.ID).asked && !story.forgot(c.Begun):
		w.broke(NoNeedlessWait, "%v was stopped at the user's wish: %v", c, status{pod})
	case ofThisSpec && made.Image != spec.Image:
		w.broke(NoNeedlessWait, "%v had another image: %v", c, status{pod})
	case ofThisSpec && granted && !equality.Semantic.DeepEqual(made.Resources, spec.Resources):
		w.broke(NoNeedlessWait, "%v had other resources: %v", c, status{pod})
	}
}
