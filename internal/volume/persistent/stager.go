package persistent

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/staging"
)

// stager is the shell around the staging.Machine: it carries messages in and decisions out.
type stager struct {
	manager *Manager
	mailbox *sched.Mailbox
	tickets atomic.Uint64
	// nodeKnown is closed once the API server's copy of the Node has been seen.
	nodeKnown chan struct{}

	// Only steps touch these.
	machine *staging.Machine
	asking  map[staging.Ticket]*turn
	wanting []chan struct{} // closed when the step's states can be read
	sawNode bool

	mu     sync.Mutex
	states map[types.UID]map[string]plan.VolumeState
}

func newStager(manager *Manager, machine *staging.Machine) *stager {
	s := &stager{
		manager: manager, machine: machine, nodeKnown: make(chan struct{}),
		asking: map[staging.Ticket]*turn{}, states: map[types.UID]map[string]plan.VolumeState{},
	}
	s.mailbox = sched.NewMailbox(manager.Scheduler, s.step)
	return s
}

func (s *stager) send(message func(*staging.Machine)) { s.mailbox.Send(func() { message(s.machine) }) }

func (s *stager) step() (wakeAt time.Time, done bool) {
	m := s.manager
	s.mailbox.Deliver()
	for _, news := range s.machine.SetDrivers(m.Drivers.Registered()) {
		m.Pods.DependencyChanged(news.Pod, staging.OnDriver(news.Driver))
		m.Pods.DependencyChanged(news.Pod, podspec.AnyCSIDriver)
	}
	node := m.Node.Volumes()
	node.NoController = m.NoController
	if node.Known && !s.sawNode {
		s.sawNode = true
		close(s.nodeKnown)
	}

	decided := s.machine.Next(node, m.Scheduler.Now())
	if decided.Relist {
		m.Node.SetVolumesInUse(decided.InUse)
		s.mailbox.Wake()
	}
	for _, call := range decided.Calls {
		m.Scheduler.Go(func() { s.run(call) })
	}
	for _, pod := range decided.Pods {
		s.setStates(pod)
		m.Pods.Wake(pod.Pod)
	}
	for _, answer := range decided.Turns {
		t := s.asking[answer.Ticket]
		delete(s.asking, answer.Ticket)
		t.Turn = answer
		close(t.answered)
	}
	for _, delay := range decided.Delays {
		m.tellOfDelay(delay)
	}
	for _, heard := range s.wanting {
		close(heard)
	}
	s.wanting = nil
	return decided.WakeAt, false
}

// run makes a call beside the machine. A panic in it is a failure of that call, with an unknown effect.
func (s *stager) run(call staging.Call) {
	m := s.manager
	var result staging.Result
	if err := sched.Isolate(slog.With("volume", call.Volume.Name), func() error { result = m.perform(call); return nil }); err != nil {
		result.Problem = podspec.ProblemOf(err, "")
	}
	s.send(func(machine *staging.Machine) { machine.Finish(call, result, m.Scheduler.Now(), m.Scheduler.Random()) })
}

func (s *stager) setStates(pod staging.PodStates) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.states[pod.Pod] = pod.States; pod.States == nil {
		delete(s.states, pod.Pod)
	}
}

func (s *stager) statesOf(uid types.UID) map[string]plan.VolumeState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.states[uid]
}

// want returns once statesOf shows the volume. Until then the pod's plan would take it to need nothing shared.
func (s *stager) want(ctx context.Context, want staging.Want) error {
	heard := make(chan struct{})
	s.send(func(machine *staging.Machine) {
		machine.Want(want)
		s.wanting = append(s.wanting, heard)
	})
	return s.manager.Scheduler.Await(ctx, heard)
}

// turn is a pod's time alone with a volume. What it leaves in Changes goes back to the machine.
type turn struct {
	staging.Turn
	stager   *stager
	answered chan struct{}
}

// inTurn runs act while nothing else acts on the volume. The turn ends even if act panics.
func (s *stager) inTurn(ctx context.Context, use staging.Use, purpose staging.Purpose, act func(*turn) error) error {
	t, ticket := &turn{stager: s, answered: make(chan struct{})}, staging.Ticket(s.tickets.Add(1))
	s.send(func(machine *staging.Machine) {
		s.asking[ticket] = t
		machine.Ask(ticket, use, purpose, s.manager.Scheduler.Now())
	})
	var changes *staging.Changes
	defer s.send(func(machine *staging.Machine) {
		delete(s.asking, ticket)
		machine.EndTurn(ticket, changes)
	})
	if err := s.manager.Scheduler.Await(ctx, t.answered); err != nil {
		return err
	}
	if t.Refusal != nil {
		return t.Refusal
	}
	changes = &t.Changes
	return act(t)
}

// begin notes what the turn is doing, for the pod's owner to be told if that takes long.
func (t *turn) begin(format string, args ...any) { t.beginAs("", format, args...) }

// beginAs is begin for work whose slowness has an event reason of its own.
func (t *turn) beginAs(reason, format string, args ...any) {
	ticket, doing := t.Ticket, fmt.Sprintf(format, args...)
	t.stager.send(func(machine *staging.Machine) { machine.Doing(ticket, reason, doing) })
}
