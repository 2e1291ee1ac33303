package shadow

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/host/userns"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/logs"
	"cleat/internal/shadow/judge"
)

// news is what a pod's source says of it.
type news struct {
	pod                 *v1.Pod
	reported, withdrawn bool
	// stranger means that it runs although no source has ever had it.
	stranger bool
}

// standing is what others may know of a subject.
type standing struct {
	judge.Outcome
	runtime plan.Runtime
}

// subject follows one pod, in a goroutine of its own.
type subject struct {
	*Shadow
	uid    types.UID
	name   string
	woken  chan struct{}
	latest atomic.Pointer[standing]

	newsMu sync.Mutex
	news   news
	ended  bool

	judge    judge.Pod
	picture  plan.Runtime
	mask     redact.Mask
	gaps     map[judge.Gap]bool
	compared map[string]bool // the sandboxes and instances whose requests have been
	// inputs sums up what requests are made from. It has been the same since steadySince.
	inputs      string
	steadySince time.Time
}

func newSubject(s *Shadow, first news, isNew bool) *subject {
	return &subject{
		Shadow: s, uid: first.pod.UID, name: podspec.FullName(first.pod), woken: make(chan struct{}, 1), news: first,
		judge: judge.Pod{Patience: s.Patience, New: isNew}, gaps: map[judge.Gap]bool{}, compared: map[string]bool{},
	}
}

func (p *subject) wake() {
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

// tell is false if the subject has ended, so that the UID needs a new one.
func (p *subject) tell(latest news) bool {
	p.newsMu.Lock()
	defer p.newsMu.Unlock()
	p.news = latest
	p.wake()
	return !p.ended
}

func (p *subject) current() news {
	p.newsMu.Lock()
	defer p.newsMu.Unlock()
	return p.news
}

// end is false if the pod has come back meanwhile.
func (p *subject) end() bool {
	p.newsMu.Lock()
	defer p.newsMu.Unlock()
	if p.ended = p.news.withdrawn; p.ended {
		p.objects.Release(p.uid)
		p.ledger.Forget(p.uid)
		p.subjects.CompareAndDelete(p.uid, p)
	}
	return p.ended
}

func (p *subject) follow(ctx context.Context) {
	defer p.objects.Release(p.uid)
	for {
		var outcome judge.Outcome
		if err := sched.Isolate(slog.With("pod", p.name), func() (err error) {
			outcome, err = p.look(ctx)
			return err
		}); err != nil && ctx.Err() == nil {
			p.note(judge.GapUnreadable)
			outcome.Again = time.Now().Add(listPeriod)
		}
		if outcome.Over && p.end() {
			return
		}
		var again <-chan time.Time
		if !outcome.Again.IsZero() {
			again = time.After(time.Until(outcome.Again))
		}
		select {
		case <-ctx.Done():
			return
		case <-p.woken:
		case <-again:
		}
	}
}

// messageLimit is the most that the API allows a termination message.
const messageLimit = 4 << 10

func (p *subject) look(ctx context.Context) (outcome judge.Outcome, err error) {
	now := time.Now()
	p.noteInputs(ctx, p.current())
	reader := cri.Reader{Client: p.runtime, UID: p.uid, Message: func(status *runtimeapi.ContainerStatus) string {
		return string(logs.WrittenMessage(status, messageLimit))
	}}
	p.turns <- struct{}{}
	picture, err := reader.Read(ctx, p.picture, cri.Stale{All: true})
	<-p.turns
	if err != nil {
		return outcome, err
	}
	if link := p.client.State(); !link.Reachable {
		return outcome, errors.New(link.Failure) // a status that cannot change is no difference
	}
	p.picture = picture
	latest := p.current() // after the runtime, so that it has whatever upstream has acted on
	p.noteInputs(ctx, latest)
	look := judge.Look{
		Now: now, Pod: latest.pod, Reported: latest.reported, Withdrawn: latest.withdrawn, Runtime: picture,
		Grant: p.ledger.Grant(p.uid), Node: p.planningFacts(), Mask: p.mask, RoomFreed: time.Unix(0, p.roomFreed.Load()),
	}
	if !latest.withdrawn {
		p.inspect(ctx, &look)
	}
	if ctx.Err() != nil {
		return outcome, ctx.Err()
	}
	outcome = p.judge.See(look)
	outcome.Restarts = outcome.Restarts || latest.stranger && !outcome.Over
	p.take(outcome, latest.pod)
	return outcome, nil
}

func (p *subject) take(outcome judge.Outcome, pod *v1.Pod) {
	switch {
	case outcome.Released:
		if before := p.latest.Load(); before != nil && !before.Released && len(before.runtime.Sandboxes) > 0 {
			p.roomFreed.Store(time.Now().UnixNano())
		}
		p.ledger.Release(p.uid)
	case outcome.Overruled:
		p.ledger.Forget(p.uid)
		p.ledger.Adopt(pod, userns.Read(p.Launch.Layout, p.uid))
	}
	for _, difference := range outcome.Differences {
		p.found(p.name, difference)
	}
	p.note(outcome.Unjudged...)
	p.count(func(r *judge.Report) {
		r.Changes += outcome.Changes
		for _, wait := range outcome.Waits {
			r.Waited(wait)
		}
	})
	outcome.Differences = nil
	p.latest.Store(&standing{outcome, p.picture})
}

// note counts a pod once for each gap.
func (p *subject) note(gaps ...judge.Gap) {
	for _, gap := range gaps {
		if !p.gaps[gap] {
			p.gaps[gap] = true
			p.count(func(r *judge.Report) { r.NotJudged[gap]++ })
		}
	}
}
