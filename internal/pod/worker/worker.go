// Package worker carries out plans. One Worker owns all that is known of one pod: it gathers observations, asks
// plan.Next what should be going on, begins and cancels steps to match, and hands the status to the reporter.
// It decides nothing about the pod's life.
package worker

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/redact"
	"cleat/internal/pod/report"
	"cleat/internal/pod/vitals"
	"cleat/internal/runtime/crispec"
)

// Env is what all workers share.
type Env struct {
	// Context ends when the agent stops. Steps that must not be cut off outlive it.
	Context   context.Context
	Scheduler sched.Scheduler
	Node      func() plan.NodeState

	Runtime  runtimeapi.RuntimeServiceClient
	API      report.API // called only once the server has shown a pod or the Node
	Events   Events
	Ledger   Ledger
	Records  Records
	Objects  Objects
	Volumes  Volumes
	Hardware Hardware
	Cgroups  Cgroups
	Images   Images
	Launcher Launcher
	Prober   Prober
	Logs     Logs
	// These may be nil.
	Recorder Recorder
	Gauge    Gauge
}

// Origin is what a worker starts from.
type Origin struct {
	Pod    *v1.Pod
	Record plan.Record
	Mirror *v1.Pod // nil if none has been seen
	// Found means that something of the pod may be on the node already.
	Found bool
	// Withdrawn means that no source has the pod, so Pod is only a sketch.
	Withdrawn bool
	// Recalled means that the pod is from the disk, because the API server has not answered.
	Recalled bool
	// Publish receives each new snapshot. The last one has GoneAt set.
	Publish func(*podview.Pod)
}

// Worker runs one pod. Its exported methods send it messages, and never block.
type Worker struct {
	env     *Env
	origin  Origin
	mailbox *sched.Mailbox
	log     *slog.Logger

	pod      *v1.Pod
	seen     plan.Observed
	plan     plan.Plan
	reporter *report.Pod
	reader   reader
	tasks    map[plan.Key]*task
	images   map[string]crispec.Images // from each container's latest PullImage
	history  []podview.Entry
	figures  []vitals.Figures
	mask     redact.Mask

	// What the recorder has yet to get.
	moment    *flight.Moment
	justEnded []podview.Entry

	seenAt    time.Time
	seenCopy  bool // an API copy has been seen
	dismissed bool
	tally     tally
	launches  atomic.Bool // launching, as of the latest step, for other goroutines
}

// New makes a worker. Wake it for its first step.
func New(env *Env, origin Origin) *Worker {
	w := &Worker{
		env: env, origin: origin, pod: origin.Pod, seenAt: env.Scheduler.Now(), tasks: map[plan.Key]*task{},
		log:  slog.With("pod", podspec.FullName(origin.Pod), "uid", origin.Pod.UID),
		seen: plan.Observed{Withdrawn: origin.Withdrawn, RuntimeKnown: !origin.Found},
	}
	w.origin.Pod, w.origin.Mirror, w.origin.Record = nil, nil, plan.Record{} // or they would be kept for the pod's whole life
	w.reporter = report.NewPod(w.jitter)
	w.reader.stale.All = origin.Found
	w.seen.Recall(origin.Record)
	if origin.Mirror != nil && podspec.IsStatic(origin.Pod) {
		w.saw(origin.Mirror)
	}
	w.mailbox = sched.NewMailbox(env.Scheduler, w.step)
	if !origin.Withdrawn {
		w.Update(origin.Pod)
	}
	return w
}

// Wake has the worker plan again, because its grant or the node has changed.
func (w *Worker) Wake() { w.mailbox.Wake() }

// Update brings a newer spec. The ledger must have it already.
func (w *Worker) Update(pod *v1.Pod) {
	w.mailbox.Send(func() {
		old := w.pod
		w.pod = pod
		countResizes(old, pod)
		debugged := len(old.Spec.EphemeralContainers) != len(pod.Spec.EphemeralContainers) // it may mount a volume that none did
		if debugged || !maps.Equal(old.Labels, pod.Labels) || !maps.Equal(old.Annotations, pod.Annotations) {
			w.seen.Changes.Add(podspec.Dependency{Kind: podspec.OnPod})
		}
		mayRun := w.plan.Stage < plan.Released && !podspec.IsTerminal(pod.Status.Phase)
		if first := old == pod; mayRun && (first || debugged) {
			w.seen.NeedsHardware = w.env.Hardware.Needed(pod)
			w.env.Objects.Hold(pod, w.DependencyChanged)
		}
		if !podspec.IsStatic(pod) {
			w.saw(pod)
		}
	})
}

// Withdraw says that the pod's source no longer has it, and brings its last state if that is known.
func (w *Worker) Withdraw(last *v1.Pod) {
	w.mailbox.Send(func() {
		w.seen.Withdrawn, w.pod = true, cmp.Or(last, w.pod)
		if !podspec.IsStatic(w.pod) {
			w.reporter.Lost(w.pod.UID)
		}
	})
}

// Dismiss lets a withdrawn worker end without waiting for the API server, because its UID is needed again.
func (w *Worker) Dismiss() { w.mailbox.Send(func() { w.dismissed = true }) }

// DependencyChanged refreshes what is made from the thing, and ends the back-off of what awaits it.
func (w *Worker) DependencyChanged(dependency podspec.Dependency) {
	w.mailbox.Send(func() { w.seen.Changes.Add(dependency) })
}

// SawMirror brings a copy of a static pod's mirror.
func (w *Worker) SawMirror(mirror *v1.Pod) {
	w.mailbox.Send(func() {
		if podspec.IsStatic(w.pod) {
			w.saw(mirror)
		}
	})
}

// LostMirror says that a mirror was deleted.
func (w *Worker) LostMirror(uid types.UID) { w.mailbox.Send(func() { w.reporter.Lost(uid) }) }

// Synced says that the API server has answered, and which Node owns mirrors.
func (w *Worker) Synced(nodeUID types.UID) {
	w.mailbox.Send(func() {
		w.origin.Recalled = false
		w.reporter.Synced(nodeUID)
	})
}

// Restart passes on a person's wish, as plan.RestartsFor has put it.
func (w *Worker) Restart(restarts map[string]int32) {
	w.mailbox.Send(func() {
		for name, mark := range restarts {
			w.seen.Restarts = with(w.seen.Restarts, name, mark)
		}
	})
}

// saw passes an API copy to the reporter. The first is where the status carries on from, unless it is a mirror
// that describes an earlier life of the same manifest.
func (w *Worker) saw(copied *v1.Pod) {
	w.reporter.Saw(copied)
	if w.seenCopy {
		return
	}
	w.seenCopy = true
	sameLife := copied.Status.Phase == w.seen.Memory.Record.Outcome ||
		!podspec.IsTerminal(copied.Status.Phase) && !podspec.IsTerminal(w.seen.Memory.Status.Phase)
	resumed := w.origin.Found && copied.Status.StartTime != nil && sameLife
	if resumed || !podspec.IsStatic(w.pod) {
		w.seen.Memory.Status = copied.Status
	}
}

// afterPanic is how long a worker rests after a bug, so that it neither spins nor takes other pods along.
const afterPanic = 10 * time.Second

func (w *Worker) step() (wakeAt time.Time, done bool) {
	bug := sched.Isolate(w.log, func() error {
		wakeAt, done = w.planAndAct()
		return nil
	})
	if bug != nil {
		w.record(nil)
		w.seen.HasTurn = w.env.Ledger.SandboxTurn(w.pod.UID, false)
		return w.env.Scheduler.Now().Add(afterPanic), false
	}
	return wakeAt, done
}

func (w *Worker) planAndAct() (wakeAt time.Time, done bool) {
	w.mailbox.Deliver()
	now := w.env.Scheduler.Now()
	before := w.plan
	w.observe()
	w.decide(now)
	if w.plan.NeedsTurn || before.NeedsTurn || w.seen.HasTurn {
		hadTurn := w.seen.HasTurn
		if w.seen.HasTurn = w.env.Ledger.SandboxTurn(w.pod.UID, w.plan.NeedsTurn); w.seen.HasTurn && !hadTurn {
			w.decide(now)
		}
	}
	if held := w.seen.Memory.Record.Allocation; held != nil && held != w.plan.Memory.Record.Allocation {
		w.seen.Changes.Add(podspec.Dependency{Kind: podspec.OnPod}) // downward API volumes show resources
		w.Wake()
	}
	w.countAdmission()
	w.seen.Memory = w.plan.Memory

	w.advance(&before)
	w.tell(&before)
	w.reconcile(now)
	w.launches.Store(w.launching())
	readAt := w.read(now)
	request, reportAt := w.report(now)
	done = w.plan.Stage == plan.Gone && len(w.tasks) == 0 && (w.dismissed || w.reporter.Settled())
	w.record(w.publish(now, done)) // first, so that a client who sees the status can at once get logs or exec
	if request != nil {
		w.send(request)
	}
	w.measure(&before, now)
	w.comeBack()
	return sched.Earliest(w.plan.WakeAt, readAt, reportAt), done
}

func (w *Worker) observe() {
	w.seen.Grant, w.seen.Node = w.env.Ledger.Grant(w.pod.UID), w.env.Node()
	w.seen.Staging = w.env.Volumes.Staging(w.pod.UID)
	w.seen.Hardware = w.env.Hardware.Observe(w.pod.UID)
	w.learnSecrets()
	w.seen.Reported = nil
	if copied := w.reporter.Copy(); copied != nil {
		w.seen.Reported = &copied.Status
	}
	switch w.seen.Contact = plan.NoAnswerYet; {
	case w.reporter.Answered():
		w.seen.Contact = plan.ServerAnswers
	case w.origin.Recalled || w.reporter.Trouble() != "":
		w.seen.Contact = plan.ServerAway
	}
}

// comeBack asks the ledger for the new life that the plan wants, and begins it.
func (w *Worker) comeBack() {
	if w.plan.Comeback == nil || len(w.tasks) > 0 {
		return
	}
	refusal := w.env.Ledger.Readmit(w.pod.UID)
	granted := refusal == plan.Holdup{}
	if granted {
		w.seen.ComeBack(w.plan.Comeback)
		w.plan = plan.Plan{Pod: w.plan.Pod, Memory: w.seen.Memory} // so that advance meets each stage again
	}
	if granted || refusal != w.seen.Readmission {
		w.seen.Readmission = refusal
		w.Wake()
	}
}

// advance gives up what the pod no longer needs. The ledger hears before the API server does, so that a pod
// which is scheduled into this one's room finds it free.
func (w *Worker) advance(before *plan.Plan) {
	reached := func(stage plan.Stage) bool { return before.Stage < stage && w.plan.Stage >= stage }
	if reached(plan.Ending) {
		w.env.Hardware.End(w.pod.UID)
		w.env.Ledger.End(w.pod.UID)
	}
	if reached(plan.Released) {
		w.env.Ledger.Release(w.pod.UID)
	}
	if isOver := func(p *plan.Plan) bool { return p.Stage >= plan.Released && !p.Provisional() }; isOver(&w.plan) && !isOver(before) {
		w.env.Objects.Release(w.pod.UID)
	}
	if w.plan.Unmounted && !before.Unmounted {
		w.env.Volumes.Release(w.pod.UID)
	}
}

func (w *Worker) report(now time.Time) (*report.Request, time.Time) {
	if !w.seen.RuntimeKnown {
		return nil, time.Time{}
	}
	if w.seen.Grant.Holdup.Kind != plan.BehindOlderSelf || w.seen.Withdrawn {
		w.reporter.Want(now, report.Wish{
			Pod: w.pod, Status: w.mask.Status(w.pod, w.plan.Memory.Status, w.seen.Reported), Brief: w.plan.Brief,
			Cleared: w.plan.Stage >= plan.Cleared, Withdrawn: w.seen.Withdrawn, Provisional: w.plan.Provisional(),
		})
	}
	return w.reporter.Next(now)
}

func (w *Worker) send(request *report.Request) {
	w.countWriting(request)
	w.env.Scheduler.Go(func() {
		var reply report.Reply
		err := sched.Isolate(w.log, func() error {
			reply = request.Send(w.env.Context, w.env.API)
			return reply.Err
		})
		reply.Err = err
		w.mailbox.Send(func() {
			w.log.Debug("API request", "verb", request.Verb, "error", reply.Err)
			w.countWritten(reply)
			before := w.reporter.Trouble()
			w.reporter.Done(w.env.Scheduler.Now(), reply)
			// An outage is logged once, by the client, not for every pod.
			if trouble := w.reporter.Trouble(); trouble != before && trouble != "" && apierrors.ReasonForError(reply.Err) != "" {
				w.log.Warn("The API server refused a request", "error", trouble)
			}
		})
	})
}

func (w *Worker) jitter(d time.Duration) time.Duration {
	return retry.Jitter(d, w.env.Scheduler.Random())
}
